"""RoPE scaling dropped, added, or with the wrong factor."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from context_bins.contract.tensors import Array
from context_bins.model.settings import Rope
from parity.causes.fitting import fit_positive, tidiest
from parity.causes.registry import Explanation, explains
from parity.causes.symptoms.positions import WrongPositions


@explains(WrongPositions, "rope-scaling")
def in_the_tables(symptom: WrongPositions) -> Iterator[Explanation]:
    wanted = symptom.rope
    for rope, words, mistakes in _variants(symptom):
        if rope != wanted and (proof := symptom.prove(symptom.tables_of(rope), mistakes)):
            yield Explanation(
                f"The cos and sin tables use {words or rope.scaling_in_words}, and the model has "
                f"{wanted.scaling_in_words}.",
                "Compute them with rope_scaling from the model's config.json (`rope-scaling` in a Genie config).",
                proof,
                {"rope_type": rope.rope_type, "factor": rope.factor, "model_factor": wanted.factor},
            )


def _variants(symptom: WrongPositions) -> Iterator[tuple[Rope, str, int]]:
    wanted, plain = symptom.rope, Rope(symptom.rope.rope_theta)
    yield plain, "", 1
    if wanted.rope_type == "longrope":
        exchanged = replace(wanted, short_factor=wanted.long_factor, long_factor=wanted.short_factor)
        yield exchanged, "longrope's factors for the other context length", 1
        yield replace(wanted, attention_factor=1.0), "longrope without its amplitude", 1
        yield replace(exchanged, attention_factor=1.0), "longrope's other factors, without its amplitude", 1
    if wanted.rope_type == "llama3":
        yield _with_fitted_factor(symptom, wanted), "", 1
    yield _with_fitted_factor(symptom, replace(plain, rope_type="linear")), "", 1
    # With its length free as well, llama3 scaling can mimic other mistakes, so it counts as two.
    llama3 = wanted if wanted.rope_type == "llama3" else replace(plain, rope_type="llama3")
    lengths = (
        _with_fitted_factor(symptom, replace(llama3, original_max_position_embeddings=2**n)) for n in range(4, 18)
    )
    yield min(lengths, key=lambda rope: float(np.linalg.norm(symptom.frequency_residual(rope)))), "", 2


def _with_fitted_factor(symptom: WrongPositions, rope: Rope) -> Rope:
    def residual(factor: float) -> Array:
        return symptom.frequency_residual(replace(rope, factor=factor))

    return replace(rope, factor=tidiest(fit_positive(residual, np.geomspace(1 / 16, 256, 13)), residual))
