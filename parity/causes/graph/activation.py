"""Another activation function in the MLP."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

import numpy as np
from torch import nn
from transformers.activations import ACT2FN

from parity.causes.explanation import Explanation, Mistake
from parity.causes.registry import explains
from parity.causes.symptoms.reproducible import Reproducible
from parity.causes.symptoms.scopes import scopes, unless_weights_could

_SMOOTH = ("silu", "gelu", "gelu_pytorch_tanh", "quick_gelu", "mish", "hardswish")
_OTHERS = ("relu", "relu2", "leaky_relu", "relu6", "sigmoid", "tanh", "linear")
_CONFIG_KEYS = ("hidden_activation", "hidden_act")


@explains(Reproducible, "activation", "graph")
def other_function(symptom: Reproducible) -> Iterator[Explanation]:
    config = symptom.reference.config
    wanted = next(filter(None, (getattr(config, key, None) for key in _CONFIG_KEYS)), "another")
    for scope in scopes(symptom, lambda path, _: symptom.reference.has_role(path, "activation")):
        patches = {name: scope.patch(partial(_use, name)) for name in (*_SMOOTH, *_OTHERS)}
        proofs = {name: proof for name in patches if (proof := symptom.prove(patches[name]))}
        if not proofs:
            continue
        nearest = min(proofs, key=lambda name: float(np.linalg.norm(symptom.residual(patches[name]))))
        explanation = Explanation(
            Mistake(
                "The graph's MLP uses {used} {where}, and the model's uses {wanted}.",
                {"used": nearest, "wanted": wanted},
            ),
            f"Export with {wanted}, as config.json says.",
            unless_weights_could(symptom, scope, patches[nearest], proofs[nearest]),
            {"activation": nearest, "model_activation": wanted},
            patch=patches[nearest],
        )
        yield scope.placed(explanation)


def _use(name: str, module: nn.Module, _: ExitStack) -> None:
    module.register_forward_hook(lambda _, inputs, __: ACT2FN[name](inputs[0]))
