"""Reading a call's tensors by their meaning. Whatever a partial dump lacks is None."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from context_bins.contract.graphs import GLOBAL, CachePort, Graph, GroupName, Kind, StatePort
from context_bins.contract.tensors import Array, Encoding, TensorSpec
from parity import policy
from parity.measure import as_slice
from parity.reference.batch import SKETCH, Tap, Taps, exit_tap, sketch, taps_of
from qnn_runner.feeds import unscattered
from qnn_runner.trace import TracedCall

KINDS: tuple[Kind, Kind] = ("key", "value")


@dataclass(frozen=True)
class StepInputs:
    """What one step shows of its place in the conversation."""

    width: int
    ids: Array | None  # [width]
    opened: Array | None  # [width, context]: the columns that the mask opens
    rope_rows: Array | None  # [width, channels]: cos and sin side by side, or positions
    window: int | None

    @property
    def open_slots(self) -> int | None:
        """How many tokens the mask says came before. It cannot say once a sliding window is full."""
        if self.opened is None:
            return None
        slots = int(self.opened[:, : -self.width].any(axis=0).sum())
        return None if slots and self.window and slots >= self.window - 1 else slots


def witnesses(calls: Sequence[TracedCall], known_ids: Array | None, window: int | None) -> StepInputs:
    """From whichever of a step's calls shows each."""
    ids = _first_present([*map(fed_ids, calls), known_ids])
    rope_rows = _first_present([_rope_rows(call) for call in calls])
    return StepInputs(calls[0].graph.width, ids, global_open_columns(calls), rope_rows, window)


def global_open_columns(calls: Sequence[TracedCall]) -> Array | None:
    """Of one step, [width, context]. Only the global group has every token in sight."""
    masks = (meant_mask(call) for call in calls if call.graph.group_name == GLOBAL)
    return next((open_columns(mask) for mask in masks if mask is not None), None)


def _first_present(arrays: Sequence[Array | None]) -> Array | None:
    return next((array for array in arrays if array is not None), None)


def _rope_rows(call: TracedCall) -> Array | None:
    """One table alone does not show positions: it does not move evenly."""
    if not has_positions(call):
        return None
    parts = [fed_rows(call, spec) for spec in position_specs(call.graph)]
    rope_rows: Array = np.hstack([part for part in parts if part is not None])
    return np.nan_to_num(rope_rows, posinf=0, neginf=0)


def position_specs(graph: Graph) -> list[TensorSpec]:
    return [spec for spec in (graph.cos, graph.sin, graph.positions) if spec]


def has_positions(call: TracedCall) -> bool:
    specs = position_specs(call.graph)
    return bool(specs) and all(spec.name in call.inputs for spec in specs)


def has_past(call: TracedCall) -> bool:
    return all(port.past.name in call.inputs for port in call.graph.cache if port.past)


def starts_with_attention(graph: Graph) -> bool:
    """Then its first keys and values depend on each token's own row alone."""
    return bool(graph.cache) and graph.cache[0].layer == graph.layers.start


def has_mask(call: TracedCall) -> bool:
    return bool(call.graph.groups) and all(group.mask.name in call.inputs for group in call.graph.groups)


def in_group(call: TracedCall, group_name: GroupName) -> TracedCall:
    """As if its graph had that cache group alone."""
    graph = call.graph.by_group.get(group_name) or replace(call.graph, groups=(), cache=())
    return call if graph is call.graph else replace(call, graph=graph)


def fed_rows(call: TracedCall, spec: TensorSpec | None) -> Array | None:
    """An input with a row for each token, as real values: [width, channels]."""
    if spec is None or spec.name not in call.inputs:
        return None
    return spec.decode(call.inputs[spec.name]).reshape(call.graph.width, -1)


def fed_index(call: TracedCall) -> int | None:
    spec = call.graph.index
    return int(call.inputs[spec.name].item()) if spec and spec.name in call.inputs else None


def fed_mask(call: TracedCall) -> Array | None:
    """As it acts: [width, slots + width]"""
    mask, index = fed_rows(call, call.graph.mask), fed_index(call)
    return meant_mask(call) if mask is None or index is None else unscattered(mask, index)


def meant_mask(call: TracedCall) -> Array | None:
    """The same, but with the call's own rows where the mask itself has them, whatever index was fed."""
    mask = fed_rows(call, call.graph.mask)
    return mask if mask is None or call.graph.index is None else unscattered(mask, index_by_mask(mask))


def index_by_mask(mask: Array) -> int:
    """The first row sees itself last."""
    return int(np.flatnonzero(open_columns(mask)[0]).max(initial=0))


