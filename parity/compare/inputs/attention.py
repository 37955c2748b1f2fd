"""The first question for the mask and the cache, which only make sense together: do the open columns hold
exactly the earlier tokens' rows?"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from context_bins.contract.graphs import CachePort, Graph
from context_bins.contract.tensors import Array, TensorSpec
from parity.compare.inputs.entries import Mismatch
from parity.history.shard_view import KINDS, ShardView, cache_shape, fed_past, has_past, place
from parity.history.timeline import fed_mask, open_columns
from qnn_runner.feeds import Step

MIN_MASK_DEPTH = 2  # shallower than this is no mask at all; deeper ones are judged by their effect


@dataclass(frozen=True)
class Leeway:
    """How far a cached value may be from the output that it came from. Each is [layers, 2, H, 1, 1]."""

    step: Array  # of this graph's input
    slack: Array  # that, and the coarsest encoding that the value may have passed through on its way
    relative: float
    low: Array  # of this graph's input
    high: Array
    narrowest: tuple[Array, Array]

    def differs(self, fed: Array, sent: Array) -> Array:
        expected = sent.clip(self.low, self.high)
        with np.errstate(invalid="ignore"):
            allowed = self.slack + self.relative * np.abs(expected)
            close = (np.abs(fed - expected) <= allowed) | (np.abs(fed - sent.clip(*self.narrowest)) <= allowed)
        return np.asarray(~close & np.isfinite(sent))


def leeway(graph: Graph, siblings: list[Graph]) -> Leeway:
    """`siblings` are all the graphs of the shard."""
    step, slack, low, high, floor, ceiling = np.zeros((6, *cache_shape(graph, 1)[:4], 1), np.float32)
    for port, *alike in zip(graph.cache, *(sibling.cache for sibling in siblings), strict=True):
        at, wanted = place(graph, port), port.past or port.new
        inputs = [other.past for other in alike if other.past and other.past.storage != wanted.storage]
        step[at] = _step(wanted)
        slack[at] = 1.01 * (_step(wanted) + max(map(_step, inputs), default=0))
        low[at], high[at] = wanted.limits
        floor[at], ceiling[at] = (
            pick(spec.limits[end] for spec in (wanted, *inputs)) for end, pick in enumerate((max, min))
        )
    # A host may keep a float cache in fp16.
    return Leeway(step, slack + 2.0**-24, 2.0**-10, low, high, (floor, ceiling))


def _step(spec: TensorSpec) -> float:
    return spec.encoding.scale if spec.encoding else 0.0


class AttentionInputs:
    """The mask and cache of one call."""

    def __init__(self, view: ShardView, step: Step, window: int | None, leeway: Leeway) -> None:
        self.view, self.step, self.window, self.leeway = view, step, window, leeway
        self.call = view.call(step)
        self.graph = self.call.graph
        self.in_sight = range(max(0, step.start + 1 - window) if window else 0, step.start)
        self.sent = view.cache[:, :, :, self.in_sight.start : step.start]  # [layers, 2, H, tokens in sight, D]
        self.known = view.cache_known[:, :, :, self.in_sight.start : step.start]
        self.past: Array | None = None  # as fed, for the tokens in sight, once it has been found to be right

    @cached_property
    def mask(self) -> Array | None:
        """The real rows, [tokens, context]."""
        mask = fed_mask(self.call)
        return None if mask is None else mask[self.step.rows.start : self.step.rows.stop]

    def check(self) -> Iterator[Mismatch]:
        count = len(self.in_sight)
        by_mask = None if self.mask is None else np.flatnonzero(open_columns(self.mask)[0, : self.graph.slots])
        candidates = [by_mask] if by_mask is not None and len(by_mask) == count else []
        candidates += self.alignments()
        slots = next((slots for slots in self._orders(candidates) if self._holds_tokens(slots)), None)
        if slots is None:
            slots = candidates[0] if len(candidates) == 3 else min(candidates, key=lambda at: self.wrong_rows(at).sum())
            yield self._cache_mismatch(slots)
        elif not self.past_is_checkable and by_mask is not None and len(by_mask) != count:
            slots = max(candidates, key=lambda at: len(np.intersect1d(at, by_mask)))
        if self.graph.mask and self.mask is not None and (problem := self._mask_problem(self.mask, slots)):
            suits_count = (
                len(candidates) == 3 and self.past is not None and not self._mask_problem(self.mask, candidates[0])
            )
            otherwise = (
                self._cache_mismatch(candidates[0]) if suits_count and self.wrong_rows(candidates[0]).any() else None
            )
            yield Mismatch("mask", self.view, self.step, self.graph.mask.name, problem, None, otherwise, slots)

    def poison(self) -> Iterator[Mismatch]:
        """What no mask can hide: zero times NaN is NaN, and so is the softmax of a row that is all -inf."""
        if (
            np.isfinite(self.view.exit[self.step.tokens]).all()
            and np.isfinite(self.view.cache[:, :, :, self.step.tokens]).all()
        ):
            return
        mask, earlier_fine = fed_mask(self.call), np.isfinite(self.sent).all()
        if self.graph.mask and mask is not None and np.isneginf(mask).all(axis=1).any():
            problem = "has a pad row that is all -inf, whose softmax is NaN. Block with a finite value"
            yield Mismatch("poison", self.view, self.step, self.graph.mask.name, problem)
        for spec in (port.past for port in self.graph.cache if port.past and port.past.name in self.call.inputs):
            if earlier_fine and not np.isfinite(self.call.inputs[spec.name]).all():
                problem = (
                    "holds NaN or infinity, which spreads even from a masked slot. Fill the cache with zeros first"
                )
                yield Mismatch("poison", self.view, self.step, spec.name, problem)
                return

    def alignments(self) -> list[Array]:
        """The slots of the tokens in sight in a cache that is filled from the left, and from the right."""
        tokens, slots = np.array(self.in_sight, int), self.graph.slots
        return [(tokens + shift).clip(0, max(slots - 1, 0)) for shift in (0, slots - self.step.start)]

    def expected_open(self, slots: Array) -> Array:
        step, graph = self.step, self.graph
        column_token = np.full(graph.context, np.iinfo(np.int32).max)
        column_token[slots] = self.in_sight
        column_token[graph.slots + step.rows.start : graph.slots + step.rows.stop] = step.tokens
        age = np.array(step.tokens)[:, None] - column_token
        return np.asarray((age >= 0) & (age < (self.window or graph.context + step.start)))

    def wrong_rows(self, slots: Array) -> Array:
        """[layers, 2, H, tokens in sight]"""
        return self._wrong(fed_past(self.call, slots))

    @property
    def past_is_checkable(self) -> bool:
        return has_past(self.call) and bool(self.known.any())

    def _wrong(self, past: Array) -> Array:
        return np.asarray(self.leeway.differs(past, self.sent).any(axis=-1) & self.known)

    def _holds_tokens(self, slots: Array) -> bool:
        if not self.in_sight or not has_past(self.call):
            return True
        past = fed_past(self.call, slots)
        self.past = past if np.array_equal(past, self.sent) or not self._wrong(past).any() else None
        return self.past is not None

    def _orders(self, candidates: list[Array]) -> Iterator[Array]:
        yield from candidates
        # Attention does not care about the order of its columns, so a ring buffer is as good as any.
        keys = fed_past(self.call, candidates[0], self.graph.layers.start)[0, 0]
        with np.errstate(all="ignore"):
            nearest = ((keys**2).sum(axis=1) - 2 * self.sent[0, 0, 0] @ keys.T).argmin(axis=1)
        if len(set(nearest)) == len(nearest):
            yield candidates[0][nearest]

    def _cache_mismatch(self, slots: Array) -> Mismatch:
        wrong = self.wrong_rows(slots)
        layer, kind, head, row = (int(index) for index in np.argwhere(wrong)[0])
        port = port_at(self.graph, layer + self.graph.layers.start, KINDS[kind], head)
        problem = (
            f"does not hold token {self.in_sight[row]}'s {port.kind} in slot {slots[row]}; "
            f"{wrong.sum()} of the shard's {self.known.sum()} cached rows are wrong"
        )
        return Mismatch("cache", self.view, self.step, (port.past or port.new).name, problem, port.layer, slots=slots)

    def _mask_problem(self, mask: Array, slots: Array) -> str | None:
        opened, expected = open_columns(mask), self.expected_open(slots)
        if (opened != expected).any():
            row, column = np.argwhere(opened != expected)[0]
            does = "opens" if opened[row, column] else "blocks"
            counts = f"{opened[row].sum()} columns are open, and {expected[row].sum()} should be"
            return f"wrongly {does} column {column} for token {self.step.start + row} ({counts})"
        if not expected.all() and mask[expected].min() - mask[~expected].max() < MIN_MASK_DEPTH:
            return f"holds {mask[expected].min():.6g} for open columns and {mask[~expected].max():.6g} for blocked ones"
        return None


def port_at(graph: Graph, layer: int, kind: str, head: int) -> CachePort:
    return next(port for port in graph.cache if (port.layer, port.kind) == (layer, kind) and head in port.heads)
