"""The right rows in the wrong slots."""

from collections.abc import Iterator

import numpy as np

from context_bins.contract.tensors import Array
from parity import policy
from parity.causes.cache.kv_stale import is_frozen, may_be_frozen
from parity.causes.explanation import Explanation
from parity.causes.proof import Support
from parity.causes.registry import explains
from parity.causes.symptoms.cache import WrongCache, WrongHead
from parity.causes.symptoms.host import UnseenHost
from parity.compare.inputs.mismatch import Mismatch
from parity.compare.logits.hosts import Mistake, reading, with_past

_FIX = "Write token n to the slot that the mask opens for it, along the time axis, leaving pad rows out."
_USUAL_SHIFTS = (1, -1, 2, -2, 3, -3)


@explains(WrongCache, "kv-shifted", "host", order=2)
def wrong_slots(symptom: WrongCache) -> Iterator[Explanation]:
    """Some row is in a slot that is not its own, and the same row is there in every head."""
    moves = {mismatch: _moves(symptom, mismatch) for mismatch in symptom.sample}
    showing = [mismatch for mismatch in moves if len(moves[mismatch])]
    # One step, such as the first, may only show a row that is missing.
    fits = bool(showing) and len(showing) >= len(moves) - 1
    if proof := symptom.prove_heads("The displaced rows are exactly the earlier outputs", fits):
        wrong = symptom.heads_of(showing[0])[0]
        row, slot = moves[showing[0]][0]
        support: Support = proof
        if not symptom.view.conversation.only_appends(showing[0].step):
            support = proof.in_doubt("But this host moves or drops rows, which leaves copies of them in other slots.")
        elif slot > wrong.slots[row] and may_be_frozen(symptom, wrong):
            support = proof.in_doubt("A cache that is filled from the right and no longer updated looks the same.")
        yield Explanation(
            f"Cached rows are in the wrong slots: token {wrong.tokens[row]} is in slot {slot}, and the mask "
            f"expects it in {wrong.slots[row]}.",
            _FIX,
            support,
            {"shift": int(slot - wrong.slots[row])},
        )


def _moves(symptom: WrongCache, mismatch: Mismatch) -> Array:
    """Each displaced row, and the slot that it is in."""
    heads = symptom.heads_of(mismatch)
    if is_frozen(symptom, heads[0]) or not all(map(_holds_only_rows, heads)):
        return np.empty((0, 2), int)
    return np.argwhere(np.all([wrong.found_at & wrong.wrong[:, None] for wrong in heads], axis=0))


def _holds_only_rows(wrong: WrongHead) -> bool:
    """A misplaced write loses a row at an edge, or overwrites one. It leaves no row half right."""
    share_right = wrong.close(wrong.fed[wrong.slots], wrong.sent).mean(axis=1)
    return bool((share_right[wrong.lost] < policy.MOSTLY_RIGHT).all())


@explains(WrongCache, "kv-shifted", "host", order=3)
def wrong_axis(symptom: WrongCache) -> Iterator[Explanation]:
    """A move by a few elements, which cuts across the rows."""
    heads = symptom.heads_of(symptom.first)
    size = heads[0].fed.shape[1]
    for shift in sorted(range(-size + 1, size), key=abs)[1:]:
        needed = policy.MOSTLY_RIGHT - abs(shift) / size  # the channels that left the row are lost
        if needed <= policy.LEAST_RESTORED:
            return
        fits = [_share_right(wrong, np.roll(wrong.fed, -shift, axis=1)) > needed for wrong in heads]
        if proof := symptom.prove(f"Moving them back restores {len(heads)} head(s).", fits):
            message = f"The cache was shifted along the wrong axis: each row's channels have moved by {shift:+}."
            yield Explanation(message, _FIX, proof, {"channel_shift": shift})
            return


@explains(WrongCache, "kv-shifted", "host", order=4)
def wrong_stride(symptom: WrongCache) -> Iterator[Explanation]:
    """Transposed keys copied as one block from a buffer of another length."""
    heads = [wrong for wrong in symptom.heads_of(symptom.first) if (wrong.head.kind, wrong.head.head) == ("key", 0)]
    graphs, slots = symptom.shards[symptom.view.graph.shard - 1].tolerances, symptom.call.graph.slots
    lengths = {length for graph in graphs for length in (graph.slots, graph.width, graph.context)}
    for stride in lengths - {slots, 0}:
        fits = [_share_right(wrong, _restrided(wrong.fed, stride)) > policy.MOSTLY_RIGHT for wrong in heads]
        if proof := symptom.prove(f"Reading them with a stride of {stride} restores {len(heads)} head(s).", fits):
            yield Explanation(
                f"Keys were copied from a buffer of {stride} slots to one of {slots} as one block, so channels "
                "slid along time.",
                "Copy transposed keys one channel at a time.",
                proof,
                {"stride": stride},
            )


def _share_right(wrong: WrongHead, restored: Array) -> float:
    rows = wrong.wrong & (wrong.slots < len(restored))
    return float(wrong.close(restored[wrong.slots[rows]], wrong.sent[rows]).mean()) if rows.any() else 0.0


def _restrided(fed: Array, stride: int) -> Array:
    return np.resize(fed.T.ravel(), (fed.shape[1], stride)).T


@explains(UnseenHost, "kv-shifted", "host")
def behind_the_logits(host: UnseenHost) -> Iterator[Explanation]:
    """Attention does not see the order of its slots. It sees rows that leave the open ones, and zeros that come in."""
    for shift in _USUAL_SHIFTS:
        message = f"the rows lie {shift:+} slots from where the mask expects them"
        yield from host.of_the_cache(_slots_moved(shift), message, _FIX, values={"shift": shift})
    for shift in (1, -1):
        yield from host.of_the_cache(_channels_moved(shift), f"each row's channels have moved by {shift:+}", _FIX)


def _slots_moved(shift: int) -> Mistake:
    return reading(lambda call, layer, slots: call.past(layer, (slots - shift) % call.graph.slots))


def _channels_moved(shift: int) -> Mistake:
    return with_past(lambda past: np.roll(past, shift, axis=3))
