"""Recovering a number from tensors."""

from collections.abc import Callable

import numpy as np

from context_bins.contract.tensors import Array

_STEPS = 12


def fit_positive(residual: Callable[[float], Array], starts: Array) -> float:
    """The positive value with the least squared residual: Gauss-Newton on its logarithm, from the best start."""

    def at(log_value: float) -> Array:
        return np.nan_to_num(
            residual(float(np.exp(log_value))).ravel().astype(np.float64), nan=1e3, posinf=1e3, neginf=1e3
        )

    best, left = min(((start, at(start)) for start in np.log(starts)), key=lambda tried: tried[1] @ tried[1])
    probe = 0.05
    for _ in range(_STEPS):
        slope = (at(best + probe) - left) / probe
        step = float(np.clip(-(slope @ left) / max(slope @ slope, 1e-300), -2, 2))
        tries = ((size, at(best + size)) for size in (step, step / 3))
        step, after = next((each for each in tries if each[1] @ each[1] < left @ left), (0, left))
        gain, best, left = 1 - (after @ after) / max(left @ left, 1e-300), best + step, after
        if gain < 0.02:
            break
        probe = float(np.clip(abs(step), 2e-3, 0.05))
    return float(np.exp(best))


def tidiest(value: float, residual: Callable[[float], Array]) -> float:
    """The value with the fewest digits that fits about as well, so that 10000 is not reported as 10000.3."""
    allowed = 1.5 * np.linalg.norm(residual(value))
    rounded = dict.fromkeys(float(f"{value:.{digits}g}") for digits in range(1, 7))
    return next((each for each in rounded if np.linalg.norm(residual(each)) <= allowed), value)


def fit_line(sent: Array, received: Array, usable: Array) -> tuple[float, float]:
    """a and b of received = a * sent + b, from every second usable value. The rest then test the fit."""
    x, y = (values[usable].astype(np.float64) for values in (sent, received))
    x, y = (x[::2], y[::2]) if len(x) > 8 else (x, y)
    if len(x) < 3 or not x.var() > 0:
        return 1.0, 0.0
    slope = float(np.mean((x - x.mean()) * y) / x.var())
    return slope, float(y.mean() - slope * x.mean())
