"""Attention scores scaled by another factor."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from parity.causes.registry import Explanation, explains
from parity.causes.symptoms.outputs import Scope, WrongOutputs, is_attention
from parity.reference.model import Tweak


@explains(WrongOutputs, "attention-scale", "graph")
def other_scale(symptom: WrongOutputs) -> Iterator[Explanation]:
    def with_scale(scope: Scope, scale: float) -> Tweak:
        return scope.tweak(is_attention, lambda module, _: setattr(module, "scaling", scale))

    for scope in symptom.scopes(is_attention):
        attention: Any = next(iter(symptom.modules(is_attention).values()))
        wanted = attention.scaling
        fitted = symptom.fit(partial(with_scale, scope), wanted * np.array([0.1, 0.4, 0.95, 2.5, 8]))
        if fitted:
            scale, proof = fitted
            yield Explanation(
                f"The graph scales attention scores by {scale:.4g} {scope.words}, and the model by {wanted:.4g}.",
                f"Multiply the scores by {wanted:.6g}, once.",
                proof,
                {"scale": scale, "model_scale": wanted},
                symptom.is_certain(scope),
                module=scope.module,
                tweak=with_scale(scope, scale),
            )
