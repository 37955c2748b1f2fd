"""RoPE as frequencies, from which the tables for any position follow."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from context_bins.contract.tensors import Array

Tables = Callable[[Array], tuple[Array, Array]]  # positions -> cos, sin


@dataclass(frozen=True, eq=False)
class Rotary:
    frequencies: Array  # [pairs], radians per position
    amplitude: float = 1.0
    offset: int = 0  # added to every position

    def tables(self, positions: Array) -> tuple[Array, Array]:
        """cos and sin, each [positions, pairs]."""
        angles = (positions + self.offset).astype(np.float32)[:, None] * self.frequencies.astype(np.float32)
        return np.cos(angles) * np.float32(self.amplitude), np.sin(angles) * np.float32(self.amplitude)


def nearest_positions(tables: Tables, cos: Array, sin: Array, context: int) -> tuple[Array, Array]:
    """For each row, the position whose tables are nearest, and whether they are the same tables."""
    positions = np.arange(-context, 4 * context + 4096)
    known = np.concatenate(tables(positions), axis=1).astype(np.float64)
    fed = np.nan_to_num(np.concatenate((cos, sin), axis=1)).clip(-2, 2)
    # Slow pairs hardly tell far positions apart, and then the one nearer to zero is meant.
    best = (fed @ known.T - (known**2).sum(axis=1) / 2 - 1e-8 * np.abs(positions)).argmax(axis=1)
    return positions[best], np.abs(fed - known[best]).max(axis=1) < 0.02
