"""A field of the model's config, such as a multiplier, a cap or a window, that the graph has another value for."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from parity import policy
from parity.causes.explanation import Explanation, Mistake
from parity.causes.fitting import significant
from parity.causes.proof import Proof
from parity.causes.registry import explains
from parity.causes.symptoms.reproducible import Reproducible
from parity.measure import distance, is_nearer
from parity.reference.config_fields import Field, Variant, fields_that_matter, usual_variants, variant_of
from parity.reference.model import Patch, Reference, glue_gains
from parity.reference.patches import changing, epsilon_name, multiply_result

_STARTS = np.array([0.1, 0.5, 2, 10])  # times the model's


@dataclass(frozen=True)
class _Proven:
    variant: Variant
    proof: Proof


@explains(Reproducible, "config-field", "graph")
def other_value(symptom: Reproducible) -> Iterator[Explanation]:
    reference = symptom.reference
    for field in fields_that_matter(reference):
        probe = None if field.probe is None else variant_of(reference, field.name, field.probe)
        if probe and _has_a_cause_of_its_own(reference, probe):
            continue
        best = _nearest(symptom, [*_of_the_usual(symptom, field), *(_fitted(symptom, field) if probe else ())])
        if best and not _has_a_cause_of_its_own(reference, best.variant):
            yield _explanation(symptom, field, best)


def _of_the_usual(symptom: Reproducible, field: Field) -> Iterator[_Proven]:
    for variant in usual_variants(symptom.reference, field):
        if proof := symptom.prove(variant):
            yield _Proven(variant, proof)


def _fitted(symptom: Reproducible, field: Field) -> Iterator[_Proven]:
    with_value = partial(variant_of, symptom.reference, field.name)
    fitted = symptom.fit(lambda value: with_value(value) or _as_it_is, field.value * _STARTS)
    if fitted and (variant := with_value(fitted.value)):
        yield _Proven(variant, fitted.proof)


def _as_it_is(*_: object) -> None:
    """The patch for a value that the model refuses."""


def _nearest(symptom: Reproducible, proven: list[_Proven]) -> _Proven | None:
    """The first, unless a later one is shown to be nearer: a cap that is left out is not told as a huge one."""
    if len(proven) < 2:
        return next(iter(proven), None)
    errors, best = [np.abs(symptom.residual(each.variant, throughout=True)) for each in proven], 0
    for later in range(1, len(proven)):
        if is_nearer(errors[later], errors[best]):
            best = later
    return proven[best]


def _has_a_cause_of_its_own(reference: Reference, variant: Variant) -> bool:
    """All that it changes is attention's scale, an epsilon, or what `output-scale` knows of."""
    named = [
        attribute in ("scaling", epsilon_name(reference.skeleton(module))) or module == reference.embedding
        for module, attributes in variant.attributes.items()
        for attribute in attributes
    ]
    for stage, glue in variant.glue.items():
        gains = glue_gains(glue, reference.width_after(stage))
        is_left_out = bool((gains == 1).all())
        ratios = gains / reference.glue_gains(stage)
        named.append(is_left_out or torch.allclose(ratios, ratios.mean()))
    return bool(named) and all(named) and not variant.windows


def _explanation(symptom: Reproducible, field: Field, proven: _Proven) -> Explanation:
    variant, reference = proven.variant, symptom.reference
    values = {"field": field.name, "value": variant.value, "model_value": field.value}
    if field.probe is not None and variant.value and not variant.glue:
        factor = variant.value / field.value
        if _is_the_same(symptom, variant, _with_blocks_multiplied(reference, factor)):
            values["block_factor"] = factor
    facts = {"field": field.name, "used": _in_words(variant.value), "wanted": _in_words(field.value)}
    return Explanation(
        Mistake("The graph computes with {field} {used}, and the model's config has {wanted}.", facts),
        f"Export from the model's own config.json, with code that applies its {field.name}.",
        proven.proof,
        values,
        preferred=variant.value in field.usual_values,
        layers=() if variant.glue else symptom.suspects.all_layers,
        module=next(iter(variant.glue), None),
        patch=variant,
    )


def _with_blocks_multiplied(reference: Reference, factor: float) -> Patch:
    """What each attention and MLP adds to the residual stream."""
    return changing(lambda path, _: reference.has_role(path, "writer"), partial(multiply_result, factor))


def _is_the_same(symptom: Reproducible, patch: Patch, other: Patch) -> bool:
    """Whether both change PyTorch's results alike."""
    one, another, unchanged = (symptom.residual(each, throughout=True) for each in (patch, other, _as_it_is))
    return distance(another - unchanged, one - unchanged) <= policy.EXACT_MAP


def _in_words(value: Any) -> str:
    """As config.json has it."""
    if isinstance(value, list) and len(value) > 1 and all(each == value[0] for each in value):
        return f"{json.dumps(value[0])} throughout"
    return f"{significant(value, 4):g}" if isinstance(value, float) else json.dumps(value)
