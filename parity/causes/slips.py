"""What has happened to a weight: one of the usual slips of an exporter, or something that training could have done."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from context_bins.contract.tensors import Array
from context_bins.findings import Finding
from parity import policy
from parity.measure import distance

# Findings carry it as values["damage"].
DamageKind = Literal[
    "transposed",
    "permuted",
    "zeroed",
    "rescaled",
    "offset",
    "all ones",
    "exchanged",
    "missing",
    "not finite",
    "unrelated",  # the difference has full rank, and is larger than the weight
    "low rank",
    "diffuse",
    "another checkpoint",
]
MAY_BE_TRAINED: tuple[DamageKind, ...] = ("low rank", "diffuse", "another checkpoint")
_SAMPLE = 256  # rows and columns, which are enough to tell a rank or an order


@dataclass(frozen=True)
class Damage:
    kind: DamageKind
    words: str  # completes "it ..."
    is_orderly: bool = True  # the words say all that has happened


@dataclass(frozen=True)
class Slip:
    """One with no value to fit."""

    damage: Damage
    apply: Callable[[Array], Array]


_TRANSPOSED = Slip(Damage("transposed", "is transposed"), lambda right: right.T.reshape(right.shape))
_READ_TRANSPOSED = Slip(_TRANSPOSED.damage, lambda right: right.reshape(right.shape[::-1]).T)
_GAIN_SLIPS = (
    Slip(Damage("all ones", "is all ones"), np.ones_like),
    Slip(Damage("offset", "has 1 added to it"), lambda right: right + 1),
    Slip(Damage("offset", "lacks the 1 that the model adds to it"), lambda right: right - 1),
)


def may_be_trained(finding: Finding) -> bool:
    """Then the bundle may be right, and the checkpoint the wrong one."""
    return finding.values.get("damage") in MAY_BE_TRAINED


def slips_of(shape: tuple[int, ...]) -> tuple[Slip, ...]:
    """Of a matrix, or of a norm's gain."""
    if len(shape) == 1:
        return _GAIN_SLIPS
    return (_TRANSPOSED,) if shape[0] == shape[1] else (_TRANSPOSED, _READ_TRANSPOSED)


def slip_behind(held: Array, right: Array) -> Slip | None:
    allowed = policy.SLIP_LEAVES * distance(held, right)
    return next((slip for slip in slips_of(right.shape) if distance(held, slip.apply(right)) < allowed), None)


def damage_behind(held: Array, right: Array, rounding: float) -> Damage:
    """`rounding` is the distance that quantizing the held weight accounts for."""
    if not np.isfinite(held).all():
        return Damage("not finite", "holds NaN or infinity", is_orderly=False)
    allowed = policy.SLIP_LEAVES * distance(held, right)
    damage, left = next(((damage, left) for damage, left in _slips(held, right) if left < allowed), (None, 0.0))
    if damage is None:
        return _disorderly(held, right, rounding)
    if left <= max(rounding, policy.DAMAGED_WEIGHT):
        return damage
    # The slip may have happened to a weight that was trained first.
    return Damage("diffuse", f"{damage.words}, and beyond that differs by {100 * left:.2g}% of its size")


def _slips(held: Array, right: Array) -> Iterator[tuple[Damage, float]]:
    """Each with the distance that it leaves unexplained."""

    def left_by(slipped: Array) -> float:
        return float(np.linalg.norm(held - slipped) / (np.linalg.norm(right) + 1e-30))

    yield from ((slip.damage, left_by(slip.apply(right))) for slip in slips_of(right.shape))
    scale = float((held * right).sum() / ((right**2).sum() + 1e-30))
    yield Damage("rescaled" if held.any() else "zeroed", f"is scaled by {scale:.3g}"), left_by(scale * right)
    if held.ndim == 2:
        # Whole channels only: zeros that are scattered are what pruning leaves.
        kept = held.any(axis=1, keepdims=True) & held.any(axis=0, keepdims=True)
        yield Damage("zeroed", "has some of its channels zeroed"), left_by(kept * right)
        yield Damage("permuted", "has its output channels permuted"), _left_by_another_order(held, right)
        yield Damage("permuted", "has its input channels permuted"), _left_by_another_order(held.T, right.T)


def _left_by_another_order(held: Array, right: Array) -> float:
    """Of the rows that differ most, if each is nearest to another of the right ones."""
    held, right = held[:, :_SAMPLE].astype(np.float64), right[:, :_SAMPLE].astype(np.float64)
    apart = np.linalg.norm(held - right, axis=1)
    moved = np.flatnonzero(apart > apart.max() / 2)[:_SAMPLE]
    nearest = (2 * held[moved] @ right.T - (right**2).sum(axis=1)).argmax(axis=1)
    return distance(held[moved], right[nearest]) if moved.size and (nearest != moved).all() else np.inf


def _disorderly(held: Array, right: Array, rounding: float) -> Damage:
    difference = distance(held, right)
    changed = np.mean(np.abs(held - right) > policy.CHANGED_VALUE * np.abs(right).mean())
    words = f"differs by {100 * difference:.3g}% of its size, in {100 * changed:.3g}% of its values"
    if held.ndim == 2 and (rank := _low_rank(held - right, noise_share=min(rounding / difference, 1))):
        return Damage("low rank", f"{words}, by a change of rank about {rank}, as an adapter makes", is_orderly=False)
    return Damage("unrelated" if difference > 1 else "diffuse", words, is_orderly=False)


def _low_rank(change: Array, noise_share: float) -> int | None:
    """None unless a quarter of the possible rank holds nearly all of the change that is no rounding."""
    strides = [max(side // _SAMPLE, 1) for side in change.shape]
    energies = np.linalg.svd(change[:: strides[0], :: strides[1]], compute_uv=False) ** 2
    wanted = policy.LOW_RANK_SHARE * (1 - (noise_share / policy.RECIPE_ALLOWANCE) ** 2) * energies.sum()
    rank = int(np.searchsorted(np.cumsum(energies), wanted)) + 1
    return rank if energies.any() and 4 * rank <= len(energies) else None
