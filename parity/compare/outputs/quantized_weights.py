"""Giving the reference the weights that a quantized graph computes with, so that their rounding is no error."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import nn

from context_bins.contract.graphs import Graph, Source
from context_bins.contract.tensors import Array
from context_bins.graph_files.onnx_files import constants, keep_only, load_model, tensor_value
from context_bins.graph_files.topology import downstream
from parity.locate.graph_weights import by_output, distance
from parity.reference.model import Reference
from parity.reference.noise import round_weights
from qnn_runner.backends.ort import cpu_session

# Better recipes than rounding to nearest move weights further, in order to move outputs less.
_RECIPE_ALLOWANCE = 2.0
_SKETCH_ROWS = 4


@dataclass(frozen=True)
class _Held:
    values: Array
    step: float  # the root mean square of its scales


class GraphsOwnWeights:
    """A tweak. A weight that is further from the checkpoint's than quantizing explains is left out, and so shows
    as a fault."""

    def __init__(self, reference: Reference, graph: Graph, source: Source) -> None:
        self.weights: dict[str, Array] = {}
        self.matrices_left_out = 0.0  # as a share
        matrices, others = _constants(graph, source)
        parameters = dict(_parameters(reference, graph))
        for name, is_linear in parameters.items():
            right = reference.weight(name)
            held = _stacked(right, matrices) if is_linear else _nearest(right, others)
            if held and np.sqrt(np.mean((held.values - right) ** 2)) <= _RECIPE_ALLOWANCE * held.step / np.sqrt(12):
                self.weights[name] = np.ascontiguousarray(held.values)
            elif is_linear:
                self.matrices_left_out += 1 / sum(parameters.values())

    def __call__(self, name: str, stage: nn.Module, _: ExitStack) -> None:
        for path, module in stage.named_modules(prefix=name):
            for parameter in ("weight", "bias"):
                if (held := self.weights.get(f"{path}.{parameter}")) is not None:
                    setattr(module, parameter, nn.Parameter(torch.from_numpy(held), requires_grad=False))


@dataclass(frozen=True)
class RoundedWeights:
    """A tweak: every matrix rounded to nearest, and the head to no fewer than 8 bits."""

    reference: Reference
    bits: int
    slack: float = 0.5

    def __call__(self, name: str, stage: nn.Module, _: ExitStack) -> None:
        for module in (module for module in stage.modules() if isinstance(module, nn.Linear)):
            module.weight = nn.Parameter(self.rounded(name, module.weight), requires_grad=False)

    def rounded(self, module: str, weight: torch.Tensor) -> torch.Tensor:
        return round_weights(weight, max(self.bits, 8) if module == self.reference.head else self.bits, self.slack)


def _parameters(reference: Reference, graph: Graph) -> Iterator[tuple[str, bool]]:
    stages = [*[reference.embedding] * graph.embeds, *(reference.layers[layer] for layer in graph.layers)]
    for stage in (*stages, *[reference.final_norm, reference.head] * graph.predicts):
        for path, module in reference.skeleton(stage).named_modules(prefix=stage):
            for name, parameter in module.named_parameters(recurse=False):
                yield f"{path}.{name}", isinstance(module, nn.Linear) and parameter.ndim == 2


def _constants(graph: Graph, source: Source) -> tuple[list[_Held], list[_Held]]:
    """The dequantized matrices, as [outputs, inputs], and the other dequantized constants."""
    onnx_graph, inputs = load_model(source).graph, [spec.name for spec in graph.inputs]
    varying, known = {*inputs, *downstream(onnx_graph, inputs)}, constants(onnx_graph)
    products = {node.input[1]: node for node in onnx_graph.node if node.op_type in ("MatMul", "Gemm", "Conv")}
    nodes = [node for node in onnx_graph.node if node.op_type == "DequantizeLinear" and node.input[0] not in varying]
    scales = {
        node.output[0]: tensor_value(known[node.input[1]], source.path.parent)
        for node in nodes
        if node.input[1] in known
    }
    results = (
        cpu_session(source.edited(partial(keep_only, (), [*scales])), as_written=True).run([*scales], {})
        if scales
        else []
    )
    matrices, others = [], []
    for (name, scale), values in zip(scales.items(), results, strict=True):
        step = float(np.sqrt(np.mean(scale.astype(np.float64) ** 2)))
        if name in products:
            matrices.append(_Held(by_output(products[name], values), step))
        else:
            others.append(_Held(values, 1.5 * step))  # a few values may all round badly
    return matrices, others


def _stacked(right: Array, matrices: list[_Held]) -> _Held | None:
    """The graph's matrices that, one below the other, come nearest: an exporter may cut a matrix by head."""
    parts: list[_Held] = []
    while (start := sum(len(part.values) for part in parts)) < len(right):
        rows = range(_SKETCH_ROWS, len(right) - start + 1)
        if not (
            fitting := [
                each for each in matrices if each.values.shape[1] == right.shape[1] and len(each.values) in rows
            ]
        ):
            return None
        parts.append(
            min(fitting, key=lambda each: distance(each.values[:_SKETCH_ROWS], right[start : start + _SKETCH_ROWS]))
        )
    return _Held(np.concatenate([part.values for part in parts]), max(part.step for part in parts))


def _nearest(right: Array, others: list[_Held]) -> _Held | None:
    fitting = (_Held(each.values.reshape(right.shape), each.step) for each in others if each.values.size == right.size)
    return min(fitting, key=lambda each: distance(each.values, right), default=None)
