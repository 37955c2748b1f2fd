"""Edits to quantized (QDQ) graphs."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from context_bins.graph_files.integer_weights import with_float_products
from context_bins.graph_files.nodes import new_node
from context_bins.graph_files.onnx_files import constants, tensor_value
from context_bins.graph_files.packed_weights import unpack_products
from context_bins.graph_files.topology import downstream, producers, rename, upstream

QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"


@dataclass(frozen=True)
class Quantizer:
    """A QuantizeLinear node on an activation."""

    tensor: str  # the float tensor that goes in
    codes: str
    scale: float
    low: float
    high: float
    bits: int


def quantizers(model: onnx.ModelProto, folder: Path) -> Iterator[Quantizer]:
    known = constants(model.graph)
    for node in model.graph.node:
        if node.op_type == QUANTIZE and node.input[0] not in known and all(name in known for name in node.input[1:]):
            scale, *zeros = (tensor_value(known[name], folder).ravel() for name in node.input[1:])
            zero = zeros[0] if zeros else np.zeros(1, np.uint8)
            if scale.size == 1 and zero.dtype.kind in "iu":
                limits = np.iinfo(zero.dtype)
                low, high = ((end - int(zero[0])) * float(scale[0]) for end in (limits.min, limits.max))
                yield Quantizer(node.input[0], node.output[0], float(scale[0]), low, high, limits.bits)


def make_edges_native(model: onnx.ModelProto) -> None:
    """Let the graph take and give the codes themselves, as a binary compiled with --quantize_io does."""
    graph, known = model.graph, constants(model.graph)
    for value in graph.input:
        readers = [node for node in graph.node if value.name in node.input and node.op_type != "Shape"]
        if len(readers) == 1 and readers[0].op_type == QUANTIZE:
            value.type.tensor_type.elem_type = known[readers[0].input[2]].data_type
            graph.node.remove(readers[0])
            rename(graph.node, {readers[0].output[0]: value.name})
    made_by = producers(graph)
    for value in graph.output:
        if (node := made_by[value.name]).op_type == DEQUANTIZE:
            value.type.tensor_type.elem_type = known[node.input[2]].data_type
            rename(graph.node, {value.name: f"{value.name}/real", node.input[0]: value.name})
    prune(model)


def with_float_activations(model: onnx.ModelProto, clipped: Collection[Quantizer] = ()) -> None:
    """Keep the quantized weights and edges, and compute all between in float. `clipped` keep their limits."""
    unpack_products(model)
    with_float_products(model, constants(model.graph))
    graph, made_by, limits = model.graph, producers(model.graph), {each.codes: each for each in clipped}
    varying = {*(value.name for value in graph.input), *downstream(graph, [value.name for value in graph.input])}
    for node in graph.node:
        before = made_by.get(node.input[0]) if node.op_type == DEQUANTIZE else None
        if before and before.op_type == QUANTIZE and before.input[0] in varying:
            ends = _limit_constants(graph, limits[node.input[0]]) if node.input[0] in limits else []
            node.CopyFrom(new_node("Clip" if ends else "Identity", [before.input[0], *ends], node.output, node.name))
    prune(model)


def _limit_constants(graph: onnx.GraphProto, quantizer: Quantizer) -> list[str]:
    ends: Mapping[str, float] = {f"{quantizer.codes}/low": quantizer.low, f"{quantizer.codes}/high": quantizer.high}
    for name in ends.keys() - {tensor.name for tensor in graph.initializer}:
        graph.initializer.append(helper.make_tensor(name, onnx.TensorProto.FLOAT, [], [ends[name]]))
    return list(ends)


def prune(model: onnx.ModelProto) -> None:
    """Drop the nodes that no output needs, and recorded types, which may be out of date."""
    graph = model.graph
    nodes = [
        onnx.NodeProto.FromString(node.SerializeToString()) for node in upstream(graph, [v.name for v in graph.output])
    ]
    del graph.node[:], graph.value_info[:]
    graph.node.extend(nodes)
