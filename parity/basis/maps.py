"""Fitting the linear map from PyTorch's rows to the shards', trying the simplest kinds first."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from context_bins.contract.tensors import Array
from context_bins.model.rotations import power_of_two_in, spreading_rotation, sylvester
from parity import policy
from parity.measure import is_nearer, lengths, scale_of

IDENTITY, HADAMARD, SCALAR, DIAGONAL = "identity", "a Hadamard rotation", "one factor", "a factor for each channel"
ROTATION, LINEAR = "a rotation", "a rotation and factors"

_LARGEST_BLOCK = 200  # of the small matrix in a Hadamard matrix whose size is no power of two


@dataclass(frozen=True, eq=False)
class Map:
    """shards' rows = PyTorch's rows @ matrix, for each head."""

    kind: str
    matrices: Array  # [heads, channels, channels]
    error: float  # that it leaves, scaled up for the freedom that it had to fit
    is_fitted: bool = False
    is_partial: bool = False  # it had fewer rows than it takes, and is right for those only

    @property
    def is_free(self) -> bool:
        """It has a number for each pair of channels, and so fits noise too."""
        return self.kind in (ROTATION, LINEAR)

    @cached_property
    def is_sound(self) -> bool:
        """It can be undone without blowing up the noise."""
        if not np.isfinite(self.matrices).all():
            return False
        segments = np.linalg.svd(self.matrices, compute_uv=False)
        return bool(segments.min() * policy.WORST_CONDITION > max(segments.max(), 1))

    @property
    def looks_like_a_slip(self) -> bool:
        """A scaled or permuted matrix is more often a mistake than a recipe."""
        squares = np.sort(self.matrices**2, axis=2)
        is_mostly_one_entry = is_nearer(squares[..., :-1].sum(axis=2), squares[..., -1])
        is_moved = np.abs(self.matrices).argmax(axis=2) != np.arange(self.matrices.shape[1])
        return self.kind == SCALAR or (is_mostly_one_entry and (self.kind == ROTATION or bool(is_moved.any())))


@dataclass(frozen=True, eq=False)
class Rows:
    """The same tokens in both bases, each [heads, tokens, channels], scaled so that every token counts alike."""

    ours: Array
    theirs: Array

    @classmethod
    def of(cls, expected: Array, observed: Array) -> "Rows":
        """From [tokens, heads, channels]."""
        scale = scale_of(expected)[..., None]
        return cls(
            (expected / scale).swapaxes(0, 1), (np.nan_to_num(observed, posinf=0, neginf=0) / scale).swapaxes(0, 1)
        )

    def __add__(self, other: "Rows") -> "Rows":
        return Rows(np.hstack((self.ours, other.ours)), np.hstack((self.theirs, other.theirs)))

    @property
    def directions(self) -> "Rows":
        """Without their lengths, and without what all tokens share. A gross fault leaves something of these."""
        centred = [rows - np.median(rows, axis=1, keepdims=True) for rows in (self.ours, self.theirs)]
        ours, theirs = (rows / (np.linalg.norm(rows, axis=2, keepdims=True) + 1e-30) for rows in centred)
        return Rows(ours, theirs)

    @cached_property
    def count(self) -> int:
        """Of different rows: the first layer's values repeat wherever a token does."""
        return len(np.unique(self.ours[0].round(4), axis=0))

    @property
    def size(self) -> int:
        return int(self.ours.shape[2])

    def error(self, matrices: Array, freedom: float = 0) -> float:
        """`freedom` is how many numbers were fitted for each head."""
        made = self.ours @ matrices
        left = np.linalg.norm(self.theirs - made) / max(np.linalg.norm(made), np.linalg.norm(self.theirs) / 2, 1e-30)
        untouched = 1 - freedom / (self.count * self.size)
        return float(left / np.sqrt(untouched)) if untouched > 0 else np.inf

    def known(self, kind: str, matrix: Array) -> Map:
        matrices = np.broadcast_to(matrix, (len(self.ours), self.size, self.size))
        return Map(kind, matrices, self.error(matrices))

    @cached_property
    def unmapped(self) -> Map:
        """It holds no matrix: that of the logits would take gigabytes."""
        error = np.linalg.norm(self.theirs - self.ours) / max(float(np.linalg.norm(self.ours)), 1e-30)
        return Map(IDENTITY, np.empty((0, self.size, self.size)), float(error))


def best_map(rows: Rows, keeps_angles: bool = False) -> Map:
    """Each kind must clearly beat the simpler ones. With `keeps_angles`, only what a norm lets through."""
    best = rows.unmapped
    for candidate in _candidates(rows, keeps_angles) if best.error > policy.LEAST_RECIPE else ():
        margin = policy.FREE_MAP_GAIN if candidate.is_free else policy.SIMPLE_MAP_GAIN
        if margin * candidate.error + policy.FLOAT32_SLACK < best.error and candidate.is_sound:
            best = candidate
    return best


def faint_hadamard(rows: Rows) -> Map | None:
    """For rows that a fault has spoiled. A whole Hadamard matrix that fits even a little is no chance."""
    directions = rows.directions
    hadamard = spreading_rotation(rows.size)
    candidates = [directions.known(HADAMARD, hadamard), *_hadamard_with_a_block(directions)]
    best = min(candidates, key=lambda each: each.error)
    unrelated = np.hypot(lengths(directions.theirs), lengths(directions.ours))
    rival = np.minimum(lengths(directions.theirs - directions.ours), unrelated)
    return best if is_nearer(lengths(directions.theirs - directions.ours @ best.matrices), rival) else None


