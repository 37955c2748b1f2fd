"""Cuts that fall just before a residual addition, so that the hidden state crosses them as two addends."""

from collections.abc import MutableSequence, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import onnx
from onnx import helper, numpy_helper

from context_bins.contract.graphs import Signature
from context_bins.contract.roles import stream_tensors
from context_bins.contract.tensors import TensorSpec
from context_bins.graph_files.nodes import new_node
from context_bins.graph_files.onnx_files import load_to_read
from context_bins.graph_files.qdq import DEQUANTIZE
from context_bins.graph_files.topology import producers, rename

_ADDING_NORMS = {
    "SkipSimplifiedLayerNormalization": "SimplifiedLayerNormalization",
    "SkipLayerNormalization": "LayerNormalization",
}


def with_addends_joined(signatures: Sequence[Signature]) -> list[Signature]:
    """The giver adds them up at load time, and the taker gets that sum and zero."""
    pairs = {pair for signature in signatures if (pair := _addends(signature))}
    joined = []
    for signature in signatures:
        for first, second in pairs:
            signature = _joined(signature, first, second)
        joined.append(signature)
    return joined


def _addends(signature: Signature) -> tuple[str, str] | None:
    stream = stream_tensors(signature, signature.inputs)
    if signature.source is None or len(stream) != 2:
        return None
    nodes, carrying = load_to_read(signature.source).graph.node, {spec.name for spec in stream}
    if all(spec.encoding for spec in stream):
        carrying = {node.output[0] for node in nodes if node.op_type == DEQUANTIZE and node.input[0] in carrying}
    readers = [node for node in nodes if carrying.intersection(node.input)]
    are_added = len(readers) == 1 and readers[0].op_type in ("Add", *_ADDING_NORMS)
    return (stream[0].name, stream[1].name) if are_added and carrying == set(readers[0].input[:2]) else None


def _joined(signature: Signature, first: str, second: str) -> Signature:
    """Each of two quantized addends has a range of its own, which the sum may not fit. So that crosses in float."""
    for side, edit in (("inputs", _take_sum), ("outputs", _give_sum)):
        specs = {spec.name: spec for spec in getattr(signature, side)}
        if signature.source and second in specs:
            addends = specs[first], specs.pop(second)
            specs[first] = replace(specs[first], dtype="float32", encoding=None) if addends[0].encoding else addends[0]
            source = signature.source.edited(partial(edit, *addends))
            return replace(signature, source=source, **{side: tuple(specs.values())})  # type: ignore[arg-type]
    return signature


def _give_sum(first: TensorSpec, second: TensorSpec, model: onnx.ModelProto) -> None:
    graph, addends = model.graph, [f"{first.name}/addend", second.name]
    rename(graph.node, {first.name: addends[0]})
    if first.encoding:
        made_by = producers(graph)
        graph.node.extend(new_node(DEQUANTIZE, [each, *made_by[each].input[1:]], [f"{each}/real"]) for each in addends)
        addends = [f"{each}/real" for each in addends]
    graph.node.append(new_node("Add", addends, [first.name]))
    _keep_the_first(graph, graph.output, first, second)


def _take_sum(first: TensorSpec, second: TensorSpec, model: onnx.ModelProto) -> None:
    graph = model.graph
    for node in graph.node:
        if node.op_type == DEQUANTIZE and node.input[0] in (first.name, second.name):
            node.CopyFrom(new_node("Identity", node.input[:1], node.output, node.name))
    zero = np.zeros((), "float32" if first.encoding else first.dtype)
    graph.initializer.append(numpy_helper.from_array(zero, f"{second.name}/zero"))
    graph.node.insert(0, new_node("Mul", [first.name, f"{second.name}/zero"], [second.name]))
    _keep_the_first(graph, graph.input, first, second)


def _keep_the_first(
    graph: onnx.GraphProto, edges: MutableSequence[onnx.ValueInfoProto], first: TensorSpec, second: TensorSpec
) -> None:
    by_name = {value.name: value for value in edges}
    edges.remove(by_name[second.name])
    if first.encoding:
        by_name[first.name].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
        del graph.value_info[:]


def unfuse_additions(model: onnx.ModelProto) -> None:
    """A norm that adds first becomes the addition and the norm, so that the residual stream is one tensor."""
    nodes = []
    for node in model.graph.node:
        if node.op_type not in _ADDING_NORMS or any(node.input[4 if node.op_type == "SkipLayerNormalization" else 3 :]):
            nodes.append(node)
            continue
        total = "".join(node.output[3:]) or f"{node.output[0]}/sum"
        epsilon = next((each.f for each in node.attribute if each.name == "epsilon"), 1e-12)
        operands = [total, *filter(None, node.input[2:])]
        nodes.append(new_node("Add", node.input[:2], [total], f"{node.name}/Add"))
        norm = _ADDING_NORMS[node.op_type]
        nodes.append(new_node(norm, operands, node.output[:1], node.name, epsilon=epsilon, axis=-1))
    graph = model.graph
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer))
