"""A dump cannot be run again. What its findings leave unexplained is what a repair would leave."""

from parity.diagnosis.stages import Diagnosis
from parity.measure import decibels
from parity.report.data import Outcome, Repair, Report

_ACTION = (
    "Your app cannot be run from here. So `after` is the text to expect once it is fixed, and how well the dump "
    "agrees with PyTorch when PyTorch makes the same mistake."
)


def repair_dump(report: Report, diagnosis: Diagnosis) -> list[Repair]:
    """None where no cause is known, or there is no error to measure it by."""
    explained = [index for index, fault in enumerate(diagnosis.faults) if fault.finding.cause]
    if not explained or report.outcome.error is None or all(shard.local is None for shard in report.shards):
        return []
    after = Outcome(decibels(diagnosis.unexplained), None, report.reference)
    return [Repair(explained, _ACTION, report.outcome, after)]