def _is_a_rotation(matrix: Array) -> bool:
    return bool(np.allclose(matrix @ matrix.T, np.eye(len(matrix)), atol=policy.EXACT_MAP))


def _candidates(rows: Rows, keeps_angles: bool) -> Iterator[Map]:
    eye, hadamard = np.eye(rows.size), spreading_rotation(rows.size)
    yield rows.known(HADAMARD, hadamard)
    yield _scaled(rows, SCALAR, eye, freedom=1)
    yield _scaled(rows, f"{HADAMARD} and {SCALAR}", hadamard, freedom=1)
    if rows.count < policy.LEAST_ROWS_TO_FIT:
        return
    yield from _hadamard_with_signs(rows, hadamard)
    yield from _hadamard_with_a_block(rows)
    if not keeps_angles:
        yield _by_channel(rows, DIAGONAL, eye, eye)
        yield _by_channel(rows, f"{HADAMARD} and {DIAGONAL}", hadamard, eye)
        yield _by_channel(rows, f"{DIAGONAL} and {HADAMARD}", eye, hadamard)
    yield _rotation(rows)
    if not keeps_angles:
        yield any_linear(rows, 0)


def _scaled(rows: Rows, kind: str, matrices: Array, freedom: float, is_partial: bool = False) -> Map:
    """By the ratio of lengths, which noise shrinks less than it does a regression."""
    made = rows.ours @ matrices
    factors = np.linalg.norm(rows.theirs, axis=(1, 2)) / np.maximum(np.linalg.norm(made, axis=(1, 2)), 1e-30)
    scaled = matrices * factors[:, None, None]
    return Map(kind, scaled, rows.error(scaled, freedom), is_fitted=True, is_partial=is_partial)


def _by_channel(
    rows: Rows, kind: str, before: Array, after: Array, snap: Callable[[Array], Array] = lambda factors: factors
) -> Map:
    ours, theirs = rows.ours @ before, rows.theirs @ after.T
    ratios = np.linalg.norm(theirs, axis=1) / np.maximum(np.linalg.norm(ours, axis=1), 1e-30)  # [heads, channels]
    factors = snap(ratios * np.sign((ours * theirs).sum(axis=1)))
    matrices = (before * factors[:, None]) @ after
    return Map(kind, matrices, rows.error(matrices, rows.size), is_fitted=True)


def _hadamard_with_signs(rows: Rows, hadamard: Array) -> Iterator[Map]:
    """As QuaRot draws them."""
    eye = np.eye(rows.size)
    for before, after in ((eye, hadamard), (hadamard, eye)):
        found = _by_channel(rows, "", before, after, np.sign)
        yield Map(f"{HADAMARD} with random signs", found.matrices, rows.error(found.matrices))


def _hadamard_with_a_block(rows: Rows) -> Iterator[Map]:
    """For other sizes than powers of two, toolchains join Sylvester's matrix with a small one of their own."""
    part = power_of_two_in(rows.size)
    while 0 < part < rows.size and (block := rows.size // part) <= _LARGEST_BLOCK:
        known = sylvester(part)
        ours = rows.ours.reshape(-1, block, part) @ known
        small = _nearest_rotation(np.tensordot(ours, rows.theirs.reshape(-1, block, part), ((0, 2), (0, 2))))
        if _is_a_rotation(signs := np.sign(small) / np.sqrt(block)):
            yield rows.known(HADAMARD, np.kron(signs, known))
        ours = known.T @ rows.ours.reshape(-1, part, block)
        small = _nearest_rotation(np.tensordot(ours, rows.theirs.reshape(-1, part, block), ((0, 1), (0, 1))))
        if _is_a_rotation(signs := np.sign(small) / np.sqrt(block)):
            yield rows.known(HADAMARD, np.kron(known, signs))
        part //= 2


def _nearest_rotation(products: Array) -> Array:
    left, _, right = np.linalg.svd(products)
    return np.asarray(left @ right)


def _rotation(rows: Rows) -> Map:
    """With too few rows, what is left over compares just their lengths and the angles between them."""
    count = min(rows.count, rows.size)
    freedom = count * rows.size - count * (count + 1) / 2 + 1
    matrices = _nearest_rotation(rows.ours.swapaxes(1, 2) @ rows.theirs)
    return _scaled(rows, ROTATION, matrices, freedom, is_partial=rows.count < policy.ROWS_FOR_A_MAP * rows.size)


def rotation_within(rows: Rows) -> Rows | None:
    """The rows as they would be without any factors before or after a rotation. None unless a matrix gives them."""
    linear = any_linear(rows, 0)
    return (
        Rows(rows.ours, rows.ours @ _nearest_rotation(linear.matrices)) if linear.error < policy.EXACT_TABLE else None
    )


def any_linear(rows: Rows, noise: float) -> Map:
    """The nearest rotation, corrected as far as the rows rise above the noise."""
    rotation = _rotation(rows)
    moments = rows.ours.swapaxes(1, 2) @ rows.ours + (noise**2 + policy.FLOAT32_SLACK**2) * np.eye(rows.size)
    left = rows.ours.swapaxes(1, 2) @ (rows.theirs - rows.ours @ rotation.matrices)
    matrices = rotation.matrices + np.linalg.solve(moments, left)
    has_rows = rows.count >= policy.ROWS_FOR_A_MAP * rows.size
    return Map(LINEAR, matrices, rows.error(matrices, rows.size**2) if has_rows else np.inf, True, not has_rows)
