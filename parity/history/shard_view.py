"""One shard's calls in token order, without padding: what went in and what came out."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from context_bins.bundles.bundle import Bundle
from context_bins.contract.graphs import GLOBAL, SLIDING, Graph, GroupName
from context_bins.contract.tensors import Array
from context_bins.system.spilling import large_zeros
from parity.history.fed import KINDS, cache_shape, fed_past, fed_rows, has_past, in_group, stacked_ports
from parity.history.timeline import UNKNOWN, Conversation
from parity.reference.batch import SKETCH, Tap, sketch
from parity.reference.rotary import Rotary
from qnn_runner.feeds import Step
from qnn_runner.trace import TracedCall


@dataclass(frozen=True, eq=False)
class ShardView:
    """Real values, by token. Where the trace lacks an input, the one that should have been fed stands in."""

    conversation: Conversation
    graph: Graph  # any of the shard's graphs: for its number, layers and ends
    rotary: Rotary
    entry: Array  # [T] of ids or [T, E]
    entry_known: Array  # [T]
    cos: Array  # [T, pairs]
    sin: Array
    cache: Array  # [layers, 2, H, T, D], as it came out
    cache_known: Array  # [layers, 2, H, T]
    exit: Array  # [T, E or vocabulary]
    exit_known: Array  # [T]
    states: Mapping[Tap, tuple[Array, Array]]  # as `tap` gives them. Only a call's last token counts as known
    group: GroupName | None = None  # if it is the view of one state group among several

    def calls(self) -> Iterator[tuple[Step, TracedCall]]:
        for step in self.conversation.steps:
            if (step.index, self.graph.shard) in self.conversation.calls:
                yield step, self.call(step)

    def call(self, step: Step) -> TracedCall:
        call = self.conversation.calls[step.index, self.graph.shard]
        return call if self.group is None else in_group(call, self.group)

    @cached_property
    def by_group(self) -> list["ShardView"]:
        """Each as if the shard had that cache group alone, and with its tables alone."""
        if len(self.graph.groups) < 2 and self.rotary.sliding is None:
            return [self]
        views = []
        for group_name, graph in self.graph.by_group.items():
            is_own, columns = _ports_in(graph)[..., None], self.rotary.columns(group_name)
            view = replace(self, graph=graph, group=group_name, rotary=self.rotary.of(group_name))
            view = replace(view, cos=self.cos[:, columns], sin=self.sin[:, columns])
            cache, known = np.where(is_own[..., None], self.cache, 0), self.cache_known | ~is_own
            views.append(replace(view, cache=cache, cache_known=known))
        return views

    @cached_property
    def cache_seen(self) -> Array:
        """Where `cache_known` stands for a row, and not for padding."""
        return np.asarray(self.cache_known & _ports_in(self.graph)[..., None])

    def tap(self, tap: Tap) -> tuple[Array, Array]:
        """The values [T, heads, channels], and where they are known [T, heads]."""
        if tap.kind == "exit":
            return self.exit[:, None], self.exit_known[:, None]
        if tap.is_state:
            return self.states[tap]
        at = tap.layer - self.graph.layers.start, KINDS.index(tap.kind)
        last = [port for port in self.graph.cache if (port.layer, port.kind) == tap[:2]][-1]
        heads = last.heads.stop
        return self.cache[at][:heads, :, : last.head_size].swapaxes(0, 1), self._cache_outputs[at][:heads].T

    @property
    def has_output(self) -> Array:
        """[T]"""
        has_a_state = np.any([known[:, 0] for _, known in self.states.values()], axis=0)
        return np.asarray(self.exit_known | self._cache_outputs.any(axis=(0, 1, 2)) | has_a_state)

    @cached_property
    def _cache_outputs(self) -> Array:
        """The rows of a loaded cache are known too, but are no outputs."""
        return np.asarray(self.cache_seen & (np.arange(len(self.entry)) >= self.conversation.steps[0].start))

    def with_outputs(self, outputs: Mapping[int, Mapping[str, Array]]) -> "ShardView":
        """The same inputs, with the native outputs that something else gave for them, by step."""
        blank = {name: np.zeros_like(getattr(self, name)) for name in ("cache", "cache_known", "exit_known")}
        view = replace(
            self, **blank, exit=large_zeros(*self.exit.shape), states=_no_states(self.graph, len(self.entry))
        )
        view.cache_known[~_ports_in(self.graph)] = True
        for step, call in view.calls():
            _read_outputs(view, step, replace(call, outputs=outputs.get(step.index, {})))
        return view


def any_rotary(bundle: Bundle) -> Rotary:
    """Turns position ids into tables. With no model, any frequencies will do."""
    pairs = {group.name: group.cos.shape[-1] for graph in bundle.graphs for group in graph.groups if group.cos}
    sliding = Rotary(np.zeros(pairs[SLIDING])) if SLIDING in pairs else None
    return Rotary(np.zeros(pairs[GLOBAL]) if GLOBAL in pairs else np.array([1.0, 1e-3]), sliding=sliding)


def view_shards(
    conversation: Conversation, rotary: Rotary, tables: tuple[Array, Array] | None = None
) -> list[ShardView]:
    """`tables` stand in for those that the trace lacks. By default they are the model's, with no offset."""
    tables = tables or rotary.tables(conversation.rope_positions)
    views: list[ShardView] = []
    for graph in conversation.steps[0].pipeline.graphs:
        view = _blank(conversation, graph, rotary, views[-1] if views else None, tables)
        _read_loaded(view)
        for step, call in view.calls():
            _read_entry(view, step, call)
            _read_tables(view, step, call, rotary)
            _read_outputs(view, step, call)
        views.append(view)
    return views


