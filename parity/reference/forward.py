"""The reference over one shard: on inputs as they were fed, or running freely on its own results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from context_bins.contract.graphs import Graph
from context_bins.contract.tensors import Array
from parity.reference.model import Reference, Tweak, call_layer, call_stage

BATCH_ROWS = 128  # keeps attention's memory in proportion to the tokens
HARD = np.float32(-1e30)


class Tap(NamedTuple):
    """An output that every shard shows, compiled or not. An exit has the number of the layer after it."""

    layer: int
    kind: Literal["key", "value", "exit"]


Taps = dict[Tap, Array]  # in execution order, each [rows, heads or 1, channels]


@dataclass(frozen=True, eq=False)
class Batch:
    """Rows that go through a shard together. `real` are those that hold `tokens`."""

    graph: Graph
    tokens: range
    real: range
    entry: Array  # [rows] of ids or [rows, E]
    cos: Array
    sin: Array
    mask: Callable[[], Array]  # [rows, slots + rows]
    past: Callable[[int], Array]  # layer -> [2, H, slots, D]


def causal_mask(tokens: range, starts: Array, slots: int, window: int | None) -> Array:
    """Each row sees the past before its call's start, and the batch's own rows from there to itself."""
    rows, past = np.array(tokens)[:, None], np.arange(slots)[None]
    seen = np.concatenate((past < starts[:, None], (starts[:, None] <= rows.T) & (rows >= rows.T)), axis=1)
    if window:
        seen &= rows - np.concatenate((past, rows.T), axis=1) < window
    return np.where(seen, np.float32(0), HARD)


def as_fed(
    reference: Reference, batches: Sequence[Batch], tweaks: Sequence[Tweak] = (), until: int | None = None
) -> Taps:
    """What the shard should give for these inputs, for the batches' tokens in order, up to layer `until`."""
    graph, taps = batches[0].graph, Taps()
    hidden = [_enter(reference, graph, batch.entry, tweaks) for batch in batches]
    for layer in graph.layers:
        rows = []
        with reference.stage(reference.layers[layer], tweaks) as stage:
            for index, batch in enumerate(batches):
                mask = _layer_mask(reference, layer, batch.mask())
                hidden[index], new = call_layer(stage, hidden[index], batch.cos, batch.sin, mask, batch.past(layer))
                rows.append(new[:, :, batch.real.start : batch.real.stop])
        taps |= _cache_taps(layer, np.concatenate(rows, axis=2))
        if layer == until:
            return taps
    real = np.concatenate(
        [rows[batch.real.start : batch.real.stop] for rows, batch in zip(hidden, batches, strict=True)]
    )
    return taps | {Tap(graph.layers.stop, "exit"): _leave(reference, graph, real, tweaks)[:, None]}


class FreeRun:
    """The model as PyTorch runs it, with a cache of its own, a shard at a time."""

    def __init__(self, reference: Reference, tweaks: Sequence[Tweak] = ()) -> None:
        self._reference, self._tweaks = reference, tweaks
        self._cache: dict[int, Array] = {}

    def shard(self, graph: Graph, entry: Array) -> Taps:
        taps, hidden = Taps(), _enter(self._reference, graph, entry, self._tweaks)
        for layer in graph.layers:
            hidden = self._layer(layer, hidden, graph)
            taps |= _cache_taps(layer, self._cache[layer][:, :, -len(hidden) :])
        return taps | {Tap(graph.layers.stop, "exit"): _leave(self._reference, graph, hidden, self._tweaks)[:, None]}

    def through(self, graphs: Sequence[Graph], ids: Sequence[int]) -> Array:
        """Continue with these ids, and give what the last of the graphs should: [tokens, vocabulary or E]."""
        rows = np.array(ids)
        for graph in graphs:
            rows = self.shard(graph, rows)[Tap(graph.layers.stop, "exit")][:, 0]
        return rows

    def _layer(self, layer: int, hidden: Array, graph: Graph) -> Array:
        reference, parts = self._reference, []
        heads, size = max(port.heads.stop for port in graph.cache), graph.cache[0].head_size
        past = self._cache.get(layer, np.empty((2, heads, 0, size), np.float32))
        with reference.stage(reference.layers[layer], self._tweaks) as stage:
            for first in range(0, len(hidden), BATCH_ROWS):
                rows, start = hidden[first : first + BATCH_ROWS], past.shape[2]
                tokens = range(start, start + len(rows))
                mask = causal_mask(tokens, np.full(len(rows), start), start, reference.windows[layer])
                result, new = call_layer(stage, rows, *reference.rotary.tables(np.array(tokens)), mask, past)
                parts.append(result)
                past = np.concatenate((past, new), axis=2)
        self._cache[layer] = past
        return np.concatenate(parts)


def _enter(reference: Reference, graph: Graph, entry: Array, tweaks: Sequence[Tweak]) -> Array:
    if not graph.embeds:
        return entry
    with reference.stage(reference.embedding, tweaks) as stage:
        return call_stage(stage, entry.astype(np.int64).clip(0, reference.config.vocab_size - 1))  # pads may be junk


def _leave(reference: Reference, graph: Graph, hidden: Array, tweaks: Sequence[Tweak]) -> Array:
    for name in (reference.final_norm, reference.head) if graph.predicts else ():
        with reference.stage(name, tweaks) as stage:
            hidden = call_stage(stage, hidden)
    return hidden


def _layer_mask(reference: Reference, layer: int, mask: Array) -> Array:
    """A layer with a window of its own keeps only the last so many of the columns that the host opened."""
    if (window := reference.windows[layer]) is None or window == reference.host_window:
        return mask
    later_open = np.cumsum(mask[:, ::-1] > -1, axis=1)[:, ::-1]
    return np.where(later_open > window, HARD, mask)


def _cache_taps(layer: int, rows: Array) -> Taps:
    return {Tap(layer, "key"): rows[0].swapaxes(0, 1), Tap(layer, "value"): rows[1].swapaxes(0, 1)}
