"""The reference over one shard: on inputs as they were fed, or running freely on its own results."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from context_bins.contract.graphs import Graph
from context_bins.contract.tensors import Array
from parity.reference.batch import BATCH_ROWS, HARD, Batch, Rows, Stretch, Tap, Taps, causal_mask, exit_tap, joined
from parity.reference.layers import call_layer, call_stage
from parity.reference.model import Decoder, Tweak
from parity.reference.rotary import turned


@dataclass(frozen=True)
class _Flow:
    """A batch on its way through the layers."""

    batch: Batch
    hidden: Array
    new: Mapping[int, Rows] = field(default_factory=dict)  # its keys and values in the layers that lend theirs


def as_fed(
    reference: Decoder, batches: Sequence[Batch], tweaks: Sequence[Tweak] = (), until: int | None = None
) -> Taps:
    """What the shard should give for these inputs, for the batches' tokens in order, up to layer `until`."""
    taps, first_layer = Taps(), batches[0].graph.layers.start
    for outputs in _outputs_from(first_layer, reference, _entered(reference, batches, tweaks), tweaks):
        taps |= outputs
        if until is not None and Tap(until, "key") in outputs:
            break
    return taps


def with_dead_layers(
    reference: Decoder, batches: Sequence[Batch], tweaks: Sequence[Tweak]
) -> Iterator[tuple[int, Iterator[Taps]]]:
    """Each layer of the shard, and the outputs after it if it added nothing. They are computed as they are read."""
    flows = _entered(reference, batches, tweaks)
    for layer in batches[0].graph.layers:
        alive, _ = _fed_layer(layer, reference, flows, tweaks)
        dead = [_Flow(before.batch, before.hidden, after.new) for before, after in zip(flows, alive, strict=True)]
        yield layer, _outputs_from(layer + 1, reference, dead, tweaks)
        flows = alive


def with_changed_layers(
    reference: Decoder, batches: Sequence[Batch], tweaks: Sequence[Tweak], changes: Mapping[int, Sequence[Tweak]]
) -> Iterator[list[Iterator[Taps]]]:
    """For each layer of the shard and each change to it alone, the outputs after it. They are computed as read."""
    flows = _entered(reference, batches, tweaks)
    for layer in batches[0].graph.layers:
        changed = [_fed_layer(layer, reference, flows, [*tweaks, change])[0] for change in changes[layer]]
        yield [_outputs_from(layer + 1, reference, each, tweaks) for each in changed]
        flows, _ = _fed_layer(layer, reference, flows, tweaks)


def _entered(reference: Decoder, batches: Sequence[Batch], tweaks: Sequence[Tweak]) -> list[_Flow]:
    return [_Flow(batch, _enter(reference, batch.graph, batch.entry, tweaks)) for batch in batches]


def _outputs_from(first_layer: int, reference: Decoder, flows: list[_Flow], tweaks: Sequence[Tweak]) -> Iterator[Taps]:
    """The keys and values of each layer in turn, and then the exit."""
    graph = flows[0].batch.graph
    for layer in range(first_layer, graph.layers.stop):
        flows, taps = _fed_layer(layer, reference, flows, tweaks)
        if taps:
            yield taps
    real = np.concatenate([flow.hidden[flow.batch.real.start : flow.batch.real.stop] for flow in flows])
    yield {exit_tap(graph): _through(reference, reference.stages_after_layers(graph), real, tweaks)[:, None]}


def _fed_layer(layer: int, reference: Decoder, flows: list[_Flow], tweaks: Sequence[Tweak]) -> tuple[list[_Flow], Taps]:
    results, cached = [], []
    lender, lends = reference.calls[layer].lender, any(call.lender == layer for call in reference.calls)
    with reference.stage(reference.layers[layer], tweaks) as stage:
        for flow in flows:
            batch = flow.batch
            past = batch.past(layer if lender is None else lender)
            if lender is not None and lender in flow.new:
                past = joined(past, flow.new[lender])
            ids = batch.entry if batch.graph.embeds else batch.ids
            feed = reference.feed(layer, batch.cos, batch.sin, _fed_mask(reference, layer, batch), past, ids)
            hidden, new = call_layer(stage, flow.hidden, feed)
            results.append(_Flow(batch, hidden, {**flow.new, layer: new} if lends else flow.new))
            cached.append([rows[:, batch.real.start : batch.real.stop] for rows in new])
    return results, _cache_taps(layer, [np.concatenate(parts, axis=1) for parts in zip(*cached, strict=True)])


def _fed_mask(reference: Decoder, layer: int, batch: Batch) -> Array:
    slides = reference.slides(layer)
    return batch.mask(slides) if slides in batch.graph.by_group else _windowed(reference, layer, batch.mask(False))


def along(
    reference: Decoder,
    graph: Graph,
    entry: Array,
    stretches: Sequence[Stretch],
    tweaks: Sequence[Tweak] = (),
    earlier: Taps | None = None,
) -> Taps:
    """One shard on a cache of its own, with each token seeing what its stretch says.

    `earlier` are the outputs of the shards before, for layers that read their keys and values.
    """
    taps, hidden = Taps(), _enter(reference, graph, entry, tweaks)
    for layer in graph.layers:
        lender, results = reference.calls[layer].lender, []
        cached = None if lender is None else _cache_rows(lender, (earlier or {}) | taps)
        with reference.stage(reference.layers[layer], tweaks) as stage:
            for stretch in stretches:
                past = (
                    cached if lender is None or cached is None else [rows[:, : stretch.tokens.stop] for rows in cached]
                )
                if past is not None and stretch.turn is not None:
                    past = _turned(past, stretch.turn[:, reference.rotary.columns(reference.slides(layer))])
                mask = _windowed(reference, layer, np.where(stretch.seen, np.float32(0), HARD))
                feed = reference.feed(layer, stretch.cos, stretch.sin, mask, past, stretch.ids)
                result, new = call_layer(stage, hidden[stretch.tokens], feed)
                results.append(result)
                cached = joined(cached, new) if new else cached
        hidden = np.concatenate(results)
        taps |= _cache_taps(layer, cached if cached and lender is None else [])
    taps[exit_tap(graph)] = _through(reference, reference.stages_after_layers(graph), hidden, tweaks)[:, None]
    return taps


