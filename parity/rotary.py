"""RoPE as frequencies, from which the tables for any position follow."""

from dataclasses import dataclass

import numpy as np

from context_bins.tensors import Array


@dataclass(frozen=True, eq=False)
class Rotary:
    frequencies: Array  # [pairs], radians per position
    amplitude: float = 1.0

    def tables(self, positions: Array) -> tuple[Array, Array]:
        """cos and sin, each [positions, pairs]."""
        angles = positions.astype(np.float32)[:, None] * self.frequencies.astype(np.float32)
        return np.cos(angles) * np.float32(self.amplitude), np.sin(angles) * np.float32(self.amplitude)

    def nearest_positions(self, cos: Array, sin: Array, context: int) -> tuple[Array, Array]:
        """For each row, the position whose tables are nearest, and whether they are the same tables."""
        positions = np.arange(-context, 4 * context + 4096)
        known = np.concatenate(self.tables(positions), axis=1)
        fed = np.nan_to_num(np.concatenate((cos, sin), axis=1)).clip(-2, 2)
        best = (fed @ known.T).argmax(axis=1)
        return positions[best], np.abs(fed - known[best]).max(axis=1) < 0.02
