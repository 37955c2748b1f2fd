"""Making the nodes that are added to an ONNX graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def new_node(
    op: str, inputs: Sequence[str], outputs: Sequence[str], name: str = "", domain: str = "", **attributes: Any
) -> onnx.NodeProto:
    """An attribute that is None is left out."""
    import onnx_ir as ir  # it loads SymPy, so only commands that make a node wait for it

    taken = [ir.Value(name=each) for each in inputs]
    given = [ir.Value(name=each) for each in outputs]
    in_order = dict(sorted(attributes.items()))  # as onnx.helper writes them
    return ir.serde.serialize_node(ir.node(op, taken, in_order, outputs=given, name=name, domain=domain))


@dataclass
class NodeTape:
    """Records nodes for the caller to place in `graph`. Their constants go into it at once."""

    graph: onnx.GraphProto
    output_name: Callable[[str, int], str]  # from the operator and the node's place on the tape
    constant_name: Callable[[int], str]  # from its place among the graph's initializers
    nodes: list[onnx.NodeProto] = field(default_factory=list)

    def __call__(self, op: str, *inputs: str | list[int], out: str = "", name: str | None = None, **attrs: Any) -> str:
        """Gives the output's name, which by default is the node's too. A list becomes an int64 constant."""
        out = out or self.output_name(op, len(self.nodes))
        tensors = [each if isinstance(each, str) else self._ints(each) for each in inputs]
        self.nodes.append(new_node(op, tensors, [out], out if name is None else name, **attrs))
        return out

    def constant(self, tensor: onnx.TensorProto) -> str:
        tensor.name = self.constant_name(len(self.graph.initializer))
        self.graph.initializer.append(tensor)
        return tensor.name

    def _ints(self, values: list[int]) -> str:
        return self.constant(numpy_helper.from_array(np.array(values, np.int64)))
