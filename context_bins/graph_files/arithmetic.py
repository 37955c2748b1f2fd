"""What a graph computes with, read from its nodes. The types of its inputs and outputs say nothing of that."""

import math
from collections.abc import Iterator, Mapping

import onnx

from context_bins.contract.graphs import Arithmetic
from context_bins.graph_files.integer_weights import is_plainly_packed, plain_forms
from context_bins.graph_files.nodes import attributes_of
from context_bins.graph_files.topology import producers

Constants = Mapping[str, onnx.TensorProto]

_INTEGER_PRODUCTS = ("MatMulInteger", "ConvInteger", "QLinearMatMul", "QLinearConv")
_LEAST_WEIGHTS = 256  # smaller constants are sizes, indices and zero points
_COARSEST = 4  # bits that are assumed where they cannot be read: that can miss a fault, but it invents none


def read_arithmetic(graph: onnx.GraphProto, known: Constants) -> Arithmetic:
    plain = plain_forms(graph, known)
    unread = frozenset(node.op_type for node in graph.node if node.output[0] not in plain and _is_unread(node, known))
    bits = [*_weight_bits(graph, known), *(_bits(known[form.dequantize.input[0]]) for form in plain.values())]
    return Arithmetic(
        floats="float16" if _computes_in_float16(graph, known) else "float32",
        weight_bits=_COARSEST if unread else min(filter(None, bits), default=None),
        activation_bits=max(_activation_bits(graph, known), default=None),
        unread=unread,
    )


def _computes_in_float16(graph: onnx.GraphProto, known: Constants) -> bool:
    """Casts at the edges leave the arithmetic in float32."""
    operands = (name for node in graph.node if node.op_type != "Cast" for name in node.input)
    return any(name in known and known[name].data_type == onnx.TensorProto.FLOAT16 for name in operands)


def _bits(tensor: onnx.TensorProto) -> int | None:
    name = onnx.TensorProto.DataType.Name(tensor.data_type)
    return int(name.partition("INT")[2]) if "INT" in name else None


def _weight_bits(graph: onnx.GraphProto, known: Constants) -> Iterator[int | None]:
    made_by = producers(graph)
    for node in graph.node:
        if node.op_type in ("MatMulNBits", "GatherBlockQuantized"):
            yield attributes_of(node).get("bits", 4)
        dequantize = made_by.get(node.input[1]) if node.op_type in ("MatMul", "Gemm", "Conv") else None
        if dequantize and dequantize.op_type == "DequantizeLinear":
            before = made_by.get(dequantize.input[0])
            is_folded = before is not None and before.op_type == "QuantizeLinear" and before.input[0] in known
            if typed := known.get(dequantize.input[-1 if is_folded else 0]):
                yield _bits(typed)


def _activation_bits(graph: onnx.GraphProto, known: Constants) -> Iterator[int]:
    for node in graph.node:
        if node.op_type in ("QuantizeLinear", "DynamicQuantizeLinear") and node.input[0] not in known:
            zero_point = known.get("".join(node.input[2:]))
            yield (_bits(zero_point) if zero_point else None) or 8


def _is_unread(node: onnx.NodeProto, known: Constants) -> bool:
    """It makes its own sense of a large constant of few bits."""
    if node.op_type in ("MatMulNBits", "GatherBlockQuantized"):
        return not is_plainly_packed(node, known)
    has_its_own_sense = node.domain not in ("", "ai.onnx") or node.op_type in _INTEGER_PRODUCTS
    large = (known[name] for name in node.input if name in known and math.prod(known[name].dims) > _LEAST_WEIGHTS)
    has_codes = any((_bits(tensor) or 32) <= 8 for tensor in large)
    return has_its_own_sense and has_codes and node.op_type != "DequantizeLinear"
