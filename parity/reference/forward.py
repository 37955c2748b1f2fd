"""The reference over one shard: on inputs as they were fed, or running freely on its own results."""

from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from context_bins.contract.graphs import Graph
from context_bins.contract.tensors import Array
from parity.reference.batch import BATCH_ROWS, HARD, Batch, Stretch, Tap, Taps, causal_mask, exit_tap
from parity.reference.layers import call_layer, call_stage
from parity.reference.model import Decoder, Tweak
from parity.reference.rotary import turned


def as_fed(
    reference: Decoder, batches: Sequence[Batch], tweaks: Sequence[Tweak] = (), until: int | None = None
) -> Taps:
    """What the shard should give for these inputs, for the batches' tokens in order, up to layer `until`."""
    graph, taps = batches[0].graph, Taps()
    hidden = [_enter(reference, graph, batch.entry, tweaks) for batch in batches]
    for outputs in _outputs_from(graph.layers.start, reference, batches, hidden, tweaks):
        taps |= outputs
        if until is not None and Tap(until, "key") in outputs:
            break
    return taps


def with_dead_layers(
    reference: Decoder, batches: Sequence[Batch], tweaks: Sequence[Tweak]
) -> Iterator[tuple[int, Iterator[Taps]]]:
    """Each layer of the shard, and the outputs after it if it added nothing. They are computed as they are read."""
    graph = batches[0].graph
    hidden = [_enter(reference, graph, batch.entry, tweaks) for batch in batches]
    for layer in graph.layers:
        yield layer, _outputs_from(layer + 1, reference, batches, hidden, tweaks)
        hidden, _ = _fed_layer(layer, reference, batches, hidden, tweaks)


def with_changed_layers(
    reference: Decoder, batches: Sequence[Batch], tweaks: Sequence[Tweak], changes: Mapping[int, Sequence[Tweak]]
) -> Iterator[list[Iterator[Taps]]]:
    """For each layer of the shard and each change to it alone, the outputs after it. They are computed as read."""
    graph = batches[0].graph
    hidden = [_enter(reference, graph, batch.entry, tweaks) for batch in batches]
    for layer in graph.layers:
        changed = [_fed_layer(layer, reference, batches, hidden, [*tweaks, change])[0] for change in changes[layer]]
        yield [_outputs_from(layer + 1, reference, batches, rows, tweaks) for rows in changed]
        hidden, _ = _fed_layer(layer, reference, batches, hidden, tweaks)


def _outputs_from(
    first_layer: int, reference: Decoder, batches: Sequence[Batch], hidden: list[Array], tweaks: Sequence[Tweak]
) -> Iterator[Taps]:
    """The keys and values of each layer in turn, and then the exit."""
    graph = batches[0].graph
    for layer in range(first_layer, graph.layers.stop):
        hidden, taps = _fed_layer(layer, reference, batches, hidden, tweaks)
        yield taps
    real = [rows[batch.real.start : batch.real.stop] for rows, batch in zip(hidden, batches, strict=True)]
    yield {exit_tap(graph): _leave(reference, graph, np.concatenate(real), tweaks)[:, None]}


def _fed_layer(
    layer: int, reference: Decoder, batches: Sequence[Batch], hidden: list[Array], tweaks: Sequence[Tweak]
) -> tuple[list[Array], Taps]:
    results, cached = [], []
    with reference.stage(reference.layers[layer], tweaks) as stage:
        for rows, batch in zip(hidden, batches, strict=True):
            mask = _layer_mask(reference, layer, batch.mask())
            result, new = call_layer(stage, rows, batch.cos, batch.sin, mask, batch.past(layer))
            results.append(result)
            cached.append(new[:, :, batch.real.start : batch.real.stop])
    return results, _cache_taps(layer, np.concatenate(cached, axis=2))


def along(
    reference: Decoder, graph: Graph, entry: Array, stretches: Sequence[Stretch], tweaks: Sequence[Tweak] = ()
) -> Taps:
    """One shard on a cache of its own, with each token seeing what its stretch says."""
    taps, hidden = Taps(), _enter(reference, graph, entry, tweaks)
    for layer in graph.layers:
        results: list[Array] = []
        cached: Array | None = None  # [2, H, tokens, D]
        with reference.stage(reference.layers[layer], tweaks) as stage:
            for stretch in stretches:
                past = cached
                if past is not None and stretch.turn is not None:
                    past = np.stack((turned(past[0], stretch.turn), past[1]))
                mask = _layer_mask(reference, layer, np.where(stretch.seen, np.float32(0), HARD))
                result, new = call_layer(stage, hidden[stretch.tokens], stretch.cos, stretch.sin, mask, past)
                results.append(result)
                cached = new if cached is None else np.concatenate((cached, new), axis=2)
        hidden = np.concatenate(results)
        taps |= _cache_taps(layer, np.asarray(cached))
    taps[exit_tap(graph)] = _leave(reference, graph, hidden, tweaks)[:, None]
    return taps


