"""The encodings of a graph's activations, as they are stored: in Q and DQ nodes, or in AIMET's file."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import onnx

from context_bins.contract.graphs import Source
from context_bins.contract.tensors import Encoding, TensorSpec
from context_bins.editing.model_file import ModelFile
from context_bins.graph_files.onnx_files import constants, load_model, tensor_value
from context_bins.graph_files.qdq import DEQUANTIZE, QUANTIZE, beside_matrices, leave_in_float
from context_bins.graph_files.topology import ATTENTION, downstream

Limits = tuple[float, float]
_WASTE = 2  # times the range that is needed, which keeping the zero point may take


@dataclass(frozen=True)
class Coding:
    """One stored encoding. Several tensors may share it."""

    constants: tuple[str, ...]  # the names of its scale and zero point
    spec: TensorSpec  # for its type and encoding


def codings_of(source: Source) -> dict[str, Coding]:
    """By the name of the tensor of codes, for the graph as it is loaded."""
    graph = load_model(source).graph
    known, inputs = constants(graph), [value.name for value in graph.input]
    varying, found = {*inputs, *downstream(graph, inputs)}, {}
    for node in (node for node in graph.node if node.op_type in (QUANTIZE, DEQUANTIZE) and node.input[0] in varying):
        values = [tensor_value(known[name], source.path.parent) for name in node.input[1:] if name in known]
        if len(values) == 2 and values[0].size == 1:
            spec = TensorSpec("", (), values[1].dtype.name, Encoding(values[0].item(), values[1].item()))
            found[node.output[0] if node.op_type == QUANTIZE else node.input[0]] = Coding(tuple(node.input[1:]), spec)
    return found


def covering(spec: TensorSpec, wanted: Limits) -> Encoding:
    """Its own range and that one. The zero point is kept where that costs little, so a symmetric one stays so."""
    (old_low, old_high), codes, old = spec.limits, np.iinfo(spec.dtype), spec.encoding or Encoding(1, 0)
    low, high = min(old_low, wanted[0]), max(old_high, wanted[1])
    finest = (high - low) / (codes.max - codes.min)
    stretches = [new / end if end else np.inf for new, end in ((low, old_low), (high, old_high)) if new != end]
    stretched = old.scale * max(stretches, default=1)
    if stretched <= _WASTE * finest:
        return Encoding(float(np.float32(stretched)), old.zero_point)
    return Encoding(float(np.float32(finest)), codes.min + round(-low / finest))


def recode(file: ModelFile, encodings: Mapping[Coding, Encoding]) -> None:
    for coding, new in encodings.items():
        if new == coding.spec.encoding:
            continue
        scale, _ = coding.constants
        if file.encodings and scale not in file.constants:
            bits = np.iinfo(coding.spec.dtype).bits
            file.encodings.set(scale.removesuffix("/scale"), bits, np.array(new.scale), np.array(new.zero_point))
            continue
        names = file.constant(new.scale, file.value(scale).dtype), file.constant(new.zero_point, coding.spec.dtype)
        for node in file.graph.node:
            if node.op_type in (QUANTIZE, DEQUANTIZE) and tuple(node.input[1:]) == coding.constants:
                is_a_weights = node.op_type == DEQUANTIZE and node.input[0] in file.constants
                node.input[1:] = node.input[1:] if is_a_weights else names


def drop_encodings(file: ModelFile, tensors: Collection[str]) -> None:
    """Of those activations that HTP can then take in fp16. They go by their names in the graph as it is loaded."""
    loaded = load_model(file.source)
    tensors = set(tensors) - beside_matrices(loaded.graph)
    if not file.encodings:
        leave_in_float(file.model, tensors)
        return
    before = _encoded(loaded.graph)
    leave_in_float(loaded, tensors)
    file.encodings.drop(before - _encoded(loaded.graph))


def _encoded(graph: onnx.GraphProto) -> set[str]:
    return {node.input[1].removesuffix("/scale") for node in graph.node if node.op_type in (QUANTIZE, DEQUANTIZE)}


def masked_tensors(source: Source, mask: str) -> set[str]:
    """The mask, and all between it and a softmax."""
    reached = {mask}
    for node in load_model(source).graph.node:
        if node.op_type not in ATTENTION and not reached.isdisjoint(node.input):
            reached.update(node.output)
    return reached
