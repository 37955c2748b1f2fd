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
from parity.compare.outputs.joined_matrices import Joined, possible_joins
from parity.compare.weights.moved_factors import Link, links_of, moved_factors
from parity.describe.sample import Codes, Pair
from parity.measure import distance, lengths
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

    def within(self, constant: Array) -> Array:
        return constant[self.rows.start : self.rows.stop]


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


@dataclass(frozen=True, eq=False)
class HeldWeight:
    """What a graph has for one parameter."""

    reference: Reference
    parts: Sequence[Part]  # in the order of the parameter's rows
    moved: Array | None = None  # the factors that a recipe has put on it, and taken off its neighbours

    @property
    def parameter(self) -> str:
        return self.parts[0].parameter

    @property
    def use(self) -> Use:
        return self.parts[0].weight.use

    @property
    def bits(self) -> int:
        return min(part.weight.bits for part in self.parts)

    @cached_property
    def _held(self) -> Array:
        return np.concatenate([part.within(part.weight.read()) for part in self.parts])

    @cached_property
    def pair(self) -> Pair:
        """As the graph holds it, and as it should."""
        held = self._held
        right = right_values(self.reference, self.parameter)
        right = right if self.moved is None else right * self.moved
        codes = self._codes()
        return Pair(held, right, _noise(held, codes), codes)

    @property
    def values(self) -> Array:
        """For PyTorch: in the parameter's own form, and without any factors that were moved."""
        return self._for_pytorch(self._held)

    @property
    def may_be_tuned(self) -> bool:
        """It is a quantized matrix, and each of its rows is still recognised."""
        is_related = self.difference <= policy.UNRELATED and not _has_a_foreign_row(self.pair)
        return self.use == "matrix" and self.pair.codes is not None and is_related

    @property
    def rounded_to_nearest(self) -> Array:
        """For PyTorch: the checkpoint's values, on the graph's own steps."""
        right, codes = self.pair.right, self.pair.codes
        return self._for_pytorch(right if codes is None else np.rint(right / (codes.step + 1e-30)) * codes.step)

    def _for_pytorch(self, held: Array) -> Array:
        values = held if self.moved is None else held / self.moved
        shape = self.reference.skeleton("").get_parameter(self.parameter).shape
        return np.ascontiguousarray(values.reshape(shape) - gain_offset(self.reference, self.parameter))

    @cached_property
    def difference(self) -> float:
        return distance(self.pair.held, self.pair.right)

    @property
    def differs(self) -> bool:
        """By more than rounding does, or a recipe that tunes the rounding."""
        noise, size = (float(np.linalg.norm(lengths(each))) for each in (self.pair.noise, self.pair.right))
        rounding = noise / (size + 1e-30)
        is_far = self.difference > min(rounding, policy.UNRELATED) or _has_a_foreign_row(self.pair)
        return is_far and not _is_rounded_to_nearest(self.pair)

    @property
    def node(self) -> str:
        """That reads its worst part."""
        return max(self.parts, key=lambda part: distance(part.of(self.pair.held), part.of(self.pair.right))).weight.node

    def _codes(self) -> Codes | None:
        grids = [[*map(part.within, grid)] for part in self.parts if (grid := part.weight.grid())]
        if len(grids) < len(self.parts):
            return None
        step, zero = grids[0] if len(grids) == 1 else map(np.concatenate, zip(*grids, strict=True))
        return Codes(step, zero, self.bits)


def _has_a_foreign_row(pair: Pair) -> bool:
    """A few of them can hide in the rounding of all the others."""
    if pair.held.shape[1] == 1:
        return False
    allowed = np.maximum(policy.UNRELATED * lengths(pair.right), policy.FACTOR * lengths(pair.noise))
    return bool((lengths(pair.held - pair.right) > allowed + policy.EXACT_MAP * np.median(lengths(pair.right))).any())


