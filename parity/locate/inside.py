"""Inside one call of a graph with ONNX source: every module against PyTorch, and the first that is wrong."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from context_bins.contract.graphs import Source
from context_bins.contract.tensors import Array, TensorSpec
from context_bins.graph_files.onnx_files import exposing, load_model
from context_bins.graph_files.topology import node_label, producers
from parity.compare.outputs.local import LocalCheck, output_taps, worst_excess
from parity.locate.pairing import Piece, Pieces, join
from parity.locate.probes import Point, graph_values, module_values, spoiling
from parity.measure import FACTOR, lengths, relative_error, scale_of
from parity.reference.model import Tweak
from qnn_runner.backends.protocol import Backend, run_alone
from qnn_runner.feeds import Step

_SAMPLE_ROWS = 4  # enough to pair tensors; errors are then measured on all rows
_UNRELATED = 0.7  # a tensor further away than this is not a version of the same thing


@dataclass(frozen=True, eq=False)
class Reading:
    """One point as the graph computed it."""

    point: Point
    cover: tuple[Piece, ...]
    values: Array  # [rows, channels]
    error: float  # at the worst position
    floor: float

    @property
    def is_wrong(self) -> bool:
        return self.error > FACTOR * self.floor


class Inside:
    """`check` holds one call, judged at the precision of the graph on the host."""

    def __init__(self, check: LocalCheck, step: Step, source: Source, until: int | None = None) -> None:
        self.check, self.step, self.source, self._until = check, step, source, until
        self.batch, self.inputs = check.batches[0], check.batching.full_inputs(step)
        self.expected = module_values(check.reference, self.batch, check.base, until)
        widest = max(rows.shape[1] for rows in self.expected.values())
        check.reference.make_room()
        self.values = graph_values(self.batch.graph, source, self.inputs, widest)
        self.rows = np.array(step.rows)

    @cached_property
    def on_host(self) -> list[Reading]:
        floors = self._floors(self.check)
        covers = {point: self._pieces.nearest(rows[self._sample]) for point, rows in self.expected.items()}
        return [self._reading(point, cover, self.values, floors) for point, cover in covers.items() if cover]

    def on_backend(
        self, backend: Backend, check: LocalCheck, first_layer: int = 0, only_right: bool = True
    ) -> list[Reading] | None:
        """The same points on a backend, which `check` judges. None if exposing them changes its verdict."""
        graph, floors = self.batch.graph, self._floors(check)
        earlier = tuple(f"{name}." for name in check.reference.layers[:first_layer])
        paired = [r for r in self.on_host if not (only_right and r.is_wrong) and not r.point.module.startswith(earlier)]
        names = sorted({piece.tensor for reading in paired for piece in reading.cover} - self.inputs.keys())
        specs = [TensorSpec(name, self.values[name].shape, self.values[name].dtype.name) for name in names]
        outputs = run_alone(backend, exposing(graph, specs), self.inputs)
        fails = worst_excess(check.settled(output_taps(graph, outputs, self.step.rows))) > FACTOR
        if fails == check.passes:
            return None
        return [self._reading(reading.point, reading.cover, self.inputs | outputs, floors) for reading in paired]

    def reproduces(self, reading: Reading, tweak: Tweak) -> bool:
        """Whether the graph holds what the reference makes of that point when it is tweaked."""
        made = module_values(self.check.reference, self.batch, [*self.check.base, tweak], self._until)[reading.point]
        if not np.isfinite(made).all():
            return any(not np.isfinite(values).all() for values in self.values.values())
        if not (cover := self._pieces.nearest(made[self._sample])):
            return False
        scale = np.maximum(scale_of(made), scale_of(self.expected[reading.point]))
        error = relative_error(join(cover, self.values, self.batch.graph.width, self.rows), made, scale).max()
        return bool(error <= min(FACTOR * reading.floor, reading.error / 2))

    def worst_piece(self, reading: Reading) -> Piece:
        difference = np.nan_to_num(reading.values - self.expected[reading.point])
        return reading.cover[
            int(lengths(difference.reshape(len(difference), len(reading.cover), -1)).sum(axis=0).argmax())
        ]

    @cached_property
    def _sample(self) -> Array:
        return np.unique(np.linspace(0, len(self.rows) - 1, _SAMPLE_ROWS).astype(int))

    @cached_property
    def _pieces(self) -> Pieces:
        graph = self.batch.graph
        return Pieces(self.values, graph.width, self.rows[self._sample], graph.cache[0].head_size if graph.cache else 2)

    def first_wrong(self, readings: list[Reading]) -> Reading | None:
        return next(
            (reading for reading in readings if reading.is_wrong and not self._is_folded(reading, readings)), None
        )

    def module_of(self, reading: Reading) -> str:
        """A linear module's input is made by its parent: attention's mixing, or the MLP's gating."""
        return reading.point.module.rpartition(".")[0] if reading.point.side == "in" else reading.point.module

    def head_of(self, reading: Reading) -> int | None:
        """The head that holds nearly all of the error, in a tensor that is laid out by head."""
        graph, module = self.batch.graph, reading.point.module
        if not graph.cache or "att" not in module.rpartition(".")[0].rpartition(".")[2]:
            return None
        by_head = module.endswith(("q_proj", "k_proj", "v_proj")) == (reading.point.side == "out")
        difference = (reading.values - self.expected[reading.point]) / scale_of(self.expected[reading.point])[:, None]
        if not by_head or difference.shape[1] % graph.cache[0].head_size or reading.error > _UNRELATED:
            return None
        shares = (lengths(difference.reshape(len(difference), -1, graph.cache[0].head_size)) ** 2).sum(axis=0)
        return int(shares.argmax()) if len(shares) > 1 and shares.max() > 0.95 * shares.sum() else None

    def node_of(self, reading: Reading) -> str | None:
        """The node that wrote the worst piece, if the pieces are recognisably this point."""
        if reading.error > _UNRELATED:
            return None
        node = producers(load_model(self.source).graph).get(self.worst_piece(reading).tensor)
        return node_label(node) if node else None

    def _reading(
        self, point: Point, cover: tuple[Piece, ...], values: Mapping[str, Array], floors: Mapping[Point, float]
    ) -> Reading:
        rows = join(cover, values, self.batch.graph.width, self.rows)
        return Reading(point, cover, rows, float(relative_error(rows, self.expected[point]).max()), floors[point])

    def _floors(self, check: LocalCheck) -> dict[Point, float]:
        samples = [
            module_values(check.reference, self.batch, check.noise_tweaks(seed), self._until) for seed in range(2)
        ]
        return {
            point: max(1e-6, *(float(relative_error(sample[point], rows).max()) for sample in samples))
            for point, rows in self.expected.items()
        }

    def _is_folded(self, reading: Reading, readings: list[Reading]) -> bool:
        """An exporter may fold a scale into the next matrix, and then the point has no tensor of its own. That
        shows as a large error from which what comes next does not suffer."""
        spoiled = module_values(
            self.check.reference, self.batch, [*self.check.base, spoiling(reading.point)], self._until
        )
        later = readings[readings.index(reading) + 1 :]
        dependent = (r for r in later if r.point.side == "out" and np.isnan(spoiled[r.point]).any())
        following = next(dependent, None)
        return following is not None and not following.is_wrong and reading.error > 100 * following.floor
