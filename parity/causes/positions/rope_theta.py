"""A wrong RoPE base."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from context_bins.contract.tensors import Array
from context_bins.model.rope import ROPE_TYPES, Rope
from parity import policy
from parity.causes.explanation import Explanation
from parity.causes.fitting import fit_positive, significant, tidiest
from parity.causes.positions.rope_scaling import supposing_rope
from parity.causes.registry import explains
from parity.causes.symptoms.host import UnseenHost, suppose_values
from parity.causes.symptoms.outputs import WrongOutputs
from parity.causes.symptoms.positions import WrongPositions
from parity.causes.symptoms.reproducible import Fitted
from parity.reference.model import Patch, Reference
from parity.reference.patches import with_rope

THETAS = np.geomspace(1, 1e9, 28)  # to start fitting from
_USUAL_RATIOS = np.array([1e-3, 0.01, 0.03, 0.1, 0.3, 0.6, 1.6, 3, 10, 30, 100])


@explains(WrongPositions, "rope-theta", "host")
def in_the_tables(symptom: WrongPositions) -> Iterator[Explanation]:
    wanted = symptom.rope
    for rope in _with_and_without_scaling(wanted):
        residual = partial(_frequency_residual, symptom, rope)
        fitted = tidiest(fit_positive(residual, THETAS), residual)
        lacks_scaling = rope.rope_type != wanted.rope_type
        # Tables that are clipped to a calibrated range pull the fit a little off.
        for theta in dict.fromkeys((math.inf, fitted, significant(fitted, 2))):
            fit = symptom.fit_tables(symptom.tables_of(replace(rope, rope_theta=theta)), 2 if lacks_scaling else 1)
            if fit:
                break
        if fit is None or theta == wanted.rope_theta:
            continue
        message = f"The cos and sin tables use RoPE {_theta_in_words(theta)}, and the model's is "
        message += f"{wanted.rope_theta:.10g}."
        if lacks_scaling:
            message += f" They also lack its {wanted.scaling_in_words}."
        values = _values(theta, wanted) | {"lacks_scaling": lacks_scaling}
        yield Explanation(message, theta_fix(theta, wanted), fit.proof, values, also=fit.also)


def _theta_in_words(theta: float) -> str:
    return "theta infinity" if math.isinf(theta) else f"theta {theta:.7g}"


def _values(theta: float, wanted: Rope) -> dict[str, float | None]:
    """JSON has no infinity."""
    return {"theta": None if math.isinf(theta) else theta, "model_theta": wanted.rope_theta}


def theta_fix(theta: float, wanted: Rope) -> str:
    if math.isinf(theta):
        return (
            "Only the first pair turns, which usually means that theta overflowed: fp16 ends at 65504. Compute the "
            f"frequencies in float32, with theta {wanted.rope_theta:.10g}."
        )
    if abs(theta - 1) < policy.THETA_OF_ONE:
        return (
            "Every pair turns at the same rate, which usually means an integer division in the exponent: 2 * i / dim "
            f"is then 0. Divide as floats, with theta {wanted.rope_theta:.10g}."
        )
    return f"Set RoPE theta to {wanted.rope_theta:.10g}."


def _with_and_without_scaling(wanted: Rope) -> list[Rope]:
    """A host with the wrong base may lack the scaling too."""
    return [rope for rope in dict.fromkeys((wanted, Rope(wanted.rope_theta))) if rope.rope_type in ROPE_TYPES]


def _frequency_residual(symptom: WrongPositions, rope: Rope, theta: float) -> Array:
    return symptom.frequency_residual(replace(rope, rope_theta=theta))


@explains(WrongOutputs, "rope-theta", "graph")
def in_the_graph(symptom: WrongOutputs) -> Iterator[Explanation]:
    if symptom.found.graph.positions:
        yield from _behind_the_keys(symptom, "The graph computes RoPE with")


@explains(WrongOutputs, "rope-theta", "host")
def in_unseen_tables(symptom: WrongOutputs) -> Iterator[Explanation]:
    if symptom.hides_its_tables:
        yield from _behind_the_keys(symptom, "The keys were turned with RoPE")


def _behind_the_keys(symptom: WrongOutputs, subject: str) -> Iterator[Explanation]:
    reference, context = symptom.reference, symptom.found.graph.context
    wanted = symptom.rope
    if symptom.found.tap.kind == "value" or wanted.rope_type not in ROPE_TYPES:
        return

    for rope in _with_and_without_scaling(wanted):
        with_theta = partial(_with_theta, reference, rope, context)
        overflows = symptom.prove(with_theta(math.inf))
        fitted = Fitted(math.inf, overflows) if overflows else symptom.fit(with_theta, THETAS)
        if fitted and not np.isclose(fitted.value, wanted.rope_theta, rtol=policy.SAME_THETA):
            lacks = "" if rope == wanted else f" Its {wanted.scaling_in_words} is missing too."
            yield Explanation(
                f"{subject} {_theta_in_words(fitted.value)}, and the model's is {wanted.rope_theta:.10g}.{lacks}",
                theta_fix(fitted.value, wanted),
                fitted.proof,
                _values(fitted.value, wanted) | {"lacks_scaling": rope != wanted},
                patch=with_theta(fitted.value),
            )
            return


def _with_theta(reference: Reference, rope: Rope, context: int, theta: float) -> Patch:
    return with_rope(reference, replace(rope, rope_theta=theta), context)


@explains(UnseenHost, "rope-theta", "host")
def behind_the_logits(host: UnseenHost) -> Iterator[Explanation]:
    wanted = host.rope
    if host.shows("cos") or wanted.rope_type not in ROPE_TYPES:
        return

    def with_theta(theta: float) -> Explanation:
        rope = replace(wanted, rope_theta=theta)
        message = f"RoPE uses {_theta_in_words(theta)}, and the model's is {wanted.rope_theta:.10g}."
        return supposing_rope(host, rope, message, theta_fix(theta, wanted), _values(theta, wanted))

    yield from suppose_values(with_theta, [1, *(wanted.rope_theta * _USUAL_RATIOS)])
    yield with_theta(math.inf)
