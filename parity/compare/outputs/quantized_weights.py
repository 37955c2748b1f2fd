"""Giving the reference the weights that a quantized graph computes with, so that their rounding is no error."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np
import onnx
import torch
from torch import nn

from context_bins.contract.graphs import Graph, Source
from context_bins.contract.tensors import Array
from context_bins.graph_files.onnx_files import constants, load_model, tensor_value
from context_bins.graph_files.packed_weights import unpack_products
from context_bins.graph_files.topology import downstream
from parity import policy
from parity.basis.constants import constant_values
from parity.compare.outputs.joined_matrices import parts_of, possible_joins
from parity.measure import distance
from parity.reference.model import Reference
from parity.reference.noise import round_weights
from parity.reference.patches import adds_one, set_parameter, with_weights

PRODUCTS = ("MatMul", "Gemm", "Conv")

_SKETCH_ROWS = 4  # enough to tell one matrix from another


@dataclass(frozen=True, eq=False)
class GraphsOwnWeights:
    """A patch. A weight that is further from the checkpoint's than quantizing explains is left out, and so shows
    as a fault."""

    weights: Mapping[str, Array]
    is_another_recipe: bool = False  # too many are left out for faults: scales have been moved between them

    def __call__(self, name: str, stage: nn.Module, stack: ExitStack) -> None:
        with_weights(self.weights)(name, stage, stack)


@dataclass(frozen=True, eq=False)
class RoundedWeights:
    """A patch: every matrix rounded to nearest, and the head to no fewer than 8 bits."""

    reference: Reference
    bits: int
    slack: float = 0.5
    _kept: dict[str, torch.Tensor] = field(default_factory=dict, repr=False)

    def __call__(self, name: str, stage: nn.Module, _: ExitStack) -> None:
        """It must be the first patch: what it has rounded once is used again, if the model fits in memory."""
        for path, module in stage.named_modules(prefix=name):
            if isinstance(module, nn.Linear):
                weight = self._kept[path] if path in self._kept else self.rounded(name, module.weight)
                set_parameter(module, "weight", weight)
                if self.reference.fits_in_memory:
                    self._kept[path] = weight

    def rounded(self, module: str, weight: torch.Tensor) -> torch.Tensor:
        return round_weights(weight, max(self.bits, 8) if module == self.reference.head else self.bits, self.slack)


@dataclass(frozen=True)
class _Held:
    values: Array
    step: float  # the root mean square of its scales

    def is_rounded_from(self, right: Array) -> bool:
        rounding_error = self.step / np.sqrt(12)
        return bool(np.sqrt(np.mean((self.values - right) ** 2)) <= policy.RECIPE_ALLOWANCE * rounding_error)


def own_weights(reference: Reference, graph: Graph, source: Source) -> GraphsOwnWeights:
    matrices, others = _constants(graph, source.edited(unpack_products))
    joins = possible_joins(reference, graph)
    matrices = [_Held(part, held.step) for held in matrices for part in parts_of(held.values, joins)]
    parameters = dict(parameters_of(reference, graph))
    weights = {}
    for name, is_matrix in parameters.items():
        right = reference.weight(name)
        module, _, parameter = name.rpartition(".")
        one = np.float32(adds_one(reference.skeleton(module), parameter))
        held = _stacked(right, matrices) if is_matrix else _nearest(right + one, others)
        if held and held.is_rounded_from(right + one):
            weights[name] = np.ascontiguousarray(held.values - one)
    left_out = [name for name in parameters if name not in weights]
    # No recipe touches the embedding, but for a rotation. If that differs too, so does the checkpoint.
    is_another_checkpoint = f"{reference.embedding}.weight" in left_out and bool(others)
    many = max(policy.LEFT_OUT_BY_A_RECIPE, len(graph.layers))
    moved = [name for name in left_out if parameters[name] or not _is_held_in_float(reference.weight(name), source)]
    return GraphsOwnWeights(weights, len(moved) >= many and not is_another_checkpoint)


def _is_held_in_float(right: Array, source: Source) -> bool:
    """A quantizer may leave gains and biases as they are."""
    tensors = [tensor for tensor in constants(load_model(source).graph).values() if np.prod(tensor.dims) == right.size]
    held = (tensor_value(tensor, source.path.parent).reshape(right.shape) for tensor in tensors)
    return any(distance(values, right) < policy.EXACT_MAP for values in held if values.dtype.kind == "f")


def by_output(node: onnx.NodeProto, weight: Array) -> Array:
    """The weight of a product, as [outputs, inputs]."""
    stored_so = node.op_type == "Conv" or any(each.name == "transB" and each.i for each in node.attribute)
    return weight.reshape(len(weight), -1) if stored_so else weight.reshape(weight.shape[-2:]).T


def parameters_of(reference: Reference, graph: Graph) -> Iterator[tuple[str, bool]]:
    """Each one's name, and whether it is a linear module's matrix."""
    for stage in reference.stages_of(graph):
        for path, module in reference.skeleton(stage).named_modules(prefix=stage):
            for name, parameter in module.named_parameters(recurse=False):
                yield f"{path}.{name}", isinstance(module, nn.Linear) and parameter.ndim == 2


def _constants(graph: Graph, source: Source) -> tuple[list[_Held], list[_Held]]:
    """The dequantized matrices, as [outputs, inputs], and the other dequantized constants."""
    onnx_graph, inputs = load_model(source).graph, [spec.name for spec in graph.inputs]
    varying, known = {*inputs, *downstream(onnx_graph, inputs)}, constants(onnx_graph)
    products = {node.input[1]: node for node in onnx_graph.node if node.op_type in PRODUCTS}
    scales = {}
    for node in onnx_graph.node:
        if node.op_type == "DequantizeLinear" and node.input[0] not in varying and node.input[1] in known:
            scales[node.output[0]] = tensor_value(known[node.input[1]], source.path.parent)
    matrices, others = [], []
    for name, values in constant_values(source, list(scales)).items():
        step = float(np.sqrt(np.mean(scales[name].astype(np.float64) ** 2)))
        if name in products:
            matrices.append(_Held(by_output(products[name], values), step))
        else:
            others.append(_Held(values, policy.SMALL_CONSTANT_ALLOWANCE * step))
    return matrices, others


def _stacked(right: Array, matrices: list[_Held]) -> _Held | None:
    """The graph's matrices that, one below the other, come nearest: an exporter may cut a matrix by head."""
    of_that_width = [held for held in matrices if held.values.shape[1] == right.shape[1]]
    parts: list[_Held] = []
    start = 0
    while start < len(right):
        fitting = [held for held in of_that_width if _SKETCH_ROWS <= len(held.values) <= len(right) - start]
        if not fitting:
            return None
        sketch = right[start : start + _SKETCH_ROWS]
        parts.append(min(fitting, key=lambda held: distance(held.values[:_SKETCH_ROWS], sketch)))
        start += len(parts[-1].values)
    return _Held(np.concatenate([part.values for part in parts]), max(part.step for part in parts))


def _nearest(right: Array, others: list[_Held]) -> _Held | None:
    """An embedding table may have further rows after the vocabulary."""
    tables = [held for held in others if right.ndim == 2 and held.values.shape[1:] == right.shape[1:]]
    cut = [_Held(held.values[: len(right)], held.step) for held in tables]
    alike = [held for held in (*others, *cut) if held.values.size == right.size]
    fitting = [_Held(held.values.reshape(right.shape), held.step) for held in alike]
    return min(fitting, key=lambda held: distance(held.values, right), default=None)
