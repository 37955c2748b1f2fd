"""The second question: are a shard's outputs what the reference's layers give for those same inputs?"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from context_bins.contract.graphs import Graph
from context_bins.contract.tensors import Array, TensorSpec
from parity.compare.inputs.attention import Leeway
from parity.compare.inputs.batches import Batching
from parity.history.shard_view import has_past, tap_specs
from parity.measure import FACTOR, lengths, relative_error, scale_of
from parity.reference.forward import Batch, Tap, Taps, as_fed
from parity.reference.model import Reference, Tweak
from parity.reference.noise import Precision, cache_rounding, rounding
from parity.reference.result_cache import remembered_as_fed

_NOISE_SAMPLES = 3  # one is enough to pass; nothing fails before all have been taken


@dataclass(frozen=True)
class TapError:
    """Each is [rows, heads]. The error is 0 where the output is not in the trace."""

    error: Array
    floor: Array

    @property
    def excess(self) -> Array:
        return np.asarray(self.error / self.floor)


Errors = dict[Tap, TapError]


def worst_excess(errors: Errors, rows: Array | slice = slice(None)) -> float:
    return max((float(tap.excess[rows].max(initial=0)) for tap in errors.values()), default=0.0)


class LocalCheck:
    """Some batches of one shard against the reference. `base` are mistakes already found, which it makes too."""

    def __init__(
        self,
        reference: Reference,
        batching: Batching,
        batches: Sequence[Batch],
        precision: Precision,
        base: Sequence[Tweak] = (),
    ) -> None:
        self.reference, self.batching, self.batches = reference, batching, batches
        self.view, self.precision, self.base = batching.view, precision, tuple(base)
        self.tokens = np.array([token for batch in batches for token in batch.tokens])
        self.expected = self._expect()
        self._noise = dict.fromkeys(self.expected, 0.0)
        self._samples = 0

    def of(self, batches: Sequence[Batch], base: Sequence[Tweak] | None = None) -> "LocalCheck":
        """The same question for other batches of the shard, or with other mistakes granted."""
        return LocalCheck(self.reference, self.batching, batches, self.precision, self.base if base is None else base)

    def rows_of(self, graph: Graph) -> Array:
        return np.array([batch.graph is graph for batch in self.batches for _ in batch.tokens])

    @cached_property
    def errors(self) -> Errors:
        return self.settled()

    def settled(self, observed: Taps | None = None) -> Errors:
        """The errors, with more samples of the noise taken for as long as they fail."""
        while worst_excess(errors := self.compare(self.expected, observed)) > FACTOR and self._samples < _NOISE_SAMPLES:
            self._sample_noise()
        return errors

    @property
    def passes(self) -> bool:
        return worst_excess(self.errors) <= FACTOR

    def compare(self, expected: Taps, observed: Taps | None = None) -> Errors:
        """The trace's outputs, or other `observed` ones, against the reference's or a trial's."""
        if not self._samples:
            self._sample_noise()
        return {tap: self._tap_error(tap, rows, observed) for tap, rows in expected.items()}

    def noise_tweaks(self, seed: int = 0) -> list[Tweak]:
        tweaks = [*self.base]
        if self.precision.weight_bits:
            tweaks.append(cache_rounding(self._cache_steps, new_rows=True))
        if not self._past_was_seen:
            tweaks.append(cache_rounding(self._cache_steps, new_rows=False))
        return [*tweaks, rounding(self.precision, seed)]

    @cached_property
    def _cache_steps(self) -> dict[str, Array]:
        graph = self.batches[-1].graph
        return cache_steps(self.reference, self.batching.leeways[graph], graph)

    @cached_property
    def _past_was_seen(self) -> bool:
        return all(has_past(call) for _, call in self.view.calls())

    def _expect(self) -> Taps:
        return self._as_fed(self.base, ())

    def _noisy(self, seed: int) -> Taps:
        return self._as_fed(
            self.noise_tweaks(seed), (self.precision, seed, self._past_was_seen, *self._cache_steps.values())
        )

    def _as_fed(self, tweaks: Sequence[Tweak], described: Sequence[object]) -> Taps:
        """Nothing describes the mistakes in `base`, so results with them are not kept."""
        if self.base:
            return as_fed(self.reference, self.batches, tweaks)
        return remembered_as_fed(self.reference, self.batches, tweaks, described)

    def _sample_noise(self) -> None:
        noisy = self._noisy(self._samples)
        self._samples += 1
        for tap, rows in noisy.items():
            self._noise[tap] = max(self._noise[tap], float(relative_error(rows, self.expected[tap]).max()), 1e-7)

    def _tap_error(self, tap: Tap, expected: Array, observed: Taps | None) -> TapError:
        values, known = (rows[self.tokens] for rows in self.view.tap(tap))
        if observed is not None:
            values, known = observed[tap], ~np.isnan(observed[tap]).all(axis=-1)
        low, high, step = self._edges(tap)
        scale = scale_of(expected)
        # Saturation at an edge is quantization loss, which is not this question's business.
        error = relative_error(values, expected.clip(low, high), scale)
        edge = step[:, :, 0] / 2 * np.sqrt(expected.shape[-1]) / scale
        if any(spec.dtype == "float16" for spec in tap_specs(self.batches[0].graph, tap)):
            edge = np.nan_to_num(2.0**-11 * lengths(expected) / scale)
        return TapError(np.where(known, error, 0), np.hypot(self._noise[tap], edge))

    def _edges(self, tap: Tap) -> Array:
        """The lowest value, highest value and step of the output behind each row and head: [3, rows, heads, 1]."""
        parts = []
        for batch in self.batches:
            heads = [
                (*spec.limits, spec.encoding.scale if spec.encoding else 0) for spec in tap_specs(batch.graph, tap)
            ]
            parts.append(np.repeat(np.array(heads, np.float32).T[:, None], len(batch.tokens), axis=1))
        return np.concatenate(parts, axis=1)[..., None]


def cache_steps(reference: Reference, leeway: Leeway, graph: Graph) -> dict[str, Array]:
    return {reference.layers[layer]: leeway.step[index, :, :, 0, 0] for index, layer in enumerate(graph.layers)}


def output_taps(graph: Graph, outputs: Mapping[str, Array], rows: range) -> Taps:
    """The real rows of one call's native outputs. NaN marks what the call did not give; its own NaN becomes inf."""

    def values(spec: TensorSpec) -> Array:
        if spec.name not in outputs:
            return np.full(spec.shape, np.nan, np.float32)
        return np.where(np.isnan(decoded := spec.decode(outputs[spec.name])), np.inf, decoded)

    parts: dict[Tap, list[Array]] = {}
    for port in graph.cache:
        parts.setdefault(Tap(port.layer, port.kind), []).append(port.to_rows(values(port.new)).swapaxes(0, 1))
    exit = np.full((graph.width, 1, graph.exit.shape[-1]), np.nan, np.float32)
    exit[-graph.exit_rows :, 0] = values(graph.exit).reshape(graph.exit_rows, -1)
    parts[Tap(graph.layers.stop, "exit")] = [exit]
    return {tap: np.concatenate(heads, axis=1)[rows.start : rows.stop] for tap, heads in parts.items()}
