"""This room's entry: wrong inputs, wrong outputs, and then loss, for each trace in turn."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from context_bins.contract.graphs import SLIDING
from context_bins.findings import Finding
from context_bins.model.rope import Rope
from context_bins.model.settings import model_settings
from parity.causes.registry import catalogue
from parity.causes.symptoms.positions import WrongPositions
from parity.compare.comparison import Comparison, SequenceChecks
from parity.compare.inputs.batches import Batching
from parity.compare.inputs.mismatch import Mismatch
from parity.diagnosis.blocks import excused_by_a_recipe, on_another_recipe, with_deviant_blocks
from parity.diagnosis.faults import Fault, SearchState
from parity.diagnosis.loss import Losses, assess_loss
from parity.diagnosis.order import is_before
from parity.diagnosis.unlocated import unlocated_findings
from parity.diagnosis.wrong_inputs import explain_mismatches
from parity.diagnosis.wrong_outputs import explain_local_errors
from parity.reference.model import Reference


@dataclass(frozen=True)
class Diagnosis:
    findings: list[Finding]  # those of the faults, in their order, and then any of loss
    notes: list[Finding]
    faults: Sequence[Fault]
    losses: Losses
    unexplained: float  # the worst local error that is left when the mistakes are granted


def diagnose(main: Comparison, max_kl: float, further: Mapping[str, Comparison] | None = None) -> Diagnosis:
    """`further` are other runs of the same bundle, by name. Their text is not the user's, so their KL is no finding."""
    found = _with_faults_of(main, SearchState())
    losses = Losses() if found.faults else assess_loss(main, max_kl)
    for name, comparison in (further or {}).items():
        earlier = len(found.faults)
        found = _with_faults_of(comparison, found)
        for fault in found.faults[earlier:]:
            found = found.replacing(fault, replace(fault, finding=_seen_in(name, fault.finding)))
        if not found.faults and not any(finding.cause == "clipping" for finding in losses.findings):
            clipping = [_seen_in(name, finding) for finding in assess_loss(comparison, float("inf")).findings]
            losses = replace(losses, findings=[*losses.findings, *clipping])
    findings = [fault.as_finding(len(main.history.reference.layers)) for fault in found.faults]
    return Diagnosis(
        [*findings, *losses.findings], [*found.notes, *losses.notes], found.faults, losses, found.unexplained
    )


def _seen_in(run: str, finding: Finding) -> Finding:
    return replace(finding, evidence=(f"Seen in the run with {run}.", *finding.evidence))


def _with_faults_of(comparison: Comparison, found: SearchState) -> SearchState:
    earlier = len(found.faults)
    for checked in comparison.conversations:
        found = _with_wrong_inputs(found, checked, comparison.history.reference)
        found = _with_new(found, list(unlocated_findings(checked)))
        excused = excused_by_a_recipe(checked)
        found = explain_local_errors(found, [each for each in checked.checks if each not in excused], checked.targets)
        found = found.noting(map(on_another_recipe, excused))
        found = with_deviant_blocks(found, checked)
    dead = comparison.dead_output
    # What comes after a fault may be NaN as a matter of course.
    if dead and not any(is_before(fault.finding, dead) for fault in found.faults):
        found = found.adding(Fault(dead))
    return found.sorted_after(earlier)


def _with_wrong_inputs(found: SearchState, checked: SequenceChecks, reference: Reference) -> SearchState:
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
