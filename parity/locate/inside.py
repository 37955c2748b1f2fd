"""Inside one call of a graph with a source: every module against PyTorch, and the first that is wrong."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import dropwhile, takewhile

import numpy as np

from context_bins.contract.tensors import Array, TensorSpec
from context_bins.decoder.module_roles import Role
from context_bins.findings import Finding
from parity import policy
from parity.compare.outputs.errors import within_floors
from parity.compare.outputs.local import LocalCheck
from parity.compare.weights.joined_matrices import possible_joins
from parity.history.fed import output_taps
from parity.locate.pairing import Piece, Pieces, join
from parity.locate.probes import Point, module_values, replacing
from parity.measure import is_nearer, lengths, relative_error, scale_of
from parity.reference.model import Patch
from parity.report.words import difference
from qnn_runner.backends.protocol import Backend, run_alone
from qnn_runner.feeds import Step
from qnn_runner.programs import Program

_SAMPLE_ROWS = 4  # enough to pair tensors; errors are then measured on all rows


@dataclass(frozen=True, eq=False)
class InnerError:
    """One point as the graph computed it."""

    point: Point
    cover: tuple[Piece, ...]
    values: Array  # [rows, channels]
    error: float  # at the worst position
    floor: float

    @property
    def is_wrong(self) -> bool:
        return self.error > policy.FACTOR * self.floor


class InnerTensors:
    """`check` holds one call, judged at the precision of the graph on the host. Layers after `until` are left out."""

    def __init__(self, check: LocalCheck, step: Step, program: Program, until: int | None = None) -> None:
        self.check, self.step, self.program, self._until = check, step, program, until
        self.batch, self.inputs = check.batches[0], check.batching.full_inputs(step)
        self.rows = np.array(step.rows)

    @cached_property
    def expected(self) -> dict[Point, Array]:
        return self._module_values(self.check.base)

    @cached_property
    def values(self) -> dict[str, Array]:
        """The graph's inner tensors on the host."""
        widths = (rows.shape[1] for rows in self.expected.values())
        widest = max(*widths, *possible_joins(self.check.reference, self.batch.graph), 1)
        self.check.reference.make_room()
        return self.program.inner_values(widest)(self.inputs)

    @cached_property
    def on_host(self) -> list[InnerError]:
        floors = self._floors(self.check)
        covers = {point: self._pieces.nearest(rows[self._sample]) for point, rows in self.expected.items()}
        return [self._reading(point, cover, self.values, floors) for point, cover in covers.items() if cover]

    def right_from(self, first_layer: int) -> list[InnerError]:
        """The readings that are right on the host, less those of the layers before."""
        earlier = tuple(f"{name}." for name in self.check.reference.layers[:first_layer])
        return [each for each in self.on_host if not each.is_wrong and not each.point.module.startswith(earlier)]

    def on_backend(self, backend: Backend, check: LocalCheck, paired: Sequence[InnerError]) -> list[InnerError] | None:
        """Those points on a backend, which `check` judges. None if exposing them changes its verdict."""
        graph, floors = self.batch.graph, self._floors(check)
        names = sorted({piece.tensor for reading in paired for piece in reading.cover} - self.inputs.keys())
        specs = [TensorSpec(name, self.values[name].shape, self.values[name].dtype.name) for name in names]
        outputs = run_alone(backend, self.program.exposing(specs), self.inputs)
        passes = within_floors(check.settled(output_taps(graph, outputs, self.step.rows)))
        if passes != check.passes:
            return None
        return [self._reading(reading.point, reading.cover, self.inputs | outputs, floors) for reading in paired]

    def fits(self, reading: InnerError, patch: Patch) -> bool:
        """Whether the graph holds what the reference makes of that point when it is patched."""
        made = self._module_values([*self.check.base, patch])[reading.point]
        if not np.isfinite(made).all():
            return any(not np.isfinite(values).all() for values in self.values.values())
        cover = self._pieces.nearest(made[self._sample])
        if not cover:
            return False
        held = join(cover, self.values, self.batch.graph.width, self.rows)
        scale = np.maximum(scale_of(made), scale_of(self.expected[reading.point]))
        is_within_floor = relative_error(held, made, scale).max() <= policy.FACTOR * reading.floor
        return bool(is_within_floor) and is_nearer(np.abs(held - made), self._differences(reading, self.expected))

    def first_wrong(self, readings: list[InnerError]) -> InnerError | None:
        wrong = (each for each in readings if each.is_wrong)
        return next(
            (each for each in wrong if not (self._is_undone(each, readings) or self._is_rescaled(each, readings))), None
        )

    def wrong_sum(self, reading: InnerError, readings: list[InnerError]) -> tuple[str, str] | None:
        """The modules on either side, if the first wrong tensor comes of a residual add whose addend is right."""
        point, reference = reading.point, self.check.reference
        between = reference.residual_add(point.module)
        addend = next((each for each in readings if between and each.point == Point(between[0])), None)
        if addend is None or addend.is_wrong:
            return None
        if point.side == "in" or point.module in reference.layers:
            return between
        # A norm hides the sum. It is cleared if it makes the graph's result of some tensor that follows the addend.
        given = (replacing(Point(point.module, "in"), rows, self.batch.real) for rows in self._made_after(addend))
        is_on_host = any(each is reading for each in self.on_host)
        return between if is_on_host and any(self.fits(reading, patch) for patch in given) else None

    def is_a_product(self, reading: InnerError) -> bool:
        return reading.point.side == "out" and Point(reading.point.module, "in") in self.expected

    def worst_piece(self, reading: InnerError) -> Piece:
        difference = np.nan_to_num(reading.values - self.expected[reading.point])
        by_piece = lengths(difference.reshape(len(difference), len(reading.cover), -1)).sum(axis=0)
        return reading.cover[int(by_piece.argmax())]

    def module_of(self, reading: InnerError) -> str:
        """A linear module's input is made by its parent: attention's mixing, or the MLP's gating."""
        return reading.point.module.rpartition(".")[0] if reading.point.side == "in" else reading.point.module

    def head_of(self, reading: InnerError) -> int | None:
        """The only head that is wrong, in a tensor that is laid out by head."""
        graph, point = self.batch.graph, reading.point
        roles: tuple[Role, ...] = ("query", "key", "value") if point.side == "out" else ("attention output",)
        is_by_head = self.check.reference.has_role(point.module, *roles)
        expected = self.expected[point]
        if not (graph.cache and is_by_head) or expected.shape[1] % graph.cache[0].head_size:
            return None
        by_head = (reading.values - expected).reshape(len(expected), -1, graph.cache[0].head_size)
        errors = lengths(by_head) / scale_of(expected)[:, None]  # [rows, heads]
        worst = int(lengths(errors.T).argmax())
        others = np.delete(errors, worst, axis=1)
        return worst if others.size and lengths(others).max() <= policy.FACTOR * reading.floor else None

    def placed(self, place: Finding, reading: InnerError, between: tuple[str, str] | None = None) -> Finding:
        """At the module of the first tensor that is wrong, or at the residual add between two."""
        reference, module = self.check.reference, self.module_of(reading)
        layer = reference.layer_of(module)
        evidence = (
            f"Inside, the first wrong tensor is the {reading.point.side}put of {reading.point.module}. "
            f"It is off by {difference(reading.error)}, and rounding explains {difference(reading.floor)}."
        )
        if between and layer is not None:
            module = reference.layers[layer]
            evidence += f" That comes of a wrong sum, to which {between[0]} gives the right addend."
        layers = None if layer is None else (layer, layer)
        found = replace(place, layers=layers, layer=layer, module=module, between=between)
        return replace(found, evidence=(*place.evidence, evidence))

    def node_of(self, reading: InnerError, readings: list[InnerError]) -> str | None:
        """One that is shown to be wrong: it alone makes the tensor from right ones, and that tensor is this point.

        The nearest tensor to a point that is far off may be any other. With the true one, PyTorch gives the next.
        """
        made = self._given(reading)
        following = next(iter(self._dependent(reading, readings, made)), None)
        if following is None:
            return None
        is_this_point = relative_error(following.values, made[following.point]).max() <= policy.FACTOR * following.floor
        right = [each for each in readings[: readings.index(reading)] if not each.is_wrong]
        return self.only_node_between(right, self.worst_piece(reading).tensor) if is_this_point else None

    def only_node_between(self, right: Sequence[InnerError], tensor: str) -> str | None:
        """Copies of a right tensor are right too, and so is whatever it has come through."""
        tensors = {copy for each in right for copy in self._copies_of(each)}
        cleared = {name for node in self.program.nodes_behind(tensors, self.inputs) for name in node.outputs}
        activations = self.program.activations()
        nodes = [node for node in self.program.nodes_behind([tensor], cleared) if node.outputs[0] in activations]
        return nodes[0].label if len(nodes) == 1 else None

    @cached_property
    def _sample(self) -> Array:
        return np.unique(np.linspace(0, len(self.rows) - 1, _SAMPLE_ROWS).astype(int))

    @cached_property
    def _pieces(self) -> Pieces:
        graph = self.batch.graph
        narrowest = min((port.head_size for port in graph.cache), default=2)
        joins = possible_joins(self.check.reference, graph)
        return Pieces(self.values, graph.width, self.rows[self._sample], narrowest, joins)

    def _module_values(self, patches: Sequence[Patch]) -> dict[Point, Array]:
        return module_values(self.check.reference, self.batch, patches, self._until)

    def _reading(
        self, point: Point, cover: tuple[Piece, ...], values: Mapping[str, Array], floors: Mapping[Point, float]
    ) -> InnerError:
        rows = join(cover, values, self.batch.graph.width, self.rows)
        return InnerError(point, cover, rows, float(relative_error(rows, self.expected[point]).max()), floors[point])

    def _floors(self, check: LocalCheck) -> dict[Point, float]:
        floors = dict.fromkeys(self.expected, policy.LEAST_FLOOR)
        for seed in range(2):
            for point, noisy in self._module_values(check.noise_patches(seed)).items():
                floors[point] = max(floors[point], float(relative_error(noisy, self.expected[point]).max()))
        return floors

    def _is_rescaled(self, reading: InnerError, readings: list[InnerError]) -> bool:
        """Smoothing moves a factor for each channel from one module to the next. Unlike a faulty tensor, such a one
        does not bring PyTorch's layer any nearer to the graph's."""
        layer = self.check.reference.layer_of(reading.point.module)
        whole = Point(self.check.reference.head if layer is None else self.check.reference.layers[layer])
        result = next((each for each in readings if each.point == whole), None)
        if result is None or result is reading or reading.point.module == self.check.reference.embedding:
            return False
        if not result.is_wrong:
            return True
        # An unrelated tensor may have been paired in place of one that is scaled far.
        if not (self._differs_by_channel(reading) or reading.error > policy.UNRELATED):
            return False
        if not any(each.is_wrong and each is not reading and self._differs_by_channel(each) for each in readings):
            return False  # what one module gains, another must lose
        if not any(self._keeps_its_matrix(each) for each in readings if each.point.module.startswith(whole.module)):
            return False  # these are other weights altogether
        made = self._given(reading)
        following = self._dependent(reading, readings, made)[:1]
        if self.wrong_sum(reading, readings) or any(self.fits(each, self._replacing(reading)) for each in following):
            return False
        errors = (relative_error(result.values, values[whole]) for values in (made, self.expected))
        return not is_nearer(*errors)

    def _keeps_its_matrix(self, reading: InnerError) -> bool:
        return self.is_a_product(reading) and (not reading.is_wrong or self._differs_by_channel(reading))

    def _differs_by_channel(self, reading: InnerError) -> bool:
        if len(self.rows) < policy.LEAST_ROWS_TO_FIT:  # any one row is some other row times factors
            return False
        expected = self.expected[reading.point]
        factors = (reading.values * expected).sum(axis=0) / np.maximum((expected**2).sum(axis=0), 1e-30)
        return bool(relative_error(reading.values, expected * factors).max() <= policy.FACTOR * reading.floor)

    def _is_undone(self, reading: InnerError, readings: list[InnerError]) -> bool:
        """An exporter may fold a scale into the next matrix, and then the point has no tensor of its own. What comes
        next is right all the same, and unlike a faint fault, the graph's tensor brings PyTorch no nearer to it."""
        made, fed = self._given(reading), self.expected[reading.point]
        same = {
            point.module for point, rows in self.expected.items() if point.side == "in" and np.array_equal(rows, fed)
        }
        readers = [each for each in readings if each.point.side == "out" and each.point.module in same]
        return any(
            not (each.is_wrong or is_nearer(self._differences(each, made), self._differences(each, self.expected)))
            for each in (*self._dependent(reading, readings, made)[:1], *readers)
        )

    def _given(self, reading: InnerError) -> dict[Point, Array]:
        """Every point, when PyTorch goes on from the graph's values for this one."""
        return self._module_values([*self.check.base, self._replacing(reading)])

    def _replacing(self, reading: InnerError) -> Patch:
        return replacing(reading.point, reading.values, self.batch.real)

    def _dependent(
        self, reading: InnerError, readings: list[InnerError], given: Mapping[Point, Array]
    ) -> list[InnerError]:
        later = (each for each in readings[readings.index(reading) + 1 :] if each.point.side == "out")
        return [each for each in later if not np.array_equal(given[each.point], self.expected[each.point])]

    @staticmethod
    def _differences(reading: InnerError, values: Mapping[Point, Array]) -> Array:
        return np.asarray(np.abs(reading.values - values[reading.point]))

    def _copies_of(self, reading: InnerError) -> set[str]:
        rows = join(reading.cover, self.values, self.batch.graph.width, self.rows[self._sample])
        return {piece.tensor for piece in (*reading.cover, *self._pieces.holding(rows))}

    def _made_after(self, reading: InnerError) -> Iterator[Array]:
        """The rows of each tensor as wide as this point's, from there to the next matrix."""
        first, width = reading.cover[-1].tensor, self.batch.graph.width
        products = {weight.output for weight in self.program.weights() if weight.use == "matrix"} - {first}
        later = dropwhile(first.__ne__, self.values)
        for name in takewhile(lambda name: name not in products, later):
            if self.values[name].size == width * reading.values.shape[1] and width in self.values[name].shape:
                yield Piece(name, self.values[name].shape.index(width)).rows(self.values, width, self.rows)
