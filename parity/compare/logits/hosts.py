"""A call as an ordinary host would make it, and what a mistake in the host does to it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from context_bins.contract.graphs import Graph
from context_bins.contract.tensors import Array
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


def with_levels(opened: float, blocked: float) -> Mistake:
    return lambda call: replace(call, levels=(opened, blocked))


def with_tables(tables: Tables) -> Mistake:
    return lambda call: replace(call, tables=tables)


@dataclass(frozen=True, eq=False)
class FaultyHost:
    mistake: Mistake = no_mistake
    conventions: HostConventions = USUAL
    order: tuple[int, ...] | None = None  # in which it runs the shards
