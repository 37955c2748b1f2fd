"""The reference over one shard: on inputs as they were fed, or running freely on its own results.

Both go through `_run_layer`, and differ only in where a batch's past and mask come from. So the self-check, which runs
freely, vouches for the layers of every run.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from torch import nn

from context_bins.contract.graphs import GLOBAL, Graph, GroupName, StatePort
from context_bins.contract.images import rope_positions
from context_bins.contract.tensors import Array
from context_bins.system.spilling import is_too_large, large_zeros
from parity.reference.batch import (
    BATCH_ROWS,
    HARD,
    ROOT,
    Batch,
    Rows,
    Segment,
    States,
    Tap,
    Taps,
    exit_tap,
    joined,
    sketch,
    with_earlier,
)
from parity.reference.layers import Feed, call_layer, call_stage
from parity.reference.model import Decoder, Patch
from parity.reference.rotary import rotated


@dataclass(frozen=True, eq=False)
class _Flow:
    """Rows on their way through the layers together."""

    hidden: Array
    real: slice  # the rows that hold tokens
    ids: Array | None
    cos: Array
    sin: Array
    groups: Collection[GroupName]  # that have a mask of their own
    mask: Callable[[GroupName], Array]
    past: Callable[[int], Rows | None]  # by layer
    last: int  # the token that it ends with
    counted: slice  # the rows that go into a recurrent state
    states: Callable[[int], States | None]  # by layer. None for those that the flow ending with `parent` leaves
    parent: int | None
    ports: Sequence[StatePort] = ()  # of its graph
    keep: Callable[[int, Rows], None] = lambda layer, rows: None  # takes a layer's new keys and values
    shared: Mapping[int, Rows] = field(default_factory=dict)  # its keys and values that later layers read
    new_states: States = field(default_factory=dict)  # of the latest layer


def _run_layer(reference: Decoder, layer: int, flows: Sequence[_Flow], patches: Sequence[Patch]) -> list[_Flow]:
    """One flow after another, since each may be the past of the next."""
    call, group = reference.calls[layer], reference.group_name(layer)
    is_read_later = any(other.kv_source == layer for other in reference.calls)
    results: list[_Flow] = []
    left: dict[int | None, States] = {}  # after each flow's last token
    with reference.stage(reference.layers[layer], patches) as stage:
        for flow in flows:
            past = flow.past(layer if call.kv_source is None else call.kv_source) if call.attends else None
            if call.kv_source is not None and call.kv_source in flow.shared:
                past = joined(past, flow.shared[call.kv_source])
            window = getattr(stage, "window", None if group in flow.groups else reference.windows[layer])
            mask = windowed(flow.mask(group if group in flow.groups else GLOBAL), window)
            feed = reference.feed(layer, flow.cos, flow.sin, mask, past, flow.ids)
            if call.recurs:
                given = flow.states(layer)
                feed = replace(feed, states=left[flow.parent] if given is None else given)
                hidden, new, left[flow.last] = _call_on_some_rows(stage, flow.hidden, feed, flow.counted)
            else:
                hidden, new, left[flow.last] = call_layer(stage, flow.hidden, feed)
            if reference.images and layer < len(reference.images.deepstack) and flow.ids is not None:
                hidden = hidden + reference.images.added(layer, flow.ids)
            if new:
                flow.keep(layer, new)
            shared = {**flow.shared, layer: new} if is_read_later else flow.shared
            results.append(replace(flow, hidden=hidden, shared=shared, new_states=left[flow.last]))
    return results


def _call_on_some_rows(stage: nn.Module, hidden: Array, feed: Feed, rows: slice) -> tuple[Array, list[Array], States]:
    """The others pass the layer by, with keys and values of zero."""
    slots = feed.mask.shape[1] - len(hidden)
    mask = np.hstack((feed.mask[rows, :slots], feed.mask[rows, slots:][:, rows]))
    own, new, states = call_layer(stage, hidden[rows], replace(feed, cos=feed.cos[rows], sin=feed.sin[rows], mask=mask))
    result, (first, stop, _) = hidden.copy(), rows.indices(len(hidden))
    result[rows] = own
    return result, [np.pad(each, ((0, 0), (first, len(hidden) - stop), (0, 0))) for each in new], states


def windowed(mask: Array, window: float | None) -> Array:
    """A layer with a window of its own keeps only the last so many of the columns that the host opened."""
    if window is None:
        return mask
    later_open = np.cumsum(mask[..., ::-1] > -1, axis=-1)[..., ::-1]
    return np.where(later_open > window, HARD, mask)


def as_fed(
    reference: Decoder, batches: Sequence[Batch], patches: Sequence[Patch] = (), until: int | None = None
) -> Taps:
    """What the shard should give for these inputs, for the batches' tokens in order, up to layer `until`."""
    taps, graph = Taps(), batches[0].graph
    for outputs in _outputs_from(
        reference, graph, graph.layers.start, _fed_flows(reference, batches, patches), patches
    ):
        taps |= outputs
        if any(tap.layer == until for tap in outputs):
            break
    return taps


