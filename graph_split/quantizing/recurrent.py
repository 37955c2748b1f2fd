"""What a recurrent layer does between its matrices stays in float.

Its state would be rounded again for every token, and a log decay spans too much for 16 bits.
"""

from collections import defaultdict

import onnx

from context_bins.contract.graphs import Graph
from context_bins.graph_files.onnx_files import constants
from context_bins.graph_files.qdq import MOVES
from context_bins.graph_files.topology import producers
from graph_split.quantizing.matrices import matrices_of


def recurrent_tensors(graph: onnx.GraphProto, roles: Graph) -> set[str]:
    """All that can be reached from a state without passing a matrix or the mask, less the matrices' own edges."""
    matrices, made_by = matrices_of(graph), producers(graph)
    products = [node for node in graph.node if not matrices.keys().isdisjoint(node.input)]
    neighbours: dict[str, set[str]] = defaultdict(set)
    for node in (node for node in graph.node if matrices.keys().isdisjoint(node.input)):
        for name in (*node.input, *node.output):
            neighbours[name].update(node.input, node.output)

    walls = {"", *constants(graph), *(group.mask.name for group in roles.groups)}
    reached, waiting = set[str](), {port.past.name for port in roles.states}
    while waiting:
        reached.add(name := waiting.pop())
        waiting |= neighbours[name] - walls - reached

    for product in products:
        name = product.input[0]
        reached -= {name, product.output[0]}
        while name in made_by and made_by[name].op_type in MOVES:
            reached.discard(name := made_by[name].input[0])
    return reached
