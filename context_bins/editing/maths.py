"""Changing an ONNX graph's norms, activations and factors, and adding those that it lacks."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx

from context_bins.contract.tensors import Array
from context_bins.editing.attention import SAME_NUMBER
from context_bins.editing.model_file import ModelFile
from context_bins.editing.scalars import scalars_of
from context_bins.editing.stored import Weight, set_attribute
from context_bins.editing.workspace import CannotEdit
from context_bins.graph_files.nodes import attributes_of
from context_bins.graph_files.norms import rms_norm_operator, write_norms_as_one_node
from context_bins.graph_files.qdq import DEQUANTIZE, QUANTIZE
from context_bins.graph_files.topology import producers

_PASSES_ON = (QUANTIZE, DEQUANTIZE, "Cast", "Identity")
_ADDS_OR_MOVES = (*_PASSES_ON, "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Split")


def fuse_norms(file: ModelFile) -> None:
    write_norms_as_one_node(file.model)


def set_epsilon(file: ModelFile, wrong: float, right: float) -> None:
    def is_the_wrong_one(value: float) -> bool:
        """A fit cannot tell one tiny epsilon from another."""
        is_the_models = math.isclose(value, right, rel_tol=SAME_NUMBER)
        return not is_the_models and (value > right) == (wrong > right)

    made_by = producers(file.graph)
    for node in (node for node in file.graph.node if "Normalization" in node.op_type):
        if is_the_wrong_one(attributes_of(node).get("epsilon", 1e-5)):
            set_attribute(node, "epsilon", right)
    sums = [node for node in file.graph.node if node.op_type == "Add"]
    after_a_mean = [node for node in sums if any(_maker(made_by, name) == "ReduceMean" for name in node.input)]
    for scalar in list(scalars_of(file, after_a_mean)):
        if is_the_wrong_one(scalar.value):
            scalar.set(right)


def _maker(made_by: dict[str, onnx.NodeProto], tensor: str) -> str | None:
    tensor = _before_passing_on(made_by, tensor)
    return made_by[tensor].op_type if tensor in made_by else None


def _before_passing_on(made_by: dict[str, onnx.NodeProto], tensor: str, but_not_before: str = "") -> str:
    while tensor != but_not_before and tensor in made_by and made_by[tensor].op_type in _PASSES_ON:
        tensor = made_by[tensor].input[0]
    return tensor


def can_write_activation(function: str) -> bool:
    return function in ("silu", "swish", "relu", "relu2") or function.startswith("gelu")


def set_activation(file: ModelFile, gate: Weight, is_last_part: bool, function: str) -> None:
    """Of a joined matrix, the gate is the first part or the last."""
    first = result_of(file, gate, is_last_part)
    _write_activation(file, function, first, _end_of_the_activation(file, first))


def result_of(file: ModelFile, matrix: Weight, is_last_part: bool) -> str:
    """Of a matrix, after its bias and whatever only moves or quantizes it."""
    tensor, made_by = matrix.output, producers(file.graph)
    while len(readers := [node for node in file.graph.node if tensor in node.input]) == 1:
        [node] = readers
        is_a_bias = node.op_type == "Add" and any(
            _before_passing_on(made_by, name) in file.constants for name in node.input
        )
        if not (is_a_bias or node.op_type in _ADDS_OR_MOVES):
            break
        tensor = node.output[-1 if is_last_part else 0]
    return tensor


def _end_of_the_activation(file: ModelFile, first: str) -> str:
    """The last tensor that is made of `first` alone, before any quantizer."""
    made_by, within = producers(file.graph), {first}

    def is_constant(name: str) -> bool:
        return _before_passing_on(made_by, name) in file.constants

    for node in file.graph.node:
        is_a_product = node.op_type.startswith(("MatMul", "Gemm", "Conv")) or node.op_type in ("Transpose", "Reshape")
        if within & {*node.input} and not is_a_product and all(n in within or is_constant(n) for n in node.input):
            within.update(node.output)
    leaving = {name for node in file.graph.node if node.output[0] not in within for name in node.input} & within
    if len(leaving) != 1:
        raise CannotEdit("The graph's activation could not be told apart from what comes after it.")
    return _before_passing_on(made_by, leaving.pop(), but_not_before=first)


def _write_activation(file: ModelFile, function: str, first: str, last: str) -> None:
    old = file.take_over(last)
    x = old if first == last else first  # the graph has no activation at all
    if function in ("silu", "swish"):
        file.add("Mul", x, _quantized_like(file, x, file.add("Sigmoid", x)), out=last)
    elif function == "relu":
        file.add("Relu", x, out=last)
    elif function == "relu2":
        file.add("Mul", x, file.add("Relu", x), out=last)
    elif file.opset >= 20:
        file.add("Gelu", x, out=last, approximate="none" if function == "gelu" else "tanh")
    else:
        file.add("Gelu" if function == "gelu" else "FastGelu", x, out=last, domain="com.microsoft")


def _quantized_like(file: ModelFile, other: str, sigmoid: str) -> str:
    """HTP wants every tensor of a quantized graph to have an encoding."""
    maker = producers(file.graph)[other]
    if maker.op_type != DEQUANTIZE:
        return sigmoid
    encoding, domain = (file.constant(2.0**-16), file.constant(0, np.uint16)), maker.domain
    return file.add(DEQUANTIZE, file.add(QUANTIZE, sigmoid, *encoding, domain=domain), *encoding, domain=domain)


def multiply_result(file: ModelFile, weight: Weight, factor: float) -> None:
    result = weight.output
    file.add("Mul", file.take_over(result), file.constant(factor), out=result)


def cap_tensor(file: ModelFile, tensor: str, cap: float) -> None:
    scaled = file.add("Mul", file.take_over(tensor), file.constant(1 / cap))
    file.add("Mul", file.add("Tanh", scaled), file.constant(cap), out=tensor)


def clamp_inputs(file: ModelFile, operator: str, low: float | None, high: float | None) -> None:
    """Of every such node. One that reads codes is left: it runs on another kernel, and its encoding limits it."""
    made_by = producers(file.graph)
    for node in [node for node in file.graph.node if node.op_type == operator]:
        if node.input[0] not in made_by or made_by[node.input[0]].op_type != DEQUANTIZE:
            limits = ("" if end is None else file.constant(end, file.source.arithmetic.floats) for end in (low, high))
            node.input[0] = file.add("Clip", node.input[0], *limits)


def add_bias(file: ModelFile, matrix: Weight, bias: Array) -> None:
    result, shape = matrix.output, (-1, 1, 1) if matrix.reader.op_type == "Conv" else (-1,)
    file.add("Add", file.take_over(result), file.constant(bias.reshape(shape)), out=result)


@dataclass(frozen=True, eq=False)
class RmsNorm:
    """It norms each run of as many channels as the gain has."""

    gain: Array
    epsilon: float

    def add_before(self, file: ModelFile, matrices: Iterable[Weight]) -> None:
        for node in {id(matrix.reader): matrix.reader for matrix in matrices}.values():
            node.input[0] = self._normed(file, node.input[0])

    def add_after(self, file: ModelFile, matrix: Weight, rows: range) -> None:
        """`rows` are those of the matrix whose results it is to norm."""
        if len(rows) < len(matrix.read()) or matrix.reader.op_type == "Conv":
            raise CannotEdit("The graph computes its queries and keys in a way that leaves no place for a norm.")
        result = matrix.output
        self._normed(file, file.take_over(result), out=result)

    def _normed(self, file: ModelFile, tensor: str, out: str = "") -> str:
        rows = file.add("Reshape", tensor, file.constant([1, -1, len(self.gain)], np.int64))
        result = file.add(rms_norm_operator(file.model), rows, file.constant(self.gain), epsilon=self.epsilon, axis=-1)
        return file.add("Reshape", result, file.add("Shape", tensor), out=out)
