"""Norms, activations and factors that are not the model's."""

import math
from collections.abc import Callable

import numpy as np
import onnx

from context_bins.contract.graphs import Graph
from context_bins.editing.model_file import ModelFile
from context_bins.editing.scalars import scalars_of
from context_bins.editing.stored import set_attribute
from context_bins.editing.workspace import CannotEdit
from context_bins.findings import Finding
from context_bins.graph_files.norms import rms_norm_operator, write_norms_as_one_node
from context_bins.graph_files.onnx_files import attributes_of
from context_bins.graph_files.qdq import DEQUANTIZE, QUANTIZE
from context_bins.graph_files.topology import producers
from parity import policy
from parity.mending.located import Located, Part, right_values
from parity.mending.remedies import in_a_graph, mends, wrong_layers
from parity.mending.weights import edit_parameters
from parity.mending.working_copy import WorkingCopy
from parity.reference.model import Reference
from parity.reference.patches import epsilon_name

_PASSES_ON = (QUANTIZE, DEQUANTIZE, "Cast", "Identity")
_ADDS_OR_MOVES = (*_PASSES_ON, "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Split")


@mends(in_a_graph("fp16-overflow"), "Write each norm as one node, which HTP computes without overflow.")
def overflowing_norms(_: Finding, copy: WorkingCopy) -> None:
    copy.edit_graphs(lambda file, _: write_norms_as_one_node(file.model))


@mends(in_a_graph("norm-epsilon"), "Set the norms' epsilon to {model_epsilon:g}.")
def epsilon(finding: Finding, copy: WorkingCopy) -> None:
    wrong, right = finding.values["epsilon"], finding.values["model_epsilon"]

    def is_the_wrong_one(value: float) -> bool:
        """A fit cannot tell one tiny epsilon from another."""
        is_the_models = math.isclose(value, right, rel_tol=policy.SAME_VECTOR)
        return not is_the_models and (value > right) == (wrong > right)

    def edit(file: ModelFile, _: Graph) -> None:
        made_by = producers(file.graph)
        for node in (node for node in file.graph.node if "Normalization" in node.op_type):
            if is_the_wrong_one(attributes_of(node).get("epsilon", 1e-5)):
                set_attribute(node, "epsilon", right)
        sums = [node for node in file.graph.node if node.op_type == "Add"]
        after_a_mean = [node for node in sums if any(_maker(made_by, name) == "ReduceMean" for name in node.input)]
        for scalar in list(scalars_of(file, after_a_mean)):
            if is_the_wrong_one(scalar.value):
                scalar.set(right)

    copy.edit_graphs(edit)


def _maker(made_by: dict[str, onnx.NodeProto], tensor: str) -> str | None:
    tensor = _before_passing_on(made_by, tensor)
    return made_by[tensor].op_type if tensor in made_by else None


def _before_passing_on(made_by: dict[str, onnx.NodeProto], tensor: str, but_not_before: str = "") -> str:
    while tensor != but_not_before and tensor in made_by and made_by[tensor].op_type in _PASSES_ON:
        tensor = made_by[tensor].input[0]
    return tensor


@mends(in_a_graph("activation"), "Use {model_activation} in the MLP.")
def activation(finding: Finding, copy: WorkingCopy) -> None:
    gates = {f"{gate}.weight" for layer in wrong_layers(finding) for gate in copy.reference.modules(layer, "gate")}

    def edit(located: Located, names: list[str], file: ModelFile) -> None:
        for name in names:
            first = _result_of(file, located.parts_of(name)[0])
            _write_activation(file, finding.values["model_activation"], first, _end_of_the_activation(file, first))

    edit_parameters(copy, gates.__contains__, edit)


def _result_of(file: ModelFile, part: Part) -> str:
    """Of a matrix, after its bias and whatever only moves or quantizes it."""
    tensor, made_by = str(part.weight.reader.output[0]), producers(file.graph)
    while len(readers := [node for node in file.graph.node if tensor in node.input]) == 1:
        [node] = readers
        is_a_bias = node.op_type == "Add" and any(
            _before_passing_on(made_by, name) in file.constants for name in node.input
        )
        if not (is_a_bias or node.op_type in _ADDS_OR_MOVES):
            break
        tensor = node.output[-1 if part.rows.start else 0]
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
    elif function.startswith("gelu") and file.opset >= 20:
        file.add("Gelu", x, out=last, approximate="none" if function == "gelu" else "tanh")
    elif function.startswith("gelu"):
        file.add("Gelu" if function == "gelu" else "FastGelu", x, out=last, domain="com.microsoft")
    else:
        raise CannotEdit(f"The activation {function} cannot be written here. Export again.")


