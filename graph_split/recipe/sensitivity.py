"""How much KL a small error in each tensor costs: half its square times the Fisher information.

That comes from the gradient of the loss on tokens which the model draws itself. One shard is in memory at a time.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import onnx
import torch
from torch import Tensor

from context_bins.system.progress import track
from graph_split.recipe.model import FloatModel, Values

_FP16_VARIANCE = 2.0**-22 / 6  # of its relative rounding error


def _sums() -> dict[str, Tensor]:
    return defaultdict(lambda: torch.zeros((), dtype=torch.float64))


@dataclass(frozen=True, eq=False)
class Sensitivity:
    """Sums over the tokens. A matrix's information is taken as a product of its inputs' and its outputs'."""

    tokens: int
    slopes: dict[str, Tensor] = field(default_factory=_sums)  # by activation, of the squared gradient
    relative_slopes: dict[str, Tensor] = field(default_factory=_sums)  # the same, times the squared value
    inputs: dict[str, Tensor] = field(default_factory=_sums)  # by matrix: [inputs]
    outputs: dict[str, Tensor] = field(default_factory=_sums)  # [outputs]

    def of_noise(self, tensor: str, variance: float) -> float:
        return float(self.slopes[tensor]) * variance / (2 * self.tokens)

    def of_fp16(self, tensor: str) -> float:
        return float(self.relative_slopes[tensor]) * _FP16_VARIANCE / (2 * self.tokens)

    def of_an_error(self, matrix: str, error: Tensor) -> float:
        shares = self.inputs[matrix] / self.inputs[matrix].sum().clamp_min(1e-300)
        return float((shares.float() @ error.square()).double() @ self.outputs[matrix]) / (2 * self.tokens)


def measure_sensitivity(model: FloatModel, texts: Sequence[Sequence[int]]) -> Sensitivity:
    given, found = model.inputs(texts), Sensitivity(sum(map(len, texts)))
    for shard, after in zip(model.shards, model.shards[1:], strict=False):
        for values in given:
            values[_entry(model, after)] = _forward(model, shard, dict(values))[_entry(model, after)].detach()

    random, slopes = torch.Generator().manual_seed(0), [Values() for _ in texts]  # of the shard's result
    for shard in track(model.shards[::-1], "Weighing each tensor's errors"):
        entry = _entry(model, shard)
        for values, slope in zip(given, slopes, strict=True):
            leaf = {entry: values[entry].requires_grad_()} if entry in values else {}
            computed = _forward(model, shard, values | leaf)
            gradients = _backward(computed, slope or {"logits": _slope_of_the_loss(computed["logits"], random)})
            _add(found, model, shard, computed, gradients)
            slope.clear()
            slope[entry] = gradients[entry]
    return found


def _entry(model: FloatModel, shard: onnx.GraphProto) -> str:
    return next((value.name for value in shard.input if value.name in model.producers), model.lookup.output[0])


def _forward(model: FloatModel, shard: onnx.GraphProto, values: Values) -> Values:
    for node in shard.node:
        model.run(node, [values])
        if node.op_type == "Gather":
            values[node.output[0]].requires_grad_()
    return values


def _slope_of_the_loss(logits: Tensor, random: torch.Generator) -> Tensor:
    chances = logits.detach()[0].softmax(-1)
    drawn = (chances.cumsum(-1) < torch.rand(len(chances), 1, generator=random)).sum(-1)
    chances[torch.arange(len(chances)), drawn.clamp_max(chances.shape[1] - 1)] -= 1
    return chances[None]


def _backward(computed: Values, slope: Values) -> Values:
    [(result, gradient)], names = slope.items(), [name for name, tensor in computed.items() if tensor.requires_grad]
    gradients = torch.autograd.grad(computed[result], [computed[name] for name in names], gradient, allow_unused=True)
    return {name: each for name, each in zip(names, gradients, strict=True) if each is not None}


@torch.no_grad()
def _add(found: Sensitivity, model: FloatModel, shard: onnx.GraphProto, computed: Values, gradients: Values) -> None:
    for node in shard.node:
        for name in (name for name in node.output if name in gradients):
            found.slopes[name] += gradients[name].square().sum()
            found.relative_slopes[name] += (gradients[name] * computed[name]).square().sum()
        if model.is_product(node) and node.output[0] in gradients:
            tensor, matrix = node.input
            rows, slopes = (each.flatten(0, -2).square() for each in (computed[tensor], gradients[node.output[0]]))
            found.inputs[matrix] = found.inputs[matrix] + (slopes.sum(dim=1) @ rows).double()
            found.outputs[matrix] = found.outputs[matrix] + (rows.sum(dim=1) @ slopes).double()