def _is_rounded_to_nearest(pair: Pair) -> bool:
    """At 2 bits, that can be as far off as another matrix. A step beyond a row's largest value is no excuse."""
    if pair.codes is None:
        return False
    steps = np.abs(pair.codes.step) * _codes_per_step(pair.held, pair.codes)
    largest, slack = np.abs(pair.right).max(axis=1, keepdims=True), 1 + policy.FP16_ROUNDING
    return bool((steps <= slack * largest).all() and (2 * np.abs(pair.held - pair.right) <= slack * steps).all())


def _codes_per_step(held: Array, codes: Codes) -> int:
    """A grid that has no zero, and its values at half steps, is stored as the odd codes of one twice as fine."""
    some = slice(None, None, len(held) // _SKETCH_COLUMNS + 1)
    with np.errstate(all="ignore"):
        are_odd = np.rint(held[some] / codes.step[some]) % 2 == 1
    return 2 if held.shape[1] > 1 and are_odd.all() else 1


def _noise(held: Array, codes: Codes | None) -> Array:
    """A quantizer gives a row of zeros any step, so that step says nothing."""
    sizes = np.nan_to_num(lengths(held)[:, None], posinf=0) / np.sqrt(held.shape[1])
    noise = (policy.EXACT_MAP * sizes).astype(np.float32)
    if codes:
        steps = codes.step if codes.step.strides[1] else codes.step[:, :1]  # most have one for a whole row
        steps = steps * _codes_per_step(held, codes)
        has_a_step = (sizes > 0) | (held.shape[1] == 1)
        noise = np.maximum(noise, np.abs(steps) * has_a_step * np.float32(policy.RECIPE_ALLOWANCE / np.sqrt(12)))
    return np.broadcast_to(noise, held.shape)


def parameters_of(reference: Reference, graph: Graph) -> list[str]:
    """In execution order."""
    names = []
    for stage in reference.stages_of(graph):
        layer, own = reference.layer_of(stage), [name for name, _ in reference.skeleton(stage).named_parameters()]
        ranks = {module: rank for rank, module in enumerate(() if layer is None else reference.roles[layer].sources)}
        own.sort(key=lambda name: ranks.get(name.rpartition(".")[0], len(ranks)))
        names += [f"{stage}.{name}" for name in own]
    return names


def right_values(reference: Reference, parameter: str) -> Array:
    """As a graph should hold them: [rows, columns]."""
    values = reference.weight(parameter) + gain_offset(reference, parameter)
    return np.asarray(values.reshape(len(values), -1))


def all_alike(reference: Reference, parameter: str, weights: Sequence[Weight]) -> list[HeldWeight]:
    """Each constant that has its form, the nearest first. A graph may use one constant for several parameters."""
    shape, use = right_values(reference, parameter).shape, _use_of(parameter, reference)
    alike = [each for each in weights if each.use == use and math.prod(each.storage.shape) == math.prod(shape)]
    candidates = [HeldWeight(reference, [Part(weight, range(shape[0]), parameter, 0)]) for weight in alike]
    return sorted((each for each in candidates if each.pair.held.shape == shape), key=lambda each: each.difference)


def gain_offset(reference: Reference, parameter: str) -> np.float32:
    """What the model adds to a parameter before it uses it."""
    module, _, name = parameter.rpartition(".")
    return np.float32(adds_one(reference.skeleton(module), name))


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
        held = {piece: sketch for weight in weights for piece, sketch in self._pieces(weight, joins)}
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
        if writer not in self._wanted or not all(map(self.has, readers)):
            return None
        if self.has(writer):
            written = self._held(writer, moved).pair
        elif self._wanted[writer].use == "vector":
            right = right_values(self._reference, writer)
            written = Pair(np.ones_like(right), right, _noise(np.ones_like(right), None))
        else:
            return None
        rows = slice(link.start, link.start + self._wanted[readers[0]].columns)
        written = Pair(written.held[rows], written.right[rows], written.noise[rows])
        if distance(written.held, written.right) <= policy.FP16_ROUNDING:
            return None
        return moved_factors(written, [self._held(reader, moved).pair for reader in readers])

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