def fed_ids(call: TracedCall) -> Array | None:
    """Rows of an embedding give their ids away. One that is no token's gives a negative id."""
    graph, lookup = call.graph, call.graph.entry_lookup
    if not graph.embeds or graph.entry.name not in call.inputs:
        return None
    if lookup and lookup.table:
        return lookup.table.ids_of(np.asarray(fed_rows(call, graph.entry)), graph.entry)
    return call.inputs[graph.entry.name].reshape(-1)


def open_columns(mask: Array) -> Array:
    """Softmax only sees differences, so the open columns are those at the mask's highest level."""
    top = np.nanmax(mask)
    depth = top - np.nanmin(mask)
    return np.asarray(mask >= top - min(policy.OPEN_DEPTH, policy.OPEN_SHARE * depth))


def fed_past(call: TracedCall, slots: Any = slice(None), layer: int | None = None) -> Array:
    """The cache inputs at these slots, [layers, 2, H, slots, D], or one layer of them."""
    graph = call.graph if layer is None or len(call.graph.groups) < 2 else call.graph.group_of(layer)
    layers, *rest = cache_shape(graph, len(np.arange(graph.slots)[slots]))
    past = np.zeros((layers if layer is None else 1, *rest), np.float32)
    wanted = slots if isinstance(slots, slice) else as_slice(np.asarray(slots))
    for port, (index, kind, heads) in stacked_ports(graph):
        if port.past and layer in (None, port.layer):
            rows = port.to_rows(call.inputs[port.past.name])[:, wanted]
            past[index if layer is None else 0, kind, heads, :, : port.head_size] = port.past.decode(rows)
    return past if layer is None else past[0]


def stacked_at(graph: Graph, port: CachePort) -> tuple[int, int, slice]:
    """Where a port lies on the first three axes of a shard's stacked cache."""
    return port.layer - graph.layers.start, KINDS.index(port.kind), slice(port.heads.start, port.heads.stop)


@lru_cache(maxsize=1024)
def stacked_ports(graph: Graph) -> list[tuple[CachePort, tuple[int, int, slice]]]:
    return [(port, stacked_at(graph, port)) for port in graph.cache]


def cache_shape(graph: Graph, time: int) -> tuple[int, int, int, int, int]:
    """Layers with fewer heads or channels than others, or with no cache of their own, are padded with zeros."""
    heads, size = graph.widest_cache
    return len(graph.layers), 2, heads, time, size


def port_at(graph: Graph, layer: int, kind: str, head: int) -> CachePort:
    return next(port for port in graph.cache if (port.layer, port.kind) == (layer, kind) and head in port.heads)


def tap_specs(graph: Graph, tap: Tap) -> list[TensorSpec]:
    """The output that holds each head of the tap."""
    if tap.kind == "exit":
        return [graph.exit]
    if tap.is_state:
        return [_as_sketched(port) for port in graph.states if Tap(port.layer, port.kind) == tap]
    return [port.new for port in graph.cache if Tap(port.layer, port.kind) == tap for _ in port.heads]


def _as_sketched(port: StatePort) -> TensorSpec:
    """Each channel of a sketch sums the rounding of many values, and may go beyond the limits of one."""
    spec = port.new
    if spec.encoding is None:
        return spec
    return replace(spec, dtype="int32", encoding=Encoding(spec.encoding.scale * max(spec.size / SKETCH, 1) ** 0.5, 0))


def output_taps(graph: Graph, outputs: Mapping[str, Array], rows: range) -> Taps:
    """The real rows of one call's native outputs. NaN marks what the call did not give; its own NaN becomes inf."""

    def values(spec: TensorSpec) -> Array:
        if spec.name not in outputs:
            return np.full(spec.shape, np.nan, np.float32)
        decoded = spec.decode(outputs[spec.name])
        return np.where(np.isnan(decoded), np.inf, decoded)

    parts: dict[Tap, list[Array]] = {}
    for port in graph.cache:
        parts.setdefault(Tap(port.layer, port.kind), []).append(port.to_rows(values(port.new)).swapaxes(0, 1))
    exit = np.full((graph.width, 1, graph.exit.shape[-1]), np.nan, np.float32)
    exit[-graph.exit_rows :, 0] = values(graph.exit).reshape(graph.exit_rows, -1)
    parts[exit_tap(graph)] = [exit]
    parts |= {Tap(port.layer, port.kind): [sketch(port, values(port.new), graph.width)] for port in graph.states}
    return {tap: np.concatenate(parts[tap], axis=1)[rows.start : rows.stop] for tap in taps_of(graph)}
