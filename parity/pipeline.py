"""The one way from evidence to a report: history, comparison, table, diagnosis, report."""

from collections.abc import Mapping
from dataclasses import replace

from context_bins.findings import Finding
from context_bins.results.bundle_rows import bundle_rows
from context_bins.results.table import Row, Table
from context_bins.vision.tower import Tower
from parity.causes.symptoms.loss import Loss
from parity.checks.contest import hold_contests
from parity.checks.filling import with_comparisons
from parity.checks.images import check_images
from parity.checks.loss import MEAN_KL, check_clipping, check_kl, measure_loss
from parity.checks.result import CheckResult
from parity.compare.comparison import Comparison, compare
from parity.diagnosis.stages import diagnose
from parity.evidence import MAIN_RUN, Evidence, Recording
from parity.history.reading import read_history
from parity.locate.intermediates import list_intermediates
from parity.repair.costs import measure_costs
from parity.repair.ranking import ranked, with_costs
from parity.repair.remedies import planned_changes
from parity.report.data import Report
from parity.report.failures import noting_failure
from parity.summary.assembly import conversation_to_show, summarize
from parity.summary.pictures import with_pictures, with_the_right_images
from qnn_runner.images import processor_of

_NO_INTERMEDIATES = Finding("No intermediates are listed: that takes ONNX source, and calls whose inputs are known.")


def judge(evidence: Evidence, max_kl: float | None, intermediates: bool = False) -> Report:
    """With no `max_kl`, no limit is put on the distance from PyTorch."""
    comparisons = _compare_runs(evidence)
    main = comparisons[MAIN_RUN]

    # The table. Once it is filled, the verdict stands.
    table = Table().with_rows(bundle_rows(evidence.bundle))
    contests = hold_contests(comparisons)
    table = with_comparisons(table, comparisons, contests)
    loss = measure_loss(main)
    results = _check_loss(table, comparisons, loss, max_kl) + evidence.check(comparisons, table)
    look, reference = evidence.look, main.history.reference
    tower = Tower(reference.checkpoint, processor_of(look.bundle).layout) if look and look.calls else None
    results += check_images(look, main, tower) if look and tower else CheckResult()
    table = table.with_rows(results.rows)

    # Where and why.
    diagnosis = diagnose(table, comparisons, loss, contests)

    shown = conversation_to_show(main, diagnosis)
    report = summarize(table, comparisons, diagnosis, shown, *evidence.prompt_and_answer(shown), results.notes)
    report = evidence.reworded(report, comparisons)

    # Further help.
    notes: list[Finding] = []
    with noting_failure("Planning what `fix` would try", notes):
        report = replace(report, planned_changes=planned_changes(report.findings, evidence.bundle))
    if intermediates and shown:
        with noting_failure("Listing the intermediates", notes):
            report = replace(report, intermediates=list_intermediates(shown))
        if not report.intermediates:
            notes.append(_NO_INTERMEDIATES)
    with noting_failure("A trial without the faults", notes):
        report = replace(report, repairs=evidence.try_repairs(report, main, diagnosis))
    if shown and diagnosis.faults and evidence.measures_costs:
        with noting_failure("Measuring what each fault costs", notes):
            report = with_costs(report, measure_costs(reference, shown, diagnosis.faults))
    if look and tower:
        with noting_failure("Running PyTorch on the right picture", notes):
            report = with_the_right_images(report, look, reference, tower)
        report = with_pictures(report, look)
    return replace(ranked(report), notes=[*report.notes, *notes])


def _compare_runs(evidence: Evidence) -> dict[str, Comparison]:
    main = _compare(evidence.record())
    if better := evidence.record_instead(main):
        main = _compare(better)
    further = {name: _compare(recording) for name, recording in evidence.record_further(main)}
    return {MAIN_RUN: main, **further}


def _compare(recording: Recording) -> Comparison:
    history = read_history(recording.bundle, recording.reference, recording.trace, recording.known_ids)
    return compare(history, recording.targets, recording.outputs)


def _check_loss(
    table: Table, comparisons: Mapping[str, Comparison], loss: Loss | None, max_kl: float | None
) -> CheckResult:
    if table.faults:  # then wrong values leave their ranges, and the logits drift, as a matter of course
        return CheckResult()
    if loss is None or max_kl is None:
        lacking = "no limit on the KL" if loss else "no KL"
        no_kl = Row.left_out(MEAN_KL, lacking if loss or max_kl is not None else None)  # a state's scope says why
        return check_clipping(comparisons, is_too_far=False) + CheckResult([no_kl])
    return check_clipping(comparisons, is_too_far=loss.kl > max_kl) + CheckResult([check_kl(loss, max_kl)])
