"""Embedding tables that lie beside the graphs, for inputs that take a token's row in place of its id."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np

from context_bins.contract.images import FIRST_IMAGE_ID, Images, is_image
from context_bins.contract.tensors import Array, Encoding, TensorSpec

TableRole = Literal["embedding", "per-layer embedding"]
NO_ID = -1
_SKETCH = 32  # channels, which are enough to find a row
_TRUNCATED = 1.01  # steps by which requantizing moves a value
_FP16 = 2.0**-10


def are_the_same_rows(fed: Array, given: Array, fed_as: TensorSpec) -> Array:
    """[rows]. As far as requantizing or fp16 leave them so."""
    right = given.clip(*fed_as.limits)
    allowed = _TRUNCATED * fed_as.step(right) + _FP16 * np.abs(right) + 2.0**-24
    return np.asarray((np.abs(fed - right) <= allowed).all(axis=1))


@dataclass(frozen=True)
class TableFile:
    """Headerless, with a row for each token."""

    role: TableRole
    file: str
    dtype: Literal["float32", "float16", "uint8", "uint16"] = "float32"
    encoding: Encoding | None = None


@dataclass(frozen=True)
class Table:
    role: TableRole
    path: Path
    spec: TensorSpec  # [tokens, channels]
    images: Images | None = None  # whose rows it has too

    def rows(self, ids: Array) -> Array:
        """[ids, channels] of real values"""
        text = self.spec.decode(np.asarray(self._stored[np.where(is_image(ids), 0, ids)]))
        return self.images.over(ids, text) if self.images else text

    def ids_of(self, rows: Array, fed_as: TensorSpec) -> Array:
        """The token of each row that was fed, or NO_ID."""
        sketch, squares = self._sketch
        nearest = (squares - 2 * np.nan_to_num(rows[:, :_SKETCH]).astype(np.float64) @ sketch.T).argmin(axis=1)
        is_there = self.holds(nearest, rows, fed_as)
        if self.images and not is_there.all():
            own, fed = self.images.rows.astype(np.float64), np.nan_to_num(rows[~is_there]).astype(np.float64)
            nearest[~is_there] = FIRST_IMAGE_ID + ((own**2).sum(axis=1) - 2 * fed @ own.T).argmin(axis=1)
            is_there = self.holds(nearest, rows, fed_as)
        for row in np.flatnonzero(~is_there & rows.any(axis=1))[:1]:  # rows that start alike may part later
            distances = np.abs(sketch - rows[row, :_SKETCH]).max(axis=1)
            alike = np.flatnonzero(distances <= 2 * distances.min())[:_SKETCH]
            for token in alike[self.holds(alike, rows[[row]], fed_as)][:1]:
                nearest[row], is_there[row] = token, True
        return np.where(is_there, nearest, NO_ID)

    def holds(self, ids: Array, rows: Array, fed_as: TensorSpec) -> Array:
        """Whether each row is that token's."""
        return are_the_same_rows(rows, self.rows(ids), fed_as)

    @cached_property
    def _stored(self) -> Array:
        return np.memmap(self.path, self.spec.dtype, "r", shape=self.spec.shape)

    @cached_property
    def _sketch(self) -> tuple[Array, Array]:
        sketch = np.nan_to_num(self.spec.decode(np.array(self._stored[:, :_SKETCH]))).astype(np.float64)
        return sketch, (sketch**2).sum(axis=1)


@dataclass(frozen=True)
class Lookup:
    """An input that takes rows of a table."""

    role: TableRole
    spec: TensorSpec  # [1, tokens, ...]
    table: Table | None = None  # None where the bundle lacks it

    @property
    def channels(self) -> int:
        return math.prod(self.spec.shape[2:])
