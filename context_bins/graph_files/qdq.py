"""Edits to quantized (QDQ) graphs."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from context_bins.graph_files.integer_weights import with_float_products
from context_bins.graph_files.nodes import attributes_of, new_node
from context_bins.graph_files.onnx_files import constants, tensor_value
from context_bins.graph_files.packed_weights import unpack_products
from context_bins.graph_files.topology import downstream, producers, rename, upstream

QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"
PRODUCTS = ("MatMul", "Gemm", "Conv")
# Their results have their input's encoding.
MOVES = ("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice", "Split", "Identity", "Expand", "Flatten")
_FP16_LIMIT = 65504.0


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


def leave_in_float(model: onnx.ModelProto, tensors: Collection[str]) -> None:
    """Take the quantizers off these activations, which may be edges. HTP runs the nodes beside them in fp16."""
    graph = model.graph
    if not (dropped := _needless_codes(graph, tensors)):
        return
    edges, sources = {value.name: value for value in (*graph.input, *graph.output)}, dict[str, str]()
    for name in dropped & edges.keys():
        edges[name].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    for node in graph.node:
        if _codes_of(node) in dropped:
            sources[node.output[0]] = sources.get(node.input[0], node.input[0])
    as_outputs = {sources[name]: name for name in sources.keys() & edges.keys()}
    for index in [index for index, node in enumerate(graph.node) if _codes_of(node) in dropped][::-1]:
        del graph.node[index]
    rename(graph.node, sources)
    rename(graph.node, as_outputs)
    del graph.value_info[:]
    _part_norms_from_blocks(graph)


def _part_norms_from_blocks(graph: onnx.GraphProto) -> None:
    """HTP's compiler fails on an fp16 norm right before a matrix in blocks. A clip at fp16's own limits parts them."""
    made_by, limits = producers(graph), {"fp16/low": -_FP16_LIMIT, "fp16/high": _FP16_LIMIT}
    in_blocks = {node.output[0] for node in graph.node if attributes_of(node).get("block_size")}
    read = [node.input[0] for node in graph.node if node.op_type in PRODUCTS and node.input[1] in in_blocks]
    for name in read:
        while name in made_by and made_by[name].op_type in (QUANTIZE, DEQUANTIZE):
            name = made_by[name].input[0]
        norm = made_by.get(name)
        if norm is None or norm.op_type != "RMSNormalization" or norm.output[0] != name:
            continue
        if norm.input[0] not in made_by or made_by[norm.input[0]].op_type != DEQUANTIZE:
            norm.output[0] = f"{name}/unclipped"
            clip = new_node("Clip", [norm.output[0], *limits], [name], f"{name}/Clip")
            graph.node.insert(list(graph.node).index(norm) + 1, clip)
            missing = sorted(limits.keys() - constants(graph).keys())
            graph.initializer.extend(
                helper.make_tensor(key, onnx.TensorProto.FLOAT, [], [limits[key]]) for key in missing
            )


def beside_matrices(graph: onnx.GraphProto) -> set[str]:
    """The activations that a product with weights reads or writes. With an integer matrix, HTP needs them as codes."""
    inputs, made_by = [value.name for value in graph.input], producers(graph)
    varying, found = {*inputs, *downstream(graph, inputs)}, set[str]()
    for node in (node for node in graph.node if node.op_type in PRODUCTS and node.input[1] not in varying):
        found.update(node.output, [name := node.input[0]])
        while name in made_by and made_by[name].op_type in (QUANTIZE, DEQUANTIZE, *MOVES):
            found.add(name := made_by[name].input[0])
    return found


def _codes_of(node: onnx.NodeProto) -> str | None:
    return {QUANTIZE: node.output[0], DEQUANTIZE: node.input[0]}.get(node.op_type) if node.input else None


def _needless_codes(graph: onnx.GraphProto, tensors: Collection[str]) -> set[str]:
    """Theirs, those that they are only moved to, and those that would then stand between two float nodes."""
    known, edges = constants(graph), {value.name for value in (*graph.input, *graph.output)}
    pairs = [node for node in graph.node if _codes_of(node) and node.input[0] not in known]
    written = {node.input[0]: node.output[0] for node in pairs if node.op_type == QUANTIZE}  # float tensor -> codes
    read = {node.output[0]: node.input[0] for node in pairs if node.op_type == DEQUANTIZE}
    dropped = {codes for name, codes in (written | read).items() if name in tensors or codes in tensors}
    for node in graph.node:
        if node.op_type in MOVES and read.get(node.input[0]) in dropped:
            dropped |= {written[name] for name in node.output if name in written} - edges

    in_use = set(edges)  # by a node that stays integer
    for node in (node for node in graph.node if not _codes_of(node)):
        beside = {*map(read.get, node.input), *map(written.get, node.output)}
        if dropped.isdisjoint(beside):
            in_use.update(filter(None, beside))
    converted = {written[name] for name in written.keys() & read.keys()}
    return dropped and dropped | ({*written.values()} - in_use - converted)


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
