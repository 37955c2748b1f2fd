"""Changing how an ONNX graph's attention scales its scores and pairs its channels."""

import math
from collections.abc import Collection

import onnx

from context_bins.editing.model_file import ModelFile
from context_bins.editing.scalars import scalars_of
from context_bins.editing.stored import set_attribute, weights_of
from context_bins.graph_files.nodes import attributes_of
from context_bins.graph_files.topology import ATTENTION, attention_depths, upstream

# A number in a graph is the one that was fitted if they differ by no more than this, in the logarithm.
SAME_NUMBER = 0.05


def set_score_scale(file: ModelFile, layers: Collection[int], wrong: float, right: float) -> None:
    """`layers` count from the file's first, here and below."""
    nodes = making_scores(file, layers)
    for node in (node for node in nodes if node.op_type in ATTENTION and node.op_type != "Softmax"):
        set_attribute(node, "scale", right)
    for scalar in list(scalars_of(file, [node for node in nodes if node.op_type in ("Mul", "Div")])):
        sign = -1 if scalar.node.op_type == "Div" else 1
        # PyTorch's own attention gives the queries and the keys the root of the factor each.
        power = next((power for power in (sign, sign / 2) if is_near(scalar.value, wrong**power)), None)
        if power:
            scalar.set(right**power)


def multiply_scores(file: ModelFile, layers: Collection[int], factor: float) -> None:
    nodes = making_scores(file, layers)
    products = [node for node in nodes if node.op_type == "MatMul" and file.constants.keys().isdisjoint(node.input)]
    for scores in [node.output[0] for node in products]:
        file.add("Mul", file.take_over(scores), file.constant(factor), out=scores)


def pair_halves(file: ModelFile, layers: Collection[int]) -> None:
    """Where RoPE is one operator."""
    for node in making_scores(file, layers):
        for name in (name for name in ("interleaved", "rotary_interleaved") if attributes_of(node).get(name)):
            set_attribute(node, name, 0)


def making_scores(file: ModelFile, layers: Collection[int]) -> list[onnx.NodeProto]:
    """The nodes between the matrices of those layers and their attention, that included."""
    depths = attention_depths(file.graph)
    attentions = [node for node in file.graph.node if node.op_type in ATTENTION]
    own = [node.output[0] for node in attentions if depths[node.output[0]] - 1 in layers]
    return upstream(file.graph, own, {weight.output for weight in weights_of(file) if weight.use == "matrix"})


def is_near(value: float, other: float) -> bool:
    return value > 0 and abs(math.log(value / other)) < SAME_NUMBER
