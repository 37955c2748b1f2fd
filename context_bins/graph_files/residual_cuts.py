"""Cuts that fall just before a residual addition, so that the hidden state crosses them as two addends."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import onnx
from onnx import helper, numpy_helper

from context_bins.contract.graphs import Signature
from context_bins.contract.roles import stream_tensors
from context_bins.graph_files.nodes import new_node
from context_bins.graph_files.onnx_files import load_model
from context_bins.graph_files.qdq import DEQUANTIZE, QUANTIZE
from context_bins.graph_files.topology import rename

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
    if signature.source is None or len(stream) != 2 or any(spec.encoding for spec in stream):
        return None
    carrying = {spec.name for spec in stream}
    readers = []
    for node in load_model(signature.source).graph.node:
        if node.op_type in (QUANTIZE, DEQUANTIZE) and node.input[0] in carrying:
            return None  # each has a range of its own, which the sum may not fit
        if carrying.intersection(node.input):
            readers.append(node)
    are_added = len(readers) == 1 and readers[0].op_type in ("Add", *_ADDING_NORMS)
    return (stream[0].name, stream[1].name) if are_added and carrying == set(readers[0].input[:2]) else None


def _joined(signature: Signature, first: str, second: str) -> Signature:
    if signature.source is None:
        return signature
    if taken := next((spec for spec in signature.inputs if spec.name == second), None):
        inputs = tuple(spec for spec in signature.inputs if spec != taken)
        edit = partial(_take_sum, first, second, taken.dtype)
        return replace(signature, inputs=inputs, source=signature.source.edited(edit))
    if any(spec.name == second for spec in signature.outputs):
        outputs = tuple(spec for spec in signature.outputs if spec.name != second)
        return replace(signature, outputs=outputs, source=signature.source.edited(partial(_give_sum, first, second)))
    return signature


def _give_sum(first: str, second: str, model: onnx.ModelProto) -> None:
    graph = model.graph
    rename(graph.node, {first: f"{first}/addend"})
    graph.node.append(new_node("Add", [f"{first}/addend", second], [first]))
    graph.output.remove(next(value for value in graph.output if value.name == second))


def _take_sum(first: str, second: str, dtype: str, model: onnx.ModelProto) -> None:
    graph = model.graph
    graph.input.remove(next(value for value in graph.input if value.name == second))
    graph.initializer.append(numpy_helper.from_array(np.zeros((), dtype), f"{second}/zero"))
    graph.node.insert(0, new_node("Mul", [first, f"{second}/zero"], [second]))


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
