"""Walking an ONNX graph by its edges."""

from collections.abc import Collection, Iterable, Mapping

import onnx

ATTENTION = ("Softmax", "Attention", "GroupQueryAttention", "MultiHeadAttention")


def producers(graph: onnx.GraphProto) -> dict[str, onnx.NodeProto]:
    return {name: node for node in graph.node for name in node.output}


def downstream(graph: onnx.GraphProto, starts: Iterable[str]) -> list[str]:
    """The tensors whose values depend on `starts`, in execution order. A tensor's shape is not its value."""
    reached, found = set(starts), list[str]()
    for node in graph.node:
        if node.op_type != "Shape" and not reached.isdisjoint(node.input):
            reached.update(node.output)
            found += node.output
    return found


def upstream(graph: onnx.GraphProto, ends: Iterable[str], stop: Collection[str] = ()) -> list[onnx.NodeProto]:
    """The nodes that compute `ends` when the tensors in `stop` are given, in execution order."""
    needed, found = set(ends).difference(stop), []
    for node in reversed(graph.node):
        if not needed.isdisjoint(node.output):
            needed.update(name for name in node.input if name and name not in stop)
            found.append(node)
    return found[::-1]


def attention_depth(graph: onnx.GraphProto) -> int:
    """How many attentions follow one another: the number of layers, whether or not their heads are computed apart."""
    return max(attention_depths(graph).values(), default=0)


def attention_depths(graph: onnx.GraphProto) -> dict[str, int]:
    """For each tensor, how many attentions it has been through."""
    depths: dict[str, int] = {}
    for node in graph.node:
        before = max((depths.get(name, 0) for name in node.input), default=0)
        depths |= dict.fromkeys(node.output, before + (node.op_type in ATTENTION))
    return depths


def node_label(node: onnx.NodeProto) -> str:
    return f"{node.name or node.output[0]} ({node.op_type})"


def rename(nodes: Iterable[onnx.NodeProto], new_names: Mapping[str, str]) -> None:
    for node in nodes:
        for names in (node.input, node.output):
            if not new_names.keys().isdisjoint(names):
                names[:] = [new_names.get(name, name) for name in names]
