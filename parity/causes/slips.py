"""The usual ways in which an exporter gets a weight wrong, and how to say what has happened to one."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from context_bins.contract.tensors import Array
from parity import policy
from parity.measure import distance


@dataclass(frozen=True)
class Slip:
    """One with no value to fit."""

    words: str  # completes "it ..."
    apply: Callable[[Array], Array]


_TRANSPOSED = Slip("is transposed", lambda right: right.T.reshape(right.shape))
_READ_TRANSPOSED = Slip("is transposed", lambda right: right.reshape(right.shape[::-1]).T)
_GAIN_SLIPS = (
    Slip("is all ones", np.ones_like),
    Slip("has 1 added to it", lambda right: right + 1),
    Slip("lacks the 1 that the model adds to it", lambda right: right - 1),
)


def slips_of(shape: tuple[int, ...]) -> tuple[Slip, ...]:
    """Of a matrix, or of a norm's gain."""
    if len(shape) == 1:
        return _GAIN_SLIPS
    return (_TRANSPOSED,) if shape[0] == shape[1] else (_TRANSPOSED, _READ_TRANSPOSED)


def slip_behind(held: Array, right: Array) -> Slip | None:
    allowed = policy.SLIP_LEAVES * distance(held, right)
    return next((slip for slip in slips_of(right.shape) if distance(held, slip.apply(right)) < allowed), None)


def order_behind(held: Array, right: Array) -> str | None:
    """A slip with something to fit, in words that complete "it ..."."""
    difference = distance(held, right)
    for axis, channels in enumerate(("output", "input") if held.ndim == 2 else ()):
        if distance(np.sort(held, axis=axis), np.sort(right, axis=axis)) < policy.PERMUTATION_LEAVES * difference:
            return f"has its {channels} channels permuted"
    scale = float((held * right).sum() / ((right**2).sum() + 1e-30))
    if np.linalg.norm(held - scale * right) < policy.FACTOR_LEAVES * np.linalg.norm(held - right):
        return f"is scaled by {scale:.3g}"
    return None


def damage_in_words(held: Array, right: Array) -> str:
    if not np.isfinite(held).all():
        return "holds NaN or infinity"
    changed = np.mean(np.abs(held - right) > policy.CHANGED_VALUE * np.abs(right).mean())
    return f"differs by {100 * distance(held, right):.3g}% of its size, in {100 * changed:.3g}% of its values"
