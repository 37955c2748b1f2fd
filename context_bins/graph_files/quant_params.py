"""Rounding a weight to the kind of grid that it had."""

from dataclasses import dataclass, replace

import numpy as np

from context_bins.contract.tensors import Array


@dataclass(frozen=True, eq=False)
class QuantParams:
    """real = (code - zero_point) * scale, with unsigned codes. There is one scale, one for each index along `axis`, or
    one for each block along it."""

    bits: int
    scale: Array
    zero_point: Array  # shaped as the scale; half a code below the middle for a grid that has no zero
    axis: int = 0
    block: int = 0

    @property
    def top(self) -> int:
        return int(2**self.bits - 1)

    @property
    def middle(self) -> int:
        return int(2 ** (self.bits - 1))

    def real(self, codes: Array) -> Array:
        scale, zero_point = (self.spread(each, codes.shape) for each in (self.scale, self.zero_point))
        values: Array = codes.astype(np.float64 if self.bits > 16 else np.float32)
        values -= zero_point.astype(values.dtype)
        values *= scale
        return values.astype(np.float32, copy=False)

    def codes(self, real: Array) -> Array:
        scale, zero_point = (self.spread(each, real.shape) for each in (self.scale, self.zero_point))
        shift = (zero_point % 1).astype(np.float32)
        steps = np.rint(real / np.where(scale == 0, 1, scale) + shift).astype(np.int64)
        return np.asarray((steps + (zero_point - zero_point % 1).astype(np.int64)).clip(0, self.top))

    def suiting(self, real: Array, bits: int | None = None) -> "QuantParams":
        """Scales that suit these values are kept. A symmetric grid stays so."""
        low, high = self._gather(np.minimum, real).clip(max=0), self._gather(np.maximum, real).clip(0)
        new = replace(self, bits=bits or self.bits)
        if (np.ceil(self.zero_point) == self.middle).all():
            scale = np.maximum(-low, high).clip(1e-12) / (new.middle - 0.5)
            zero_point = np.full(scale.shape, new.middle) - (self.zero_point % 1) * (new.bits == self.bits)
        else:
            scale = (high - low).clip(1e-12) / new.top
            zero_point = np.rint(-low / scale)
        keeps = self._suits(low, high, scale) & (new.bits == self.bits)
        scale, zero_point = np.where(keeps, self.scale, scale), np.where(keeps, self.zero_point, zero_point)
        return replace(
            new,
            scale=scale.astype(self.scale.dtype),
            zero_point=zero_point.astype(np.result_type(self.zero_point, np.int64)),
        )

    def _suits(self, low: Array, high: Array, finest: Array) -> Array:
        ends = [(code - self.zero_point) * self.scale for code in (-1, self.top + 1)]
        return np.asarray((np.minimum(*ends) <= low) & (high <= np.maximum(*ends)) & (abs(self.scale) < 2 * finest))

    def spread(self, by_group: Array, shape: tuple[int, ...]) -> Array:
        if self.block:
            blocks = np.repeat(by_group, self.block, self.axis)
            return np.split(blocks, [shape[self.axis]], self.axis)[0]
        return by_group.reshape([-1 if axis == self.axis % max(len(shape), 1) else 1 for axis in range(len(shape))])

    def _gather(self, extreme: np.ufunc, real: Array) -> Array:
        if self.block:
            return np.asarray(extreme.reduceat(real, range(0, real.shape[self.axis], self.block), self.axis))
        by_group = np.moveaxis(real, self.axis, 0) if self.scale.size > 1 else real
        return np.asarray(extreme.reduce(by_group.reshape(self.scale.size, -1), axis=1)).reshape(self.scale.shape)