def lent_by(reference: Decoder, taps: Taps) -> Taps:
    """Those that later layers read."""
    lenders = {call.lender for call in reference.calls}
    return {tap: rows for tap, rows in taps.items() if tap.kind != "exit" and tap.layer in lenders}


def _turned(past: Sequence[Array], turn: Array) -> list[Array]:
    keys, values = past
    return [np.concatenate((turned(keys[:, : len(turn)], turn), keys[:, len(turn) :]), axis=1), values]


class FreeRun:
    """The model as PyTorch runs it, with a cache of its own. Each call continues the last."""

    def __init__(self, reference: Decoder, tweaks: Sequence[Tweak] = (), offset: int = 0) -> None:
        self._reference, self._tweaks = reference, tweaks
        self._offset = offset  # added to every position
        self.cache: dict[int, list[Array]] = {}  # by layer, keys and values

    def logits(self, ids: Sequence[int]) -> Array:
        """[tokens, vocabulary]"""
        return self._predict(self._last_hidden(ids))

    def greedy(self, prompt: Sequence[int], limit: int, stop_ids: Collection[int]) -> list[int]:
        ids: list[int] = []
        while len(ids) < limit and not (ids and ids[-1] in stop_ids):
            last_row = self._last_hidden(ids[-1:] or prompt)[-1:]
            ids.append(int(self._predict(last_row).argmax()))
        return ids

    def through(self, graphs: Sequence[Graph], ids: Sequence[int]) -> Array:
        """What the last of these graphs should give: [tokens, vocabulary or E]."""
        rows = np.array(ids)
        for graph in graphs:
            rows = _enter(self._reference, graph, rows, self._tweaks)
            for layer in graph.layers:
                rows = self._layer(layer, rows, np.array(ids))
            rows = _through(self._reference, self._reference.stages_after_layers(graph), rows, self._tweaks)
        return rows

    def _predict(self, hidden: Array) -> Array:
        return _through(self._reference, [self._reference.final_norm, self._reference.head], hidden, self._tweaks)

    def _last_hidden(self, ids: Sequence[int]) -> Array:
        hidden = _embed(self._reference, np.array(ids), self._tweaks)
        for layer in range(len(self._reference.layers)):
            hidden = self._layer(layer, hidden, np.array(ids))
        return hidden

    def _layer(self, layer: int, hidden: Array, ids: Array) -> Array:
        reference, parts = self._reference, []
        lender = reference.calls[layer].lender
        held = self.cache.get(layer if lender is None else lender)
        before = 0 if held is None else held[0].shape[1] - (0 if lender is None else len(hidden))
        with reference.stage(reference.layers[layer], self._tweaks) as stage:
            for first in range(0, len(hidden), BATCH_ROWS):
                rows = slice(first, first + BATCH_ROWS)
                tokens = range(before, before + len(hidden))[rows]
                past = self.cache.get(layer) if lender is None else [each[:, : tokens.stop] for each in held or ()]
                mask = causal_mask(tokens, np.full(len(tokens), tokens.start), tokens.start, reference.windows[layer])
                cos, sin = reference.rotary.tables(np.array(tokens) + self._offset)
                result, new = call_layer(stage, hidden[rows], reference.feed(layer, cos, sin, mask, past, ids[rows]))
                parts.append(result)
                if new:
                    self.cache[layer] = joined(past, new)
        return np.concatenate(parts)


def _enter(reference: Decoder, graph: Graph, entry: Array, tweaks: Sequence[Tweak]) -> Array:
    return _embed(reference, entry, tweaks) if graph.embeds else entry


def _embed(reference: Decoder, ids: Array, tweaks: Sequence[Tweak]) -> Array:
    in_range = ids.astype(np.int64).clip(0, reference.vocabulary - 1)  # pads may be junk
    return _through(reference, [reference.embedding], in_range, tweaks)


def _through(reference: Decoder, stages: Sequence[str], rows: Array, tweaks: Sequence[Tweak]) -> Array:
    for name in stages:
        with reference.stage(name, tweaks) as stage:
            rows = call_stage(stage, rows)
    return rows


def _windowed(reference: Decoder, layer: int, mask: Array) -> Array:
    """A layer with a window of its own keeps only the last so many of the columns that the host opened."""
    if not reference.slides(layer):
        return mask
    later_open = np.cumsum(mask[:, ::-1] > -1, axis=1)[:, ::-1]
    return np.where(later_open > (reference.windows[layer] or 0), HARD, mask)


def _cache_taps(layer: int, rows: Sequence[Array]) -> Taps:
    return {Tap(layer, "key"): rows[0].swapaxes(0, 1), Tap(layer, "value"): rows[1].swapaxes(0, 1)} if rows else {}


def _cache_rows(layer: int, taps: Taps) -> list[Array]:
    return [taps[Tap(layer, "key")].swapaxes(0, 1), taps[Tap(layer, "value")].swapaxes(0, 1)]
