"""Which earlier tokens a step follows. The mask, the positions, the cache's rows and the ids are its witnesses.

Where they agree on something that a correct host could mean, that is the link, and it is no fault. Where they do not,
the likeliest meaning is taken, and the checks of the inputs then say which tensor departs from it.
"""

from dataclasses import replace

import numpy as np

from parity import policy
from parity.history.clues import Clues
from parity.history.lineage import ROOT, Link

_MOST_PARENTS = 32  # that are weighed, the latest first
_USUAL_KEPT = (0, 1, 4, 2, 3)  # first tokens that a full cache holds on to
_MASK_ALONE = "Only the mask shows that the host went back to an earlier token, and it may be wrong."
_TWO_STORIES = "The mask and the positions disagree on which token this step follows, and either may be the wrong one."


def read_links(clues: Clues, room: int) -> list[Link]:
    """The likeliest first; the others only where the dump cannot tell. A cache is full from `room` tokens on."""
    if clues.count is None:
        return _without_a_count(clues)
    by_mask = [*_keeping(clues, clues.count), *_dropping(clues, clues.count, room)]
    agreed = [link for link in by_mask if _positions_allow(clues, link) and not _forgets_a_choice(clues, link)]
    if agreed:
        return [_unless_unwitnessed(clues, link) for link in _ranked(clues, agreed)]
    return [_despite_a_dispute(clues, by_mask)]


def _unless_unwitnessed(clues: Clues, link: Link) -> Link:
    """The positions agree with going back only if the dump has them both now and from the first time."""
    record = clues.record
    position = record.lineage.position(link)
    is_witnessed = clues.rope_rows is not None and position in record.rope_rows
    if is_witnessed or position > record.lineage.positions.max() or link == _onward(clues):
        return link
    return replace(link, doubt=_MASK_ALONE)


def _onward(clues: Clues) -> Link:
    return _after(clues, clues.record.lineage.tip)


def _after(clues: Clues, parent: int) -> Link:
    """With as few more tokens dropped as the graph's slots allow."""
    lineage = clues.record.lineage
    link = lineage.following(parent)
    surplus = max(lineage.count(link) - clues.step.pipeline.slots, 0)
    return replace(link, dropped=range(link.dropped.start, link.dropped.stop + surplus))


def _positions_allow(clues: Clues, link: Link) -> bool:
    return bool(clues.allows_position(np.array([clues.record.lineage.position(link)]))[0])


def _keeping(clues: Clues, count: int) -> list[Link]:
    """After each token at which the cache held that many."""
    lineage = clues.record.lineage
    parents = np.flatnonzero(lineage.held == count)[::-1].tolist() if count else [ROOT]
    return [lineage.following(parent) for parent in parents[:_MOST_PARENTS]]


def _dropping(clues: Clues, count: int, room: int) -> list[Link]:
    """After a recent token, with one span of its ancestors gone. Only a full cache excuses that, or turned keys."""
    lineage, previous = clues.record.lineage, clues.record.steps[-1]
    recent = {*previous.tokens[-_MOST_PARENTS:], *lineage.path(lineage.tip)[-_MOST_PARENTS:].tolist()}
    links = []
    for parent in sorted((token for token in recent if lineage.held[token] > count > 0), reverse=True):
        is_full = lineage.depth_after(parent) >= room
        for dropped in _dropped_spans(clues, parent, count):
            eviction, shift = Link(parent, dropped), Link(parent, dropped, shifts=True)
            if is_full:
                links += [eviction, shift]
            elif _positions_allow(clues, shift) and _rows_are_there(clues, shift):
                links.append(shift)
    return links


def _dropped_spans(clues: Clues, parent: int, count: int) -> list[range]:
    """The newest token always stays."""
    lineage = clues.record.lineage
    length, earlier = lineage.depth_after(parent) - count, lineage.following(parent).dropped
    if earlier:
        starts = [earlier.start]
    elif clues.distances is None:
        starts = list(_USUAL_KEPT)
    else:
        sums = np.cumsum(np.append(0, clues.distances[lineage.path(parent)]))
        starts = [int(np.argmax((sums[length:-1] - sums[:count]).round(6)))]
    return [range(start, start + length) for start in starts if start < count]


def _rows_are_there(clues: Clues, link: Link) -> bool:
    tokens = clues.record.lineage.past(link).tokens
    return clues.distances is not None and bool((clues.distances[tokens] < policy.SAME_CACHED).all())


def _ranked(clues: Clues, links: list[Link]) -> list[Link]:
    """By the cache's rows, which leave no rivals; or else by the ids."""
    lineage = clues.record.lineage
    if len(links) == 1:
        return links
    distances = clues.distances
    if distances is None:
        return sorted(links, key=lambda link: (not clues.suits(link.parent), link.parent != lineage.tip))
    nearest = min(links, key=lambda link: round(float(distances[lineage.past(link).tokens].sum()), 3))
    is_a_guess = not _rows_are_there(clues, nearest)
    return [_onward(clues) if is_a_guess and _onward(clues) in links else nearest]