def _blank(
    conversation: Conversation, graph: Graph, rotary: Rotary, before: ShardView | None, tables: tuple[Array, Array]
) -> ShardView:
    ids = conversation.ids
    shape = cache_shape(graph, len(ids))
    return ShardView(
        conversation,
        graph,
        rotary,
        entry=before.exit.copy() if before else ids.clip(0),
        entry_known=before.exit_known.copy() if before else ids != UNKNOWN,
        cos=tables[0].copy(),
        sin=tables[1].copy(),
        cache=np.zeros(shape, np.float32),
        cache_known=np.repeat(~_ports_in(graph)[..., None], len(ids), axis=-1),
        exit=large_zeros(len(ids), graph.exit.shape[-1]),
        exit_known=np.zeros(len(ids), bool),
        states=_no_states(graph, len(ids)),
    )


def _no_states(graph: Graph, tokens: int) -> dict[Tap, tuple[Array, Array]]:
    shapes = {Tap(port.layer, port.kind): (tokens, 1, min(port.new.size, SKETCH)) for port in graph.states}
    return {tap: (np.zeros(shape, np.float32), np.zeros(shape[:2], bool)) for tap, shape in shapes.items()}


def _ports_in(graph: Graph) -> Array:
    """[layers, 2, H]: what is no padding in the shard's stacked cache."""
    held = np.zeros(cache_shape(graph, 0)[:3], bool)
    for _, at in stacked_ports(graph):
        held[at] = True
    return held


def _read_loaded(view: ShardView) -> None:
    loaded, first = view.conversation.loaded, view.conversation.steps[0]
    call = view.conversation.calls.get((first.index, view.graph.shard))
    if loaded and call and has_past(call) and all(group.update != "ring" for group in call.graph.groups):
        view.cache[:, :, :, : first.start] = fed_past(call, loaded.slots)
        view.cache_known[..., : first.start] = True


def _read_entry(view: ShardView, step: Step, call: TracedCall) -> None:
    if call.graph.embeds:
        return
    spec, tokens = call.graph.entry, step.tokens
    fed = fed_rows(call, spec)
    if fed is None:
        view.entry[tokens] = spec.decode(spec.encode(view.entry[tokens]))
    else:
        view.entry[tokens] = fed[step.rows]
        view.entry_known[tokens] = True
    view.entry_known[tokens] &= np.isfinite(view.entry[tokens]).all()


def _read_tables(view: ShardView, step: Step, call: TracedCall, rotary: Rotary) -> None:
    positions = fed_rows(call, call.graph.positions)
    if positions is not None:
        view.cos[step.tokens], view.sin[step.tokens] = rotary.tables(positions[step.rows, 0])
    for group in call.graph.groups:
        at = step.tokens, rotary.columns(group.name)
        for spec, table in ((group.cos, view.cos), (group.sin, view.sin)):
            fed = fed_rows(call, spec)
            if fed is not None:
                table[at] = fed[step.rows]
            elif spec:
                table[at] = spec.decode(spec.encode(table[at]))


def _read_outputs(view: ShardView, step: Step, call: TracedCall) -> None:
    graph = call.graph
    tokens, rows = slice(step.start, step.tokens.stop), slice(step.rows.start, step.rows.stop)
    cache, known = view.cache[:, :, :, tokens], view.cache_known[..., tokens]
    for port, at in stacked_ports(graph):
        if port.new.name in call.outputs:
            cache[at][..., : port.head_size] = port.new.decode(port.to_rows(call.outputs[port.new.name])[:, rows])
            known[at] = True
    for state in (state for state in graph.states if state.new.name in call.outputs):
        sketches, is_known = view.states[Tap(state.layer, state.kind)]
        sketches[tokens] = sketch(state, state.new.decode(call.outputs[state.new.name]), len(step.rows))
        is_known[step.tokens[-1]] = True
    if call.last_logits is not None:
        view.exit[step.tokens[-1]], view.exit_known[step.tokens[-1]] = call.last_logits, True
    if graph.exit.name not in call.outputs:
        return
    native = call.outputs[graph.exit.name].reshape(graph.exit_rows, -1)
    if graph.exit_rows == graph.width:
        view.exit[tokens] = graph.exit.decode(native[rows])
        view.exit_known[tokens] = True
    elif step.rows.stop == graph.width:
        view.exit[step.tokens[-1]] = graph.exit.decode(native[0])
        view.exit_known[step.tokens[-1]] = True
