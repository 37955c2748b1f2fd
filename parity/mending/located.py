"""Which of a graph's constants hold which of the model's parameters. They are found by value, whatever their names."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from context_bins.contract.graphs import Graph
from context_bins.contract.tensors import Array
from context_bins.editing.model_file import ModelFile
from context_bins.editing.stored import Use, Weight, weights_of
from context_bins.editing.workspace import CannotEdit
from parity import policy
from parity.compare.outputs.joined_matrices import Joined, possible_joins
from parity.compare.outputs.quantized_weights import parameters_of
from parity.measure import distance
from parity.reference.model import Reference
from parity.reference.patches import adds_one

_SKETCH_COLUMNS = 16


@dataclass(frozen=True)
class Part:
    """Some rows of a constant that are some rows of a parameter: an exporter may cut by head, or join matrices."""

    weight: Weight
    rows: range
    parameter: str
    start: int

    def of(self, parameter: Array) -> Array:
        return parameter[self.start : self.start + len(self.rows)]

    def read(self) -> Array:
        return self.weight.read()[self.rows.start : self.rows.stop]


@dataclass(frozen=True, eq=False)
class _Sketch:
    use: Use
    columns: int
    values: Array  # a few of its columns

    @classmethod
    def of(cls, use: Use, values: Array) -> "_Sketch":
        return cls(use, values.shape[1], values[:, :: max(values.shape[1] // _SKETCH_COLUMNS, 1)].copy())


def right_values(reference: Reference, parameter: str) -> Array:
    """As a graph should hold them: [rows, columns]."""
    module, _, name = parameter.rpartition(".")
    values = reference.weight(parameter) + np.float32(adds_one(reference.skeleton(module), name))
    return np.asarray(values.reshape(len(values), -1))


class Located:
    def __init__(self, file: ModelFile, graph: Graph, reference: Reference) -> None:
        self._wanted = {
            name: _Sketch.of(_use_of(name, is_matrix, reference), right_values(reference, name))
            for name, is_matrix in parameters_of(reference, graph)
        }
        self._is_open = {name: np.ones(len(sketch.values), bool) for name, sketch in self._wanted.items()}
        self.parts: list[Part] = []
        joins = possible_joins(reference, graph)
        held = {piece: sketch for weight in weights_of(file) for piece, sketch in self._pieces(weight, joins)}
        self._place_the_recognised(held)
        self._place_the_others_in_order(held)

    def parts_of(self, parameter: str) -> list[Part]:
        """They must cover it."""
        if self._is_open[parameter].any():
            raise CannotEdit(f"No constant of the graph could be identified as {parameter}.")
        return [part for part in self.parts if part.parameter == parameter]

    def has(self, parameter: str) -> bool:
        return parameter in self._is_open and not self._is_open[parameter].any()

    def write(self, parameters: Mapping[str, Array], bits: int | None = None) -> None:
        parts = [part for parameter in parameters for part in self.parts_of(parameter)]
        for weight in dict.fromkeys(part.weight for part in parts):
            old = weight.read()
            new = old.copy()
            for part in (part for part in parts if part.weight is weight):
                new[part.rows.start : part.rows.stop] = part.of(parameters[part.parameter])
            if bits or not np.array_equal(new, old):
                weight.write(new, bits)

    def _pieces(self, weight: Weight, joins: Joined) -> Iterator[tuple[tuple[Weight, range], _Sketch]]:
        """The fewest in which the most of it is recognised."""
        whole = _Sketch.of(weight.use, weight.read())
        rows = len(whole.values)
        tables = [len(each.values) for each in self._wanted.values() if each.use == weight.use == "table"]
        ways = [[0, rows], *([0, size] for size in tables if size < rows), *_cuts(joins.get(rows, ()), rows)]

        def pieces(ends: list[int]) -> dict[tuple[Weight, range], _Sketch]:
            spans = pairwise(ends)
            return {(weight, range(a, b)): _Sketch(whole.use, whole.columns, whole.values[a:b]) for a, b in spans}

        def unrecognised_rows(ends: list[int]) -> int:
            return sum(
                len(piece.values)
                for piece in pieces(ends).values()
                if not any(error < _near_enough(piece) for error, _, _ in self._blocks(piece))
            )

        yield from pieces(min(ways, key=lambda ends: (unrecognised_rows(ends), len(ends)))).items()

    def _blocks(self, held: _Sketch) -> Iterator[tuple[float, str, int]]:
        """Each block of a parameter's rows that has its shape: the distance, the parameter and the first row."""
        rows = len(held.values)
        for name, wanted in self._wanted.items():
            if (wanted.use, wanted.columns) == (held.use, held.columns) and len(wanted.values) % rows == 0:
                for start in range(0, len(wanted.values), rows):
                    yield distance(held.values, wanted.values[start : start + rows]), name, start

    def _place_the_recognised(self, held: dict[tuple[Weight, range], _Sketch]) -> None:
        near = [
            (block, piece)
            for piece, sketch in held.items()
            for block in self._blocks(sketch)
            if block[0] < _near_enough(sketch)
        ]
        for (_, name, start), piece in sorted(near, key=lambda each: each[0][0]):
            if piece in held and self._took(Part(*piece, name, start)):
                del held[piece]

    def _place_the_others_in_order(self, held: dict[tuple[Weight, range], _Sketch]) -> None:
        for piece, sketch in held.items():
            for _, name, start in self._blocks(sketch):
                if self._took(Part(*piece, name, start)):
                    break

    def _took(self, part: Part) -> bool:
        is_open = part.of(self._is_open[part.parameter])
        if not is_open.all():
            return False
        is_open[:] = False
        self.parts.append(part)
        return True


def _near_enough(sketch: _Sketch) -> float:
    return policy.SAME_VECTOR if sketch.use == "vector" else policy.UNRELATED


def _use_of(parameter: str, is_matrix: bool, reference: Reference) -> Use:
    return "matrix" if is_matrix else "table" if parameter == f"{reference.embedding}.weight" else "vector"


def _cuts(spans: Sequence[tuple[int, int]], rows: int) -> Iterator[list[int]]:
    """Every way to lay these spans end to end from 0 to `rows`."""
    if rows == 0:
        yield [0]
    for first in (first for first, end in spans if end == rows):
        yield from ([*before, rows] for before in _cuts(spans, first))
