"""Buffers in this process's memory."""

import numpy as np

from context_bins.contract.tensors import Array, TensorSpec
from qnn_runner.backends.protocol import Backend, Slice


def empty(spec: TensorSpec) -> Array:
    """A tensor that holds zero, which for a quantized one is not the byte 0."""
    if spec.encoding:
        return np.full(spec.shape, spec.encode(np.zeros(1))[0], spec.dtype)
    return np.zeros(spec.shape, spec.dtype)


class HostBackend(Backend):
    def __init__(self) -> None:
        self._buffers: dict[str, Array] = {}

    def allocate(self, buffer: str, spec: TensorSpec) -> None:
        self._buffers[buffer] = empty(spec)

    def write(self, target: Slice, data: Array) -> None:
        np.copyto(self._buffers[target.buffer][target.index], data, casting="no")

    def copy(self, source: Slice, target: Slice) -> None:
        self._buffers[target.buffer][target.index] = self._buffers[source.buffer][source.index]

    def read(self, source: Slice) -> Array:
        return self._buffers[source.buffer][source.index].copy()

    def close(self) -> None:
        self.unload()
        self._buffers.clear()
