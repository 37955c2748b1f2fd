"""Attention scores scaled by another factor."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from parity.causes.explanation import Explanation, Mistake
from parity.causes.fitting import significant
from parity.causes.registry import explains
from parity.causes.symptoms.reproducible import Reproducible
from parity.causes.symptoms.scopes import Scope, scopes, suspect_modules, unless_weights_could
from parity.reference.model import Patch
from parity.reference.patches import is_attention

_STARTS = np.array([0.1, 0.4, 0.95, 2.5, 8])  # times the model's


@explains(Reproducible, "attention-scale", "graph")
def other_scale(symptom: Reproducible) -> Iterator[Explanation]:
    for scope in scopes(symptom, is_attention):
        attention: Any = next(iter(suspect_modules(symptom, scope.selects).values()))
        wanted = attention.scaling
        if fitted := symptom.fit(partial(_with_scale, scope), wanted * _STARTS):
            scale, patch = fitted.value, _with_scale(scope, fitted.value)
            explanation = Explanation(
                Mistake(
                    "The graph scales attention scores by {scale:g} {where}, and the model by {wanted:.4g}.",
                    {"scale": significant(scale, 4), "wanted": wanted},
                ),
                f"Multiply the scores by {wanted:.6g}, once.",
                unless_weights_could(symptom, scope, patch, fitted.proof),
                {"scale": scale, "model_scale": wanted},
                patch=patch,
            )
            yield scope.placed(explanation)


def _with_scale(scope: Scope, scale: float) -> Patch:
    return scope.patch(lambda module, _: setattr(module, "scaling", scale))
