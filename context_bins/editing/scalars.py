"""The single numbers that a graph's nodes take, such as an epsilon."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import onnx

from context_bins.editing.model_file import ModelFile
from context_bins.editing.stored import storage_of
from context_bins.graph_files.qdq import DEQUANTIZE
from context_bins.graph_files.topology import producers


@dataclass(frozen=True, eq=False)
class Scalar:
    file: ModelFile
    node: onnx.NodeProto
    index: int  # among the node's inputs
    value: float

    def set(self, value: float) -> None:
        """For this node alone. Where it is quantized, `value` is above 0."""
        file, name = self.file, self.node.input[self.index]
        if name in file.constants:
            old = file.value(name)
            self.node.input[self.index] = file.constant(np.full(old.shape, value), old.dtype)
            return
        scale, code, zero = file.constant(value / 65535), *(file.constant(each, np.uint16) for each in (65535, 0))
        domain = producers(file.graph)[name].domain
        self.node.input[self.index] = file.add(DEQUANTIZE, code, scale, zero, domain=domain)


def scalars_of(file: ModelFile, nodes: Iterable[onnx.NodeProto]) -> Iterator[Scalar]:
    made_by = producers(file.graph)
    for node in nodes:
        for index, name in enumerate(node.input):
            storage = storage_of(file, made_by, name, node)
            if storage and math.prod(storage.shape) == 1:
                yield Scalar(file, node, index, storage.read().item())
