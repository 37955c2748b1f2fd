"""The float shards as one list of nodes. Their weights stay in their files, and are mapped when they are wanted."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import torch
from torch import Tensor

from context_bins.bundles.bundle import Bundle
from context_bins.graph_files.nodes import attributes_of
from context_bins.graph_files.onnx_files import constants
from graph_split.quantizing.matrices import mapped
from graph_split.recipe.operators import apply
from qnn_runner.feeds import BLOCKED, rope_tables

Values = dict[str, Tensor]  # of one text, by tensor name


class FloatModel:
    """Its graphs take one whole text, with nothing in the cache."""

    def __init__(self, bundle: Bundle, shards: Sequence[onnx.ModelProto]) -> None:
        self.bundle, self.shards = bundle, [shard.graph for shard in shards]
        self.nodes = [node for graph in self.shards for node in graph.node]
        self.constants = {name: tensor for graph in self.shards for name, tensor in constants(graph).items()}
        self.producers = {name: node for node in self.nodes for name in node.output}
        self.readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in self.nodes:
            for name in dict.fromkeys(node.input):
                self.readers[name].append(node)
        self.lookup = next(node for node in self.nodes if node.op_type == "Gather")
        self.products = [node for node in self.nodes if self.is_product(node)]  # the head's is last

    def is_product(self, node: onnx.NodeProto) -> bool:
        return node.op_type == "MatMul" and node.input[1] in self.constants

    def only_products_read(self, tensor: str) -> bool:
        return all(map(self.is_product, self.readers[tensor]))

    def weight(self, name: str) -> Tensor:
        """A change to it is a change to the bundle. A matrix is [inputs, outputs]."""
        return torch.from_numpy(mapped(self.constants[name], self.bundle.folder, "r+"))

    def writer_of(self, tensor: str) -> list[str]:
        """The matrix, and any bias, of which it is the result and that nothing else depends on. Else none."""
        node = self.producers.get(tensor)
        if node and self.is_product(node):
            return [node.input[1]]
        is_biased = node and node.op_type == "Add" and node.input[1] in self.constants
        if node and is_biased and len(self.readers[node.input[0]]) == 1 and self.constants[node.input[1]].dims:
            matrix = self.writer_of(node.input[0])
            return matrix and [*matrix, node.input[1]]
        return []

    def run(self, node: onnx.NodeProto, texts: Sequence[Values], weights: Mapping[str, Tensor] | None = None) -> None:
        """Add its results to each text's values. `weights` stand in for its own."""
        own = {name: self.weight(name) for name in node.input if name in self.constants} | dict(weights or {})
        attributes = attributes_of(node)
        for values in texts:
            inputs = [own.get(name, values.get(name)) for name in node.input]
            values.update(zip(node.output, apply(node.op_type, inputs, attributes), strict=True))

    def forget_inputs(self, node: onnx.NodeProto, texts: Sequence[Values]) -> None:
        """Those of which it is the last reader."""
        for name in (name for name in node.input if self.readers[name][-1] is node):
            for values in texts:
                values.pop(name, None)

    def inputs(self, texts: Sequence[Sequence[int]]) -> list[Values]:
        shared = self._all_but_the_ids(len(texts[0]))
        return [shared | {self.lookup.input[1]: torch.tensor([ids])} for ids in texts]

    def _all_but_the_ids(self, length: int) -> Values:
        bundle, given = self.bundle, [value for graph in self.shards for value in graph.input]
        shapes = {value.name: [dim.dim_value for dim in value.type.tensor_type.shape.dim] for value in given}
        arrays = {name: np.zeros(shape, np.float32) for name, shape in shapes.items() if name not in self.producers}
        positions = np.arange(length)
        ages = positions[:, None] - positions
        for group in {group.name: group for graph in bundle.graphs for group in graph.groups}.values():
            is_open = (ages >= 0) & (ages < (bundle.group_window(group.name) or length))
            arrays[group.mask.name][:] = BLOCKED
            arrays[group.mask.name][..., -length:] = np.where(is_open, 0, BLOCKED)
            if group.cos and group.sin:
                rope = bundle.group_rope(group.name)
                tables = rope_tables(rope, rope.frequencies(group.cos.shape[-1], bundle.context), positions)
                arrays[group.cos.name][:], arrays[group.sin.name][:] = tables
        return {name: torch.from_numpy(array) for name, array in arrays.items()}
