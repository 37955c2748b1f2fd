"""Changing the numbers that a model's config puts into an ONNX graph: multipliers, caps and limits."""

import math
from collections.abc import Collection, Iterable

import onnx

from context_bins.editing.attention import is_near, making_scores
from context_bins.editing.maths import cap_tensor, result_of
from context_bins.editing.model_file import ModelFile
from context_bins.editing.scalars import scalars_of
from context_bins.editing.stored import Weight, set_attribute
from context_bins.editing.workspace import CannotEdit
from context_bins.graph_files.topology import downstream

_TAKE_A_SETTING = ("Mul", "Div", "Sub", "Clip", "Min", "Max", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
_HAVE_A_CAP = ("Attention", "GroupQueryAttention")


def scale_result(file: ModelFile, matrix: Weight, factor: float) -> None:
    """After its bias. Where a factor follows it already, that one is changed."""
    result = result_of(file, matrix, is_last_part=False)
    readers = [node for node in file.graph.node if result in node.input]
    scalars = [each for each in scalars_of(file, readers) if each.node.op_type == "Mul"]
    if len(scalars) == len(readers) == 1:
        scalars[0].set(scalars[0].value * factor)
    else:
        _multiply(file, result, factor)


def set_score_cap(file: ModelFile, layers: Collection[int], wrong: float | None, right: float) -> None:
    """`wrong` is None where there is no cap."""
    nodes = making_scores(file, layers)
    for node in (node for node in nodes if node.op_type in _HAVE_A_CAP):
        set_attribute(node, "softcap", float(right))
    if wrong:
        _stretch_tanh(file, nodes, right / wrong)
        return
    products = [node.output[0] for node in nodes if node.op_type == "MatMul"]
    scores = {*products, *downstream(file.graph, products)}
    for masking in [node for node in nodes if node.op_type == "Add" and _feeds_a_softmax(nodes, node)]:
        unmasked = [name for name in masking.input if name in scores]
        if len(unmasked) != 1:
            raise CannotEdit("The graph's attention scores could not be told apart from its mask. Export again.")
        cap_tensor(file, unmasked[0], right)


def _feeds_a_softmax(nodes: Iterable[onnx.NodeProto], node: onnx.NodeProto) -> bool:
    """As it is, or through a quantizer."""
    carrying = set(node.output)
    for later in (later for later in nodes if later.input and later.input[0] in carrying):
        if later.op_type == "Softmax":
            return True
        if later.op_type.endswith(("uantizeLinear", "Cast")):
            carrying.update(later.output)
    return False


def set_result_cap(file: ModelFile, matrix: Weight, wrong: float, right: float) -> None:
    after = set(downstream(file.graph, [matrix.output]))
    _stretch_tanh(file, [node for node in file.graph.node if node.output[0] in after], right / wrong)


def _stretch_tanh(file: ModelFile, nodes: Iterable[onnx.NodeProto], factor: float) -> None:
    """c tanh(x / c) gets so many times the c, wherever the graph has folded the two into other factors."""
    for tanh in [node for node in nodes if node.op_type == "Tanh"]:
        before, after = tanh.input[0], tanh.output[0]
        _multiply(file, before, 1 / factor)
        _multiply(file, after, factor)


def _multiply(file: ModelFile, tensor: str, factor: float) -> None:
    file.add("Mul", file.take_over(tensor), file.constant(factor), out=tensor)


def replace_number(file: ModelFile, wrong: float, right: float) -> None:
    """Also where it is negated or inverted."""
    for scalar in list(scalars_of(file, [node for node in file.graph.node if node.op_type in _TAKE_A_SETTING])):
        power = next((power for power in (1, -1) if is_near(abs(scalar.value), wrong**power)), None)
        if power and (scalar.value > 0 or scalar.node.input[scalar.index] in file.constants):
            scalar.set(math.copysign(right**power, scalar.value))
