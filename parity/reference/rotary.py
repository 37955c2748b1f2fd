"""RoPE as frequencies, from which the tables for any position follow."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from context_bins.contract.graphs import SLIDING, GroupName
from context_bins.contract.tensors import Array
from parity import policy

Tables = Callable[[Array], tuple[Array, Array]]  # positions -> cos, sin


@dataclass(frozen=True, eq=False)
class Rotary:
    frequencies: Array  # [pairs], radians per position
    amplitude: float = 1.0
    sliding: "Rotary | None" = None  # where the sliding layers have tables of their own. Their columns come last

    def tables(self, positions: Array) -> tuple[Array, Array]:
        """cos and sin, each [positions, pairs]. A token has one position, or one for each pair."""
        angles = (positions if positions.ndim > 1 else positions[:, None]).astype(np.float32) * self.frequencies.astype(
            np.float32
        )
        cos, sin = np.cos(angles) * np.float32(self.amplitude), np.sin(angles) * np.float32(self.amplitude)
        if self.sliding is None:
            return cos, sin
        sliding_cos, sliding_sin = self.sliding.tables(positions)
        return np.hstack((cos, sliding_cos)), np.hstack((sin, sliding_sin))

    def rotation(self, positions: Array) -> Array:
        """What moves a key by so many positions: complex [positions, pairs]."""
        frequencies = np.append(self.frequencies, self.sliding.frequencies) if self.sliding else self.frequencies
        return np.asarray(np.exp(1j * positions[:, None] * frequencies))

    def of(self, group: GroupName) -> "Rotary":
        """The tables of those layers alone."""
        return self.sliding if group == SLIDING and self.sliding else Rotary(self.frequencies, self.amplitude)

    def columns(self, group: GroupName) -> slice:
        return slice(len(self.frequencies), None) if group == SLIDING and self.sliding else slice(len(self.frequencies))


def as_pairs(keys: Array, pairs: int) -> Array:
    """[..., D] -> [..., pairs], each pair of channels that RoPE turns as one complex number."""
    return np.asarray(keys[..., :pairs] + 1j * keys[..., pairs : 2 * pairs])


def rotated(keys: Array, rotation: Array) -> Array:
    """[..., D] keys, with each pair multiplied by its entry of the complex `rotation`."""
    pairs = rotation.shape[-1]
    result = as_pairs(keys, pairs) * rotation
    return np.concatenate((result.real, result.imag, keys[..., 2 * pairs :]), axis=-1).astype(np.float32)


def nearest_positions(tables: Tables, cos: Array | None, sin: Array | None, context: int) -> tuple[Array, Array]:
    """For each row, the position whose tables are nearest, and whether they are the same tables. One table will do."""
    positions = np.arange(-context, 4 * context + 4096)
    given = [(fed, right) for fed, right in zip((cos, sin), tables(positions), strict=True) if fed is not None]
    fed = np.nan_to_num(np.concatenate([fed for fed, _ in given], axis=1)).clip(-2, 2)
    known = np.concatenate([right for _, right in given], axis=1).astype(np.float64)
    nearness = fed @ known.T - (known**2).sum(axis=1) / 2
    # Slow pairs hardly tell far positions apart, nor cos alone p from -p. Then the small, positive one is meant.
    best = (nearness - 1e-8 * np.abs(positions - 0.25)).argmax(axis=1)
    return positions[best], np.abs(fed - known[best]).max(axis=1) < policy.SAME_POSITION
