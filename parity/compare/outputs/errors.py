"""An output's error beside its noise floor."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from context_bins.contract.tensors import Array, TensorSpec
from parity import policy
from parity.measure import blocks_of, lengths, relative_error, scale_of
from parity.reference.batch import Tap


@dataclass(frozen=True)
class TapError:
    """Each is [rows, heads]. The error is 0 where the output is not in the trace."""

    error: Array
    floor: Array
    known: Array

    @property
    def excess(self) -> Array:
        return np.asarray(self.error / self.floor)

    @property
    def fails(self) -> Array:
        """[rows]"""
        return np.asarray((self.excess > policy.FACTOR).any(axis=1))

    @property
    def worst_at(self) -> tuple[int, int]:
        """The row and head that are furthest above their floor."""
        row, head = np.unravel_index(np.where(self.known, self.excess, -1).argmax(), self.error.shape)
        return int(row), int(head)


Errors = dict[Tap, TapError]  # in execution order
Tolerances = dict[Tap, Array]  # the largest error that passes, with every allowance: [rows, heads]


def worst_excess(errors: Errors, rows: Array | slice = slice(None)) -> float:
    return max((float(tap.excess[rows].max(initial=0)) for tap in errors.values()), default=0.0)


def within_floors(errors: Errors, rows: Array | slice = slice(None)) -> bool:
    return worst_excess(errors, rows) <= policy.FACTOR


def beyond(errors: Errors, tolerances: Tolerances) -> Array:
    """[rows]"""
    return np.asarray(np.any([(each.error > tolerances[tap]).any(axis=1) for tap, each in errors.items()], axis=0))


def where_it_failed(before: Errors, after: Errors, taps: Sequence[Tap]) -> Array:
    """[3, observations]: the error with the mistake, that without it, and the floor, in each token's worst head."""
    observations = []
    for tap in taps:
        rows = np.flatnonzero(before[tap].fails)
        at = rows, before[tap].excess[rows].argmax(axis=1)
        observations.append((after[tap].error[at], before[tap].error[at], after[tap].floor[at]))
    return np.concatenate(observations, axis=1)


def edges(specs: Sequence[TensorSpec], rows: int) -> Array:
    """Each head's lowest value, highest value, step and relative rounding, for so many rows: [4, rows, heads]."""
    heads = []
    for spec in specs:
        step = spec.encoding.scale if spec.encoding else 0
        heads.append((*spec.limits, step, policy.FP16_ROUNDING if spec.dtype == "float16" else 0))
    return np.repeat(np.array(heads, np.float32).T[:, None], rows, axis=1)


def tap_error(observed: Array, known: Array, expected: Array, edge: Array, noise: Array | float) -> TapError:
    """The floor is the `noise` of computing, and the rounding of the output's own `edge`."""
    low, high, step, relative = edge
    scale = scale_of(expected)
    # Saturation at an edge is quantization loss, which is not this question's business.
    clipped = ((rows, expected[rows].clip(low[rows, :, None], high[rows, :, None])) for rows in blocks_of(expected))
    error = np.concatenate([relative_error(observed[rows], values, scale[rows]) for rows, values in clipped])
    rounding = step / 2 * np.sqrt(expected.shape[-1]) + np.nan_to_num(relative * lengths(expected))
    return TapError(np.where(known, error, 0), np.hypot(noise, rounding / scale), known)
