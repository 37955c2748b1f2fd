"""Wrong values beside the right ones, cut down to as many as it takes to tell one map from another."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from context_bins.contract.tensors import Array
from parity.measure import lengths

_MOST = 256  # rows, and columns


@dataclass(frozen=True, eq=False)
class Codes:
    """Each value is `zero + step * code`, and a code has so many bits."""

    step: Array
    zero: Array
    bits: int


@dataclass(frozen=True, eq=False)
class Pair:
    """Each array is [rows, columns]. A vector is one column."""

    held: Array
    right: Array
    noise: Array  # the most that rounding leaves of each held value, as a root mean square
    codes: Codes | None = None

    def transposed(self) -> "Pair":
        codes = Codes(self.codes.step.T, self.codes.zero.T, self.codes.bits) if self.codes else None
        return Pair(self.held.T, self.right.T, self.noise.T, codes)


@dataclass(frozen=True, eq=False)
class Sample:
    """Some rows and columns of a pair."""

    whole: Pair
    rows: Array
    columns: Array

    @classmethod
    def of(cls, whole: Pair) -> "Sample":
        change = whole.held - whole.right
        return cls(whole, _telling(lengths(change)), _telling(lengths(change.T)))

    def transposed(self) -> "Sample":
        return Sample(self.whole.transposed(), self.columns, self.rows)

    def cut(self, values: Array, rows: Array | None = None) -> Array:
        """From something shaped as the whole: the sample's columns of its rows, or of those others."""
        return np.asarray(values[np.ix_(self.rows if rows is None else rows, self.columns)], np.float64)

    @cached_property
    def held(self) -> Array:
        return self.cut(self.whole.held)

    @cached_property
    def right(self) -> Array:
        return self.cut(self.whole.right)

    @cached_property
    def noise(self) -> Array:
        return self.cut(self.whole.noise)


def _telling(changes: Array) -> Array:
    """Those that have changed most, since damage may be confined to a few, and as many from all over."""
    if len(changes) <= _MOST:
        return np.arange(len(changes))
    anywhere = np.random.default_rng(0).choice(len(changes), _MOST // 2, replace=False)
    return np.union1d(np.argsort(changes)[-_MOST // 2 :], anywhere)


def folds(count: int) -> list[tuple[Array, Array]]:
    """Half to fit on and half to test on, both ways round. They are drawn, since damage often has a period."""
    first, second = np.array_split(np.random.default_rng(0).permutation(count), 2)
    return [(first, second), (second, first)]
