"""What goes into the reference and what comes out of it. None of this needs PyTorch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple

import numpy as np

from context_bins.bundles.bundle import Bundle
from context_bins.contract.graphs import Graph, GroupName, StateKind, StatePort, precision_name
from context_bins.contract.tensors import Array
from parity import policy

BATCH_ROWS = 128  # keeps attention's memory in proportion to the tokens
HARD = np.float32(-1e30)  # blocks a column perfectly
ROOT = -1  # the parent of a first token
SKETCH = 1024  # channels that a recurrent state is folded into


class Tap(NamedTuple):
    """An output that every shard shows, compiled or not. An exit has the number of the layer after it."""

    layer: int
    kind: Literal["key", "value", "conv", "recurrent", "exit"]
    is_logits: bool = False  # a shard with the head alone ends at the same layer as the shard before it

    @property
    def is_state(self) -> bool:
        """Then a token's row is the `sketch` of the state that its call has left."""
        return self.kind in ("conv", "recurrent")


Rows = Array | Sequence[Array]  # a layer's keys and values, each [H, time, D]. A past may be padded in H and D
States = Mapping[StateKind, Array]  # of one layer, as transformers has them. Empty stands for zeros
Taps = dict[Tap, Array]  # in execution order, each [rows, heads or 1, channels]


def exit_tap(graph: Graph) -> Tap:
    return Tap(graph.layers.stop, "exit", graph.predicts)


def taps_of(graph: Graph) -> list[Tap]:
    owners = dict.fromkeys(port.layer for port in graph.cache)
    cache = [tap for layer in owners for tap in (Tap(layer, "key"), Tap(layer, "value"))]
    states = [Tap(port.layer, port.kind) for port in graph.states]
    return [*sorted((*cache, *states), key=lambda tap: tap.layer), exit_tap(graph)]


def sketch(port: StatePort, state: Array, rows: int) -> Array:
    """[rows, 1, channels]. A state can take a megabyte, so its values are summed into few channels, with random signs.

    That keeps the length of any difference to within a few percent.
    """
    values = state.ravel().clip(*port.new.limits)
    if values.size > SKETCH:
        padded = np.pad(values, (0, -values.size % SKETCH))
        values = (padded * _signs(padded.size)).reshape(-1, SKETCH).sum(axis=0)
    return np.repeat(values[None, None], rows, axis=0)


@cache
def _signs(count: int) -> Array:
    return np.random.default_rng(0).choice(np.array([-1, 1], np.float32), count)


@dataclass(frozen=True, eq=False)
class Batch:
    """Rows that go through a shard together. `real` are those that hold `tokens`."""

    graph: Graph
    tokens: range
    real: range
    entry: Array  # [rows] of ids or [rows, E]
    cos: Array  # [rows, pairs]
    sin: Array
    mask: Callable[[GroupName], Array]  # [rows, slots + rows]
    past: Callable[[int], Rows | None]  # by layer. For one in an earlier shard, these rows' own come after the slots
    ids: Array | None = None  # [rows], which some models feed to every layer
    states: Callable[[int], States | None] = lambda layer: {}  # None where they have to come from `earlier`
    earlier: Callable[[], "Batch | None"] = lambda: None  # the batch that has left those states
    counted: range | None = None  # the rows that go into the states, if not just the real ones


def with_earlier(batches: Sequence[Batch]) -> list[Batch]:
    """In order, with all that have to run first because nothing shows the states that they leave."""
    found, starts = list(batches), {batch.tokens.start for batch in batches}
    for batch in found:  # which grows
        earlier = batch.earlier()
        if earlier and earlier.tokens.start not in starts:
            starts.add(earlier.tokens.start)
            found.append(earlier)
    return sorted(found, key=lambda batch: batch.tokens.start)


@dataclass(frozen=True, eq=False)
class Segment:
    """Tokens of a free run that go through a layer together."""

    tokens: range
    ids: Array
    cos: Array  # [tokens, pairs]
    sin: Array
    seen: Array  # [tokens, all tokens up to the last of them]
    rotation: Array | None  # of the earlier tokens' keys, complex [tokens before, pairs]

    @property
    def parent(self) -> int:
        """The token that its first one follows."""
        return int(np.flatnonzero(self.seen[0, : self.tokens.start]).max(initial=ROOT))


@dataclass(frozen=True)
class Precision:
    """The arithmetic inside a graph."""

    floats: str = "float32"
    weight_bits: int | None = None
    weights_given: bool = False  # the reference has the quantized weights already, so they add no noise
    hidden_step: float = 0.0  # the residual stream is at least this coarse
    activation_bits: int | None = 16  # beside quantized weights. None for floats
    input_block: int = 0  # from 1 on, attention reads rows as the cache has them, and as `WeightsFile.block` says

    @classmethod
    def of(cls, bundle: Bundle, backends_floats: str) -> "Precision":
        floats = "float16" if "float16" in (backends_floats, *map(own_floats, bundle.graphs)) else "float32"
        if file := bundle.graphs[0].weights_file:
            return cls("float16", input_block=file.block)
        return cls(floats, bundle.weight_bits, activation_bits=bundle.activation_bits)

    @property
    def kernel_gain(self) -> float:
        """How much noisier than ONNX Runtime a backend may be."""
        is_htps_product = (self.floats, self.activation_bits) == ("float16", 16) and (self.weight_bits or 8) <= 4
        return policy.INT4_KERNEL_NOISE if is_htps_product else 1

    def __str__(self) -> str:
        if self.input_block > 1:
            return f"{self.floats} and 8-bit inputs of matrices"
        return precision_name(self.weight_bits, self.activation_bits, self.floats) if self.weight_bits else self.floats


def own_floats(graph: Graph) -> str:
    """Those that it computes in on the host."""
    return graph.source.arithmetic.floats if graph.source else "float32"


def causal_mask(tokens: range, starts: Array, slots: int, window: int | None) -> Array:
    """[tokens, slots + tokens]. A row sees the past before its call's start, and the batch from there to itself."""
    rows = np.array(tokens)[:, None]
    past, new = np.arange(slots)[None], rows.T
    sees_past = past < starts[:, None]
    sees_new = (starts[:, None] <= new) & (new <= rows)
    seen = np.concatenate((sees_past, sees_new), axis=1)
    if window:
        seen &= rows - np.concatenate((past, new), axis=1) < window
    return np.where(seen, np.float32(0), HARD)


def batch_with_no_past(graph: Graph, entry: Array, cos: Array, sin: Array) -> Batch:
    """For what a shard's first layer makes of each row before attention: its keys and values."""
    rows = range(len(entry))
    mask = causal_mask(rows, np.zeros(len(rows), int), 0, None)
    return Batch(graph, rows, rows, entry, cos, sin, lambda _: mask, lambda _: None)


def joined(past: Rows | None, new: Rows) -> list[Array]:
    """Along the time axis, without any padding of the past."""
    if past is None:
        return list(new)
    pairs = zip(past, new, strict=True)
    return [np.concatenate((old[: len(rows), :, : rows.shape[2]], rows), axis=1) for old, rows in pairs]
