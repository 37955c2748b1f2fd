"""One shard's calls in token order, without padding: what went in and what came out."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from context_bins.contract.graphs import CachePort, Graph, Kind
from context_bins.contract.tensors import Array, TensorSpec
from parity.history.timeline import UNKNOWN, Conversation
from parity.reference.forward import Tap
from parity.reference.rotary import Rotary
from qnn_runner.feeds import Step
from qnn_runner.trace import TracedCall

KINDS: tuple[Kind, Kind] = ("key", "value")


@dataclass(frozen=True, eq=False)
class ShardView:
    """Real values, by token. Where the trace lacks an input, the one that should have been fed stands in."""

    conversation: Conversation
    graph: Graph  # any of the shard's graphs: for its number, layers and ends
    entry: Array  # [T] of ids or [T, E]
    entry_known: Array  # [T]
    cos: Array  # [T, pairs]
    sin: Array
    cache: Array  # [layers, 2, H, T, D], as it came out
    cache_known: Array  # [layers, 2, H, T]
    exit: Array  # [T, E or vocabulary]
    exit_known: Array  # [T]

    def calls(self) -> Iterator[tuple[Step, TracedCall]]:
        for step in self.conversation.steps:
            if call := self.conversation.calls.get((step.index, self.graph.shard)):
                yield step, call

    def call(self, step: Step) -> TracedCall:
        return self.conversation.calls[step.index, self.graph.shard]

    def tap(self, tap: Tap) -> tuple[Array, Array]:
        """The values [T, heads, channels], and where they are known [T, heads]."""
        if tap.kind == "exit":
            return self.exit[:, None], self.exit_known[:, None]
        at = tap.layer - self.graph.layers.start, KINDS.index(tap.kind)
        return self.cache[at].swapaxes(0, 1), self.cache_known[at].T


def place(graph: Graph, port: CachePort) -> tuple[int, int, slice]:
    """Where a port lies on the first three axes of a shard's stacked cache."""
    return port.layer - graph.layers.start, KINDS.index(port.kind), slice(port.heads.start, port.heads.stop)


def cache_shape(graph: Graph, time: int) -> tuple[int, int, int, int, int]:
    heads = max((port.heads.stop for port in graph.cache), default=0)
    return len(graph.layers), 2, heads, time, graph.cache[0].head_size if graph.cache else 0


def tap_specs(graph: Graph, tap: Tap) -> list[TensorSpec]:
    """The output that holds each head of the tap."""
    if tap.kind == "exit":
        return [graph.exit]
    return [port.new for port in graph.cache if (port.layer, port.kind) == tap for _ in port.heads]


def real(spec: TensorSpec, native: Array, step: Step) -> Array:
    """A tensor with a row for each token -> [real rows, channels]."""
    return spec.decode(native.reshape(step.pipeline.width, -1)[step.rows.start : step.rows.stop])


def fed_past(call: TracedCall, slots: Any = slice(None), layer: int | None = None) -> Array:
    """The cache inputs at these slots, [layers, 2, H, slots, D], or one layer of them."""
    graph = call.graph
    layers, *rest = cache_shape(graph, len(np.arange(graph.slots)[slots]))
    past = np.zeros((layers if layer is None else 1, *rest), np.float32)
    for port in graph.cache:
        if port.past and layer in (None, port.layer):
            index, *within = place(graph, port)
            past[index if layer is None else 0][tuple(within)] = port.past.decode(
                port.to_rows(call.inputs[port.past.name])[:, slots]
            )
    return past if layer is None else past[0]


def has_past(call: TracedCall) -> bool:
    return all(port.past.name in call.inputs for port in call.graph.cache if port.past)


def view_shards(conversation: Conversation, rotary: Rotary) -> list[ShardView]:
    views: list[ShardView] = []
    for graph in conversation.steps[0].pipeline.graphs:
        view = _blank(conversation, graph, views[-1] if views else None, rotary)
        for step, call in view.calls():
            _read_inputs(view, step, call, rotary)
            read_outputs(view, step, call)
        views.append(view)
    return views


def _blank(conversation: Conversation, graph: Graph, before: ShardView | None, rotary: Rotary) -> ShardView:
    ids, count = conversation.ids, len(conversation.ids)
    entry, known = (before.exit.copy(), before.exit_known.copy()) if before else (ids.clip(0), ids != UNKNOWN)
    shape = cache_shape(graph, count)
    cos, sin = rotary.tables(np.arange(count))
    cache, exit = np.zeros(shape, np.float32), np.zeros((count, graph.exit.shape[-1]), np.float32)
    return ShardView(
        conversation, graph, entry, known, cos, sin, cache, np.zeros(shape[:4], bool), exit, np.zeros(count, bool)
    )


def _read_inputs(view: ShardView, step: Step, call: TracedCall, rotary: Rotary) -> None:
    graph, tokens = call.graph, slice(step.start, step.tokens.stop)
    if not graph.embeds and graph.entry.name in call.inputs:
        view.entry[tokens] = real(graph.entry, call.inputs[graph.entry.name], step)
        view.entry_known[tokens] = np.isfinite(view.entry[tokens]).all()
    elif not graph.embeds:
        view.entry[tokens] = graph.entry.decode(graph.entry.encode(view.entry[tokens]))
    if graph.positions and graph.positions.name in call.inputs:
        view.cos[tokens], view.sin[tokens] = rotary.tables(
            real(graph.positions, call.inputs[graph.positions.name], step)[:, 0]
        )
    for spec, table in ((graph.cos, view.cos), (graph.sin, view.sin)):
        if spec and spec.name in call.inputs:
            table[tokens] = real(spec, call.inputs[spec.name], step)


def read_outputs(view: ShardView, step: Step, call: TracedCall) -> None:
    graph, tokens = call.graph, slice(step.start, step.tokens.stop)
    for port in graph.cache:
        if port.new.name in call.outputs:
            at = (*place(graph, port), tokens)
            view.cache[at] = port.new.decode(
                port.to_rows(call.outputs[port.new.name])[:, step.rows.start : step.rows.stop]
            )
            view.cache_known[at] = True
    if graph.exit.name not in call.outputs:
        return
    if graph.exit_rows == graph.width:
        view.exit[tokens], view.exit_known[tokens] = (real(graph.exit, call.outputs[graph.exit.name], step), True)
    elif step.rows.stop == graph.width:
        view.exit[step.tokens[-1]] = graph.exit.decode(call.outputs[graph.exit.name]).reshape(-1)
        view.exit_known[step.tokens[-1]] = True
