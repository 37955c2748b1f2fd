"""Giving the reference the weights that a quantized graph computes with, so that their rounding is no error."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from torch import nn

from context_bins.contract import Graph, Source
from context_bins.onnx_files import keep_only, load_model
from context_bins.tensors import Array
from context_bins.topology import downstream
from parity.graph_weights import by_output, distance
from parity.noise import round_weights
from parity.reference import Reference
from qnn_runner.backends.ort import cpu_session

# Better recipes than rounding to nearest move weights further, in order to move outputs less.
_RECIPE_ALLOWANCE = 2.0
_SKETCH_ROWS = 4


class GraphsOwnWeights:
    """A tweak. A weight that is further from the checkpoint's than quantizing explains is left out, and so shows
    as a fault."""

    def __init__(self, reference: Reference, graph: Graph, source: Source) -> None:
        self.weights: dict[str, Array] = {}
        matrices, others = _constants(graph, source)
        for name, is_linear in _parameters(reference, graph):
            right = reference.weight(name)
            held = _stacked(right, matrices) if is_linear else _nearest(right, others)
            if held is not None and distance(held, right) <= _RECIPE_ALLOWANCE * _rounding_error(
                right, held, is_linear
            ):
                self.weights[name] = np.ascontiguousarray(held)

    def __call__(self, name: str, stage: nn.Module, _: ExitStack) -> None:
        for path, module in stage.named_modules(prefix=name):
            for parameter in ("weight", "bias"):
                if (held := self.weights.get(f"{path}.{parameter}")) is not None:
                    setattr(module, parameter, nn.Parameter(torch.from_numpy(held), requires_grad=False))


class RoundedWeights:
    """A tweak: every matrix rounded to nearest, and the head to no fewer than 8 bits."""

    def __init__(self, reference: Reference, bits: int) -> None:
        self._head, self._bits = reference.head, bits

    def __call__(self, name: str, stage: nn.Module, _: ExitStack) -> None:
        for module in stage.modules():
            if isinstance(module, nn.Linear):
                bits = max(self._bits, 8) if name == self._head else self._bits
                module.weight = nn.Parameter(round_weights(module.weight, bits), requires_grad=False)


def _parameters(reference: Reference, graph: Graph) -> Iterator[tuple[str, bool]]:
    stages = [*[reference.embedding] * graph.embeds, *(reference.layers[layer] for layer in graph.layers)]
    for stage in (*stages, *[reference.final_norm, reference.head] * graph.predicts):
        for path, module in reference.skeleton(stage).named_modules(prefix=stage):
            for name, parameter in module.named_parameters(recurse=False):
                yield f"{path}.{name}", isinstance(module, nn.Linear) and parameter.ndim == 2


def _constants(graph: Graph, source: Source) -> tuple[list[Array], list[Array]]:
    """The dequantized matrices, as [outputs, inputs], and the other dequantized constants."""
    onnx_graph, inputs = load_model(source).graph, [spec.name for spec in graph.inputs]
    varying = {*inputs, *downstream(onnx_graph, inputs)}
    products = {node.input[1]: node for node in onnx_graph.node if node.op_type in ("MatMul", "Gemm", "Conv")}
    names = [
        node.output[0]
        for node in onnx_graph.node
        if node.op_type == "DequantizeLinear" and node.input[0] not in varying
    ]
    results = cpu_session(source.edited(partial(keep_only, (), names)), as_written=True).run(names, {}) if names else []
    values = dict(zip(names, results, strict=True))
    matrices = [by_output(products[name], value) for name, value in values.items() if name in products]
    return matrices, [value for name, value in values.items() if name not in products]


def _stacked(right: Array, matrices: list[Array]) -> Array | None:
    """The graph's matrices that, one below the other, come nearest: an exporter may cut a matrix by head."""
    parts: list[Array] = []
    while (start := sum(map(len, parts))) < len(right):
        fitting = [
            each
            for each in matrices
            if each.shape[1] == right.shape[1] and _SKETCH_ROWS <= len(each) <= len(right) - start
        ]
        if not fitting:
            return None
        sketch = right[start : start + _SKETCH_ROWS]
        parts.append(min(fitting, key=lambda each: distance(each[:_SKETCH_ROWS], sketch)))
    return np.concatenate(parts)


def _nearest(right: Array, others: list[Array]) -> Array | None:
    fitting = (each.reshape(right.shape) for each in others if each.size == right.size)
    return min(fitting, key=lambda each: distance(each, right), default=None)


def _rounding_error(right: Array, held: Array, by_channel: bool) -> float:
    """What rounding to nearest costs at the number of levels that the graph's weight has."""
    if not by_channel:
        return float(np.ptp(right) / 255 / np.sqrt(np.mean(right**2) + 1e-30))
    sample = slice(None, None, max(len(right) // 16, 1))
    steps = np.array([_step(row) for row in held[sample]])
    return float(np.sqrt(np.mean(steps**2) / 12 / (np.mean(right[sample] ** 2) + 1e-30)))


def _step(row: Array) -> float:
    """The distance between a row's levels. With a scale for each block, the widest is at most a 4-bit one's."""
    levels = np.unique(row)
    if len(levels) < 2:
        return 0.0
    multiples = levels / np.diff(levels).min()
    on_one_grid = np.abs(multiples - multiples.round()).max() < 0.1 and np.abs(multiples).max() < 1 << 16
    return float(np.diff(levels).min() if on_one_grid else np.abs(levels).max() / 7)
