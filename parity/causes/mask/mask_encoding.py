"""The right columns, marked with the wrong values."""

from collections.abc import Iterator

import numpy as np

from context_bins.contract.tensors import Array
from parity import policy
from parity.causes.explanation import Explanation
from parity.causes.registry import explains
from parity.causes.symptoms.host import UnseenHost, suppose
from parity.causes.symptoms.inputs import WrongMask
from parity.causes.symptoms.leak import Leak
from parity.compare.inputs.mismatch import Mismatch
from parity.compare.logits.hosts import (
    ANY_PADS,
    BLOCKED,
    with_levels,
)

Levels = tuple[float, float]  # open, blocked


@explains(WrongMask, "mask-encoding", "host")
def wrong_levels(symptom: WrongMask) -> Iterator[Explanation]:
    def levels_of(mismatch: Mismatch) -> Levels | None:
        found = (_levels(symptom.mask(mismatch), right) for right in symptom.right_patterns(mismatch))
        return next(filter(None, found), None)

    spec, levels = symptom.call.graph.mask, levels_of(symptom.first)
    if spec is None or levels is None:
        return
    opened, blocked = levels
    if opened == blocked and abs(opened) < policy.OPEN_SHARE * policy.MIN_MASK_DEPTH:
        return  # nothing is blocked, which says nothing of values
    claim = "Those two values, put on the right columns, give the whole mask"
    if proof := symptom.prove_each(claim, lambda mismatch: levels_of(mismatch) == levels):
        fix = "Write 0 for open columns and the lowest value for blocked ones."
        if spec.encoding:
            fix += f" In this {spec.dtype} tensor those are the codes {spec.encoding.zero_point} and 0."
        yield Explanation(
            f"The mask holds {opened:.6g} where a token may look and {blocked:.6g} where it may not, but it is "
            "added to the scores.",
            fix,
            proof,
            {"open": opened, "blocked": blocked},
        )


def _levels(mask: Array, right: Array) -> Levels | None:
    opened, blocked = np.unique(mask[right]), np.unique(mask[~right])
    if len(opened) != 1 or len(blocked) not in (1, 2):
        return None
    is_too_shallow = opened[0] - blocked.max() < policy.MIN_MASK_DEPTH
    is_proper_on_other_columns = len(blocked) == 2 and opened[0] in blocked
    if not is_too_shallow or is_proper_on_other_columns:
        return None
    return float(np.nan_to_num(opened[0])), float(np.nan_to_num(blocked.max()))


@explains(Leak, "mask-encoding", "host")
def wrong_zero(leak: Leak) -> Iterator[Explanation]:
    if abs(leak.open_level) >= policy.OPEN_DEPTH:
        yield Explanation(
            f"The mask holds {leak.open_level:.5g} for open columns, too near the {leak.blocked_level:.5g} of "
            "blocked ones.",
            "Write the code for 0, which is the tensor's zero point, for open columns.",
            leak.support,
            {"open": leak.open_level, "blocked": leak.blocked_level},
        )


@explains(UnseenHost, "mask-encoding", "host")
def behind_the_logits(host: UnseenHost) -> Iterator[Explanation]:
    usual = {"holds 1 and 0, or 0 and -1,": (0.0, -1.0), "is inverted,": (BLOCKED, 0.0), "blocks nothing,": (0.0, 0.0)}
    fix = "Write 0 for open columns and the lowest value for blocked ones."
    for words, levels in () if host.shows("mask") else usual.items():
        yield from suppose(with_levels(*levels), f"The mask {words} and it is added to the scores.", fix, ANY_PADS)
