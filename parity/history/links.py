"""Which earlier tokens a step follows. The mask, the positions, the cache's rows and the ids are its witnesses.

Where they agree on something that a correct host could mean, that is the link, and it is no fault. Where they do not,
the likeliest meaning is taken, and the checks of the inputs then say which tensor departs from it.
"""

from dataclasses import replace

import numpy as np

from parity import policy
from parity.history.lineage import ROOT, Link
from parity.history.prefix_matching import PrefixMatcher

_MOST_PARENTS = 32  # that are weighed, the latest first
_USUAL_KEPT = (0, 1, 4, 2, 3)  # first tokens that a full cache holds on to
_MASK_ALONE = "Only the mask shows that the host went back to an earlier token, and it may be wrong."
_TWO_STORIES = "The mask and the positions disagree on which token this step follows, and either may be the wrong one."


def read_links(matcher: PrefixMatcher, room: int) -> list[Link]:
    """The likeliest first; the others only where the dump cannot tell. A cache is full from `room` tokens on."""
    if matcher.count is None:
        return _without_a_count(matcher)
    by_mask = [*_keeping(matcher, matcher.count), *_dropping(matcher, matcher.count, room)]
    agreed = [link for link in by_mask if _positions_allow(matcher, link) and not _forgets_a_choice(matcher, link)]
    if agreed:
        return [_unless_unwitnessed(matcher, link) for link in _ranked(matcher, agreed)]
    return [_despite_a_dispute(matcher, by_mask)]


def _unless_unwitnessed(matcher: PrefixMatcher, link: Link) -> Link:
    """The positions agree with going back only if the dump has them both now and from the first time."""
    transcript = matcher.transcript
    position = transcript.lineage.position(link)
    is_witnessed = matcher.rope_rows is not None and position in transcript.rope_rows
    if is_witnessed or position > transcript.lineage.positions.max() or link == _onward(matcher):
        return link
    return replace(link, doubt=_MASK_ALONE)


def _onward(matcher: PrefixMatcher) -> Link:
    return _after(matcher, matcher.transcript.lineage.tip)


def _after(matcher: PrefixMatcher, parent: int) -> Link:
    """With as few more tokens dropped as the graph's slots allow."""
    lineage = matcher.transcript.lineage
    link = lineage.following(parent)
    surplus = max(lineage.count(link) - matcher.step.pipeline.slots, 0)
    return replace(link, dropped=range(link.dropped.start, link.dropped.stop + surplus))


def _positions_allow(matcher: PrefixMatcher, link: Link) -> bool:
    return bool(matcher.allows_position(np.array([matcher.transcript.lineage.position(link)]))[0])


def _keeping(matcher: PrefixMatcher, count: int) -> list[Link]:
    """After each token at which the cache held that many."""
    lineage = matcher.transcript.lineage
    parents = np.flatnonzero(lineage.held == count)[::-1].tolist() if count else [ROOT]
    return [lineage.following(parent) for parent in parents[:_MOST_PARENTS]]


def _dropping(matcher: PrefixMatcher, count: int, room: int) -> list[Link]:
    """After a recent token, with one span of its ancestors gone. Only a full cache excuses that, or turned keys."""
    lineage, previous = matcher.transcript.lineage, matcher.transcript.steps[-1]
    recent = {*previous.tokens[-_MOST_PARENTS:], *lineage.path(lineage.tip)[-_MOST_PARENTS:].tolist()}
    links = []
    for parent in sorted((token for token in recent if lineage.held[token] > count > 0), reverse=True):
        is_full = lineage.depth_after(parent) >= room
        for dropped in _dropped_spans(matcher, parent, count):
            eviction, shift = Link(parent, dropped), Link(parent, dropped, shifts=True)
            if is_full:
                links += [eviction, shift]
            elif _positions_allow(matcher, shift) and _rows_are_there(matcher, shift):
                links.append(shift)
    return links


def _dropped_spans(matcher: PrefixMatcher, parent: int, count: int) -> list[range]:
    """The newest token always stays."""
    lineage = matcher.transcript.lineage
    length, earlier = lineage.depth_after(parent) - count, lineage.following(parent).dropped
    if earlier:
        starts = [earlier.start]
    elif matcher.distances is None:
        starts = list(_USUAL_KEPT)
    else:
        sums = np.cumsum(np.append(0, matcher.distances[lineage.path(parent)]))
        starts = [int(np.argmax((sums[length:-1] - sums[:count]).round(6)))]
    return [range(start, start + length) for start in starts if start < count]


def _rows_are_there(matcher: PrefixMatcher, link: Link) -> bool:
    tokens = matcher.transcript.lineage.past(link).tokens
    return matcher.distances is not None and bool((matcher.distances[tokens] < policy.SAME_CACHED).all())


def _ranked(matcher: PrefixMatcher, links: list[Link]) -> list[Link]:
    """By the cache's rows, which leave no rivals; or else by the ids."""
    lineage = matcher.transcript.lineage
    if len(links) == 1:
        return links
    distances = matcher.distances
    if distances is None:
        return sorted(links, key=lambda link: (not matcher.suits(link.parent), link.parent != lineage.tip))
    nearest = min(links, key=lambda link: round(float(distances[lineage.past(link).tokens].sum()), 3))
    is_a_guess = not _rows_are_there(matcher, nearest)
    return [_onward(matcher) if is_a_guess and _onward(matcher) in links else nearest]


