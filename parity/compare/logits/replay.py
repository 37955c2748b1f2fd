"""A whole run again in the reference, step by step, behind many hosts at once. Each may make a mistake."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import nn

from context_bins.contract.graphs import Graph
from context_bins.contract.tensors import Array
from parity.compare.logits.hosts import BLOCKED, FaultyHost, HostCall, HostConventions
from parity.compare.outputs.quantized_weights import GraphsOwnWeights, RoundedWeights
from parity.history.fed import cache_shape, fed_ids
from parity.history.reading import ConversationView
from parity.reference.batch import HARD
from parity.reference.forward import enter, leave, windowed
from parity.reference.layers import call_layer_on_batch
from parity.reference.model import Patch, Reference
from qnn_runner.feeds import Step


@dataclass(frozen=True, eq=False)
class _Cache:
    """One shard's. Hosts share it for as long as they have done the same."""

    earlier: Array  # [layers, 2, H, tokens, D]
    newest: Array

    @cached_property
    def rows(self) -> Array:
        """With a row of zeros at the end, which stands for an empty slot."""
        empty = np.zeros((*self.earlier.shape[:3], 1, self.earlier.shape[4]), np.float32)
        return np.concatenate((self.earlier, self.newest, empty), axis=3)


def can_replay(reference: Reference, sequence: ConversationView) -> bool:
    """A conversation that only appends, of a model whose layers each keep their own cache."""
    conversation = sequence.conversation
    has_every_step = sum(len(step.rows) for step in conversation.steps) == len(conversation.ids)
    has_every_id = conversation.unbroken == len(conversation.ids)
    is_plain = has_every_step and has_every_id and conversation.only_appends(conversation.steps[-1])
    keeps_just_a_cache = all(call.has_cache and not call.recurs for call in reference.calls)
    return is_plain and keeps_just_a_cache and reference.fits_in_memory and reference.images is None