def with_changed_layers(
    reference: Decoder, batches: Sequence[Batch], patches: Sequence[Patch], changes: Mapping[int, Sequence[Patch]]
) -> Iterator[list[Iterator[Taps]]]:
    """For each layer of the shard and each change to it alone, the outputs after it. They are computed as read."""
    flows, graph = _fed_flows(reference, batches, patches), batches[0].graph
    for layer in graph.layers:
        changed = [_run_layer(reference, layer, flows, [*patches, change]) for change in changes[layer]]
        yield [_outputs_from(reference, graph, layer + 1, each, patches) for each in changed]
        flows = _run_layer(reference, layer, flows, patches)


def _fed_flows(reference: Decoder, batches: Sequence[Batch], patches: Sequence[Patch]) -> list[_Flow]:
    flows = []
    for batch in with_earlier(batches):
        counted, earlier = batch.counted or batch.real, batch.earlier()
        flow = _Flow(
            hidden=enter(reference, batch.graph, batch.entry, patches),
            real=slice(batch.real.start, batch.real.stop) if batch in batches else slice(0),
            ids=batch.entry if batch.graph.embeds else batch.ids,
            cos=batch.cos,
            sin=batch.sin,
            groups={GLOBAL, *batch.graph.by_group},
            mask=batch.mask,
            past=batch.past,
            last=batch.tokens[-1],
            counted=slice(counted.start, counted.stop),
            states=batch.states,
            parent=earlier.tokens[-1] if earlier else None,
            ports=batch.graph.states,
        )
        flows.append(flow)
    return flows


def _outputs_from(
    reference: Decoder, graph: Graph, first_layer: int, flows: Sequence[_Flow], patches: Sequence[Patch]
) -> Iterator[Taps]:
    """The keys, values and states of each layer in turn, and then the exit."""
    new: list[Rows] = []  # of the latest layer, for each flow
    flows = [replace(flow, keep=lambda _, rows: new.append(rows)) for flow in flows]
    for layer in range(first_layer, graph.layers.stop):
        flows, taps = _run_layer(reference, layer, flows, patches), Taps()
        if new:
            real = [[rows[:, flow.real] for rows in own] for flow, own in zip(flows, new, strict=True)]
            taps |= _cache_taps(layer, [np.concatenate(parts, axis=1) for parts in zip(*real, strict=True)])
            new.clear()
        for at, port in enumerate(graph.states):
            if port.layer == layer:
                taps[Tap(layer, port.kind)] = np.concatenate([_state_rows(flow, flow.ports[at]) for flow in flows])
        if taps:
            yield taps
    yield {exit_tap(graph): leave(reference, graph, _real_rows(flows), patches)[:, None]}


def _state_rows(flow: _Flow, port: StatePort) -> Array:
    """A graph may leave out the oldest input of a convolution, which no later row reads."""
    state = flow.new_states[port.kind][..., -port.new.shape[-1] :]
    return sketch(port, state, len(flow.hidden[flow.real]))


class ShardByShard:
    """The model on a cache of its own, cut where the shards are. Each token sees what its segment says."""

    def __init__(self, reference: Decoder, ids: Array, patches: Sequence[Patch] = ()) -> None:
        self._reference, self._patches = reference, patches
        self.entry = ids  # of the next shard
        self.shared = Taps()  # the keys and values so far that later layers read

    def run(self, graph: Graph, segments: Sequence[Segment]) -> Taps:
        """The outputs of the next shard."""
        reference, patches = self._reference, self._patches
        free, taps = FreeRun(reference, patches), Taps()
        for tap, rows in self.shared.items():
            free.cache.setdefault(tap.layer, []).append(rows.swapaxes(0, 1))
        hidden = free.advance(graph.layers, enter(reference, graph, self.entry, patches), segments)
        for layer in (layer for layer in graph.layers if layer in free.cache):
            taps |= _cache_taps(layer, free.cache[layer])
        taps[exit_tap(graph)] = leave(reference, graph, hidden, patches)[:, None]
        return self.take(graph, taps)

    def take(self, graph: Graph, taps: Taps) -> Taps:
        """Go on from these outputs of the next shard."""
        kv_sources = {call.kv_source for call in self._reference.calls}
        self.shared |= {tap: rows for tap, rows in taps.items() if tap.kind != "exit" and tap.layer in kv_sources}
        self.entry = taps[exit_tap(graph)][:, 0]
        return taps


