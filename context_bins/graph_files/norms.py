"""Turning an RMS norm that is written as arithmetic into one node."""

import onnx
from onnx import helper, numpy_helper
from onnx.external_data_helper import uses_external_data

from context_bins.graph_files.onnx_files import constants
from context_bins.graph_files.qdq import prune
from context_bins.graph_files.topology import producers

_FUSED = "SimplifiedLayerNormalization"  # ONNX Runtime's spelling of RMSNormalization, which needs no newer opset


def fuse_norms(model: onnx.ModelProto) -> None:
    """Mul(Div(x, Sqrt(Add(ReduceMean(square of x), epsilon))), weight) -> one node."""
    made_by, known = producers(model.graph), constants(model.graph)

    def operand(node: onnx.NodeProto | None, op: str) -> onnx.NodeProto | None:
        makers = [made_by[name] for name in node.input if name in made_by] if node else []
        return next((maker for maker in makers if maker.op_type == op), None)

    def constant(node: onnx.NodeProto | None) -> str | None:
        return next((name for name in node.input if name in known), None) if node else None

    for node in model.graph.node:
        divide = operand(node, "Div") if node.op_type == "Mul" else None
        add = operand(operand(divide, "Sqrt"), "Add")
        weight, epsilon = constant(node), constant(add)
        if divide and operand(add, "ReduceMean") and weight and epsilon and not uses_external_data(known[epsilon]):
            settings = {"epsilon": numpy_helper.to_array(known[epsilon]).item(), "axis": -1}
            node.CopyFrom(helper.make_node(_FUSED, [divide.input[0], weight], node.output, node.name, **settings))
    prune(model)
