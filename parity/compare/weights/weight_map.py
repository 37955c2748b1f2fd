"""Which of a graph's constants hold which of the model's parameters. They are found by value, whatever their names."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise

import numpy as np
from torch import nn

from context_bins.contract.graphs import Graph
from context_bins.contract.tensors import Array
from context_bins.editing.stored import Use
from context_bins.editing.workspace import CannotEdit
from parity import policy
from parity.compare.weights.held import HeldWeight, Part, right_values, rounding_noise
from parity.compare.weights.joined_matrices import Joined, possible_joins
from parity.compare.weights.moved_factors import Link, links_of, moved_factors
from parity.describe.sample import Pair
from parity.measure import distance, lengths
from parity.reference.model import Reference
from qnn_runner.programs import Weight

_SKETCH_COLUMNS = 16


@dataclass(frozen=True, eq=False)
class _Sketch:
    use: Use
    columns: int
    values: Array  # a few of its columns
    sizes: Array  # [2, rows]: the logarithms of each row's length and of its largest value
    step: float = 0.0  # of a quantized vector

    @classmethod
    def of(cls, use: Use, values: Array) -> "_Sketch":
        few = values[:, :: max(values.shape[1] // _SKETCH_COLUMNS, 1)].copy()
        whole = values if use == "matrix" else few  # a table is large, and has no rival for its place
        largest = np.maximum(whole.max(axis=1), -whole.min(axis=1))
        return cls(use, values.shape[1], few, np.log(np.nan_to_num([lengths(whole), largest]) + 1e-30))

    def part(self, start: int, stop: int) -> "_Sketch":
        return replace(self, values=self.values[start:stop], sizes=self.sizes[:, start:stop])


_Pieces = dict[tuple[Weight, range], _Sketch]
_Measure = Callable[[_Sketch, _Sketch], float]  # how far a held block is from a wanted one


def parameters_of(reference: Reference, graph: Graph) -> list[str]:
    """In execution order."""
    names = []
    for stage in reference.stages_of(graph):
        layer, own = reference.layer_of(stage), [name for name, _ in reference.skeleton(stage).named_parameters()]
        ranks = {module: rank for rank, module in enumerate(() if layer is None else reference.roles[layer].sources)}
        own.sort(key=lambda name: ranks.get(name.rpartition(".")[0], len(ranks)))
        names += [f"{stage}.{name}" for name in own]
    return names


def all_alike(reference: Reference, parameter: str, weights: Sequence[Weight]) -> list[HeldWeight]:
    """Each constant that has its form, the nearest first. A graph may use one constant for several parameters."""
    shape, use = right_values(reference, parameter).shape, _use_of(parameter, reference)
    alike = [each for each in weights if each.use == use and math.prod(each.storage.shape) == math.prod(shape)]
    candidates = [HeldWeight(reference, [Part(weight, range(shape[0]), parameter, 0)]) for weight in alike]
    return sorted((each for each in candidates if each.pair.held.shape == shape), key=lambda each: each.difference)


class WeightMap:
    """It reads and writes values as PyTorch has them, whatever factors a recipe has moved between neighbours."""

    def __init__(
        self, reference: Reference, graph: Graph, weights: Sequence[Weight], parameters: Collection[str]
    ) -> None:
        self._reference, self._graph, self._weights = reference, graph, weights
        self._wanted = {
            name: _Sketch.of(_use_of(name, reference), right_values(reference, name)) for name in parameters
        }
        self._is_open = {name: np.ones(len(sketch.values), bool) for name, sketch in self._wanted.items()}
        self.parts: list[Part] = []
        joins = possible_joins(reference, graph)
        self._sketches = {piece: sketch for weight in weights for piece, sketch in self._pieces(weight, joins)}
        held = dict(self._sketches)  # those that have no place yet
        self._place_the_recognised(held, _apart)
        self._place_the_recognised(held, _apart_after_a_map)
        self._place_the_others_in_order(held)

    def parts_of(self, parameter: str) -> list[Part]:
        """They must cover it."""
        if self._is_open[parameter].any():
            raise CannotEdit(f"No constant of the graph could be identified as {parameter}.")
        return [part for part in self.parts if part.parameter == parameter]

    def has(self, parameter: str) -> bool:
        return parameter in self._is_open and not self._is_open[parameter].any()

    def held(self, parameter: str) -> HeldWeight:
        return self._held(parameter, self._moved)

    def held_or_shared(self, parameter: str) -> HeldWeight | None:
        """Equal parameters may share one constant. A gain that was folded may have none."""
        if self.has(parameter):
            return self.held(parameter)
        alike = [] if self.has_moved_factors(parameter) else all_alike(self._reference, parameter, self._weights)
        return alike[0] if alike else None

    def is_another_parameters(self, held: HeldWeight) -> bool:
        """That constant is rightly another's, and this parameter has one of its own. Gains are all much alike."""
        constants = {part.weight.storage.name for part in held.parts}
        owners = {part.parameter for part in self.parts if part.weight.storage.name in constants}
        is_elsewhere = self.has(held.parameter) and held.parameter not in owners
        return is_elsewhere and any(self.has(name) and not self.held(name).differs for name in owners)

    def has_moved_factors(self, parameter: str) -> bool:
        return parameter in self._moved

    def write(self, parameters: Mapping[str, Array], bits: int | None = None) -> None:
        stored = {name: values * _product(self._moved.get(name, [])) for name, values in parameters.items()}
        parts = [part for parameter in parameters for part in self.parts_of(parameter)]
        for weight in dict.fromkeys(part.weight for part in parts):
            old = weight.read()
            new = old.copy()
            for part in (part for part in parts if part.weight is weight):
                part.within(new)[:] = part.of(stored[part.parameter])
            if bits or not np.array_equal(new, old):
                self._require_unshared(weight, stored)
                weight.write(new, bits)

    def _require_unshared(self, weight: Weight, stored: Mapping[str, Array]) -> None:
        """A tied table is the head too, and one of them may be right."""
        sharing = [part for part in self.parts if part.weight.storage.name == weight.storage.name]
        if all(part.weight is weight for part in sharing):
            return
        names = [part.parameter for part in sharing]
        first, *others = [stored[name] if name in stored else self.held(name).pair.right for name in names]
        if not all(np.array_equal(first, other) for other in others):
            raise CannotEdit(f"One constant holds {' and '.join(names)}, which should differ. Export them untied.")

    def _held(self, parameter: str, moved: Mapping[str, Sequence[Array]]) -> HeldWeight:
        parts = sorted(self.parts_of(parameter), key=lambda part: part.start)
        return HeldWeight(self._reference, parts, _product(moved[parameter]) if parameter in moved else None)

    @cached_property
    def _moved(self) -> dict[str, list[Array]]:
        """By parameter, the factors on its rows and on its columns."""
        moved: dict[str, list[Array]] = {}
        for link in links_of(self._reference, self._graph):
            if (factors := self._moved_along(link, moved)) is not None:
                for name in {f"{link.writer}.weight", f"{link.writer}.bias"} & self._wanted.keys():
                    lost = np.ones((len(self._wanted[name].values), 1), np.float32)
                    lost[link.start : link.start + len(factors), 0] /= factors
                    moved.setdefault(name, []).append(lost)
                for reader in link.readers:
                    moved.setdefault(f"{reader}.weight", []).append(factors[None])
        return moved

    def _moved_along(self, link: Link, moved: Mapping[str, Sequence[Array]]) -> Array | None:
        writer, readers = f"{link.writer}.weight", [f"{reader}.weight" for reader in link.readers]
        if writer not in self._wanted or not all(map(self.has, readers)) or self._looks_unchanged(writer):
            return None
        if self.has(writer):
            written = self._held(writer, moved).pair
        elif self._wanted[writer].use == "vector":
            right = right_values(self._reference, writer)
            written = Pair(np.ones_like(right), right, rounding_noise(np.ones_like(right), None))
        else:
            return None
        rows = slice(link.start, link.start + self._wanted[readers[0]].columns)
        written = Pair(written.held[rows], written.right[rows], written.noise[rows])
        if distance(written.held, written.right) <= policy.FP16_ROUNDING:
            return None
        return moved_factors(written, [self._held(reader, moved).pair for reader in readers])

    def _looks_unchanged(self, parameter: str) -> bool:
        """Factors on its rows would show in any of its columns, so it need not be read again."""
        own = self.parts_of(parameter) if self.has(parameter) else []
        pairs = (
            (self._sketches[part.weight, part.rows].values, part.of(self._wanted[parameter].values)) for part in own
        )
        return bool(own) and all(distance(held, right) <= policy.FP16_ROUNDING for held, right in pairs)

    def _pieces(self, weight: Weight, joins: Joined) -> Iterator[tuple[tuple[Weight, range], _Sketch]]:
        """The fewest in which the most of it is recognised, or else has a parameter's shape."""
        whole = _Sketch.of(weight.use, weight.read())
        if weight.use == "vector" and (grid := weight.grid()):
            whole = replace(whole, step=float(np.abs(grid[0]).max()))
        rows = len(whole.values)
        tables = [len(each.values) for each in self._wanted.values() if each.use == weight.use == "table"]
        ways = [[0, rows], *([0, size] for size in tables if size < rows), *_cuts(joins.get(rows, ()), rows)]

        def pieces(ends: list[int]) -> _Pieces:
            return {(weight, range(a, b)): whole.part(a, b) for a, b in pairwise(ends)}

        def unrecognised_rows(ends: list[int], measure: _Measure) -> int:
            return sum(len(piece.values) for piece in pieces(ends).values() if not self._near(piece, measure))

        def odd_rows(ends: list[int]) -> int:
            shapes = {(len(each.values), each.columns) for each in self._wanted.values()}
            return sum(b - a for a, b in pairwise(ends) if (b - a, whole.columns) not in shapes)

        by_measure = [partial(unrecognised_rows, measure=measure) for measure in (_apart, _apart_after_a_map)]
        if len(ways) > 1 and not by_measure[0](ways[0]) and not odd_rows(ways[0]):  # it is one parameter, as most are
            ways = ways[:1]
        flaws_in_order: list[Callable[[list[int]], int]] = [*by_measure, odd_rows, len]
        for flaw in flaws_in_order:
            flaws = [*map(flaw, ways)] if len(ways) > 1 else [0]
            ways = [ends for ends, count in zip(ways, flaws, strict=True) if count == min(flaws)]
        yield from pieces(ways[0]).items()

    def _blocks(self, held: _Sketch) -> Iterator[tuple[_Sketch, str, int]]:
        """Each block of a parameter's rows that has its shape, with the parameter and the first row."""
        for name, wanted in self._wanted.items():
            if (wanted.use, wanted.columns) == (held.use, held.columns):
                for start in _starts(held, wanted):
                    yield wanted.part(start, start + len(held.values)), name, start

    def _near(self, held: _Sketch, measure: _Measure) -> list[tuple[float, str, int]]:
        blocks = ((measure(held, wanted), name, start) for wanted, name, start in self._blocks(held))
        return [block for block in blocks if block[0] < _near_enough(held)]

    def _place_the_recognised(self, held: _Pieces, measure: _Measure) -> None:
        near = [(block, piece) for piece, sketch in held.items() for block in self._near(sketch, measure)]
        for (_, name, start), piece in sorted(near, key=lambda each: each[0][0]):
            if piece in held and self._took(Part(*piece, name, start)):
                del held[piece]

    def _place_the_others_in_order(self, held: _Pieces) -> None:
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