def _follows_a_draft(clues: Clues) -> bool:
    """The step before is wide, and neither opens a conversation nor goes on from a full chunk of a prompt."""
    *earlier, previous = clues.record.steps
    ends_a_prompt = bool(earlier) and len(earlier[-1].rows) == earlier[-1].pipeline.width > 1
    fills_its_chunk = len(previous.rows) == previous.pipeline.width
    return previous.pipeline.width > 1 and previous.start > 0 and not (ends_a_prompt or fills_its_chunk)


def _may_be_a_request(clues: Clues) -> bool:
    """The step is wide, and no full chunk of a prompt is waiting to be continued."""
    previous = clues.record.steps[-1]
    return clues.step.pipeline.width > 1 and not len(previous.rows) == previous.pipeline.width > 1


def _forgets_a_choice(clues: Clues, link: Link) -> bool:
    """A host that decodes a token which it chose after the last one cannot mean to drop that one."""
    record = clues.record
    tip, previous = record.lineage.tip, record.steps[-1]
    if link.parent == tip or clues.step.pipeline.width > 1 or clues.suits(link.parent):
        return False
    if previous.pipeline.width > 1 and previous.start > 0 and link.parent >= previous.start - 1:
        return clues.is_top_after(tip) and not _follows_a_draft(clues) and _prefers_the_tip(clues, link)
    went_back_before = previous.pipeline.width == 1 and record.lineage.parents[tip] != tip - 1
    return clues.is_top_after(tip) or link.parent == ROOT or (went_back_before and _prefers_the_tip(clues, link))


def _prefers_the_tip(clues: Clues, link: Link) -> bool:
    return clues.chance_after(clues.record.lineage.tip) > clues.chance_after(link.parent)


def _by_positions(clues: Clues) -> list[Link]:
    """After each token that lies one position before this step."""
    lineage = clues.record.lineage
    if clues.rope_rows is None:
        return []
    tokens = np.arange(ROOT, len(lineage))
    parents = tokens[clues.allows_position(np.append(0, lineage.positions + 1))]
    return [_after(clues, parent) for parent in parents[::-1][:_MOST_PARENTS].tolist()]


def _despite_a_dispute(clues: Clues, by_mask: list[Link]) -> Link:
    """The ids decide. If they cannot, the step is taken to go on from the last token."""
    tip = clues.record.lineage.tip
    shown = [link for link in by_mask if link.parent == tip and _rows_are_there(clues, link)]
    onward = shown[0] if shown else _onward(clues)
    others = [link for link in (*by_mask, *_by_positions(clues)) if link.parent != tip]
    suiting = [link for link in others if clues.suits(link.parent)]
    # After a full chunk, starting from nothing is the classic slip. A new request would repeat the first id too.
    keeps_some = any(link.parent != ROOT for link in others)
    may_be_a_request = _may_be_a_request(clues) or (clues.step.pipeline.width > 1 and keeps_some)
    may_go_back = _follows_a_draft(clues) or may_be_a_request
    if suiting and not clues.is_top_after(tip):
        best = _ranked(clues, suiting)[0]
        return replace(best, doubt=_TWO_STORIES) if len(set(suiting)) > 1 else best
    if not _positions_allow(clues, onward) and clues.count != clues.record.lineage.count(onward):
        return replace(_ranked(clues, by_mask)[0] if by_mask and may_go_back else onward, doubt=_TWO_STORIES)
    if not (others and may_go_back):
        return onward
    was_decoded = clues.is_top_after(tip) and not (suiting or may_be_a_request)
    return onward if was_decoded else replace(onward, doubt=_TWO_STORIES)


def _without_a_count(clues: Clues) -> list[Link]:
    """The mask is missing, or a sliding window is full. One witness alone settles nothing, so rivals remain."""
    onward, may_be_a_request = _onward(clues), _may_be_a_request(clues)
    if clues.rope_rows is None:
        return [onward, Link(ROOT)] if may_be_a_request and clues.slots is None else [onward]
    by_positions = _by_positions(clues)
    if onward in by_positions and not _follows_a_draft(clues):
        return [onward]
    plausible = [
        link for link in by_positions if may_be_a_request or _follows_a_draft(clues) or clues.suits(link.parent)
    ]
    if not plausible:
        return [onward]
    best, *others = _ranked(clues, plausible)
    is_shown = _rows_are_there(clues, best) or clues.suits(best.parent) or may_be_a_request
    return list(dict.fromkeys([best, onward, *others] if is_shown else [onward, best, *others]))
