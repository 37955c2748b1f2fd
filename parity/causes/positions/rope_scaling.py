"""RoPE scaling dropped, added, or with the wrong factor."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from context_bins.contract.tensors import Array
from context_bins.model.rope import Rope
from parity import policy
from parity.causes.explanation import Explanation
from parity.causes.fitting import fit_positive, tidiest
from parity.causes.proof import Proof
from parity.causes.registry import explains
from parity.causes.symptoms.outputs import WrongOutputs
from parity.causes.symptoms.positions import WrongPositions
from parity.causes.symptoms.reproducible import Reproducible
from parity.causes.symptoms.run import WrongRun
from parity.reference.patches import with_rope

_FIX = "Compute them with rope_scaling from the model's config.json."


@dataclass(frozen=True)
class _Variant:
    rope: Rope
    words: str | None = None
    mistakes: int = 1


@explains(WrongPositions, "rope-scaling", "host")
def in_the_tables(symptom: WrongPositions) -> Iterator[Explanation]:
    wanted = symptom.rope
    for variant in _variants(symptom):
        rope = variant.rope
        fit = None if rope == wanted else symptom.fit_tables(symptom.tables_of(rope), variant.mistakes)
        if fit:
            used = variant.words or rope.scaling_in_words
            yield Explanation(
                f"The cos and sin tables use {used}, and the model has {wanted.scaling_in_words}.",
                _FIX,
                fit.proof,
                {"rope_type": rope.rope_type, "factor": rope.factor, "model_factor": wanted.factor},
                also=fit.also,
            )


def _variants(symptom: WrongPositions) -> Iterator[_Variant]:
    wanted, plain = symptom.rope, Rope(symptom.rope.rope_theta)
    yield _Variant(plain)
    if wanted.rope_type == "longrope":
        exchanged = replace(wanted, short_factor=wanted.long_factor, long_factor=wanted.short_factor)
        yield _Variant(exchanged, "longrope's factors for the other context length")
        yield _Variant(replace(wanted, attention_factor=1.0), "longrope without its amplitude")
        yield _Variant(replace(exchanged, attention_factor=1.0), "longrope's other factors, without its amplitude")
    if wanted.rope_type == "llama3":
        yield _Variant(_with_fitted_factor(symptom, wanted))
    yield _Variant(_with_fitted_factor(symptom, replace(plain, rope_type="linear")))
    # With its length free as well, llama3 scaling can mimic other mistakes, so it counts as two.
    llama3 = wanted if wanted.rope_type == "llama3" else replace(plain, rope_type="llama3")
    of_each_length = [replace(llama3, original_max_position_embeddings=2**power) for power in range(4, 18)]
    fitted = [_with_fitted_factor(symptom, rope) for rope in of_each_length]
    yield _Variant(min(fitted, key=lambda rope: float(np.linalg.norm(symptom.frequency_residual(rope)))), mistakes=2)


def _with_fitted_factor(symptom: WrongPositions, rope: Rope) -> Rope:
    def residual(factor: float) -> Array:
        return symptom.frequency_residual(replace(rope, factor=factor))

    factor = tidiest(fit_positive(residual, np.geomspace(1 / 16, 256, 13)), residual)
    return replace(rope, factor=min(factor, policy.LARGEST_ROPE_FACTOR))


@explains(WrongOutputs, "rope-scaling", "host")
def in_unseen_tables(symptom: WrongOutputs) -> Iterator[Explanation]:
    if symptom.hides_its_tables:
        yield from _behind_the_keys(symptom)


@explains(WrongOutputs, "rope-scaling", "graph")
def in_the_graph(symptom: WrongOutputs) -> Iterator[Explanation]:
    if symptom.found.graph.positions:
        yield from _behind_the_keys(symptom)


def _behind_the_keys(symptom: WrongOutputs) -> Iterator[Explanation]:
    patch = partial(with_rope, symptom.reference, context=symptom.found.graph.context)
    if symptom.found.tap.kind != "value" and (found := _other_scaling(symptom, patch)):
        yield replace(_explanation("The keys were turned with", symptom.rope, *found), patch=patch(found[0]))


def _other_scaling(symptom: Reproducible, mistake: Callable[[Rope], Any]) -> tuple[Rope, Proof] | None:
    """None at all, or another factor."""
    wanted = symptom.rope
    plain = Rope(wanted.rope_theta)
    if proof := wanted != plain and symptom.prove(mistake(plain)):
        return plain, proof
    varied = wanted if wanted.rope_type == "llama3" else replace(plain, rope_type="linear")
    starts = varied.factor * np.geomspace(1 / 8, 16, 8)
    fitted = symptom.fit(lambda factor: mistake(replace(varied, factor=factor)), starts)
    return (replace(varied, factor=fitted.value), fitted.proof) if fitted else None


def _explanation(subject: str, wanted: Rope, rope: Rope, proof: Proof) -> Explanation:
    message = f"{subject} {rope.scaling_in_words}, and the model has {wanted.scaling_in_words}."
    return Explanation(message, _FIX, proof, {"rope_type": rope.rope_type, "factor": rope.factor})


@explains(WrongRun, "rope-scaling", "host", order=2)
def behind_the_logits(run: WrongRun) -> Iterator[Explanation]:
    if not run.shows("cos") and (found := _other_scaling(run, run.with_rope)):
        yield replace(_explanation("The cos and sin tables use", run.rope, *found), shard=1)
