"""The matrices of the float graphs, and their codes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from context_bins.contract.tensors import Array
from context_bins.graph_files.onnx_files import constants
from graph_split.quantizing.choices import Grid

_ROWS = 256  # that are rounded together


@dataclass(frozen=True, eq=False)
class Codes:
    grid: Grid
    codes: Array  # int8 [inputs, outputs]
    steps: Array  # [blocks, outputs]

    @property
    def values(self) -> Array:
        by_block = self.codes.reshape(len(self.steps), -1, self.steps.shape[1])
        return np.asarray(by_block * self.steps[:, None]).reshape(self.codes.shape)


@dataclass(frozen=True)
class TunedMatrices:
    """Those that a recipe has rounded. They wait on disk."""

    folder: Path

    def save(self, name: str, tuned: Codes) -> None:
        np.savez(self._path(name, tuned.grid), codes=tuned.codes, steps=tuned.steps)

    def find(self, name: str, grid: Grid) -> Codes | None:
        if not self._path(name, grid).exists():
            return None
        with np.load(self._path(name, grid)) as stored:
            return Codes(grid, stored["codes"], stored["steps"])

    def _path(self, name: str, grid: Grid) -> Path:
        return self.folder / f"{name}.{grid.bits}.{grid.block}.npz"


def matrices_of(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    known = constants(graph)
    products = (node for node in graph.node if node.op_type == "MatMul")
    return {node.input[1]: known[node.input[1]] for node in products if node.input[1] in known}


def mapped(tensor: onnx.TensorProto, folder: Path, mode: Literal["r", "r+"] = "r") -> Array:
    """With "r+", a change reaches the weights file, and so every graph of the shard."""
    if not uses_external_data(tensor):
        return numpy_helper.to_array(tensor).copy()
    place, dtype = ExternalDataInfo(tensor), helper.tensor_dtype_to_np_dtype(tensor.data_type)
    return np.asarray(np.memmap(folder / place.location, dtype, mode, place.offset or 0, tuple(tensor.dims)))


def nearest(matrix: Array, grid: Grid) -> Codes:
    """Symmetric, as HTP needs it. 8-bit codes leave out -128, and 4-bit ones can spare none."""
    lowest, highest = (-8, 7) if grid.bits == 4 else (-127, 127)
    block = grid.block or len(matrix)
    by_block = matrix.reshape(-1, block, matrix.shape[1])
    peaks = np.maximum(by_block.max(axis=1), -by_block.min(axis=1))
    steps = (np.maximum(2 * peaks.astype(np.float64), 1e-30) / (highest - lowest)).astype(np.float32)
    codes = np.empty(by_block.shape, np.int8)
    for start in range(0, block, _ROWS):
        rows = slice(start, start + _ROWS)
        codes[:, rows] = np.rint(by_block[:, rows] / steps[:, None]).clip(lowest, highest)
    return Codes(grid, codes.reshape(matrix.shape), steps)
