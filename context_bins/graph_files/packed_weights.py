"""ONNX Runtime's MatMulNBits, spelled out as the dequantizing and the float product that it stands for."""

import math

import numpy as np
import onnx
from onnx import helper, numpy_helper

from context_bins.graph_files.integer_weights import is_plainly_packed
from context_bins.graph_files.nodes import NodeTape, attributes_of

_BLOCKS_OPSET = 21


def unpack_products(model: onnx.ModelProto) -> None:
    """The packed bytes are those of a tensor of 4 or 8 bits, so only its type and shape change."""
    graph = model.graph
    if not any(node.op_type == "MatMulNBits" for node in graph.node):
        return
    stored = {tensor.name: tensor for tensor in graph.initializer}
    nodes = []
    for node in graph.node:
        is_readable = node.op_type == "MatMulNBits" and is_plainly_packed(node, stored)
        nodes += _unpacked(node, graph, stored) if is_readable else [node]
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer))
    for opset in (each for each in model.opset_import if each.domain in ("", "ai.onnx")):
        opset.version = max(opset.version, _BLOCKS_OPSET)


def _unpacked(
    node: onnx.NodeProto, graph: onnx.GraphProto, stored: dict[str, onnx.TensorProto]
) -> list[onnx.NodeProto]:
    sizes, name = attributes_of(node), node.output[0]
    rows, codes, scales, zeros, _, bias = [*node.input, "", "", ""][:6]
    bits, block, outputs = sizes.get("bits", 4), sizes["block_size"], sizes["N"]
    blocks, kind = math.ceil(sizes["K"] / block), getattr(onnx.TensorProto, f"UINT{bits}")
    add = NodeTape(graph, lambda op, place: f"{name}/{op}_{place}", lambda place: f"{name}/constant_{place}")

    def viewed(source: str, data_type: int, columns: int) -> str:
        view = onnx.TensorProto.FromString(stored[source].SerializeToString())
        view.data_type, view.dims[:] = data_type, [outputs, columns]
        return add.constant(view)

    def first_columns(matrix: str, count: int) -> str:
        return add("Slice", matrix, [0], [count], [1])

    steps = viewed(scales, stored[scales].data_type, blocks)
    if zeros:  # each row of them fills whole bytes
        as_bytes = add("Cast", viewed(zeros, kind, blocks + blocks % (8 // bits)), to=onnx.TensorProto.UINT8)
        middle = first_columns(as_bytes, blocks)
    else:
        middle = add.constant(numpy_helper.from_array(np.full((outputs, blocks), 1 << bits - 1, np.uint8)))
    whole_codes = add("Cast", viewed(codes, kind, blocks * block), to=onnx.TensorProto.UINT8)
    weight = add("DequantizeLinear", first_columns(whole_codes, sizes["K"]), steps, middle, axis=1, block_size=block)
    product = add("Gemm", add("Flatten", rows, axis=-1), weight, *filter(None, [bias]), name=node.name, transB=1)
    add("Unsqueeze", product, [0], out=name)
    return add.nodes
