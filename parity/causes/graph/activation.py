"""Another activation function in the MLP."""

from collections.abc import Iterator
from contextlib import ExitStack

from torch import nn
from transformers.activations import ACT2FN

from parity.causes.registry import Explanation, explains
from parity.causes.symptoms.outputs import WrongOutputs

_KNOWN = (
    "silu",
    "gelu",
    "gelu_pytorch_tanh",
    "quick_gelu",
    "relu",
    "relu2",
    "leaky_relu",
    "sigmoid",
    "tanh",
    "linear",
    "mish",
    "hardswish",
    "relu6",
)


def _is_activation(path: str, _: nn.Module) -> bool:
    return ".mlp.act" in path


@explains(WrongOutputs, "activation", "graph")
def other_function(symptom: WrongOutputs) -> Iterator[Explanation]:
    wanted = symptom.reference.config.hidden_act
    for scope in symptom.scopes(_is_activation):
        proven = []
        for name in _KNOWN:

            def change(module: nn.Module, _: ExitStack, name: str = name) -> None:
                module.register_forward_hook(lambda _, inputs, __: ACT2FN[name](inputs[0]))

            if proof := symptom.prove(tweak := scope.tweak(_is_activation, change)):
                proven.append((float((symptom.residual(tweak) ** 2).sum()), name, proof, tweak))
        for _, name, proof, tweak in sorted(proven, key=lambda each: each[0])[:1]:
            yield Explanation(
                f"The graph's MLP uses {name} {scope.words}, and the model's uses {wanted}.",
                f"Export with {wanted}, which is hidden_act in config.json.",
                proof,
                {"activation": name},
                module=scope.module,
                tweak=tweak,
            )
