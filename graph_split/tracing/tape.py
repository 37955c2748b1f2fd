"""The graphs that a traced `forward` is written into, and which ONNX tensor each of PyTorch's stands for."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from context_bins.contract.tensors import Array
from context_bins.decoder.skeleton import Unsupported
from graph_split.writer import GraphWriter, WeightsFile


@dataclass
class _Origin:
    name: str
    shard: int
    writes: int  # to its memory, when it was made


class Tape:
    """A tensor that depends on a graph's inputs carries its origin, and holds zeros. Any other is a constant."""

    def __init__(self, files: Sequence[WeightsFile]) -> None:
        self._files = files
        self.graphs = [GraphWriter() for _ in files]
        self.shard = 0  # that is being written
        self.module = ""  # whose `forward` is running

    @property
    def graph(self) -> GraphWriter:
        return self.graphs[self.shard]

    def varies(self, value: object) -> bool:
        return isinstance(value, Tensor) and hasattr(value, "origin")

    def bind(self, tensor: Tensor, name: str) -> Tensor:
        vars(tensor)["origin"] = _Origin(name, self.shard, _writes_to(tensor))
        return tensor

    def made(self, name: str, *shape: int) -> Tensor:
        return self.bind(torch.zeros(shape), name)

    def written_over(self, tensor: Tensor) -> None:
        """Other views of the same memory no longer hold what they are bound to."""
        vars(tensor.untyped_storage())["writes"] = _writes_to(tensor) + 1

    def name_of(self, value: Tensor | float) -> str:
        """A tensor of an earlier shard becomes an output there and an input here."""
        if not isinstance(value, Tensor):
            return self.graph.scalar(value)
        if not self.varies(value):
            return self._constant(value.numpy(force=True))
        origin: _Origin = vars(value)["origin"]
        if origin.writes != _writes_to(value):
            raise Unsupported("it changes a tensor in place while another view of it is in use")
        if origin.shard != self.shard:
            self.graphs[origin.shard].output(origin.name, value.shape)
            self.graph.input(origin.name, value.shape)
        return origin.name

    def named(self, tensor: Tensor, name: str) -> Tensor:
        self.graph.rename(self.name_of(tensor), name)
        return self.bind(tensor, name)

    def weight(self, name: str, load: Callable[[], Array]) -> str:
        return self.graph.initializer(self._files[self.shard].store(name, load))

    def _constant(self, values: Array) -> str:
        if values.dtype.kind == "f" and values.size == 1:
            return self.graph.scalar(values.item())
        values = values.astype(np.float32) if values.dtype.kind == "f" else values
        digest = hashlib.sha256(repr(values.shape).encode() + values.tobytes()).hexdigest()[:16]
        return self.weight(f"constant_{digest}", lambda: values)


def _writes_to(tensor: Tensor) -> int:
    return int(getattr(tensor.untyped_storage(), "writes", 0))
