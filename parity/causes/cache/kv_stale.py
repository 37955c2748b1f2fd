"""A cache that was never written, or not emptied."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from context_bins.contract.tensors import Array
from context_bins.system.words import spans
from parity.causes.explanation import Explanation
from parity.causes.registry import explains
from parity.causes.symptoms.cache import WrongCache, WrongHead
from parity.causes.symptoms.host import UnseenHost, suppose
from parity.causes.symptoms.inputs import WrongMask
from parity.causes.symptoms.positions import WrongPositions
from parity.compare.logits.hosts import HostCall
from parity.history.fed import fed_past, has_past, open_columns

_WRITE = "After every call, copy the new keys and values into the cache inputs, of the token graphs too."
_RESET = "Start a new conversation with no cached tokens: reset the count, the mask and the positions together."


@explains(WrongCache, "kv-stale", "host", order=2)
def never_written(symptom: WrongCache) -> Iterator[Explanation]:
    fits = all(is_frozen(symptom, wrong) or _rows_are_missing(symptom, wrong) for wrong in symptom.heads)
    if proof := symptom.prove_heads("Those slots are empty, or hold what they held before", fits):
        first = symptom.heads[0]
        yield Explanation(
            f"The cache was not updated: {first.head} lack token(s) {spans(first.tokens[first.lost])}.",
            _WRITE,
            proof,
        )


def is_frozen(symptom: WrongCache, wrong: WrongHead) -> bool:
    """Nothing has changed since the call before. In a cache filled from the right, that looks like a shift."""
    earlier = _fed_before(symptom, wrong, wrong.mismatch.step.index)
    return earlier is not None and np.array_equal(earlier, wrong.fed)


def _rows_are_missing(symptom: WrongCache, wrong: WrongHead) -> bool:
    # The first layer's values repeat wherever a token does, so finding one elsewhere means nothing.
    if (wrong.head.layer, wrong.head.kind) != (0, "value") and wrong.found_at[wrong.wrong].any():
        return False
    for token, slot in zip(wrong.tokens[wrong.wrong], wrong.slots[wrong.wrong], strict=True):
        row = wrong.fed[slot]
        if (row == 0).all() or (row == wrong.spec.limits[0]).all():
            continue
        earlier = _fed_before(symptom, wrong, symptom.view.conversation.step_of(token).index + 1)
        if earlier is None or not np.array_equal(earlier[slot], row):
            return False
    return True


def _fed_before(symptom: WrongCache, wrong: WrongHead, step: int) -> Array | None:
    graph = symptom.view.call(wrong.mismatch.step).graph
    calls = [call for call in symptom.view.conversation.calls.values() if call.graph is graph and call.step < step]
    return wrong.head.fed(calls[-1]) if calls and wrong.spec.name in calls[-1].inputs else None


def may_be_frozen(symptom: WrongCache, wrong: WrongHead) -> bool:
    """The graph has run before, and the dump does not show what it was fed then."""
    step = wrong.mismatch.step
    earlier = [each for each in symptom.view.conversation.steps if each.index < step.index]
    has_run = any(each.pipeline is step.pipeline for each in earlier)
    return has_run and _fed_before(symptom, wrong, step.index) is None


@explains(WrongMask, "kv-stale", "host")
def left_over(symptom: WrongMask) -> Iterator[Explanation]:
    """At the very first step the mask opens some slots, and exactly those are not empty."""
    call = symptom.call
    if symptom.first.step.start or not (call.graph.cache and call.graph.slots and has_past(call)):
        return
    is_filled = fed_past(call, layer=call.graph.cache[0].layer).any(axis=(0, 1, 3))
    if is_filled.all() or not is_filled.any():
        return
    is_open = open_columns(symptom.mask(symptom.first))[0, : call.graph.slots]
    evidence = "The mask opens exactly the slots that are not empty, before any token has been fed."
    if proof := symptom.prove(evidence, is_open == is_filled):
        yield Explanation(f"The conversation starts with {is_filled.sum()} rows left over in the cache.", _RESET, proof)


@explains(WrongPositions, "kv-stale", "host")
def only_positions_were_reset(symptom: WrongPositions) -> Iterator[Explanation]:
    """Positions that start again at a later prompt: either they are wrong, or the cache should be empty."""
    step, conversation = symptom.first.step, symptom.view.conversation
    is_later_prompt = step.pipeline.width > 1 and step.start > conversation.prompt_length
    positions = symptom.positions(symptom.model.tables) if is_later_prompt else None
    if positions is None:
        return
    evidence = "The positions are those of a new conversation."
    if proof := symptom.prove(evidence, positions[0] == symptom.offset, strength=(-1,)):
        yield Explanation(
            f"A new prompt starts at position {positions[0]}, but the {len(conversation.past(step).tokens)} earlier "
            "tokens are still in the cache.",
            _RESET,
            proof,
            preferred=bool(conversation.ids[step.start] == conversation.ids[0]),
        )


@explains(UnseenHost, "kv-stale", "host")
def behind_the_logits(host: UnseenHost) -> Iterator[Explanation]:
    lacking: dict[str, Callable[[HostCall], int]] = {
        "no row is ever written": lambda call: len(call.filled),
        "decoded tokens are not written": lambda call: call.decoded or 0,
        "the newest row is missing": lambda call: 1,
    }
    for words, count in lacking.items():
        is_usual = words != "the newest row is missing"
        yield from host.of_copying(partial(_without_the_newest, count), words, _WRITE, preferred=is_usual)
    if not (host.shows("mask") or host.shows("cos")):
        message = "The cache stays as the prompt left it, and so do the mask and the position."
        yield from suppose(_as_after_the_prompt, message, f"{_WRITE} Then count them.")


def _without_the_newest(count: Callable[[HostCall], int], call: HostCall) -> HostCall:
    if not (count(call) and call.filled.size):
        return call
    is_written = ~np.isin(np.arange(call.graph.slots), call.filled[-count(call) :])
    return replace(call, past=lambda layer, slots: call.past(layer, slots) * is_written[slots, None])


def _as_after_the_prompt(call: HostCall) -> HostCall:
    if not call.decoded:
        return call
    opened = call.opened.copy()
    opened[:, call.filled[-call.decoded :]] = False
    return replace(call, opened=opened, positions=call.positions - call.decoded)
