"""A mask whose open columns are not the tokens that a row should see."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from context_bins.contract.tensors import Array
from context_bins.system.words import numbered
from parity import policy
from parity.causes.explanation import Explanation
from parity.causes.registry import explains
from parity.causes.symptoms.host import UnseenHost, suppose
from parity.causes.symptoms.inputs import WrongMask
from parity.compare.logits.hosts import (
    ANY_PADS,
    HostCall,
    Mistake,
    when_decoding,
    with_levels,
)
from parity.history.fed import open_columns

_FIX = (
    "Open exactly the filled cache slots, on the side where the cache is filled, and this call's real tokens up "
    "to the row itself. Update the mask for every step."
)
_WRONG_WINDOWS = {
    "ignores the sliding window": np.inf,
    "has a window that is one token too long": 1,
    "has a window that is one token too short": -1,
}


@explains(WrongMask, "mask-alignment", "host", order=2)
def wrong_columns(symptom: WrongMask) -> Iterator[Explanation]:
    claim = "The mask has one value for open and is made of whole runs of columns"
    proof = symptom.prove_each(claim, lambda mismatch: _is_orderly(symptom.mask(mismatch)))
    opened, right = open_columns(symptom.mask(symptom.first)), symptom.right_patterns(symptom.first)[0]
    wrong_rows = np.flatnonzero((opened != right).any(axis=1))
    if not (proof and wrong_rows.size):
        return
    row, step, slots = wrong_rows[0], symptom.first.step, symptom.call.graph.slots
    sees_ahead = opened[row, slots + step.rows[row] + 1 : slots + step.rows.stop].any()
    subject = "The mask is not causal: it" if sees_ahead else "The mask"
    fed_columns, right_columns = (
        numbered("column", np.flatnonzero(each[row])) if each[row].any() else "no column" for each in (opened, right)
    )
    yield Explanation(
        f"{subject} opens {fed_columns} for token {step.start + row}, but the tokens that it should see are "
        f"in {right_columns}.",
        _FIX,
        proof,
    )


def _is_orderly(mask: Array) -> bool:
    run_starts = np.diff(open_columns(mask).astype(int), axis=1, prepend=0) == 1
    has_few_runs = run_starts.sum(axis=1).max() <= policy.MOST_MASK_RUNS
    return bool(has_few_runs and len(np.unique(mask)) <= policy.MOST_MASK_LEVELS)


@explains(UnseenHost, "mask-alignment", "host")
def behind_the_logits(host: UnseenHost) -> Iterator[Explanation]:
    mistakes: dict[str, Mistake] = {
        "is not causal": _not_causal,
        "blocks the token's own column": _blind_to_itself,
        "blocks the newest slot": partial(_opening, lambda call: call.filled[:-1]),
        "blocks the oldest slot": partial(_opening, lambda call: call.filled[1:]),
        "blocks all earlier tokens": partial(_opening, lambda call: call.filled[:0]),
        "is not advanced while decoding": partial(_opening, lambda call: call.filled[: -(call.decoded or 0) or None]),
        "opens one slot too many": partial(_opening, lambda call: np.arange(len(call.filled) + 1)),
        "opens every slot": partial(_opening, lambda call: np.arange(call.graph.slots)),
        "is for a cache that is filled from the other side": partial(
            _opening, lambda call: call.graph.slots - 1 - call.filled
        ),
    }
    windows = [*filter(None, host.reference.windows)]
    for words, excess in _WRONG_WINDOWS.items() if windows and not host.reference.graphs_apply_windows else ():
        mistakes[words] = partial(_with_another_window, min(windows), excess)
    for words, mistake in () if host.shows("mask") else mistakes.items():
        for timed in (mistake, when_decoding(mistake)):
            yield from suppose(timed, f"The mask {words}.", _FIX)
    if not host.shows("mask"):
        yield from suppose(with_levels(0, 0), "The mask opens every column.", _FIX, ANY_PADS)


def _with_another_window(window: int, excess: float, call: HostCall) -> HostCall:
    is_reached = len(call.filled) + len(call.real) > window + min(excess, 0)
    return replace(call, window_excess=excess) if is_reached else call


def _not_causal(call: HostCall) -> HostCall:
    opened = call.opened.copy()
    opened[:, call.graph.slots :] = True
    return replace(call, opened=opened) if len(call.real) > 1 else call


def _blind_to_itself(call: HostCall) -> HostCall:
    opened = call.opened.copy()
    opened[call.real, call.graph.slots + np.array(call.real)] = False
    return replace(call, opened=opened)


def _opening(slots: Callable[[HostCall], Array], call: HostCall) -> HostCall:
    opened = call.opened.copy()
    opened[call.real, : call.graph.slots] = np.isin(np.arange(call.graph.slots), slots(call))
    return call if np.array_equal(opened, call.opened) else replace(call, opened=opened)