class FreeRun:
    """The model as PyTorch runs it, with a cache of its own. Each call continues the last."""

    def __init__(self, reference: Decoder, tweaks: Sequence[Tweak] = (), offset: int = 0) -> None:
        self._reference, self._tweaks = reference, tweaks
        self._offset = offset  # added to every position
        self._cache: dict[int, Array] = {}  # by layer, [2, H, tokens, D]

    def logits(self, ids: Sequence[int]) -> Array:
        """[tokens, vocabulary]"""
        return _predict(self._reference, self._last_hidden(ids), self._tweaks)

    def greedy(self, prompt: Sequence[int], limit: int, stop_ids: Collection[int]) -> list[int]:
        ids: list[int] = []
        while len(ids) < limit and not (ids and ids[-1] in stop_ids):
            last_row = self._last_hidden(ids[-1:] or prompt)[-1:]
            ids.append(int(_predict(self._reference, last_row, self._tweaks).argmax()))
        return ids

    def shard(self, graph: Graph, entry: Array) -> Taps:
        taps = Taps()
        hidden = _enter(self._reference, graph, entry, self._tweaks)
        for layer in graph.layers:
            hidden = self._layer(layer, hidden)
            taps |= _cache_taps(layer, self._cache[layer][:, :, -len(hidden) :])
        taps[exit_tap(graph)] = _leave(self._reference, graph, hidden, self._tweaks)[:, None]
        return taps

    def through(self, graphs: Sequence[Graph], ids: Sequence[int]) -> Array:
        """What the last of these graphs should give: [tokens, vocabulary or E]."""
        rows = np.array(ids)
        for graph in graphs:
            rows = self.shard(graph, rows)[exit_tap(graph)][:, 0]
        return rows

    def _last_hidden(self, ids: Sequence[int]) -> Array:
        hidden = _embed(self._reference, np.array(ids), self._tweaks)
        for layer in range(len(self._reference.layers)):
            hidden = self._layer(layer, hidden)
        return hidden

    def _layer(self, layer: int, hidden: Array) -> Array:
        reference, parts = self._reference, []
        with reference.stage(reference.layers[layer], self._tweaks) as stage:
            for first in range(0, len(hidden), BATCH_ROWS):
                rows, past = hidden[first : first + BATCH_ROWS], self._cache.get(layer)
                start = 0 if past is None else past.shape[2]
                tokens = range(start, start + len(rows))
                mask = causal_mask(tokens, np.full(len(rows), start), start, reference.windows[layer])
                cos, sin = reference.rotary.tables(np.array(tokens) + self._offset)
                result, new = call_layer(stage, rows, cos, sin, mask, past)
                parts.append(result)
                self._cache[layer] = new if past is None else np.concatenate((past, new), axis=2)
        return np.concatenate(parts)


def _enter(reference: Decoder, graph: Graph, entry: Array, tweaks: Sequence[Tweak]) -> Array:
    return _embed(reference, entry, tweaks) if graph.embeds else entry


def _leave(reference: Decoder, graph: Graph, hidden: Array, tweaks: Sequence[Tweak]) -> Array:
    return _predict(reference, hidden, tweaks) if graph.predicts else hidden


def _embed(reference: Decoder, ids: Array, tweaks: Sequence[Tweak]) -> Array:
    in_range = ids.astype(np.int64).clip(0, reference.config.vocab_size - 1)  # pads may be junk
    with reference.stage(reference.embedding, tweaks) as stage:
        return call_stage(stage, in_range)


def _predict(reference: Decoder, hidden: Array, tweaks: Sequence[Tweak]) -> Array:
    for name in (reference.final_norm, reference.head):
        with reference.stage(name, tweaks) as stage:
            hidden = call_stage(stage, hidden)
    return hidden


def _layer_mask(reference: Decoder, layer: int, mask: Array) -> Array:
    """A layer with a window of its own keeps only the last so many of the columns that the host opened."""
    window = reference.windows[layer]
    if window is None or window == reference.host_window:
        return mask
    later_open = np.cumsum(mask[:, ::-1] > -1, axis=1)[:, ::-1]
    return np.where(later_open > window, HARD, mask)


def _cache_taps(layer: int, rows: Array) -> Taps:
    return {Tap(layer, "key"): rows[0].swapaxes(0, 1), Tap(layer, "value"): rows[1].swapaxes(0, 1)}
