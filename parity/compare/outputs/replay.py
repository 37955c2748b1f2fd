"""A whole run again in the reference, call by call, behind a host that makes a given mistake."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from context_bins.contract.graphs import Graph
from context_bins.contract.tensors import Array
from parity.compare.inputs.ordinary import BLOCKED, FaultyHost, HostCall, HostConventions
from parity.history.fed import KINDS, cache_shape, fed_ids
from parity.history.reading import ConversationView
from parity.reference.batch import HARD, Batch, Tap, exit_tap
from parity.reference.forward import as_fed
from parity.reference.model import Patch, Reference
from qnn_runner.feeds import Step


@dataclass(frozen=True)
class _Result:
    exit: Array  # [rows, E or vocabulary]
    cache: Array  # [layers, 2, H, real rows, D]


class Replay:
    """For a conversation that only appends. Calls before a mistake first acts are computed once, and kept."""

    def __init__(self, reference: Reference, sequence: ConversationView) -> None:
        self._reference, self._viewed, self._conversation = reference, sequence, sequence.conversation
        self._healthy: dict[tuple[int, int], _Result] = {}  # by step and shard

    def logits(self, host: FaultyHost, patches: Sequence[Patch], steps: Sequence[Step]) -> Iterator[Array]:
        """Of each step's real rows. They are computed as they are read."""
        caches = {view.graph.shard: np.zeros(cache_shape(view.graph, 0), np.float32) for view in self._viewed.views}
        is_healthy, decoded = not patches, 0
        for step in steps:
            entry, graphs = self._ids(step, host.conventions), step.pipeline.graphs
            is_decoding = step.start >= self._conversation.prompt_length and len(step.rows) == 1
            for place, shard in enumerate(host.order or range(1, len(graphs) + 1), 1):
                right = self._call(step, graphs[shard - 1], entry, caches[shard], host.conventions)
                right = replace(right, decoded=decoded if is_decoding else None)
                call = host.mistake(right)
                is_healthy = is_healthy and call is right and place == shard and host.conventions.pads == "left out"
                result = self._healthy_result(call) if is_healthy else self._run(call, patches)
                entry, caches[shard] = result.exit, np.concatenate((caches[shard], result.cache), axis=3)
            decoded += is_decoding
            yield entry[call.real]

    def _healthy_result(self, call: HostCall) -> _Result:
        key = call.step.index, call.graph.shard
        if key not in self._healthy:
            self._healthy[key] = self._run(call, ())
        return self._healthy[key]

    def _ids(self, step: Step, conventions: HostConventions) -> Array:
        ids = self._conversation.ids[step.tokens]
        if conventions.pads == "left out":
            return np.asarray(ids)
        first = self._conversation.calls.get((step.index, 1))
        padded = fed_ids(first) if first else None
        return step.padded(ids) if padded is None else padded

    def _call(self, step: Step, graph: Graph, entry: Array, cache: Array, conventions: HostConventions) -> HostCall:
        rows, count = np.arange(len(entry)), cache.shape[3]
        real = range(len(entry)) if conventions.pads == "left out" else step.rows
        filled = np.arange(count) + (graph.slots - count if conventions.fills_from_the_right else 0)
        is_real = np.isin(rows, real)
        is_counted = rows >= real.start if conventions.pads == "counted" else is_real
        opened = np.zeros((len(rows), graph.slots + len(rows)), bool)
        opened[np.ix_(is_counted, filled)] = True
        opened[:, graph.slots :] = is_counted[:, None] & (real.start <= rows) & (rows <= rows[:, None])
        if conventions.pads == "see themselves":
            opened[rows, graph.slots + rows] = True
        running = step.start + (self._viewed.offset or 0) + rows - real.start
        positions = running if conventions.pads == "counted" else np.where(is_real, running, 0)

        def past(layer: int) -> Array:
            slots = np.zeros(cache_shape(graph, graph.slots)[1:], np.float32)
            slots[:, :, filled] = cache[layer - graph.layers.start]
            return slots

        levels = None if conventions.pads == "left out" else (0.0, BLOCKED)
        tables = self._reference.rotary.tables
        return HostCall(step, graph, real, None, entry, positions, tables, filled, opened, past, levels)

    def _run(self, call: HostCall, patches: Sequence[Patch]) -> _Result:
        graph, every = call.graph, range(len(call.entry))
        opened, blocked = call.levels or (0, HARD)
        mask = np.where(call.opened, np.float32(opened), np.float32(blocked))
        cos, sin = call.tables(call.positions)
        batch = Batch(
            graph, every, every, call.entry, cos, sin, lambda _: mask, lambda at: np.ascontiguousarray(call.past(at))
        )
        taps = as_fed(self._reference, [batch], patches)
        cache = np.zeros(cache_shape(graph, len(call.real)), np.float32)
        for index, layer in enumerate(graph.layers):
            for stacked, kind in zip(cache[index], KINDS, strict=True):
                rows = taps[Tap(layer, kind)][call.real].swapaxes(0, 1)
                stacked[: len(rows), :, : rows.shape[2]] = rows
        return _Result(taps[exit_tap(graph)][:, 0], cache)
