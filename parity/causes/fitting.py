"""Recovering a number from tensors."""

from collections.abc import Callable

import numpy as np

from context_bins.contract.tensors import Array
from parity import policy

Residual = Callable[[float], Array]

_STEPS = 12
_WIDEST_PROBE, _FINEST_PROBE, _LONGEST_STEP = 0.05, 2e-3, 2.0  # in the logarithm
_LEAST_GAIN = 0.02  # of the squared residual, for another step to be worth taking


def fit_positive(residual: Residual, starts: Array) -> float:
    """The positive value with the least squared residual: Gauss-Newton on its logarithm, from the best start."""

    def at(log_value: float) -> Array:
        left = residual(float(np.exp(log_value))).ravel().astype(np.float64)
        return np.nan_to_num(left, nan=1e3, posinf=1e3, neginf=1e3)

    best, left = min(((start, at(start)) for start in np.log(starts)), key=lambda tried: _squared(tried[1]))
    probe = _WIDEST_PROBE
    for _ in range(_STEPS):
        slope = (at(best + probe) - left) / probe
        step = float(np.clip(-(slope @ left) / _squared(slope), -_LONGEST_STEP, _LONGEST_STEP))
        after = at(best + step)
        if _squared(after) >= _squared(left):
            step /= 3
            after = at(best + step)
        gain = 1 - _squared(after) / _squared(left)
        if gain > 0:
            best, left = best + step, after
        if gain < _LEAST_GAIN:
            break
        probe = float(np.clip(abs(step), _FINEST_PROBE, _WIDEST_PROBE))
    return float(np.exp(best))


def _squared(values: Array) -> float:
    return max(float(values @ values), 1e-300)


def tidiest(value: float, residual: Residual) -> float:
    """The value with the fewest digits that fits about as well, so that 10000 is not reported as 10000.3."""
    allowed = policy.TIDY_ALLOWANCE * np.linalg.norm(residual(value))
    return next((each for each in roundings(value) if np.linalg.norm(residual(each)) <= allowed), value)


def roundings(value: float) -> list[float]:
    """With the fewest digits first."""
    return list(dict.fromkeys(significant(value, digits) for digits in range(1, 7)))


def fit_line(sent: Array, received: Array, limits: tuple[float, float]) -> tuple[float, float]:
    """a and b of received = a * sent + b, from every second value inside the limits. The rest then test the fit."""
    is_inside = (received > limits[0]) & (received < limits[1])
    x, y = (values[is_inside].astype(np.float64) for values in (sent, received))
    if len(x) > 8:
        x, y = x[::2], y[::2]
    if len(x) < 3 or not x.var() > 0:
        return 1.0, 0.0
    slope = float(np.mean((x - x.mean()) * y) / x.var())
    return slope, float(y.mean() - slope * x.mean())


def significant(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")
