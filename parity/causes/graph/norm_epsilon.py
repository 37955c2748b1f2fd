"""A norm with another epsilon."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from torch import nn

from parity.causes.registry import Explanation, explains
from parity.causes.symptoms.outputs import Scope, WrongOutputs, epsilon_name, is_norm
from parity.reference.model import Tweak


@explains(WrongOutputs, "norm-epsilon", "graph")
def other_epsilon(symptom: WrongOutputs) -> Iterator[Explanation]:
    norm: nn.Module = symptom.reference.skeleton(symptom.reference.final_norm)
    wanted = getattr(norm, name := epsilon_name(norm))

    def with_epsilon(scope: Scope, epsilon: float) -> Tweak:
        return scope.tweak(is_norm, lambda module, _: setattr(module, name, epsilon))

    for scope in symptom.scopes(is_norm):
        fitted = symptom.fit(partial(with_epsilon, scope), wanted * np.array([1e-3, 0.3, 3, 30, 1e3, 3e4]))
        if fitted:
            epsilon, proof = fitted
            yield Explanation(
                f"The graph's norm uses epsilon {epsilon:.3g} {scope.words}, and the model's is {wanted:g}.",
                f"Export with epsilon {wanted:g}, from config.json.",
                proof,
                {"epsilon": epsilon, "model_epsilon": wanted},
                symptom.is_certain(scope),
                module=scope.module,
                tweak=with_epsilon(scope, epsilon),
            )
