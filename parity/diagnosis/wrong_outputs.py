"""From local errors to faults: place one, find its cause, grant the reference that mistake, and look again."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from context_bins.contract.graphs import Graph
from context_bins.findings import Finding
from context_bins.system.progress import log
from context_bins.system.words import listed
from parity import policy
from parity.causes.explanation import Explanation
from parity.causes.registry import catalogue
from parity.causes.state.symptoms import counting_the_padding, find_counted_padding
from parity.causes.symptoms.leak import find_leak
from parity.causes.symptoms.outputs import WrongOutputs
from parity.compare.comparison import ConversationResult
from parity.compare.outputs.errors import within_floors
from parity.compare.outputs.local import LocalCheck
from parity.compare.outputs.quantized import another_recipe_explains
from parity.compare.outputs.targets import ExecutionTargets
from parity.diagnosis.faults import Fault, SearchState
from parity.diagnosis.many_weights import unless_many_weights_differ, unless_no_shard_fits
from parity.diagnosis.order import is_before
from parity.locate.divergence import Divergence, all_inputs_seen, locate
from parity.reference.model import Reference

_FIXES = {
    "graph": "Compare that part of the exported graph with the PyTorch module; `--intermediates` lists every tensor.",
    "backend": "Run the same ids with `--backend htp` and `--intermediates`, and try another QNN release.",
}


@dataclass(frozen=True)
class _Progress:
    """In the search through one graph."""

    found: SearchState
    check: LocalCheck  # with the explained mistakes granted
    is_stuck: bool = False
    places: frozenset[object] = frozenset()  # at which a mistake has been granted


def explain_local_errors(found: SearchState, checked: ConversationResult) -> SearchState:
    """In the shards that have failed."""
    checks, targets = checked.checks, checked.targets
    earlier = found.faults
    for check in checks:
        for graph in check.graphs:
            left = check
            is_wrong = checked.has_failed(check) and not within_floors(check.errors, check.rows_of(graph))
            if is_wrong and not found.has_given_up:
                progress = _search(_Progress(found, check.of_graph(graph)), checks, targets)
                found, left = progress.found, progress.check
            found = replace(found, unexplained=max(found.unexplained, _worst_error(left, graph)))
    for fault in [fault for fault in found.faults if fault.is_unexplained and fault not in earlier]:
        found = _with_later_cause(found, fault)
    return unless_no_shard_fits(found, checks, targets)


def _worst_error(check: LocalCheck, graph: Graph) -> float:
    rows = check.rows_of(graph)
    return max(float(each.error[rows].max()) for each in check.errors.values())


def _search(progress: _Progress, checks: Sequence[LocalCheck], targets: ExecutionTargets) -> _Progress:
    progress = _without_leak(_without_counted_padding(progress))
    while not (progress.check.passes or progress.is_stuck or progress.found.has_given_up):
        progress = _granting_a_known_mistake(progress) or _with_next_fault(progress, checks, targets)
    return progress


def _without_leak(progress: _Progress) -> _Progress:
    """If the mask leaks, the search goes on with the calls exactly as they were fed."""
    found, check = progress.found, progress.check
    leak = None if check.passes or progress.is_stuck else find_leak(check)
    explanation = catalogue().explain(leak).best if leak else None
    if leak is None or explanation is None:
        return progress
    [graph] = check.graphs
    place = Finding("", step=leak.step.index, graph=graph.kind, shard=graph.shard, tensor=leak.spec.name)
    steps = check.batching.steps_of(check.batches)[: policy.MAX_FAULTY_CALLS]
    return _Progress(_once(found, explanation, place, graph), check.of([check.batching.alone(step) for step in steps]))


def _without_counted_padding(progress: _Progress) -> _Progress:
    """What a graph makes of its pad rows is its own affair, so the search goes on with the full calls alone."""
    found, check = progress.found, progress.check
    if check.passes:
        return progress
    [graph] = check.graphs
    full = [batch for batch in check.batches if len(batch.tokens) == graph.width]
    padding = find_counted_padding(check)
    explanation = catalogue().explain(padding).best if padding else None
    if padding and explanation:
        tensor = graph.mask.name if graph.mask and padding.sees_itself else None
        place = Finding("", step=padding.step.index, graph=graph.kind, shard=graph.shard, tensor=tensor)
        rest = check.of(full or [counting_the_padding(check, padding.step)])
        return _Progress(_once(found, explanation, place, graph), rest, is_stuck=not full)
    if graph.states and any(fault.finding.cause == "state-padding" for fault in found.faults):
        return _Progress(found, check.of(full) if full else check, is_stuck=not full)
    return progress


def _once(found: SearchState, explanation: Explanation, place: Finding, graph: Graph) -> SearchState:
    known = next((fault for fault in found.faults if fault.finding.cause == explanation.cause), None)
    if known:
        return found.replacing(known, known.also_in(graph))
    return found.adding(Fault(explanation.at(place), (explanation,), (graph,)))


def _granting_a_known_mistake(progress: _Progress) -> _Progress | None:
    """One that was found elsewhere, if it takes the check past its first wrong output."""
    found, check = progress.found, progress.check
    for fault in found.faults:
        for patch in (each.patch for each in fault.explanations if each.patch and each.patch not in check.base):
            granted = check.granting(patch)
            if granted.progress > check.progress:
                return replace(progress, found=found.replacing(fault, fault.also_in(check.graphs[0])), check=granted)
    return None


def _with_next_fault(progress: _Progress, checks: Sequence[LocalCheck], targets: ExecutionTargets) -> _Progress:
    found, check = progress.found, progress.check
    log.debug("Looking for the cause in %s", check.graphs[0].label)
    # Each look inside a graph on the backend takes a compile, so an unexplained fault gets only one.
    has_looked = any(fault.finding.origin == "backend" and fault.check for fault in found.faults)
    divergence = locate(check, replace(targets, backend=None) if has_looked else targets)
    place = divergence.tap, divergence.culprit and divergence.culprit.point
    if place in progress.places:  # the last mistake has led nowhere
        return _Progress(found, check, is_stuck=True)
    tried = catalogue().explain(WrongOutputs(divergence, targets, checks), ruled_out=divergence.cleared)
    found, explanation = found.noting(tried.notes), tried.best
    if explanation is None and another_recipe_explains(check):
        return _Progress(found, check, is_stuck=True)
    fault = _fault(divergence, explanation)
    if _may_only_follow(fault, found):
        return _Progress(found.noting([_on_a_later_error(divergence.graph)]), check, is_stuck=True)
    found = unless_many_weights_differ(found.recording(fault), targets)
    if explanation is None or explanation.patch is None:
        return _Progress(found, check, is_stuck=True)
    return _Progress(found, check.granting(explanation.patch), places=progress.places | {place})


def _may_only_follow(fault: Fault, found: SearchState) -> bool:
    """After a fault, values leave the ranges that quantized graphs were calibrated for. A second fault still shows by
    its direction, or inside the graph."""
    is_estimated = fault.check is not None and bool(fault.check.precision.weight_bits)
    is_vague = fault.is_unexplained and fault.finding.module is None
    follows = any(is_before(known.finding, fault.finding) for known in found.faults)
    return is_estimated and is_vague and follows and not any(known.is_same_as(fault) for known in found.faults)


def _on_a_later_error(graph: Graph) -> Finding:
    return Finding(
        f"{graph.title} is further from PyTorch than the findings explain. After a fault, values leave their "
        "calibrated ranges, and that may be all it is.",
        shard=None if graph.parts else graph.shard,
        fix="Mend the fault, and check again.",
    )


def _fault(divergence: Divergence, explanation: Explanation | None) -> Fault:
    check, graphs = divergence.check, (divergence.graph,)
    if explanation is None:
        return Fault(_unexplained(divergence), (), graphs, reproduction=divergence.reproduction, check=check)
    return Fault(
        _explained(divergence.finding, explanation, check.reference),
        (explanation,),
        graphs,
        frozenset(explanation.layers),
        divergence.reproduction,
        None if explanation.patch else check,
    )


def _explained(place: Finding, explanation: Explanation, reference: Reference) -> Finding:
    if explanation.module in (None, place.module):
        return explanation.at(place)
    finding = explanation.at(replace(place, between=None, head=None, node=None))  # those were of another module
    layer = reference.layer_of(explanation.module)
    return replace(finding, layer=layer, layers=None if layer is None else (layer, layer))


def _unexplained(divergence: Divergence) -> Finding:
    place = divergence.finding
    return replace(place, fix=_FIXES.get(place.origin) or _what_is_missing(divergence))


def _what_is_missing(divergence: Divergence) -> str:
    missing = [] if divergence.graph.source else ["the ONNX source"]
    if not all_inputs_seen(divergence.check, divergence.step):
        missing.append("a dump with all inputs")
    return f"To go further, supply {listed(missing)}."


def _with_later_cause(found: SearchState, fault: Fault) -> SearchState:
    """A cause that showed only in a later call may explain an earlier fault too, or be refuted by it."""
    check = fault.check
    for later in found.faults:
        for explanation in later.explanations:
            if check and explanation.patch and check.granting(explanation.patch).passes:
                moved = replace(later, finding=_at_the_earlier(fault.finding, later.finding, explanation, check))
                for graph in fault.graphs:
                    moved = moved.also_in(graph)
                return found.without(fault).replacing(later, moved)
    for later in filter(fault.casts_doubt_on, found.faults):
        doubt = f"But shard {fault.finding.shard} is wrong in the same module, and this does not reproduce that."
        place = replace(later.finding, evidence=later.finding.evidence[:-1])
        in_doubt = later.explanations[0].in_doubt(doubt).at(place)
        found = found.replacing(later, replace(later, finding=in_doubt))
    return found


def _at_the_earlier(unexplained: Finding, explained: Finding, explanation: Explanation, check: LocalCheck) -> Finding:
    if is_before(explained, unexplained):
        return explained
    if unexplained.shard != explained.shard:
        return _explained(unexplained, explanation, check.reference)
    call = {key: getattr(unexplained, key) for key in ("step", "graph", "context", "tensor")}
    return replace(explained, **call)
