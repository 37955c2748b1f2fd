"""RoPE scaling dropped, added, or with the wrong factor."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from context_bins.contract.tensors import Array
from context_bins.model.rope import ROPE_TYPES, WITH_AN_AMPLITUDE, Rope
from parity import policy
from parity.causes.explanation import Explanation
from parity.causes.fitting import fit_positive, tidiest
from parity.causes.proof import Proof
from parity.causes.registry import explains
from parity.causes.symptoms.host import UnseenHost, suppose_values, supposing
from parity.causes.symptoms.outputs import WrongOutputs
from parity.causes.symptoms.positions import WrongPositions
from parity.compare.logits.hosts import FaultyHost, with_tables
from parity.reference.model import Patch
from parity.reference.patches import with_rope

_FIX = "Compute them with rope_scaling from the model's config.json."
_USUAL_RATIOS = np.array([0.25, 0.5, 0.8, 1.07, 1.2, 1.5, 2, 3, 4.5, 8])


@dataclass(frozen=True)
class _Variant:
    rope: Rope
    words: str | None = None
    mistakes: int = 1

    def message(self, wanted: Rope, subject: str = "The cos and sin tables use") -> str:
        return f"{subject} {self.words or self.rope.scaling_in_words}, and the model has {wanted.scaling_in_words}."

    def values(self, wanted: Rope) -> dict[str, object]:
        return {"rope_type": self.rope.rope_type, "factor": self.rope.factor, "model_factor": wanted.factor}


def _parts_left_out(wanted: Rope) -> Iterator[_Variant]:
    """A scaling changes the frequencies, and some kinds also multiply both tables by an amplitude."""
    plain, amplitude = Rope(wanted.rope_theta), f"its amplitude of {wanted.amplitude:.4g}"
    if wanted != plain:
        yield _Variant(plain)
    forms = {wanted.rope_type: wanted}
    if wanted.rope_type == "longrope":
        exchanged = replace(wanted, short_factor=wanted.long_factor, long_factor=wanted.short_factor)
        forms["longrope's other factors,"] = exchanged
        yield _Variant(exchanged, "longrope's factors for the other context length")
    if wanted.amplitude != 1:
        for words, rope in forms.items():
            yield _Variant(replace(rope, attention_factor=1.0), f"{words} without {amplitude}")
        yield _Variant(replace(wanted, attention_factor=wanted.amplitude**2), f"{amplitude} twice")


def _numbers(wanted: Rope) -> Iterator[tuple[float, Callable[[float], _Variant]]]:
    """Each number of a scaling that a host may get wrong: its right value, and the scaling with another."""
    varied = wanted if wanted.rope_type in ("linear", "llama3", "yarn") else Rope(wanted.rope_theta, "linear")
    yield varied.factor, lambda factor: _Variant(replace(varied, factor=factor))
    if wanted.rope_type in WITH_AN_AMPLITUDE:
        yield wanted.amplitude, partial(_with_amplitude, wanted)


def _with_amplitude(wanted: Rope, amplitude: float) -> _Variant:
    words = f"an amplitude of {amplitude:.4g} in place of {wanted.amplitude:.4g}"
    return _Variant(replace(wanted, attention_factor=amplitude), words)


@explains(WrongPositions, "rope-scaling", "host")
def in_the_tables(symptom: WrongPositions) -> Iterator[Explanation]:
    wanted = symptom.rope
    for is_fitted, variants in ((False, _parts_left_out(wanted)), (True, _fitted_variants(symptom))):
        for variant in (variant for variant in variants if variant.rope != wanted):
            if fit := symptom.fit_tables(symptom.tables_of(variant.rope), variant.mistakes, is_fitted):
                yield Explanation(variant.message(wanted), _FIX, fit.proof, variant.values(wanted), also=fit.also)


def _fitted_variants(symptom: WrongPositions) -> Iterator[_Variant]:
    wanted, plain = symptom.rope, Rope(symptom.rope.rope_theta)
    if wanted.rope_type in ("llama3", "yarn"):
        yield _Variant(_with_fitted_factor(symptom, wanted))
    if wanted.rope_type in WITH_AN_AMPLITUDE:
        yield _with_amplitude(wanted, float(np.hypot(*symptom.fed).mean(dtype=np.float64)))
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
        variant, proof = found
        message = variant.message(symptom.rope, "The keys were turned with")
        yield Explanation(message, _FIX, proof, variant.values(symptom.rope), patch=patch(variant.rope))


def _other_scaling(symptom: WrongOutputs, patch: Callable[[Rope], Patch]) -> tuple[_Variant, Proof] | None:
    """A part of it left out, or another number."""
    for variant in _parts_left_out(symptom.rope):
        if proof := symptom.prove(patch(variant.rope)):
            return variant, proof
    fits = (_fitted(symptom, patch, *number) for number in _numbers(symptom.rope))
    return next(filter(None, fits), None)


def _fitted(
    symptom: WrongOutputs, patch: Callable[[Rope], Patch], right: float, variant_at: Callable[[float], _Variant]
) -> tuple[_Variant, Proof] | None:
    fitted = symptom.fit(lambda value: patch(variant_at(value).rope), right * np.geomspace(1 / 8, 16, 8))
    return (variant_at(fitted.value), fitted.proof) if fitted else None


@explains(UnseenHost, "rope-scaling", "host")
def behind_the_logits(host: UnseenHost) -> Iterator[Explanation]:
    wanted = host.rope
    if host.shows("cos") or wanted.rope_type not in ROPE_TYPES:
        return

    def with_variant(variant: _Variant) -> Explanation:
        return supposing_rope(host, variant.rope, variant.message(wanted), _FIX, variant.values(wanted))

    def with_value(variant_at: Callable[[float], _Variant], value: float) -> Explanation:
        return with_variant(variant_at(value))

    yield from map(with_variant, _parts_left_out(wanted))
    for right, variant_at in _numbers(wanted):
        yield from suppose_values(partial(with_value, variant_at), right * _USUAL_RATIOS)


def supposing_rope(host: UnseenHost, rope: Rope, message: str, fix: str, values: Mapping[str, object]) -> Explanation:
    rotary, context = host.reference.rotary, host.graphs[0].context
    other = replace(rotary, frequencies=rope.frequencies(len(rotary.frequencies), context), amplitude=rope.amplitude)
    patch = with_rope(host.reference, rope, context)
    return supposing(FaultyHost(with_tables(other.tables)), message, fix, values=values, patch=patch)