def _product(factors: Sequence[Array]) -> Array:
    return np.asarray(math.prod(factors), np.float32)


def _apart(held: _Sketch, wanted: _Sketch) -> float:
    return distance(held.values, wanted.values)


def _apart_after_a_map(held: _Sketch, wanted: _Sketch) -> float:
    """By what the simple maps leave alone: factors keep a matrix's signs, and orders the sizes of its rows."""
    if held.use == "vector":
        return distance(held.values - np.mean(held.values - wanted.values), wanted.values)
    signs = np.sign(held.values)
    ours, theirs = (each.sizes - each.sizes.mean(axis=1, keepdims=True) for each in (held, wanted))
    by_signs = distance(signs, np.sign(wanted.values) * abs(signs)) if signs.any() else np.inf
    return min(by_signs, *map(distance, ours, theirs))


def _starts(held: _Sketch, wanted: _Sketch) -> Sequence[int]:
    """A matrix is cut into equal blocks, or else a block starts at the row that is nearest to its first."""
    rows, room = len(held.values), len(wanted.values) - len(held.values)
    if room < 0 or (room % rows and held.use != "matrix"):
        return []
    if room % rows == 0:
        return range(0, room + 1, rows)
    start = int(np.linalg.norm(wanted.values[: room + 1] - held.values[0], axis=1).argmin())
    return [start] if _apart(held, wanted.part(start, start + rows)) < _near_enough(held) else []


def _near_enough(held: _Sketch) -> float:
    """Gains are all much alike, so a vector is recognised only within its rounding."""
    if held.use != "vector":
        return policy.UNRELATED
    return policy.EXACT_MAP + held.step / (float(np.sqrt(np.mean(held.values**2))) + 1e-30)


def _use_of(parameter: str, reference: Reference) -> Use:
    module, _, name = parameter.rpartition(".")
    if name == "weight" and isinstance(reference.skeleton(module), nn.Linear | nn.Conv1d):
        return "matrix"
    return "table" if module == reference.embedding else "vector"


def _cuts(spans: Sequence[tuple[int, int]], rows: int) -> Iterator[list[int]]:
    """Every way to lay these spans end to end from 0 to `rows`."""
    if rows == 0:
        yield [0]
    for first in (first for first, end in spans if end == rows):
        yield from ([*before, rows] for before in _cuts(spans, first))