class Replay:
    """The hosts' calls go through a layer as one batch, and calls that are the same are computed once."""

    def __init__(
        self, reference: Reference, sequence: ConversationView, patches: Sequence[Patch], hosts: Sequence[FaultyHost]
    ) -> None:
        self._reference, self._sequence, self._patches = reference, sequence, patches
        empty = {view.graph.shard: np.zeros(cache_shape(view.graph, 0), np.float32) for view in sequence.views}
        caches = {shard: _Cache(rows, rows) for shard, rows in empty.items()}
        self._caches = {host: dict(caches) for host in hosts}
        self._decoded = 0
        self._layers: dict[int, nn.Module] = {}

    def keep(self, hosts: Collection[FaultyHost]) -> None:
        """The others take no further step."""
        self._caches = {host: caches for host, caches in self._caches.items() if host in hosts}

    def advance(self, step: Step) -> dict[FaultyHost, Array]:
        """Each host's last hidden state for the step's tokens. Hosts that have done the same get the same array."""
        graphs = step.pipeline.graphs
        is_decoding = step.start >= self._sequence.conversation.prompt_length and len(step.rows) == 1
        decoded = self._decoded if is_decoding else None
        ids = {pads: self._ids(step, pads) for pads in (False, True)}
        entries = {host: ids[_feeds_pads(step, host.conventions)] for host in self._caches}
        for place in range(len(graphs)):
            entries |= self._run_place(step, place, decoded, entries)
        self._decoded += is_decoding
        real = {id(rows): rows[step.rows] if len(rows) > len(step.rows) else rows for rows in entries.values()}
        return {host: real[id(rows)] for host, rows in entries.items()}

    def logits(self, hidden: Array) -> Array:
        return leave(self._reference, self._sequence.views[-1].graph, hidden, self._patches)

    def _run_place(
        self, step: Step, place: int, decoded: int | None, entries: dict[FaultyHost, Array]
    ) -> dict[FaultyHost, Array]:
        """Each host runs the shard that it has in that place."""
        graphs = step.pipeline.graphs
        right: dict[tuple[_Cache, int, HostConventions], HostCall] = {}
        callers: dict[HostCall, list[FaultyHost]] = defaultdict(list)
        for host, entry in entries.items():
            order = host.order or range(1, len(graphs) + 1)
            if place < len(order):
                graph = graphs[order[place] - 1]
                cache = self._caches[host][graph.shard]
                state = cache, id(entry), host.conventions
                if state not in right:
                    right[state] = self._right_call(step, graph, decoded, entry, cache, host.conventions)
                callers[host.mistake(right[state])].append(host)

        alike: dict[tuple[int, int], list[HostCall]] = defaultdict(list)
        for call in callers:
            alike[call.graph.shard, len(call.entry)].append(call)
        exits = {}
        for (shard, _), calls in alike.items():
            for call, hidden, new in zip(calls, *self._run(calls), strict=True):
                cache = _Cache(self._caches[callers[call][0]][shard].rows[:, :, :, :-1], new[:, :, :, call.real])
                for host in callers[call]:
                    exits[host], self._caches[host][shard] = hidden, cache
        return exits

    def _ids(self, step: Step, with_pads: bool) -> Array:
        conversation = self._sequence.conversation
        ids = np.asarray(conversation.ids[step.tokens])
        if not with_pads:
            return ids
        first = conversation.calls.get((step.index, 1))
        padded = fed_ids(first) if first else None
        return step.padded(ids) if padded is None else padded

    def _right_call(
        self, step: Step, graph: Graph, decoded: int | None, entry: Array, cache: _Cache, conventions: HostConventions
    ) -> HostCall:
        rows, count = np.arange(len(entry)), step.start
        real = step.rows if _feeds_pads(step, conventions) else range(len(entry))
        filled = np.arange(count) + (graph.slots - count if conventions.fills_from_the_right else 0)
        is_real = (real.start <= rows) & (rows < real.stop)
        is_counted = rows >= real.start if conventions.pads == "counted" else is_real
        opened = np.zeros((len(rows), graph.slots + len(rows)), bool)
        opened[np.ix_(is_counted, filled)] = True
        opened[:, graph.slots :] = is_counted[:, None] & (real.start <= rows) & (rows <= rows[:, None])
        if conventions.pads == "see themselves":
            opened[rows, graph.slots + rows] = True
        running = step.start + (self._sequence.offset or 0) + rows - real.start
        positions = running if conventions.pads == "counted" else np.where(is_real, running, 0)
        token_in = np.full(graph.slots, -1)
        token_in[filled] = np.arange(count)

        def past(layer: int, slots: Array) -> Array:
            return np.take(cache.rows[layer - graph.layers.start], token_in[slots], axis=2)

        levels = None if conventions.pads == "left out" else (0.0, BLOCKED)
        tables = self._reference.rotary.tables
        return HostCall(step, graph, real, decoded, entry, positions, tables, filled, opened, past, levels)

    def _run(self, calls: Sequence[HostCall]) -> tuple[Array, Array]:
        """Calls of one graph: their hidden states [calls, rows, E], and new rows [calls, layers, 2, H, rows, D]."""
        reference, graph = self._reference, calls[0].graph
        entries = np.stack([call.entry for call in calls])
        hidden = enter(reference, graph, np.concatenate(entries), self._patches).reshape(*entries.shape[:2], -1)
        cos, sin = (np.stack(each) for each in zip(*(call.tables(call.positions) for call in calls), strict=True))
        mask = np.stack([_compact_mask(call) for call in calls])
        cache = np.zeros((len(calls), *cache_shape(graph, entries.shape[1])), np.float32)
        ids = self._ids(calls[0].step, with_pads=entries.shape[1] > len(calls[0].step.rows))
        for index, layer in enumerate(graph.layers):
            columns = reference.rotary.columns(reference.group_name(layer))
            feed = replace(
                reference.feed(layer, cos[0], sin[0], mask[0], None, ids),
                cos=cos[..., columns],
                sin=sin[..., columns],
                mask=_within_the_window(calls, mask, reference.windows[layer]),
                past=_compact_pasts(calls, layer),
            )
            with self._layer(layer) as stage:
                result, new = call_layer_on_batch(stage, hidden, feed)
            is_dead = np.array([call.dead_layer == layer for call in calls])
            hidden = np.where(is_dead[:, None, None], hidden, result)
            for kind, rows in enumerate(new):
                cache[:, index, kind, : rows.shape[1], :, : rows.shape[3]] = rows
        if not graph.predicts:  # the head is left for the rows that are compared
            hidden = leave(reference, graph, np.concatenate(hidden), self._patches).reshape(hidden.shape)
        return hidden, cache

    @contextmanager
    def _layer(self, layer: int) -> Iterator[nn.Module]:
        """A copy that only has other weights is good for every step. Copying it takes as long as running it."""
        reference, name = self._reference, self._reference.layers[layer]
        if layer in self._layers:
            with torch.no_grad():
                yield self._layers[layer]
            return
        with reference.stage(name, self._patches) as stage:
            yield stage
        if all(isinstance(patch, GraphsOwnWeights | RoundedWeights) for patch in self._patches):
            self._layers[layer] = stage


def _feeds_pads(step: Step, conventions: HostConventions) -> bool:
    return conventions.pads != "left out" and len(step.rows) < step.pipeline.width


def _compact_mask(call: HostCall) -> Array:
    """[rows, 1 + filled + rows]. The empty slots all hold zeros, so one column has the weight of them all."""
    opened, blocked = call.levels or (0, HARD)
    mask, slots = np.where(call.opened, np.float32(opened), np.float32(blocked)), call.graph.slots
    empty = np.logaddexp.reduce(np.delete(mask[:, :slots], call.filled, axis=1), axis=1, initial=HARD)
    return np.hstack((empty[:, None], mask[:, call.filled], mask[:, slots:]))


def _within_the_window(calls: Sequence[HostCall], masks: Array, window: int | None) -> Array:
    if window is None:
        return masks
    return np.stack([windowed(mask, window + call.window_excess) for call, mask in zip(calls, masks, strict=True)])


def _compact_pasts(calls: Sequence[HostCall], layer: int) -> Array:
    """[2, calls, H, 1 + filled, D], to go with those masks."""
    _, kinds, heads, time, size = cache_shape(calls[0].graph, 1 + len(calls[0].filled))
    pasts = np.zeros((kinds, len(calls), heads, time, size), np.float32)
    for index, call in enumerate(calls):
        pasts[:, index, :, 1:] = call.past(layer, call.filled)
    return pasts
