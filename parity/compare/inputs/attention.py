"""The mask and the cache, which only make sense together: do the open columns hold exactly the earlier tokens' rows?"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from context_bins.contract.tensors import Array
from parity import policy
from parity.compare.inputs.mismatch import Mismatch
from parity.compare.inputs.tolerance import InputTolerance
from parity.history.fed import (
    KINDS,
    fed_index,
    fed_mask,
    fed_past,
    fed_rows,
    has_past,
    index_by_mask,
    meant_mask,
    open_columns,
    port_at,
)
from parity.history.shard_view import ShardView
from parity.measure import as_slice
from parity.reference.rotary import rotated
from qnn_runner.feeds import Step


@dataclass(frozen=True)
class AttentionCheck:
    """`past` is [layers, 2, H, tokens, D] as it was fed, or must have been; None if that is not known."""

    mismatches: list[Mismatch]
    past: Array | None
    tokens: Array  # those in sight, but for any that are known to be as in an earlier call


class AttentionInputs:
    """The mask and cache of one call."""

    def __init__(self, view: ShardView, step: Step, window: int | None, tolerance: InputTolerance) -> None:
        self.view, self.step, self.window, self.tolerance = view, step, window, tolerance
        self.call = view.call(step)
        self.graph = self.call.graph
        self.sight = view.conversation.lineage.sight(step, window)  # [its tokens, all tokens]
        past = view.conversation.past(step)
        self._held, self._ranks = len(past.tokens), np.flatnonzero(self.sight[0, past.tokens])
        self.in_sight, self.shift_counts = past.tokens[self._ranks], past.shift_counts[self._ranks]
        self.known = view.cache_known[:, :, :, self.in_sight]
        self._shows_a_row = bool(view.cache_seen[:, :, :, self.in_sight].any())
        self.made = view.cache[:, :, :, as_slice(self.in_sight)]  # [layers, 2, H, tokens in sight, D]
        self.sent = self._rotated(self.made)  # as they should be fed
        if self.shift_counts.any() and not view.rotary.frequencies.any():  # `diff` has no model to turn them with
            self.known[:, KINDS.index("key"), :, self.shift_counts != 0] = False

    @cached_property
    def mask(self) -> Array | None:
        """The real rows, [tokens, context]."""
        mask = meant_mask(self.call) if self._index_is_at_fault else fed_mask(self.call)
        return None if mask is None else mask[self.step.rows.start : self.step.rows.stop]

    @cached_property
    def _index_is_at_fault(self) -> bool:
        """The mask has the call's own rows just after the cached ones, and the index has them elsewhere."""
        index, mask = fed_index(self.call), fed_rows(self.call, self.graph.mask)
        return index not in (None, self._held) and mask is not None and index_by_mask(mask) == self._held

    @property
    def past_is_checkable(self) -> bool:
        return has_past(self.call) and self._shows_a_row and bool(self.known.any())

    def check(self, before: "AttentionInputs | None" = None) -> AttentionCheck:
        """`before` is the graph's last call, if that was right. Rows that are untouched since are not read again."""
        added = self._added_since(before) if before else None
        slots, past = added or self._find_tokens()
        mismatches = list(self._index_mismatch())
        if self.past_is_checkable and past is None:
            mismatches.append(self._cache_mismatch(slots))
        if mask_mismatch := self._mask_mismatch(slots, cache_is_right=not mismatches):
            mismatches.append(mask_mismatch)
        if past is None and self.known.all():
            past = self.sent.clip(self.tolerance.low, self.tolerance.high)
        tokens = self.in_sight[-added[1].shape[3] :] if added else self.in_sight
        return AttentionCheck(mismatches or list(self._poison()), past, tokens)

    def alignments(self) -> list[Array]:
        """The slots of the tokens in sight in a cache that is filled from the left, and from the right."""
        slots = self.graph.slots
        return [(self._ranks + shift).clip(0, max(slots - 1, 0)) for shift in (0, slots - self._held)]

    def expected_open(self, slots: Array) -> Array:
        """[tokens, context], if the tokens in sight are in these slots."""
        step, graph = self.step, self.graph
        opened = np.zeros((len(step.rows), graph.columns), bool)
        opened[:, slots] = self.sight[:, self.in_sight]
        opened[:, graph.slots + step.rows.start : graph.slots + step.rows.stop] = self.sight[:, step.tokens]
        return opened

    def wrong_rows(self, slots: Array) -> Array:
        """[layers, 2, H, tokens in sight]"""
        return self._wrong(fed_past(self.call, slots))

    @cached_property
    def _opened_slots(self) -> Array | None:
        return None if self.mask is None else np.flatnonzero(open_columns(self.mask)[0, : self.graph.slots])

    @cached_property
    def _slots_by_mask(self) -> Array | None:
        """The open slots, if they are as many as the tokens in sight. Older tokens leave a window sooner."""
        opened = self._opened_slots
        if self.mask is None or opened is None or len(opened) != len(self.in_sight):
            return None
        rows_that_see = open_columns(self.mask)[:, opened].sum(axis=0)
        return np.asarray(opened[np.argsort(rows_that_see, kind="stable")] if self.window else opened)

    def _added_since(self, before: "AttentionInputs") -> tuple[Array, Array] | None:
        """All the slots and the new rows as fed, if the cache has only grown, and by the right rows."""
        rewritten, slots, kept = self.call.rewritten, self._slots_by_mask, len(before.in_sight)
        if rewritten is None or rewritten.since != before.step.index or slots is None or before._slots_by_mask is None:
            return None
        has_grown = np.array_equal(slots, np.append(before._slots_by_mask, rewritten.slots))
        keeps_its_tokens = np.array_equal(self.in_sight[:kept], before.in_sight)
        if (
            not (has_grown and keeps_its_tokens and self.known.all())
            or self.shift_counts.any()
            or before.shift_counts.any()
        ):
            return None
        rows = fed_past(replace(self.call, inputs=rewritten.inputs), slice(len(rewritten.slots)))
        return None if self.tolerance.differs(rows, self.sent[:, :, :, kept:]).any() else (slots, rows)

    def _find_tokens(self) -> tuple[Array, Array | None]:
        """The slots that hold the tokens in sight, and those rows as fed. If none do, the slots that should."""
        by_mask = self._slots_by_mask
        if not self.past_is_checkable:
            is_shown = by_mask is not None and has_past(self.call)
            return self._slots_nearest_the_mask(), fed_past(self.call, by_mask) if is_shown else None
        for slots in self._orders():
            past = fed_past(self.call, slots)
            if np.array_equal(past, self.sent) or not self._wrong(past).any():
                return slots, past
        likely = self.alignments() if by_mask is None else [by_mask, *self._found_among(by_mask)]
        if self.in_sight.max() >= self.graph.slots:  # a ring has come round
            likely.append(self.in_sight % self.graph.slots)
        return min(likely, key=lambda slots: self.wrong_rows(slots).sum()), None

    def _slots_nearest_the_mask(self) -> Array:
        if self._slots_by_mask is not None:
            return self._slots_by_mask
        opened = np.empty(0, int) if self._opened_slots is None else self._opened_slots
        return max(self.alignments(), key=lambda slots: len(np.intersect1d(slots, opened)))

    def _orders(self) -> Iterator[Array]:
        usual = self.alignments() if self._slots_by_mask is None else [self._slots_by_mask, *self.alignments()]
        yield from usual
        # Attention does not care about the order of its columns, so a ring buffer is as good as any.
        yield from self._found_among(usual[0])
        if self.mask is None and self.graph.update == "ring":
            yield from self._found_among(np.arange(self.graph.slots))
        if self._slots_by_mask is None and self._opened_slots is not None:
            # The mask is wrong. The rows may be sound all the same, wherever the host keeps them.
            blocked = np.setdiff1d(np.arange(self.graph.slots), self._opened_slots)
            yield from self._found_among(np.append(self._opened_slots, blocked))

    def _found_among(self, slots: Array) -> Iterator[Array]:
        """The slot that is nearest to each token's row, by the keys and then by the values, if all are different."""
        layer = self.graph.cache[-1].layer
        last = layer - self.graph.layers.start
        fed = np.nan_to_num(fed_past(self.call, slots, layer), posinf=0, neginf=0).astype(np.float64)
        for rows, sent, known in zip(fed, self.sent[last], self.known[last].all(axis=1), strict=True):
            if not known.any():
                continue
            rows, sent = (np.hstack(list(heads)) for heads in (rows, sent))  # [slots or tokens, H * D]
            with np.errstate(all="ignore"):
                nearest = ((rows**2).sum(axis=1) - 2 * sent[known] @ rows.T).argmin(axis=1)
            if len(set(nearest)) == len(nearest):
                order = np.empty(len(known), int)
                order[known] = nearest
                order[~known] = np.setdiff1d(np.arange(len(slots)), nearest)[: (~known).sum()]
                yield slots[order]

    def _wrong(self, past: Array) -> Array:
        differs = self.tolerance.differs(past, self.sent)
        if self.shift_counts.any():
            differs &= self._differs_from_rotated(past)
        return np.asarray(differs.any(axis=-1) & self.known)

    def _rotated(self, rows: Array) -> Array:
        if not self.shift_counts.any():
            return rows
        keys, values = rows.swapaxes(0, 1)
        return np.stack((rotated(keys, self.view.rotary.rotation(self.shift_counts)), values), axis=1)

    def _differs_from_rotated(self, past: Array) -> Array:
        """A key may have been clipped before it was turned, and is rounded again at each shift."""
        allowed = np.zeros_like(past)
        allowed[:, KINDS.index("key"), :, self.shift_counts != 0] = 1
        allowed *= self.rotation_slack
        clipped_first = self._rotated(self.made.clip(*self.tolerance.narrowest))
        return self.tolerance.differs(past, self.sent, allowed) & self.tolerance.differs(past, clipped_first, allowed)

    @cached_property
    def rotation_slack(self) -> Array:
        """[layers, 2, H, tokens in sight, 1]"""
        largest = np.nan_to_num(np.abs(self.made)).max(axis=-1, keepdims=True)
        once = policy.ROTATION_STEPS * (self.tolerance.slack + policy.FP16_TRUNCATION * largest)
        return np.asarray(once * max(self.view.conversation.lineage.shifts_up_to(self.step), 1))

    def _index_mismatch(self) -> Iterator[Mismatch]:
        if self.graph.index and self._index_is_at_fault:
            problem = f"is {fed_index(self.call)}, but the first free slot is {self._held}, as the mask has it"
            yield Mismatch("index", self.view, self.step, self.graph.index.name, problem)

    def _cache_mismatch(self, slots: Array) -> Mismatch:
        wrong = self.wrong_rows(slots)
        layer, kind, head, row = (int(index) for index in np.argwhere(wrong)[0])
        port = port_at(self.graph, layer + self.graph.layers.start, KINDS[kind], head)
        problem = (
            f"does not hold token {self.in_sight[row]}'s {port.kind} in slot {slots[row]}; "
            f"{wrong.sum()} of the shard's {self.view.cache_seen[..., self.in_sight].sum()} cached rows are wrong"
        )
        return Mismatch("cache", self.view, self.step, (port.past or port.new).name, problem, port.layer, slots=slots)

    def _mask_mismatch(self, slots: Array, cache_is_right: bool) -> Mismatch | None:
        problem = self._mask_problem(slots)
        if problem is None or self.graph.mask is None:
            return None
        mismatch = Mismatch("mask", self.view, self.step, self.graph.mask.name, problem, slots=slots)
        by_mask = self._slots_by_mask
        if by_mask is None or not (cache_is_right and self.past_is_checkable):
            return mismatch
        # The mask is sound in itself, and the rows lie elsewhere. Other steps will tell which of the two is wrong.
        is_either = self._mask_problem(by_mask) is None and self.wrong_rows(by_mask).any()
        return replace(mismatch, otherwise=self._cache_mismatch(by_mask)) if is_either else mismatch

    def _mask_problem(self, slots: Array) -> str | None:
        mask = self.mask
        if mask is None:
            return None
        opened, expected = open_columns(mask), self.expected_open(slots)
        if (opened != expected).any():
            row, column = np.argwhere(opened != expected)[0]
            does = "opens" if opened[row, column] else "blocks"
            counts = f"{opened[row].sum()} columns are open, and {expected[row].sum()} should be"
            return f"wrongly {does} column {column} for token {self.step.start + row} ({counts})"
        if expected.all():
            return None
        open_level, blocked_level = mask[expected].min(), mask[~expected].max()
        if open_level - blocked_level < policy.MIN_MASK_DEPTH:
            return f"holds {open_level:.6g} for open columns and {blocked_level:.6g} for blocked ones"
        return None

    def _poison(self) -> Iterator[Mismatch]:
        """What no mask can hide: zero times NaN is NaN, and so is the softmax of a row that is all -inf."""
        tokens = self.step.tokens
        if np.isfinite(self.view.exit[tokens]).all() and np.isfinite(self.view.cache[:, :, :, tokens]).all():
            return
        mask = fed_mask(self.call)
        if self.graph.mask and mask is not None and np.isneginf(mask).all(axis=1).any():
            problem = "has a pad row that is all -inf, whose softmax is NaN. Block with a finite value"
            yield Mismatch("poison", self.view, self.step, self.graph.mask.name, problem)
        if not (self.known.all() and np.isfinite(self.sent).all()):  # the NaN may be an earlier call's own
            return
        for port in self.graph.cache:
            if port.past and not np.isfinite(self.call.inputs.get(port.past.name, 0)).all():
                problem = (
                    "holds NaN or infinity, which spreads even from a masked slot. Fill the cache with zeros first"
                )
                yield Mismatch("poison", self.view, self.step, port.past.name, problem)
                return
