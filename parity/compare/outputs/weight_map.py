"""Which of a graph's constants hold which of the model's parameters. They are found by value, whatever their names."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from torch import nn

from context_bins.contract.graphs import Graph
from context_bins.contract.tensors import Array
from context_bins.editing.stored import Use
from context_bins.editing.workspace import CannotEdit
from parity import policy
from parity.compare.outputs.joined_matrices import Joined, possible_joins
from parity.measure import distance
from parity.reference.model import Reference
from parity.reference.patches import adds_one
from qnn_runner.programs import Weight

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


@dataclass(frozen=True, eq=False)
class HeldWeight:
    """What a graph has for one parameter, in that parameter's own form."""

    parameter: str
    values: Array
    rounding: float  # the distance from the right values that quantizing them can make. 0 in float
    node: str  # that reads its worst part


def parameters_of(reference: Reference, graph: Graph) -> list[str]:
    stages = reference.stages_of(graph)
    return [name for stage in stages for name, _ in reference.skeleton(stage).named_parameters(prefix=stage)]


def right_values(reference: Reference, parameter: str) -> Array:
    """As a graph should hold them: [rows, columns]."""
    values = reference.weight(parameter) + _offset(reference, parameter)
    return np.asarray(values.reshape(len(values), -1))


def all_alike(reference: Reference, parameter: str, weights: Sequence[Weight]) -> list[HeldWeight]:
    """Each constant that has its form, the nearest first. A graph may use one constant for several parameters."""
    right, use = reference.weight(parameter), _use_of(parameter, reference)
    alike = [each for each in weights if each.use == use and math.prod(each.storage.shape) == right.size]
    rows = range(right.size if use == "vector" else len(right))
    candidates = [_put_together(reference, [Part(weight, rows, parameter, 0)]) for weight in alike]
    return sorted(candidates, key=lambda held: distance(held.values, right))


def _put_together(reference: Reference, parts: Sequence[Part]) -> HeldWeight:
    parameter = parts[0].parameter
    right, offset = right_values(reference, parameter), _offset(reference, parameter)
    pieces = {part: part.read() for part in sorted(parts, key=lambda part: part.start)}
    values = np.concatenate([*pieces.values()]).reshape(reference.skeleton("").get_parameter(parameter).shape)
    worst = max(pieces, key=lambda part: distance(pieces[part].ravel(), part.of(right).ravel()))
    allowance = policy.RECIPE_ALLOWANCE * (1 if worst.weight.use == "matrix" else policy.SMALL_CONSTANT_ALLOWANCE)
    noise = allowance * max(part.weight.step for part in parts) / np.sqrt(12)  # of rounding, for each value
    rounding = float(noise * np.sqrt(right.size) / (np.linalg.norm(right - offset) + 1e-30))
    return HeldWeight(parameter, np.ascontiguousarray(values - offset), rounding, worst.weight.node)


def _offset(reference: Reference, parameter: str) -> np.float32:
    module, _, name = parameter.rpartition(".")
    return np.float32(adds_one(reference.skeleton(module), name))


class WeightMap:
    def __init__(
        self, reference: Reference, graph: Graph, weights: Sequence[Weight], parameters: Collection[str]
    ) -> None:
        self._reference = reference
        self._wanted = {
            name: _Sketch.of(_use_of(name, reference), right_values(reference, name)) for name in parameters
        }
        self._is_open = {name: np.ones(len(sketch.values), bool) for name, sketch in self._wanted.items()}
        self.parts: list[Part] = []
        joins = possible_joins(reference, graph)
        held = {piece: sketch for weight in weights for piece, sketch in self._pieces(weight, joins)}
        self._place_the_recognised(held)
        self._place_the_others_in_order(held)

    def parts_of(self, parameter: str) -> list[Part]:
        """They must cover it."""
        if self._is_open[parameter].any():
            raise CannotEdit(f"No constant of the graph could be identified as {parameter}.")
        return [part for part in self.parts if part.parameter == parameter]

    def has(self, parameter: str) -> bool:
        return parameter in self._is_open and not self._is_open[parameter].any()

    def held(self, parameter: str) -> HeldWeight:
        return _put_together(self._reference, self.parts_of(parameter))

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
            if (wanted.use, wanted.columns) == (held.use, held.columns):
                for start in _starts(held, wanted):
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


def _starts(held: _Sketch, wanted: _Sketch) -> Sequence[int]:
    """A matrix is cut into equal blocks, or else a block starts at the row that is nearest to its first."""
    rows, room = len(held.values), len(wanted.values) - len(held.values)
    if room < 0 or (room % rows and held.use != "matrix"):
        return []
    if room % rows == 0:
        return range(0, room + 1, rows)
    start = int(np.linalg.norm(wanted.values[: room + 1] - held.values[0], axis=1).argmin())
    return [start] if distance(held.values, wanted.values[start : start + rows]) < _near_enough(held) else []


def _near_enough(sketch: _Sketch) -> float:
    return policy.SAME_VECTOR if sketch.use == "vector" else policy.UNRELATED


def _use_of(parameter: str, reference: Reference) -> Use:
    module, _, name = parameter.rpartition(".")
    if name == "weight" and isinstance(reference.skeleton(module), nn.Linear):
        return "matrix"
    return "table" if module == reference.embedding else "vector"


def _cuts(spans: Sequence[tuple[int, int]], rows: int) -> Iterator[list[int]]:
    """Every way to lay these spans end to end from 0 to `rows`."""
    if rows == 0:
        yield [0]
    for first in (first for first, end in spans if end == rows):
        yield from ([*before, rows] for before in _cuts(spans, first))
