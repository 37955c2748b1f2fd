"""Which rows of a prompt call hold real tokens. No dump says, and any one tensor may be the faulty one, so the
mask, the positions, the ids and the later steps each vote."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import compress

import numpy as np

from context_bins.contract.tables import NO_ID
from context_bins.contract.tensors import Array
from context_bins.model.settings import Settings
from parity import policy
from parity.history.fed import StepInputs


@dataclass(frozen=True)
class LaterSteps:
    """What later steps show of a prompt call."""

    rows: int | None  # how many it added to the cache
    rope_rows: Array | None  # [channels], of the token that was decoded next
    may_be_a_draft: bool  # then rows may have been fed and not kept


def possible_rows(now: StepInputs, later: LaterSteps, settings: Settings) -> list[range]:
    """The likeliest first. There are several where only the ids, or nothing, tells them apart."""
    width = now.width
    own = _tally(width, (policy.MASK_VOTE, _by_mask(now)), (policy.ROPE_VOTE, _by_positions(now.rope_rows)))
    by_ids = _tally(width, (policy.IDS_VOTE, _by_ids(now.ids, settings)))
    kept = [_by_count(width, later.rows), _by_next_positions(now.rope_rows, later.rope_rows)]
    if later.may_be_a_draft:
        # Later steps show only the rows that were accepted, so they do not speak against a longer draft.
        drafts = [span for span in by_ids if own[span] == max(own.values(), default=0)]
        kept = [[*spans, *(each for each in drafts if any(len(each) > len(s) for s in spans))] for spans in kept]
    firm = own + _tally(width, *((policy.NEXT_STEP_VOTE, spans) for spans in kept))
    candidates = {*firm, *by_ids, *_either_side(width)}
    ranked = sorted(candidates, key=lambda span: (firm[span] + by_ids[span], len(span), -span.start), reverse=True)
    most = max(firm.values(), default=0)
    rivals = [span for span in ranked[1:] if firm[span] == most and _suits_the_ids(span, now.ids)]
    return [ranked[0], *rivals]


def _tally(width: int, *ballots: tuple[float, Iterable[range]]) -> Counter[range]:
    votes: Counter[range] = Counter()
    for weight, spans in ballots:
        votes.update({span: weight for span in spans if 0 <= span.start < span.stop <= width})
    return votes


def _either_side(width: int) -> list[range]:
    return [span for count in range(1, width + 1) for span in _by_count(width, count)]


def _by_count(width: int, count: int | None) -> list[range]:
    return [] if count is None else [range(count), range(width - count, width)]


def _suits_the_ids(span: range, ids: Array | None) -> bool:
    """Pads are a whole run of one id, but for a last real token that happens to be the same; or there are none."""
    if ids is None:
        return True
    leading, trailing = _runs_at_the_ends(ids)
    pads = len(ids) - len(span)
    run = leading if span.start else trailing
    return pads in (0, run, run - 1)


def spans_between_pads(ids: Array | None, width: int) -> list[range]:
    """Those that leave out a run of one id at either end, the shortest first. With no ids, all, the longest first."""
    if ids is None:
        return _either_side(width)[::-1]
    leading, trailing = _runs_at_the_ends(ids)
    spans = [range(leading, width), range(leading - 1, width), range(width - trailing), range(width - trailing + 1)]
    longest_run = max(leading, trailing)
    spans = [span for span in spans if len(span) and width - len(span) >= longest_run - 1] or [range(width)]
    return sorted(dict.fromkeys(spans), key=lambda span: len(span) if longest_run > 1 else -len(span))


def _leading(flags: Array) -> int:
    return int(np.argmin(np.append(flags, False)))


def _runs_at_the_ends(ids: Array) -> tuple[int, int]:
    return _leading(ids == ids[0]), _leading(ids[::-1] == ids[-1])


def _by_mask(now: StepInputs) -> list[range]:
    if now.opened is None:
        return []
    width = now.width
    opened = now.opened[:, -width:]  # among the call's own rows
    always_open = np.flatnonzero(opened[opened.any(axis=1)].all(axis=0))
    hides_only_padding = np.triu(opened, 1).any() and always_open.size == opened.any(axis=0).sum()
    if hides_only_padding:
        return [range(always_open[0], always_open[-1] + 1)] if always_open.size < width else []
    sees_previous = np.diagonal(opened, -1) & np.diagonal(opened)[1:]
    left = range(width - 1 - _leading(sees_previous[::-1]), width)
    right = range(1 + _leading(sees_previous))
    if len(left) == width:  # a plain causal mask fits any padding on the right
        return [range(stop) for stop in range(1, width + 1)]
    # Pad rows are free to open anything, but the real rows keep clear of pad columns.
    if 0 < opened[-1].sum() < min(len(left), now.window or width):
        left = range(width - _leading(opened[-1, ::-1]), width)
    fits = [span for span in (left, right) if _is_causal(opened, span)]
    # Any one row is causal, so that counts only if the longer span may be padding with a causal mask of its own.
    is_text = [len(span) > 1 and (now.ids is None or np.ptp(now.ids[span]) > 0) for span in fits]
    return list(compress(fits, is_text)) or fits


def _is_causal(opened: Array, span: range) -> bool:
    block = opened[span.start : span.stop]
    inside = block[:, span.start : span.stop]
    return bool(np.diagonal(inside).all() and not np.triu(inside, 1).any() and block.sum() == inside.sum())


def _rope_steps(rope_rows: Array) -> tuple[Array, float]:
    """Each row's distance to the next, and the usual one: it is the same whatever the theta or the channel order."""
    distances = np.linalg.norm(np.diff(rope_rows, axis=0), axis=1)
    moved = np.sort(distances[distances > policy.SAME_ROPE_ROW])
    return distances, float(moved[(len(moved) - 1) // 2]) if len(moved) else 0.0


def _by_positions(rope_rows: Array | None) -> list[range]:
    if rope_rows is None:
        return []
    width = len(rope_rows)
    distances, rope_step = _rope_steps(rope_rows)
    if not rope_step:
        return _by_count(width, 1)
    advances = np.isclose(distances, rope_step, rtol=policy.SAME_ROPE_STEP)
    if advances.all():
        return []
    right = range(1 + _leading(advances))
    left = range(width - 1 - _leading(advances[::-1]), width)
    span, shorter = (right, right[:-1]) if len(right) >= len(left) else (left, left[1:])
    # Pads at a fixed position can happen to lie one away from the real row next to them. Positions then run back.
    rows = rope_rows[span.start : span.stop]
    turns_back = len(rows) > 2 and (np.allclose(rows[0], rows[2]) or np.allclose(rows[-1], rows[-3]))
    return [shorter if turns_back else span]


def _by_ids(ids: Array | None, settings: Settings) -> list[range]:
    if ids is None:
        return []
    width = len(ids)
    usual_pads = {0, NO_ID, settings.pad_id, settings.bos_id, *(settings.stop_ids or ())}
    leading, trailing = _runs_at_the_ends(ids)
    spans = []
    if trailing > 1 or ids[-1] in usual_pads:
        spans.append(range(max(width - trailing, 1)))
    if leading > 1 or ids[0] in usual_pads:
        spans.append(range(leading - int(ids[0] == settings.bos_id), width))  # a prompt starts with one more BOS
    if max(leading, trailing) <= policy.LONGEST_REPEAT:
        spans.append(range(width))
    longest_run = max(leading, trailing)
    return [span for span in spans if len(span) < width or longest_run <= policy.LONGEST_REPEAT] or spans


def _by_next_positions(rope_rows: Array | None, following: Array | None) -> list[range]:
    if rope_rows is None or following is None:
        return []
    _, rope_step = _rope_steps(rope_rows)
    to_next = np.linalg.norm(rope_rows - following, axis=1)
    one_before = np.flatnonzero(np.isclose(to_next, rope_step, rtol=policy.SAME_ROPE_STEP))
    if not (rope_step and len(one_before)):
        return []
    last, width = int(one_before[0]), len(rope_rows)
    return [range(first, width) for first in range(width)] if last == width - 1 else [range(last + 1)]
