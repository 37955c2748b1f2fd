"""A dump cannot be run again. What its findings leave unexplained is what a repair would leave."""

from parity.diagnosis.stages import Diagnosis
from parity.measure import decibels
from parity.report.data import Outcome, Repair, Report

_ACTION = (
    "A dump cannot be run again, so the repair ran in the reference: the text after is PyTorch's, and the error "
    "after is what these findings leave unexplained."
)


def repair_dump(report: Report, diagnosis: Diagnosis) -> list[Repair]:
    """None where no cause is known, or there is no error to measure it by."""
    explained = [index for index, fault in enumerate(diagnosis.faults) if fault.finding.cause]
    if not explained or report.outcome.error is None or all(shard.local is None for shard in report.shards):
        return []
    after = Outcome(decibels(diagnosis.unexplained), None, report.reference)
    return [Repair(explained, _ACTION, report.outcome, after)]