def _quantized_like(file: ModelFile, other: str, sigmoid: str) -> str:
    """HTP wants every tensor of a quantized graph to have an encoding."""
    maker = producers(file.graph)[other]
    if maker.op_type != DEQUANTIZE:
        return sigmoid
    encoding, domain = (file.constant(2.0**-16), file.constant(0, np.uint16)), maker.domain or None
    return file.add(DEQUANTIZE, file.add(QUANTIZE, sigmoid, *encoding, domain=domain), *encoding, domain=domain)


@mends(in_a_graph("output-scale"), "Scale the embeddings or the logits as the model does.")
def output_scale(finding: Finding, copy: WorkingCopy) -> None:
    reference, factor = copy.reference, finding.values.get("factor")
    cap = getattr(reference.config, "final_logit_softcapping", None)
    if factor is None and cap is None:
        raise CannotEdit("What the model does there is no factor and no cap. Export again.")

    def times(file: ModelFile, tensor: str, value: float, out: str = "") -> str:
        return file.add("Mul", tensor, file.constant(value), out=out)

    def edit(located: Located, names: list[str], file: ModelFile) -> None:
        for result in (part.weight.reader.output[0] for name in names for part in located.parts_of(name)):
            before = file.take_over(result)
            if factor:
                times(file, before, 1 / factor, out=result)
            else:
                times(file, file.add("Tanh", times(file, before, 1 / (cap or 1))), cap or 1, out=result)

    edit_parameters(copy, lambda name: name == f"{finding.module}.weight", edit)


@mends(in_a_graph("missing-norm", "norms"), "Add the norms that are missing.")
def missing_norms(finding: Finding, copy: WorkingCopy) -> None:
    reference = copy.reference
    names = finding.values["norms"]
    norms = [f"{reference.layers[layer]}.{name}" for layer in wrong_layers(finding) for name in names]
    if reference.final_norm in names:
        norms = [reference.final_norm]

    def edit(located: Located, gains: list[str], file: ModelFile) -> None:
        for norm in (gain.removesuffix(".weight") for gain in gains):
            normed, layer = _norm_writer(file, reference, norm), reference.layer_of(norm) or 0
            for matrix in reference.modules(layer, "query", "key"):
                if norm in reference.readers_of(matrix):
                    _add_after(file, located.parts_of(f"{matrix}.weight"), normed)
            parts = [part for reader in reference.readers_of(norm) for part in located.parts_of(f"{reader}.weight")]
            for node in {id(part.weight.reader): part.weight.reader for part in parts}.values():
                node.input[0] = normed(node.input[0], "")

    edit_parameters(copy, lambda name: name.endswith(".weight") and name.removesuffix(".weight") in norms, edit)


def _norm_writer(file: ModelFile, reference: Reference, norm: str) -> Callable[[str, str], str]:
    """It norms each run of as many channels as the gain has."""
    module, gain = reference.skeleton(norm), right_values(reference, f"{norm}.weight").ravel()
    if "RMS" not in type(module).__name__:
        raise CannotEdit(f"{norm} is no RMS norm, and only those are added. Export again.")

    def normed(tensor: str, out: str) -> str:
        rows = file.add("Reshape", tensor, file.constant([1, -1, len(gain)], np.int64))
        settings = {"epsilon": getattr(module, epsilon_name(module)), "axis": -1}
        result = file.add(rms_norm_operator(file.model), rows, file.constant(gain), **settings)
        return file.add("Reshape", result, file.add("Shape", tensor), out=out)

    return normed


def _add_after(file: ModelFile, parts: list[Part], normed: Callable[[str, str], str]) -> None:
    for part in parts:
        if len(part.rows) < len(part.weight.read()) or part.weight.reader.op_type == "Conv":
            raise CannotEdit("The graph computes its queries and keys in a way that leaves no place for a norm.")
        result = part.weight.reader.output[0]
        normed(file.take_over(result), result)
