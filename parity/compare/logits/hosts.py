"""A call as an ordinary host would make it, and what a mistake in the host does to it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Literal

import numpy as np

from context_bins.contract.graphs import Graph
from context_bins.contract.tensors import Array, Encoding
from parity.history.fed import cache_shape, stacked_ports
from parity.reference.rotary import Tables
from qnn_runner.feeds import Step

BLOCKED = -100.0  # the usual depth, which pad rows that are blocked throughout can feel

Pads = Literal["left out", "blocked", "counted", "see themselves"]


@dataclass(frozen=True)
class HostConventions:
    """What healthy hosts differ in, and a mistake can bring to light. Empty slots are taken to hold zeros."""

    fills_from_the_right: bool = False
    pads: Pads = "left out"


USUAL = HostConventions()
EITHER_SIDE = (USUAL, HostConventions(fills_from_the_right=True))
ANY_PADS = (HostConventions(pads="blocked"), HostConventions(pads="counted"), HostConventions(pads="see themselves"))


@dataclass(frozen=True, eq=False)
class HostCall:
    step: Step
    graph: Graph
    real: range  # among its rows
    decoded: int | None  # how many tokens have been decoded before this one; None in a prompt
    entry: Array  # [rows] of ids or [rows, E]
    positions: Array  # [rows]
    tables: Tables
    filled: Array  # the slots that hold the earlier tokens
    opened: Array  # [rows, slots + rows]
    past: Callable[[int, Array], Array]  # a layer and some slots -> their rows, [2, H, those slots, D]
    levels: tuple[float, float] | None = None  # of the mask's open and blocked columns; None blocks perfectly
    window_excess: float = 0  # by which a sliding window is too long
    dead_layer: int | None = None  # that passes its input on


# It gives the very same call where it does not act. It changes the mask or the cache, and never both.
Mistake = Callable[[HostCall], HostCall]


def no_mistake(call: HostCall) -> HostCall:
    return call


def when_decoding(mistake: Mistake) -> Mistake:
    return lambda call: call if call.decoded is None else mistake(call)


def in_shard(shard: int | None, mistake: Mistake) -> Mistake:
    """None stands for every shard."""
    return lambda call: mistake(call) if shard in (None, call.graph.shard) else call


def with_past(change: Callable[[Array], Array]) -> Mistake:
    """A change of each cached row by itself."""
    return reading(lambda call, layer, slots: change(call.past(layer, slots)))


def reading(past: Callable[[HostCall, int, Array], Array]) -> Mistake:
    """Other rows in the slots, made of the right call's. An empty cache stays as it is."""
    return lambda call: replace(call, past=partial(past, call)) if call.filled.size else call


def on_the_codes(mistake: Mistake) -> Mistake:
    """The same mistake in a host that copies bytes, so that they may be read with another tensor's encoding."""

    def codes(call: HostCall, layer: int, slots: Array) -> Array:
        scale, zero_point = _cache_encodings(call.graph)[layer - call.graph.layers.start]
        return np.asarray(call.past(layer, slots) / scale + zero_point)

    def values(call: HostCall, layer: int, slots: Array) -> Array:
        scale, zero_point = _cache_encodings(call.graph)[layer - call.graph.layers.start]
        return np.asarray((call.past(layer, slots) - zero_point) * scale)

    def made_on_codes(call: HostCall) -> HostCall:
        encoded = reading(codes)(call)
        mistaken = mistake(encoded)
        return call if mistaken is encoded else reading(values)(mistaken)

    return made_on_codes


@lru_cache(maxsize=64)
def _cache_encodings(graph: Graph) -> Array:
    """Each layer's scales and zero points: [layers, 2, 2, H, 1, 1]"""
    layers, kinds, heads, *_ = cache_shape(graph, 0)
    encodings = np.ones((layers, 2, kinds, heads, 1, 1), np.float32)
    for port, (layer, kind, at) in stacked_ports(graph):
        encoding = (port.past or port.new).encoding or Encoding(1, 0)
        encodings[layer, :, kind, at] = np.reshape((encoding.scale, encoding.zero_point), (2, 1, 1, 1))
    return encodings


def with_levels(opened: float, blocked: float) -> Mistake:
    return lambda call: replace(call, levels=(opened, blocked))


def with_tables(tables: Tables) -> Mistake:
    return lambda call: replace(call, tables=tables)


@dataclass(frozen=True, eq=False)
class FaultyHost:
    mistake: Mistake = no_mistake
    conventions: HostConventions = USUAL
    order: tuple[int, ...] | None = None  # in which it runs the shards
