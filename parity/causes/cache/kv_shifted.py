"""The right rows in the wrong slots."""

from collections.abc import Iterator

import numpy as np

from context_bins.contract.tensors import Array
from parity.causes.cache.kv_stale import is_frozen
from parity.causes.registry import Explanation, Proof, explains
from parity.causes.symptoms.cache import WrongCache, WrongHead

_FIX = "Write token n to the slot that the mask opens for it, along the time axis, leaving pad rows out."


@explains(WrongCache, "kv-shifted", order=2)
def wrong_slots(symptom: WrongCache) -> Iterator[Explanation]:
    """Some row is in a slot that is not its own, and the same row is there in every head."""
    moves = []
    for mismatch in symptom.sample:
        heads = [wrong for wrong in symptom.heads if wrong.mismatch is mismatch]
        displaced = np.all([wrong.found_at & wrong.wrong[:, None] for wrong in heads], axis=0)
        if displaced.any() and not is_frozen(symptom, heads[0]) and all(map(_holds_only_rows, heads)):
            moves.append((heads[0], np.argwhere(displaced)[0]))
    if len(moves) >= len(symptom.sample) - 1 and moves:  # the first step may only show a row that is missing
        wrong, (row, slot) = moves[0]
        shift = int(slot - wrong.slots[row])
        yield Explanation(
            f"Cached rows are in the wrong slots: token {wrong.tokens[row]} is in slot {slot}, and the mask "
            f"expects it in {wrong.slots[row]}.",
            _FIX,
            symptom.proof("The displaced rows are exactly the earlier outputs"),
            {"shift": shift},
        )


def _holds_only_rows(wrong: WrongHead) -> bool:
    """A misplaced write loses a row at an edge, or overwrites one. It leaves no row half right."""
    matching = wrong.close(wrong.fed[wrong.slots], wrong.sent).mean(axis=1)[wrong.wrong & ~wrong.found_at.any(axis=1)]
    return bool((matching < 0.9).all())


@explains(WrongCache, "kv-shifted", order=3)
def wrong_axis_or_stride(symptom: WrongCache) -> Iterator[Explanation]:
    """A move by a few elements or a copy with another buffer's stride, which cuts across the rows."""
    heads = [wrong for wrong in symptom.heads if wrong.mismatch is symptom.first]
    graphs = symptom.shards[symptom.view.graph.shard - 1].leeways
    size, slots = heads[0].fed.shape[::-1]
    for shift in sorted(range(-size + 1, size), key=abs)[1:]:
        if all(_share(wrong, np.roll(wrong.fed, -shift, axis=1)) > 0.9 - abs(shift) / size > 0.6 for wrong in heads):
            message = f"The cache was shifted along the wrong axis: each row's channels have moved by {shift:+}."
            yield Explanation(
                message, _FIX, Proof(f"Moving them back restores {len(heads)} head(s)."), {"channel_shift": shift}
            )
            return
    first_heads = [wrong for wrong in heads if wrong.head.head == 0 and wrong.head.kind == "key"]
    for stride in {length for graph in graphs for length in (graph.slots, graph.width, graph.context)} - {slots, 0}:
        if first_heads and all(_share(wrong, _restrided(wrong.fed, stride)) > 0.9 for wrong in first_heads):
            message = (
                f"Keys were copied from a buffer of {stride} slots to one of {slots} as one block, so channels "
                f"slid along time."
            )
            proof = Proof(f"Reading them with a stride of {stride} restores {len(first_heads)} head(s).")
            yield Explanation(message, "Copy transposed keys one channel at a time.", proof, {"stride": stride})


def _share(wrong: WrongHead, restored: Array) -> float:
    rows = wrong.wrong & (wrong.slots < len(restored))
    return float(wrong.close(restored[wrong.slots[rows]], wrong.sent[rows]).mean()) if rows.any() else 0.0


def _restrided(fed: Array, stride: int) -> Array:
    return np.resize(fed.T.ravel(), (fed.shape[1], stride)).T
