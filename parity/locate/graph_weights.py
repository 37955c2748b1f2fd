"""Reading a module's weights out of an ONNX graph, whatever they are called and however they are cut."""

from collections.abc import Iterator

import numpy as np
import onnx
from torch import nn

from context_bins.contract.tensors import Array
from context_bins.graph_files.onnx_files import constants, load_model
from context_bins.graph_files.topology import downstream, node_label
from parity import policy
from parity.basis.constants import constant_values
from parity.compare.outputs.quantized_weights import PRODUCTS, by_output
from parity.locate.inside import InnerTensors
from parity.locate.pairing import Piece
from parity.locate.probes import Point
from parity.measure import distance, relative_error
from parity.reference.patches import adds_one

Matrix = tuple[Array, str]  # [outputs, inputs], and its node


class GraphWeights:
    def __init__(self, inside: InnerTensors) -> None:
        self._inside, self._reference = inside, inside.check.reference
        self._graph = load_model(inside.source).graph
        self._varying = {*inside.inputs, *downstream(self._graph, inside.inputs)}

    def differing(self, module: str) -> Iterator[tuple[str, Array, str]]:
        """Candidates for what the graph holds in place of one of the module's parameters: name, values, node."""
        skeleton = self._reference.skeleton(module)
        for parameter, _ in skeleton.named_parameters(recurse=False):
            right = self._reference.weight(f"{module}.{parameter}")
            if isinstance(skeleton, nn.Linear) and right.ndim == 2:
                candidates = self._assembled(module, right)
            else:
                candidates = self._same_size(right, "Gather" if right.ndim == 2 else None)
                candidates += [(held - 1, node) for held, node in candidates if adds_one(skeleton, parameter)]
            ranked = sorted(candidates, key=lambda each: distance(each[0], right))
            if ranked and distance(ranked[0][0], right) > policy.SAME_WEIGHT:
                yield from ((parameter, np.ascontiguousarray(held), node) for held, node in ranked)

    def _same_size(self, right: Array, op: str | None) -> list[Matrix]:
        sizes = {name: int(np.prod(tensor.dims)) for name, tensor in constants(self._graph).items()}
        users: dict[str, onnx.NodeProto] = {}
        for node in self._graph.node:
            if self._varying.isdisjoint(node.input):  # dequantizing or reshaping a constant keeps its size
                sizes |= {name: sizes[node.input[0]] for name in node.output if node.input and node.input[0] in sizes}
            elif op in (None, node.op_type):
                users |= {name: node for name in node.input if sizes.get(name) == right.size}
        return [
            (held.reshape(right.shape), node_label(users[name])) for name, held in self._values(list(users)).items()
        ]

    def _assembled(self, module: str, right: Array) -> list[Matrix]:
        """The graph's matrices that read this module's input, less those of its siblings, put on its blocks of rows."""
        fed = self._inside.expected[Point(module, "in")]
        siblings = [
            p.module for p, rows in self._inside.expected.items() if p.side == "in" and np.array_equal(rows, fed)
        ]
        weights = {name: self._reference.weight(f"{name}.weight") for name in siblings}
        found: dict[tuple[str, int], Matrix] = {}
        read = [part for matrix in self._reading(fed) for part in _apart(matrix, list(weights.values()))]
        matrices = [(_nearest_block(matrix[0], weights), matrix) for matrix in read]
        for (error, owner, start), matrix in sorted(matrices, key=lambda each: each[0][0]):
            if error < policy.UNRELATED:
                found.setdefault((owner, start), matrix)
        strays = [matrix for _, matrix in matrices if not any(matrix is each for each in found.values())]
        blocks = {start: matrix for (owner, start), matrix in found.items() if owner == module}
        sizes = [len(held) for held, _ in blocks.values() or strays if len(right) % len(held) == 0]
        if not sizes:
            return []
        of_that_size = [matrix for matrix in strays if len(matrix[0]) == max(sizes)]
        return list(_fillings(right, max(sizes), blocks, of_that_size))

    def _reading(self, fed: Array) -> list[Matrix]:
        products = (node for node in self._graph.node if node.op_type in PRODUCTS)
        nodes = [node for node in products if node.input[1] not in self._varying and self._holds(node.input[0], fed)]
        values = self._values([node.input[1] for node in nodes])
        return [(by_output(node, values[node.input[1]]), node_label(node)) for node in nodes]

    def _holds(self, tensor: str, fed: Array) -> bool:
        values, width = self._inside.values, self._inside.batch.graph.width
        if tensor not in values or values[tensor].size != width * fed.shape[1]:
            return False
        pieces = [Piece(tensor, axis) for axis, size in enumerate(values[tensor].shape) if size == width]
        errors = (relative_error(piece.rows(values, width, self._inside.rows), fed) for piece in pieces)
        return any(np.median(error) < policy.SAME_INPUT for error in errors)

    def _values(self, names: list[str]) -> dict[str, Array]:
        return constant_values(self._inside.source, list(dict.fromkeys(names)))


def _apart(matrix: Matrix, weights: list[Array]) -> list[Matrix]:
    """One that is as large as all of these together is them, joined."""
    values, node = matrix
    ends = np.cumsum([len(weight) for weight in weights])
    return [(part, node) for part in np.split(values, ends[:-1])] if len(values) == ends[-1] else [matrix]


def _nearest_block(matrix: Array, weights: dict[str, Array]) -> tuple[float, str, int]:
    """The distance to the nearest block of rows among these weights, its owner and its first row."""
    blocks = [(policy.NAN_ERROR, "", 0)]
    for name, weight in weights.items():
        if len(weight) % len(matrix) == 0:
            for start in range(0, len(weight), len(matrix)):
                blocks.append((distance(matrix, weight[start : start + len(matrix)]), name, start))
    return min(blocks)


def _fillings(right: Array, size: int, blocks: dict[int, Matrix], strays: list[Matrix]) -> Iterator[Matrix]:
    """The blocks that were recognised, with the holes filled by a run of the unrecognised matrices."""
    holes = [start for start in range(0, len(right), size) if start not in blocks]
    for first in range(len(strays) - len(holes) + 1 if holes else 1):
        filled = blocks | dict(zip(holes, strays[first:], strict=False))
        worst = max(filled, key=lambda start: distance(filled[start][0], right[start : start + size]))
        yield np.concatenate([filled[start][0] for start in sorted(filled)]), filled[worst][1]
