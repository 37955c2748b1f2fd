"""The simple maps from right values to wrong ones. No value is predicted by a number that was fitted to it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Literal

import numpy as np

from context_bins.contract.tensors import Array
from parity.describe.orders import Order, orders_of
from parity.describe.sample import Codes, Sample, folds

# Findings carry it as values["damage"].
DamageKind = Literal[
    "transposed",
    "permuted",
    "zeroed",
    "rescaled",
    "rescaled by channel",
    "offset",
    "all ones",
    "misread codes",
    "not rotated",
    "exchanged",
    "missing",
    "not finite",
    "unrelated",  # no map fits, and the difference is larger than the values
    "low rank",
    "diffuse",
    "another checkpoint",
]
MAY_BE_TRAINED: tuple[DamageKind, ...] = ("rescaled by channel", "low rank", "diffuse", "another checkpoint")


@dataclass(frozen=True)
class SimpleMap:
    kind: DamageKind
    template: str  # completes "it ...", and may have a field for the value
    value: float = 0.0

    @property
    def words(self) -> str:
        return self.template.format(self.value)


@dataclass(frozen=True)
class FixedMap:
    """One with nothing to fit, which can be tried where the wrong values cannot be read."""

    map: SimpleMap
    apply: Callable[[Array], Array]


Fit = tuple[SimpleMap, Array]  # with what it leaves of the sample's held values

_TOO_LARGE, _TOO_SMALL = "is {:.3g} too large", "is {:.3g} too small"
_TRANSPOSED = SimpleMap("transposed", "is transposed")
_ZEROED = FixedMap(SimpleMap("zeroed", "is all zeros"), np.zeros_like)
_SIDES = ("output", "input")


def fixed_maps(shape: tuple[int, ...]) -> list[FixedMap]:
    if shape[1] == 1:
        return [
            FixedMap(SimpleMap("all ones", "is all ones"), np.ones_like),
            FixedMap(SimpleMap("offset", _TOO_LARGE, 1), lambda right: right + 1),
            FixedMap(SimpleMap("offset", _TOO_SMALL, 1), lambda right: right - 1),
        ]
    written = FixedMap(_TRANSPOSED, lambda right: right.T.reshape(right.shape))
    read = FixedMap(_TRANSPOSED, lambda right: right.reshape(right.shape[::-1]).T)
    return [written] if shape[0] == shape[1] else [written, read]


def in_order(order: Order, side: str) -> SimpleMap:
    return SimpleMap("permuted", f"has its {side} channels permuted: {order.words}")


def simple_maps(sample: Sample, sides: Sequence[str] = _SIDES, known: Sequence[FixedMap] = ()) -> Iterator[Fit]:
    """The simplest first. `sides` say what the rows and the columns are."""
    shape = sample.whole.right.shape
    for fixed in (_ZEROED, *fixed_maps(shape), *known):
        yield fixed.map, sample.held - sample.cut(fixed.apply(sample.whole.right))
    if sample.whole.codes:
        yield from _other_codes(sample, sample.whole.codes)
    yield from _one_number(sample)
    if shape[1] == 1:
        for order in orders_of(shape[0]):
            moved = sample.cut(sample.whole.right, order.sources(shape[0])[sample.rows])
            yield in_order(order, sides[0]), sample.held - moved
        return
    for fit_rows in (_zeroed_rows, _row_factors, _row_orders):
        yield from fit_rows(sample, sides[0])
        yield from ((found, left.T) for found, left in fit_rows(sample.transposed(), sides[1]))
    yield from _low_ranks(sample)


def _other_codes(sample: Sample, codes: Codes) -> Iterator[Fit]:
    step, zero, count = _steps(sample, codes), sample.cut(codes.zero), 2**codes.bits
    with_other_sign = zero + step * ((np.rint((sample.held - zero) / step) + count // 2) % count)
    yield SimpleMap("misread codes", "has signed and unsigned codes confused"), with_other_sign - sample.right
    if np.ptp(step):  # or else it is a plain offset
        shift, left = _fit_to_other_rows(sample.held - sample.right, step)
        yield SimpleMap("misread codes", "has its codes {:.3g} away from their zero point", round(shift, 1)), left


def _steps(sample: Sample, codes: Codes, rows: Array | None = None) -> Array:
    steps = sample.cut(codes.step, rows)
    return np.where(steps == 0, 1, steps)


def _one_number(sample: Sample) -> Iterator[Fit]:
    factor, left = _fit_to_other_rows(sample.held, sample.right)
    yield SimpleMap("rescaled", "is scaled by {:.3g}", factor), left
    offset, left = _fit_to_other_rows(sample.held - sample.right, np.ones_like(sample.held))
    yield SimpleMap("offset", _TOO_LARGE if offset > 0 else _TOO_SMALL, abs(offset)), left


def _fit_to_other_rows(observed: Array, direction: Array) -> tuple[float, Array]:
    left = observed.copy()
    for fitted, tested in folds(len(observed)):
        left[tested] -= coefficients(observed[fitted], direction[fitted]) * direction[tested]
    return float(coefficients(observed, direction)), left


def coefficients(observed: Array, direction: Array, axis: int | None = None) -> Array:
    """By least squares, over that axis or over all."""
    return np.asarray((observed * direction).sum(axis) / ((direction**2).sum(axis) + 1e-30))


def _zeroed_rows(sample: Sample, side: str) -> Iterator[Fit]:
    """Whole channels only: zeros that are scattered are what pruning leaves."""
    left = sample.held.copy()
    for fitted, tested in folds(len(sample.columns)):
        left[:, tested] -= sample.held[:, fitted].any(axis=1, keepdims=True) * sample.right[:, tested]
    yield SimpleMap("zeroed", f"has some of its {side} channels zeroed"), left


def _row_factors(sample: Sample, side: str) -> Iterator[Fit]:
    by_sign, by_factor = sample.held.copy(), sample.held.copy()
    for fitted, tested in folds(len(sample.columns)):
        factors = coefficients(sample.held[:, fitted], sample.right[:, fitted], axis=1)[:, None]
        by_sign[:, tested] -= np.sign(factors) * sample.right[:, tested]
        by_factor[:, tested] -= factors * sample.right[:, tested]
    yield SimpleMap("rescaled", f"has the wrong sign in some of its {side} channels"), by_sign
    yield SimpleMap("rescaled by channel", f"has a factor for each {side} channel"), by_factor


def _row_orders(sample: Sample, side: str) -> Iterator[Fit]:
    """The values may have moved, or just their codes, which are then read with the scales that have stayed."""
    every_row, codes = np.arange(len(sample.whole.right)), sample.whole.codes
    right = sample.cut(sample.whole.right, every_row)
    yield from _nearest_rows(sample, side, sample.held, right)
    if codes:
        step, zero = _steps(sample, codes, every_row), sample.cut(codes.zero, every_row)
        middle, own_step = 2 ** (codes.bits - 1), step[sample.rows]
        held = (sample.held - zero[sample.rows]) / own_step - middle
        in_codes = _nearest_rows(sample, side, held, ((right - zero) / step - middle).clip(-middle, middle))
        yield from ((found, left * own_step) for found, left in in_codes)


def _nearest_rows(sample: Sample, side: str, held: Array, right: Array) -> Iterator[Fit]:
    """The regular order that comes closest, and then any order. `right` has all of the rows."""
    left = held.copy()
    for fitted, tested in folds(held.shape[1]):
        sources = (2 * held[:, fitted] @ right[:, fitted].T - (right[:, fitted] ** 2).sum(axis=1)).argmax(axis=1)
        left[:, tested] -= right[np.ix_(sources, tested)]
    regular = {order: order.sources(len(right))[sample.rows] for order in orders_of(len(right))}
    if regular:
        order = max(regular, key=lambda each: (regular[each] == sources).sum())
        yield in_order(order, side), held - right[regular[order]]
    yield SimpleMap("permuted", f"has its {side} channels permuted"), left


def _low_ranks(sample: Sample) -> Iterator[Fit]:
    """Each quarter of the change is predicted from the other three, with one more direction at a time."""
    change, quarters = sample.held - sample.right, []
    for (fit_rows, rows), (fit_columns, columns) in product(*map(folds, change.shape)):
        across, sizes, down = np.linalg.svd(change[np.ix_(fit_rows, fit_columns)], full_matrices=False)
        by_row = change[np.ix_(rows, fit_columns)] @ down.T / (sizes + 1e-30)
        quarters.append((np.ix_(rows, columns), by_row, across.T @ change[np.ix_(fit_rows, columns)]))
    low_rank = SimpleMap("low rank", "has a change of rank {:.0f}, as an adapter makes")
    for direction in range(min(change.shape) // 4):
        change = change.copy()
        for quarter, by_row, by_column in quarters:
            change[quarter] -= np.outer(by_row[:, direction], by_column[direction])
        yield replace(low_rank, value=direction + 1), change
