"""From wrong inputs to findings. A mistake that every shard and step repeats is told once."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from context_bins.contract.graphs import GroupName
from context_bins.findings import Finding
from context_bins.system.words import numbered
from parity.causes.image.symptoms import WrongDeepstack, WrongImageRows
from parity.causes.registry import Catalogue
from parity.causes.state.symptoms import WrongState
from parity.causes.symptoms.cache import WrongCache
from parity.causes.symptoms.inputs import WrongHidden, WrongIds, WrongInput, WrongMask, WrongToken
from parity.compare.inputs.batches import Batching
from parity.compare.inputs.mismatch import Mismatch, Role

Symptom = Callable[[list[Mismatch], Sequence[Batching]], WrongInput]

_SYMPTOMS: Mapping[Role, Symptom] = {
    "ids": WrongIds,
    "hidden": WrongHidden,
    "carried": WrongInput,
    "lookup": WrongInput,
    "image": WrongImageRows,
    "deepstack": WrongDeepstack,
    "index": WrongInput,
    "mask": WrongMask,
    "cache": WrongCache,
    "state": WrongState,
    "loaded": WrongInput,
    "logits": WrongToken,
    "poison": WrongInput,
}
_FIX = "Compare that tensor with the one that `run --record` writes for the same ids."
_AFTER_A_FAULT = "It may only follow from the earlier fault, since this host does not just append to its cache."
_ONLY_THE_FIRST = "It does not reproduce the later steps, so something else may be wrong as well."


@dataclass(frozen=True)
class Explained:
    findings: list[Finding]
    notes: list[Finding]


def explain_mismatches(
    mismatches: Sequence[Mismatch], shards: Sequence[Batching], catalogue: Catalogue, positions: Symptom = WrongInput
) -> Explained:
    """`positions` makes the symptom for wrong tables, which takes a model."""
    groups: dict[tuple[Role, int, GroupName], list[Mismatch]] = defaultdict(list)
    for mismatch in sorted(mismatches, key=lambda each: (each.step.index, each.view.graph.shard)):
        groups[mismatch.role, mismatch.view.graph.shard, mismatch.view.graph.group_name].append(mismatch)
    alike: dict[tuple[Role, str | None], list[Finding]] = defaultdict(list)
    notes = []
    for role, symptom in {"positions": positions, **_SYMPTOMS}.items():
        for group in (group for group in groups.values() if group[0].role == role):
            explained = _explain_one_shard(group, shards, symptom, catalogue, _doubt(group[0], mismatches))
            notes += explained.notes
            for finding in explained.findings:
                alike[group[0].role, finding.cause].append(finding)
    return Explained([_merged(findings) for findings in alike.values()], notes)


def _doubt(mismatch: Mismatch, mismatches: Sequence[Mismatch]) -> str | None:
    """A cause is proven against one reading of what the host meant, so it is no surer than that reading."""
    conversation = mismatch.view.conversation
    steps = [step for step in conversation.steps if step.index <= mismatch.step.index]
    doubts = [conversation.link(step).doubt for step in steps]
    follows_a_fault = any(other.step.index < mismatch.step.index for other in mismatches)
    if follows_a_fault and not conversation.only_appends(mismatch.step):
        doubts.append(_AFTER_A_FAULT)
    return next(filter(None, doubts), None)


def _explain_one_shard(
    mismatches: list[Mismatch], shards: Sequence[Batching], symptom: Symptom, catalogue: Catalogue, doubt: str | None
) -> Explained:
    place = _place(mismatches[0])
    tried = catalogue.explain(symptom(mismatches, shards))
    explanation = tried.best
    if explanation is None and len(mismatches) > 1:
        of_the_first = catalogue.explain(symptom(mismatches[:1], shards)).best
        explanation = of_the_first.in_doubt(_ONLY_THE_FIRST) if of_the_first else None
    if explanation is None:
        unexplained = replace(
            place, message=_in_words(mismatches[0]), evidence=("No known cause reproduces it.",), fix=_FIX
        )
        return Explained([unexplained], tried.notes)
    if doubt:
        explanation = explanation.in_doubt(doubt)
    findings = [explanation.at(place)]
    for further in explanation.also:
        first = next(each for each in mismatches if further.values["first_token"] in each.step.tokens)
        findings.append(further.at(_place(first)))
    return Explained(findings, tried.notes)


def _place(mismatch: Mismatch) -> Finding:
    graph, layer = mismatch.view.call(mismatch.step).graph, mismatch.layer
    return Finding(
        "",
        origin="host",
        step=mismatch.step.index,
        graph=graph.kind,
        shard=graph.shard,
        layers=None if layer is None else (layer, layer),
        layer=layer,
        tensor=mismatch.tensor,
        evidence=(_in_words(mismatch),),
    )


def _in_words(mismatch: Mismatch) -> str:
    return (
        f"In step {mismatch.step.index}, `{mismatch.tensor}` of shard {mismatch.view.graph.shard} {mismatch.problem}."
    )


def _merged(findings: list[Finding]) -> Finding:
    first, *more = findings
    if not more:
        return first
    shards = numbered("shard", [finding.shard or 0 for finding in more])
    return replace(first, evidence=(*first.evidence, f"That input is wrong in {shards} too."))
