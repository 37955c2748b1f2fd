"""This room's entry: wrong inputs and wrong outputs, for each trace in turn, and then loss."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from context_bins.contract.graphs import SLIDING
from context_bins.findings import Finding
from context_bins.model.rope import Rope
from context_bins.model.settings import model_settings
from context_bins.results.table import Table
from parity.causes.registry import catalogue
from parity.causes.symptoms.loss import Loss
from parity.causes.symptoms.positions import WrongPositions
from parity.checks.contest import Contests
from parity.checks.loss import CLIPPING, MEAN_KL, seen_in
from parity.compare.comparison import Comparison, ConversationResult
from parity.compare.inputs.batches import Batching
from parity.compare.inputs.mismatch import Mismatch
from parity.diagnosis.blocks import with_deviant_blocks
from parity.diagnosis.faults import Fault, SearchState
from parity.diagnosis.loss import explained_loss, plain_loss
from parity.diagnosis.order import is_before
from parity.diagnosis.unlocated import unlocated_findings
from parity.diagnosis.wrong_inputs import explain_mismatches
from parity.diagnosis.wrong_outputs import explain_local_errors
from parity.reference.model import Reference
from parity.report.data import Recovery
from parity.report.failures import noting_failure


@dataclass(frozen=True)
class Diagnosis:
    findings: list[Finding]  # those of the faults, in their order, and then the others
    notes: list[Finding]
    faults: Sequence[Fault]
    ranking: Sequence[Recovery]  # of the sources of loss
    unexplained: float  # the worst local error that is left when the mistakes are granted


def diagnose(table: Table, comparisons: Mapping[str, Comparison], loss: Loss | None, contests: Contests) -> Diagnosis:
    """It says where and why the table's rows have failed, and changes none. `comparisons` go by their run's name."""
    search, findings, notes = SearchState(), list[Finding](), list[Finding]()
    for run, comparison in comparisons.items():
        with noting_failure("The search for the fault", notes):
            search = _with_faults_seen_in(run, comparison, contests, search)
            findings = [fault.as_finding(len(comparison.history.reference.layers)) for fault in search.faults]

    ranking: Sequence[Recovery] = ()
    kl = table.rows.get(MEAN_KL)
    if loss and kl and kl.status == "failed" and table.rows[CLIPPING].status == "passed":
        findings.append(plain_loss(loss, kl.tolerance or 0))
        if loss.precision.weight_bits:
            with noting_failure("Ranking the sources of loss", notes):
                ranking = loss.simulation.ranking
                findings[-1], of_the_tests = explained_loss(loss, findings[-1])
                notes += of_the_tests

    # A row that has failed is told, whether or not the search has made anything of it.
    if not search.faults:
        findings[:0] = [row.as_finding() for row in table.faults if row.subject.step][:1]
    return Diagnosis([*findings, *table.findings], [*search.notes, *notes], search.faults, ranking, search.unexplained)


def _with_faults_seen_in(run: str, comparison: Comparison, contests: Contests, found: SearchState) -> SearchState:
    earlier = len(found.faults)
    found = _with_faults_of(comparison, contests, found)
    for fault in found.faults[earlier:]:
        found = found.replacing(fault, replace(fault, finding=seen_in(run, fault.finding)))
    return found


def _with_faults_of(comparison: Comparison, contests: Contests, found: SearchState) -> SearchState:
    earlier = len(found.faults)
    for checked in comparison.conversations:
        found = _with_wrong_inputs(found, checked, comparison.history.reference)
        unlocated, notes = unlocated_findings(checked, contests)
        found = _with_new(found, unlocated).noting(notes)
        found = explain_local_errors(found, checked)
        found = with_deviant_blocks(found, checked)
    dead = comparison.dead_output
    # What comes after a fault may be NaN as a matter of course.
    if dead and not any(is_before(fault.finding, dead) for fault in found.faults):
        found = found.adding(Fault(dead))
    return found.sorted_after(earlier)


def _with_wrong_inputs(found: SearchState, checked: ConversationResult, reference: Reference) -> SearchState:
    settings = model_settings(reference.checkpoint.folder)

    def positions(mismatches: list[Mismatch], shards: Sequence[Batching]) -> WrongPositions:
        view = mismatches[0].view
        rope = (settings.sliding_rope if view.graph.group_name == SLIDING else None) or settings.rope or Rope()
        return WrongPositions(mismatches, shards, view.rotary, rope, checked.sequence.offset)

    explained = explain_mismatches(checked.mismatches, checked.shards, catalogue(), positions)
    return _with_new(found, explained.findings).noting(explained.notes)


def _with_new(found: SearchState, findings: Sequence[Finding]) -> SearchState:
    """What an earlier conversation has shown is not told again."""
    known = {_kind(fault.finding) for fault in found.faults}
    return found.adding(*(Fault(finding) for finding in findings if _kind(finding) not in known))


def _kind(finding: Finding) -> str | None:
    return finding.cause or finding.tensor