def _follows_a_draft(matcher: PrefixMatcher) -> bool:
    """The step before is wide, and neither opens a conversation nor goes on from a full chunk of a prompt."""
    *earlier, previous = matcher.transcript.steps
    ends_a_prompt = bool(earlier) and len(earlier[-1].rows) == earlier[-1].pipeline.width > 1
    fills_its_chunk = len(previous.rows) == previous.pipeline.width
    return previous.pipeline.width > 1 and previous.start > 0 and not (ends_a_prompt or fills_its_chunk)


def _may_be_a_request(matcher: PrefixMatcher) -> bool:
    """The step is wide, and no full chunk of a prompt is waiting to be continued."""
    previous = matcher.transcript.steps[-1]
    return matcher.step.pipeline.width > 1 and not len(previous.rows) == previous.pipeline.width > 1


def _forgets_a_choice(matcher: PrefixMatcher, link: Link) -> bool:
    """A host that decodes a token which it chose after the last one cannot mean to drop that one."""
    transcript = matcher.transcript
    tip, previous = transcript.lineage.tip, transcript.steps[-1]
    if link.parent == tip or matcher.step.pipeline.width > 1 or matcher.suits(link.parent):
        return False
    if previous.pipeline.width > 1 and previous.start > 0 and link.parent >= previous.start - 1:
        return matcher.is_top_after(tip) and not _follows_a_draft(matcher) and _prefers_the_tip(matcher, link)
    went_back_before = previous.pipeline.width == 1 and transcript.lineage.parents[tip] != tip - 1
    return matcher.is_top_after(tip) or link.parent == ROOT or (went_back_before and _prefers_the_tip(matcher, link))


def _prefers_the_tip(matcher: PrefixMatcher, link: Link) -> bool:
    return matcher.chance_after(matcher.transcript.lineage.tip) > matcher.chance_after(link.parent)


def _by_positions(matcher: PrefixMatcher) -> list[Link]:
    """After each token that lies one position before this step."""
    lineage = matcher.transcript.lineage
    if matcher.rope_rows is None:
        return []
    tokens = np.arange(ROOT, len(lineage))
    parents = tokens[matcher.allows_position(np.append(0, lineage.positions + 1))]
    return [_after(matcher, parent) for parent in parents[::-1][:_MOST_PARENTS].tolist()]


def _despite_a_dispute(matcher: PrefixMatcher, by_mask: list[Link]) -> Link:
    """The ids decide. If they cannot, the step is taken to go on from the last token."""
    tip = matcher.transcript.lineage.tip
    shown = [link for link in by_mask if link.parent == tip and _rows_are_there(matcher, link)]
    onward = shown[0] if shown else _onward(matcher)
    others = [link for link in (*by_mask, *_by_positions(matcher)) if link.parent != tip]
    suiting = [link for link in others if matcher.suits(link.parent)]
    # After a full chunk, starting from nothing is the classic slip. A new request would repeat the first id too.
    keeps_some = any(link.parent != ROOT for link in others)
    may_be_a_request = _may_be_a_request(matcher) or (matcher.step.pipeline.width > 1 and keeps_some)
    may_go_back = _follows_a_draft(matcher) or may_be_a_request
    if suiting and not matcher.is_top_after(tip):
        best = _ranked(matcher, suiting)[0]
        return replace(best, doubt=_TWO_STORIES) if len(set(suiting)) > 1 else best
    if not _positions_allow(matcher, onward) and matcher.count != matcher.transcript.lineage.count(onward):
        return replace(_ranked(matcher, by_mask)[0] if by_mask and may_go_back else onward, doubt=_TWO_STORIES)
    if not (others and may_go_back):
        return onward
    was_decoded = matcher.is_top_after(tip) and not (suiting or may_be_a_request)
    return onward if was_decoded else replace(onward, doubt=_TWO_STORIES)


def _without_a_count(matcher: PrefixMatcher) -> list[Link]:
    """The mask is missing, or a sliding window is full. One witness alone settles nothing, so rivals remain."""
    onward, may_be_a_request = _onward(matcher), _may_be_a_request(matcher)
    if matcher.rope_rows is None:
        return [onward, Link(ROOT)] if may_be_a_request and matcher.slots is None else [onward]
    by_positions = _by_positions(matcher)
    if onward in by_positions and not _follows_a_draft(matcher):
        return [onward]
    plausible = [
        link for link in by_positions if may_be_a_request or _follows_a_draft(matcher) or matcher.suits(link.parent)
    ]
    if not plausible:
        return [onward]
    best, *others = _ranked(matcher, plausible)
    is_shown = _rows_are_there(matcher, best) or matcher.suits(best.parent) or may_be_a_request
    return list(dict.fromkeys([best, onward, *others] if is_shown else [onward, best, *others]))