class FreeRun:
    """The model as PyTorch runs it, with a cache of its own. Each call continues the last."""

    def __init__(self, reference: Decoder, patches: Sequence[Patch] = (), offset: int = 0) -> None:
        self._reference, self._patches = reference, patches
        self._offset = offset  # added to every position
        self._ids = np.empty(0, int)
        self.cache: dict[int, list[Array]] = {}  # by layer, keys and values
        self.states: dict[int, States] = {}  # by layer, after the last token

    def logits(self, ids: Sequence[int]) -> Array:
        """[tokens, vocabulary]"""
        return self._predict(self._last_hidden(ids))

    def greedy(self, prompt: Sequence[int], limit: int, stop_ids: Collection[int]) -> list[int]:
        ids: list[int] = []
        while len(ids) < limit and not (ids and ids[-1] in stop_ids):
            last_row = self._last_hidden(ids[-1:] or prompt)[-1:]
            ids.append(int(self._predict(last_row).argmax()))
        return ids

    def advance(self, layers: range, hidden: Array, segments: Sequence[Segment]) -> Array:
        """The hidden state of the stretches' tokens, after these layers."""
        by_segment = np.split(hidden, np.cumsum([len(segment.tokens) for segment in segments])[:-1])
        flows = [self._flow(layers, rows, segment) for rows, segment in zip(by_segment, segments, strict=True)]
        flows[0] = replace(flows[0], states=lambda layer: self.states.get(layer, {}))
        for layer in layers:
            flows = _run_layer(self._reference, layer, flows, self._patches)
            self.states[layer] = flows[-1].new_states
        return _real_rows(flows)

    def _flow(self, layers: range, hidden: Array, segment: Segment) -> _Flow:
        reference = self._reference

        def mask(_: GroupName) -> Array:
            return np.where(segment.seen, np.float32(0), HARD)

        def past(layer: int) -> Rows | None:
            if layer not in self.cache:
                return None
            # A layer of an earlier shard has these tokens' rows already.
            count = segment.tokens.start if layer in layers else segment.tokens.stop
            keys, values = (rows[:, :count] for rows in self.cache[layer])
            if segment.rotation is None:
                return keys, values
            rotation = segment.rotation[:, reference.rotary.columns(reference.group_name(layer))]
            return np.concatenate(
                (rotated(keys[:, : len(rotation)], rotation), keys[:, len(rotation) :]), axis=1
            ), values

        return _Flow(
            hidden,
            real=slice(None),
            ids=segment.ids,
            cos=segment.cos,
            sin=segment.sin,
            groups=[GLOBAL],
            mask=mask,
            past=past,
            last=segment.tokens[-1],
            counted=slice(None),
            states=lambda _: {} if segment.parent == ROOT else None,
            parent=segment.parent,
            keep=self._keep,
        )

    def _keep(self, layer: int, rows: Rows) -> None:
        self.cache[layer] = joined(self.cache.get(layer), rows)

    def appending(self, ids: Sequence[int]) -> list[Segment]:
        """Each token sees those before it, as far as the window of the whole model goes."""
        segments, window = [], self._reference.host_window or np.inf
        start, self._ids = len(self._ids), np.append(self._ids, np.array(ids, int))
        positions = rope_positions(self._reference.images, self._ids, np.arange(len(self._ids))) + self._offset
        for first in range(start, len(self._ids), BATCH_ROWS):
            tokens = range(first, min(first + BATCH_ROWS, len(self._ids)))
            distances = np.array(tokens)[:, None] - np.arange(tokens.stop)
            cos, sin = self._reference.rotary.tables(positions[tokens])
            segments.append(Segment(tokens, self._ids[tokens], cos, sin, (distances >= 0) & (distances < window), None))
        return segments

    def _last_hidden(self, ids: Sequence[int]) -> Array:
        hidden = _embed(self._reference, np.array(ids), self._patches)
        return self.advance(range(len(self._reference.layers)), hidden, self.appending(ids))

    def _predict(self, hidden: Array) -> Array:
        return _through_the_end(
            self._reference, [self._reference.final_norm, self._reference.head], hidden, self._patches
        )


def enter(reference: Decoder, graph: Graph, entry: Array, patches: Sequence[Patch]) -> Array:
    return _embed(reference, entry, patches) if graph.embeds else entry


def leave(reference: Decoder, graph: Graph, hidden: Array, patches: Sequence[Patch]) -> Array:
    return _through_the_end(reference, reference.stages_after_layers(graph), hidden, patches)


def _through_the_end(reference: Decoder, stages: Sequence[str], hidden: Array, patches: Sequence[Patch]) -> Array:
    shape = len(hidden), reference.width_after(stages[-1]) if stages else 0
    if not is_too_large(4 * shape[0] * shape[1]):
        return _through(reference, stages, hidden, patches)
    logits = large_zeros(*shape)
    for first in range(0, len(hidden), BATCH_ROWS):
        logits[first : first + BATCH_ROWS] = _through(reference, stages, hidden[first : first + BATCH_ROWS], patches)
    return logits


def _embed(reference: Decoder, ids: Array, patches: Sequence[Patch]) -> Array:
    in_range = ids.astype(np.int64).clip(0, None if reference.images else reference.vocabulary - 1)  # pads may be junk
    return _through(reference, [reference.embedding], in_range, patches)


def _through(reference: Decoder, stages: Sequence[str], rows: Array, patches: Sequence[Patch]) -> Array:
    for name in stages:
        with reference.stage(name, patches) as stage:
            rows = call_stage(stage, rows)
    return rows


def _real_rows(flows: Sequence[_Flow]) -> Array:
    return np.concatenate([flow.hidden[flow.real] for flow in flows])


def _cache_taps(layer: int, rows: Sequence[Array]) -> Taps:
    return {Tap(layer, "key"): rows[0].swapaxes(0, 1), Tap(layer, "value"): rows[1].swapaxes(0, 1)}
