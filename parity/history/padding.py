"""Which rows of a prompt call hold real tokens. No dump says, and any one tensor may be the faulty one, so the
mask, the positions, the ids and the next step each vote."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from context_bins.contract.tensors import Array
from context_bins.model.settings import Settings


@dataclass(frozen=True)
class Witnesses:
    """What one step shows. Anything may be missing."""

    width: int
    ids: Array | None  # [width]
    opened: Array | None  # [width, context]: the columns that the mask opens
    clock: Array | None  # [width, channels]: cos and sin side by side, or positions
    window: int | None

    @property
    def open_slots(self) -> int | None:
        """How many tokens the mask says came before. It cannot say once a sliding window is full."""
        slots = None if self.opened is None else int(self.opened[:, : -self.width].any(axis=0).sum())
        return None if slots and self.window and slots >= self.window - 1 else slots


def real_rows(now: Witnesses, following: Witnesses | None, start: int, settings: Settings) -> range:
    width = now.width
    ballots = [
        (3.0, _by_mask(now.opened[:, -width:], now.window) if now.opened is not None else []),
        (2.0, _by_clock(now.clock) if now.clock is not None else []),
        (2.5, _by_ids(now.ids, settings) if now.ids is not None else []),
        (2.0, _by_next_mask(width, following, start)),
        (2.0, _by_next_clock(now, following)),
    ]
    votes = Counter({range(width): 0.0})
    for weight, spans in ballots:
        votes.update({span: weight for span in spans if 0 <= span.start < span.stop <= width})
    return max(votes, key=lambda span: (votes[span], len(span), -span.start))


def _leading(flags: Array) -> int:
    return int(np.argmin(np.append(flags, False)))


def _by_mask(opened: Array, window: int | None) -> Iterable[range]:
    width, itself = len(opened), np.diagonal(opened)
    sees_previous = np.diagonal(opened, -1) & itself[1:]
    if np.triu(opened, 1).any() and (columns := np.flatnonzero(opened.all(axis=0))).size == opened.any(axis=0).sum():
        return [range(columns[0], columns[-1] + 1)] if columns.size < width else []  # padding only, not causal
    left = range(width - 1 - _leading(sees_previous[::-1]), width)
    right = range(1 + _leading(sees_previous))
    if len(left) == width:  # a plain causal mask fits any padding on the right
        return [range(stop) for stop in range(1, width + 1)]
    # Pad rows are free to open anything, but the real rows keep clear of pad columns.
    left = (
        range(width - _leading(opened[-1, ::-1]), width)
        if 0 < opened[-1].sum() < min(len(left), window or width)
        else left
    )
    fits = [span for span in (left, right) if _is_causal(opened, span)]
    return [span for span in fits if len(span) > 1] or fits


def _is_causal(opened: Array, span: range) -> bool:
    block = opened[span.start : span.stop]
    inside = block[:, span.start : span.stop]
    return bool(np.diagonal(inside).all() and not np.triu(inside, 1).any() and block.sum() == inside.sum())


def _ticks(clock: Array) -> tuple[Array, float]:
    """Consecutive positions are the same distance apart, whatever the theta or the channel order."""
    distances = np.linalg.norm(np.diff(clock, axis=0), axis=1)
    moved = np.sort(distances[distances > 1e-2])
    return distances, float(moved[(len(moved) - 1) // 2]) if len(moved) else 0.0


def _by_clock(clock: Array) -> Iterable[range]:
    width, (distances, tick) = len(clock), _ticks(clock)
    if not tick:
        return [range(1), range(width - 1, width)]
    advances = np.isclose(distances, tick, rtol=0.02)
    if advances.all():
        return []
    right, left = range(1 + _leading(advances)), range(width - 1 - _leading(advances[::-1]), width)
    # Pads at a fixed position can happen to lie one tick from the real row next to them.
    spans = [right, right[:-1]] if len(right) >= len(left) else [left, left[1:]]
    returned = len(spans[0]) > 2 and any(
        np.allclose(clock[spans[0][a]], clock[spans[0][b]]) for a, b in ((0, 2), (-1, -3))
    )
    return spans[1:] if returned else spans[:1]


def _by_ids(ids: Array, settings: Settings) -> Iterable[range]:
    width, pad_ids = len(ids), {0, settings.pad_id, settings.bos_id, *(settings.stop_ids or ())}
    leading, trailing = _leading(ids == ids[0]), _leading(ids[::-1] == ids[-1])
    spans = []
    if trailing > 1 or ids[-1] in pad_ids:
        spans.append(range(max(width - trailing, 1)))
    if leading > 1 or ids[0] in pad_ids:
        spans.append(range(leading - int(ids[0] == settings.bos_id), width))  # a prompt starts with one more BOS
    return spans if max(leading, trailing) > 2 else [*spans, range(width)]


def _by_next_mask(width: int, following: Witnesses | None, start: int) -> Iterable[range]:
    if following is None or (slots := following.open_slots) is None:
        return []
    return [range(slots - start), range(width - (slots - start), width)]


def _by_next_clock(now: Witnesses, following: Witnesses | None) -> Iterable[range]:
    if now.clock is None or following is None or following.clock is None or following.width > 1:
        return []
    _, tick = _ticks(now.clock)
    to_next = np.linalg.norm(now.clock - following.clock[0], axis=1)
    one_before = np.flatnonzero(np.isclose(to_next, tick, rtol=0.02))
    if not (tick and len(one_before)):
        return []
    last = int(one_before[0])
    return [range(first, now.width) for first in range(now.width)] if last == now.width - 1 else [range(last + 1)]
