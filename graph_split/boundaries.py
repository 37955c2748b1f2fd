"""Where the layers of a whole-model graph begin, from its topology alone."""

from itertools import pairwise

import onnx

from context_bins.graph_files.topology import ATTENTION, downstream, upstream


def waists(graph: onnx.GraphProto, entry: str, exit: str) -> list[str]:
    """The tensors that every path from the entry to the exit passes through: the residual stream, in order."""
    trunk = {entry, *downstream(graph, [entry])}
    nodes = [node for node in upstream(graph, [exit]) if not trunk.isdisjoint(node.output)]
    last_use = {name: index for index, node in enumerate(nodes) for name in node.input if name in trunk}
    alive, found = {entry}, [entry]
    for index, node in enumerate(nodes):
        alive = {name for name in (*alive, *node.output) if last_use.get(name, -1) > index or name == exit}
        if len(alive) == 1:
            found += alive
    return list(dict.fromkeys(found))


def layer_starts(graph: onnx.GraphProto, stream: list[str]) -> list[str]:
    """A layer begins at the last waist before its attention, whose residual connection goes around the norm."""
    return [
        start
        for start, end in pairwise(stream)
        if any(node.op_type in ATTENTION for node in upstream(graph, [end], stop=stream[: stream.index(end)]))
    ]
