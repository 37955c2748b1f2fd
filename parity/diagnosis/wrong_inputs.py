"""From wrong inputs to findings. A mistake that every shard and step repeats is told once."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from context_bins.findings import Finding
from parity.causes.registry import explain, with_cause
from parity.causes.symptoms.cache import WrongCache
from parity.causes.symptoms.inputs import WrongHidden, WrongIds, WrongInput, WrongMask, WrongToken
from parity.compare.inputs.batches import Batching
from parity.compare.inputs.entries import Mismatch, Role

Symptom = Callable[[list[Mismatch], list[Batching]], WrongInput]

SYMPTOMS: dict[Role, Symptom] = {
    "ids": WrongIds,
    "hidden": WrongHidden,
    "mask": WrongMask,
    "cache": WrongCache,
    "logits": WrongToken,
    "poison": WrongInput,
}

_FIX = "Compare that tensor with the one that `run --record` writes for the same ids."


def explain_mismatches(
    mismatches: list[Mismatch], shards: list[Batching], symptoms: dict[Role, Symptom]
) -> list[Finding]:
    findings: list[Finding] = []
    for role, symptom in symptoms.items():
        by_shard: dict[int, list[Mismatch]] = {}
        for mismatch in sorted(
            (m for m in mismatches if m.role == role), key=lambda m: (m.step.index, m.view.graph.shard)
        ):
            by_shard.setdefault(mismatch.view.graph.shard, []).append(mismatch)
        by_cause: dict[str | None, list[Finding]] = {}
        for finding in (each for group in by_shard.values() for each in _findings(group, shards, symptom)):
            by_cause.setdefault(finding.cause, []).append(finding)
        findings += map(_told_once, by_cause.values())
    return findings


def _findings(mismatches: list[Mismatch], shards: list[Batching], symptom: Symptom) -> Iterator[Finding]:
    place = _place(mismatches[0])
    explanation = explain(symptom(mismatches, shards))
    if explanation is None and len(mismatches) > 1 and (first := explain(symptom(mismatches[:1], shards))):
        beyond = " It does not reproduce the later steps, so something else may be wrong as well."
        explanation = replace(first, certain=False, proof=replace(first.proof, evidence=first.proof.evidence + beyond))
    if explanation is None:
        yield replace(place, message=place.evidence[0], evidence=("No known cause reproduces it.",), fix=_FIX)
        return
    yield with_cause(place, explanation)
    for further in explanation.proof.also:
        step = mismatches[0].view.conversation.step_of(further.values["first_token"])
        yield with_cause(
            _place(next(m for m in mismatches if m.step is step)), replace(further, certain=explanation.certain)
        )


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
        evidence=(f"In step {mismatch.step.index}, `{mismatch.tensor}` of shard {graph.shard} {mismatch.problem}.",),
    )


def _told_once(findings: list[Finding]) -> Finding:
    first, *more = findings
    shards = ", ".join(str(finding.shard) for finding in more)
    return replace(first, evidence=(*first.evidence, f"That input is wrong in shard {shards} too.")) if more else first
