"""A tensor at the edge of a graph: its shape, storage type and encoding."""

import math
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from context_bins.findings import QnnRunnerError

Array = NDArray[Any]

DYNAMIC = -1


@dataclass(frozen=True)
class Encoding:
    """real = (code - zero_point) * scale. QNN and AIMET store offset = -zero_point."""

    scale: float
    zero_point: int


def checked_encoding(scale: float, zero_point: int, tensor: str, path: Path) -> Encoding:
    if not 0 < scale < math.inf:
        raise QnnRunnerError(f"{path}: `{tensor}` has the scale {scale}. A scale must be above 0: calibrate again.")
    return Encoding(float(np.float32(scale)), zero_point)


@dataclass(frozen=True)
class TensorSpec:
    name: str
    shape: tuple[int, ...]
    dtype: str
    encoding: Encoding | None = None

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def nbytes(self) -> int:
        return self.size * np.dtype(self.dtype).itemsize

    @property
    def storage(self) -> tuple[str, Encoding | None]:
        """Bytes may pass unchanged between two tensors exactly when this is equal."""
        return self.dtype, self.encoding

    @cached_property
    def limits(self) -> tuple[float, float]:
        """The lowest and highest real value that the tensor can hold."""
        if np.dtype(self.dtype).kind == "f":
            return float(np.finfo(self.dtype).min), float(np.finfo(self.dtype).max)
        low, high = self.decode(np.array([np.iinfo(self.dtype).min, np.iinfo(self.dtype).max]))
        return float(low), float(high)

    def encode(self, real: Array) -> Array:
        if self.encoding:
            codes = np.rint(real / np.float32(self.encoding.scale)) + self.encoding.zero_point
            return np.asarray(codes.clip(np.iinfo(self.dtype).min, np.iinfo(self.dtype).max), self.dtype)
        return np.asarray(real.clip(*self.limits) if self.dtype == "float16" else real, self.dtype)

    def decode(self, native: Array) -> Array:
        real = native.astype(np.float32, copy=False)
        return (real - self.encoding.zero_point) * np.float32(self.encoding.scale) if self.encoding else real

    def step(self, real: Array) -> Array | float:
        """The distance between neighbouring values that the tensor can hold, near `real`."""
        if self.encoding:
            return self.encoding.scale
        return np.abs(real) * 2.0**-10 + 2.0**-24 if self.dtype == "float16" else 0.0

    def describe(self) -> str:
        text = f"{self.dtype}{list(self.shape)}"
        if self.encoding:
            text += f" scale {self.encoding.scale:.6g} zero point {self.encoding.zero_point}"
        return text


def plain_name(name: str) -> str:
    """A name as Qualcomm's converter spells it, for pairing tensors across files."""
    return re.sub(r"[^A-Za-z0-9_]", "_", name)
