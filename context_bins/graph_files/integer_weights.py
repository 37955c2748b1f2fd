"""Weights whose codes go into a node as they are, and the DequantizeLinear and float node that this stands for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import onnx
from onnx import helper

from context_bins.graph_files.nodes import attributes_of
from context_bins.graph_files.topology import producers

Constants = Mapping[str, onnx.TensorProto]
Nodes = Mapping[str, onnx.NodeProto]


@dataclass(frozen=True)
class PlainForm:
    """Neither node is in the graph. `reader` gives one of the graph's tensors."""

    dequantize: onnx.NodeProto
    reader: onnx.NodeProto


def plain_forms(graph: onnx.GraphProto, known: Constants) -> dict[str, PlainForm]:
    """By the output of the node that takes the codes."""
    made_by, forms = producers(graph), {}
    read_by = {name: node for node in graph.node for name in node.input}
    for node in graph.node:
        form = _PLAIN_FORMS[node.op_type](node, made_by, read_by) if node.op_type in _PLAIN_FORMS else None
        if form and set(form.dequantize.input) <= known.keys() and not _is_packed(node, known):
            forms[node.output[0]] = form
    return forms


def is_plainly_packed(node: onnx.NodeProto, known: Constants) -> bool:
    """Of ONNX Runtime's blocks: 4 or 8 bits, in the order of the channels, with whole zero points."""
    sizes, (zeros, groups) = attributes_of(node), [*node.input[3:], "", ""][:2]
    whole_zeros = not zeros or (zeros in known and "INT" in onnx.TensorProto.DataType.Name(known[zeros].data_type))
    is_by_row = sizes.get("gather_axis", 0) == 0 and sizes.get("quantize_axis", 1) == 1
    is_stored = node.op_type != "MatMulNBits" or node.input[1] in known
    return sizes.get("bits", 4) in (4, 8) and whole_zeros and is_by_row and is_stored and not groups


def _is_packed(node: onnx.NodeProto, known: Constants) -> bool:
    """Bytes that hold several codes are no input for a DequantizeLinear."""
    return node.op_type == "GatherBlockQuantized" and known[node.input[0]].data_type == onnx.TensorProto.UINT8


def _form(node: onnx.NodeProto, op: str, operand: str, weight: list[str], result: str, **layout: Any) -> PlainForm:
    values = f"{result}/weight"
    dequantize = helper.make_node("DequantizeLinear", [*filter(None, weight)], [values], values, **layout)
    operands = [operand, values] if op == "MatMul" else [values, operand]
    return PlainForm(dequantize, helper.make_node(op, operands, [result], node.name))


def _of_an_integer_product(node: onnx.NodeProto, made_by: Nodes, read_by: Nodes) -> PlainForm | None:
    """`quantize_dynamic` writes Cast(MatMulInteger(x's codes, codes)) * (x's scale * scale)."""
    quantize, cast = made_by.get(node.input[0]), read_by.get(node.output[0])
    result = read_by.get(cast.output[0]) if cast and cast.op_type == "Cast" else None
    if not (quantize and quantize.op_type == "DynamicQuantizeLinear" and result and result.op_type == "Mul"):
        return None
    scales = (made_by[name].input for name in result.input if name in made_by and made_by[name].op_type == "Mul")
    scale = next((name for both in scales if quantize.output[1] in both for name in both if name not in made_by), None)
    weight = [node.input[1], scale or "", *node.input[3:]]
    return _form(node, "MatMul", quantize.input[0], weight, result.output[0], axis=1) if scale else None


def _of_a_lookup(node: onnx.NodeProto, _: Nodes, read_by: Nodes) -> PlainForm | None:
    """Rows that are dequantized once they have been gathered."""
    after = read_by.get(node.output[0])
    if after is None or after.op_type != "DequantizeLinear":
        return None
    return _form(node, "Gather", node.input[1], [node.input[0], *after.input[1:]], after.output[0])


def _of_a_lookup_in_blocks(node: onnx.NodeProto, *_: Nodes) -> PlainForm:
    block = attributes_of(node).get("block_size", 128)
    weight = [node.input[0], *node.input[2:]]
    return _form(node, "Gather", node.input[1], weight, node.output[0], axis=1, block_size=block)


_PLAIN_FORMS: dict[str, Callable[[onnx.NodeProto, Nodes, Nodes], PlainForm | None]] = {
    "MatMulInteger": _of_an_integer_product,
    "Gather": _of_a_lookup,
    "GatherBlockQuantized": _of_a_lookup_in_blocks,
}


def with_float_products(model: onnx.ModelProto, known: Constants) -> None:
    """Each integer product gives way to its plain form, which leaves its input as it is. Unused nodes stay."""
    forms = {form.reader.output[0]: form for form in plain_forms(model.graph, known).values()}
    products = {result: form for result, form in forms.items() if form.reader.op_type == "MatMul"}
    nodes = []
    for node in model.graph.node:
        form = products.get(node.output[0])
        nodes += [form.dequantize, form.reader] if form else [onnx.NodeProto.FromString(node.SerializeToString())]
    del model.graph.node[:]
    model.graph.node.extend(nodes)
