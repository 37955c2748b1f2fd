"""The right columns, marked with the wrong values."""

from collections.abc import Iterator

import numpy as np

from context_bins.contract.tensors import Array
from parity.causes.registry import Explanation, Proof, explains
from parity.causes.symptoms.inputs import WrongMask
from parity.causes.symptoms.leak import Leak
from parity.compare.inputs.attention import MIN_MASK_DEPTH


@explains(WrongMask, "mask-encoding")
def wrong_levels(symptom: WrongMask) -> Iterator[Explanation]:
    levels = [
        next(filter(None, (_levels(mask, right) for right in patterns)), None) for mask, patterns in symptom.masks()
    ]
    spec = symptom.call.graph.mask
    if not (spec and levels[0]) or any(each != levels[0] for each in levels):
        return
    opened, blocked = levels[0]
    if opened == blocked and abs(opened) < MIN_MASK_DEPTH / 4:  # nothing is blocked, which says nothing of values
        return
    codes = (
        f" In this {spec.dtype} tensor those are the codes {spec.encoding.zero_point} and 0." if spec.encoding else ""
    )
    yield Explanation(
        f"The mask holds {opened:.6g} where a token may look and {blocked:.6g} where it may not, but it is "
        f"added to the scores.",
        f"Write 0 for open columns and the lowest value for blocked ones.{codes}",
        Proof(f"Those two values, put on the right columns, give the whole mask in {symptom.sample_in_words}."),
        {"open": opened, "blocked": blocked},
    )


def _levels(mask: Array, right: Array) -> tuple[float, float] | None:
    opened, blocked = np.unique(mask[right]), np.unique(mask[~right])
    if len(opened) != 1 or not 1 <= len(blocked) <= 2 or not opened[0] - blocked.max() < MIN_MASK_DEPTH:
        return None
    if len(blocked) == 2 and opened[0] in blocked:  # a proper mask on other columns
        return None
    return float(np.nan_to_num(opened[0])), float(np.nan_to_num(blocked.max()))


@explains(Leak, "mask-encoding")
def wrong_zero(leak: Leak) -> Iterator[Explanation]:
    if abs(leak.open_level) >= 1:
        yield Explanation(
            f"The mask holds {leak.open_level:.5g} for open columns, too near the {leak.blocked_level:.5g} of "
            f"blocked ones.",
            "Write the code for 0, which is the tensor's zero point, for open columns.",
            Proof(leak.evidence),
            {"open": leak.open_level, "blocked": leak.blocked_level},
        )
