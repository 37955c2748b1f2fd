"""Turning an RMS norm that is written as arithmetic into one node."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import onnx
from onnx import numpy_helper
from onnx.external_data_helper import uses_external_data

from context_bins.graph_files.nodes import new_node
from context_bins.graph_files.onnx_files import constants
from context_bins.graph_files.qdq import prune
from context_bins.graph_files.topology import producers


def rms_norm_operator(model: onnx.ModelProto) -> str:
    """Before opset 23 there is only ONNX Runtime's own."""
    opset = next(each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
    return "RMSNormalization" if opset >= 23 else "SimplifiedLayerNormalization"


def fuse_norms(model: onnx.ModelProto) -> None:
    write_norms_as_one_node(model)
    prune(model)


def write_norms_as_one_node(model: onnx.ModelProto) -> None:
    """x / sqrt(mean(x * x) + epsilon) * gain, however it is spelled. The nodes that it replaces are left unused."""
    walk = _Walk(producers(model.graph), constants(model.graph))
    for node in (node for node in model.graph.node if node.op_type == "Mul"):
        for normed, gain in _either_way(node):
            found = walk.normalized(normed) if gain in walk.known else None
            if found:
                (x, epsilon), operator = found, rms_norm_operator(model)
                node.CopyFrom(new_node(operator, [x, gain], node.output, node.name, epsilon=epsilon, axis=-1))
                break


def _either_way(node: onnx.NodeProto | None) -> Iterator[tuple[str, str]]:
    if node:
        first, second = node.input
        yield from ((first, second), (second, first))


@dataclass(frozen=True)
class _Walk:
    made_by: Mapping[str, onnx.NodeProto]
    known: Mapping[str, onnx.TensorProto]

    def normalized(self, tensor: str) -> tuple[str, float] | None:
        """If the tensor is some x over its root mean square: x, and the epsilon."""
        divide = self._maker(tensor, "Div")
        quotients = [(divide.input[0], divide.input[1])] if divide else []
        quotients += [(x, self._inverted(factor)) for x, factor in _either_way(self._maker(tensor, "Mul"))]
        for x, root in quotients:
            square_root = self._maker(root, "Sqrt")
            for mean, epsilon in _either_way(self._maker(square_root.input[0], "Add") if square_root else None):
                if self._is_mean_square(mean, x) and (value := self._number(epsilon)) is not None:
                    return self._uncast(x), value
        return None

    def _is_mean_square(self, tensor: str, x: str) -> bool:
        mean = self._maker(tensor, "ReduceMean")
        square = self._maker(mean.input[0], "Mul", "Pow") if mean else None
        return square is not None and self._uncast(square.input[0]) == self._uncast(x)

    def _inverted(self, tensor: str) -> str:
        node = self._maker(tensor, "Reciprocal", "Div")
        return node.input[-1] if node and (node.op_type == "Reciprocal" or self._number(node.input[0]) == 1) else ""

    def _number(self, tensor: str) -> float | None:
        held = self.known.get(self._uncast(tensor))
        values = None if held is None or uses_external_data(held) else numpy_helper.to_array(held)
        return float(values.item()) if values is not None and values.size == 1 else None

    def _maker(self, tensor: str, *operators: str) -> onnx.NodeProto | None:
        node = self.made_by.get(self._uncast(tensor))
        return node if node and node.op_type in operators else None

    def _uncast(self, tensor: str) -> str:
        while tensor in self.made_by and self.made_by[tensor].op_type in ("Cast", "Identity"):
            tensor = self.made_by[tensor].input[0]
        return tensor
