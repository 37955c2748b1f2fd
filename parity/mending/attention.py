"""Attention that scales, turns or groups its heads in another way than the model's."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import onnx

from context_bins.contract.graphs import GLOBAL, Graph
from context_bins.contract.tensors import Array
from context_bins.decoder.module_roles import Role
from context_bins.editing.model_file import ModelFile
from context_bins.editing.scalars import scalars_of
from context_bins.editing.stored import set_attribute, weights_of
from context_bins.editing.workspace import CannotEdit
from context_bins.findings import Finding
from context_bins.graph_files.onnx_files import attributes_of
from context_bins.graph_files.topology import ATTENTION, attention_depths, upstream
from context_bins.model.rope import Rope
from context_bins.model.settings import model_settings
from parity import policy
from parity.mending.located import Located, right_values
from parity.mending.remedies import in_a_graph, mends, wrong_layers
from parity.mending.weights import edit_parameters
from parity.mending.working_copy import WorkingCopy
from parity.reference.rotary import Rotary


def _is_near(value: float, other: float) -> bool:
    return value > 0 and abs(math.log(value / other)) < policy.SAME_NUMBER


def _making_scores(file: ModelFile, graph: Graph, layers: list[int]) -> list[onnx.NodeProto]:
    """The nodes between the matrices of those layers and their attention, that included."""
    depths = attention_depths(file.graph)
    attentions = [node for node in file.graph.node if node.op_type in ATTENTION]
    own = [node.output[0] for node in attentions if graph.layers.start + depths[node.output[0]] - 1 in layers]
    return upstream(file.graph, own, {weight.reader.output[0] for weight in weights_of(file) if weight.use == "matrix"})


@mends(in_a_graph("attention-scale"), "Scale attention's scores by {model_scale:.6g}.")
def scale_in_place(finding: Finding, copy: WorkingCopy) -> None:
    wrong, right = finding.values["scale"], finding.values["model_scale"]

    def edit(file: ModelFile, graph: Graph) -> None:
        nodes = _making_scores(file, graph, wrong_layers(finding))
        for node in (node for node in nodes if node.op_type in ATTENTION and node.op_type != "Softmax"):
            set_attribute(node, "scale", right)
        for scalar in list(scalars_of(file, [node for node in nodes if node.op_type in ("Mul", "Div")])):
            sign = -1 if scalar.node.op_type == "Div" else 1
            # PyTorch's own attention gives the queries and the keys the root of the factor each.
            power = next((power for power in (sign, sign / 2) if _is_near(scalar.value, wrong**power)), None)
            if power:
                scalar.set(right**power)

    copy.edit_graphs(edit)


@mends(in_a_graph("attention-scale"), "Add a factor, so that attention's scores are scaled by {model_scale:.6g}.")
def further_factor(finding: Finding, copy: WorkingCopy) -> None:
    def edit(file: ModelFile, graph: Graph) -> None:
        nodes = _making_scores(file, graph, wrong_layers(finding))
        products = [node for node in nodes if node.op_type == "MatMul" and file.constants.keys().isdisjoint(node.input)]
        for scores in [node.output[0] for node in products]:
            factor = file.constant(finding.values["model_scale"] / finding.values["scale"])
            file.add("Mul", file.take_over(scores), factor, out=scores)

    copy.edit_graphs(edit)


@mends(in_a_graph("rope-pairing"), "Let RoPE pair channel i with i + half.")
def pairing_by_attribute(finding: Finding, copy: WorkingCopy) -> None:
    def edit(file: ModelFile, graph: Graph) -> None:
        for node in _making_scores(file, graph, wrong_layers(finding)):
            for name in (name for name in ("interleaved", "rotary_interleaved") if attributes_of(node).get(name)):
                set_attribute(node, name, 0)

    copy.edit_graphs(edit)


@mends(
    in_a_graph("rope-pairing"),
    "Reorder the rows of the query and key matrices to suit a RoPE that pairs adjacent channels. The cached keys then "
    "have their channels in that order.",
)
def pairing_by_weights(finding: Finding, copy: WorkingCopy) -> None:
    size, pairs = _head_size(copy), len(copy.reference.rotary.frequencies)
    order = np.concatenate((np.arange(2 * pairs).reshape(2, pairs).T.ravel(), np.arange(2 * pairs, size)))

    def reordered(_: str, right: Array) -> Array:
        return right.reshape(-1, size, right.shape[1])[:, order].reshape(right.shape)

    _rewrite(copy, wrong_layers(finding), ("query", "key", "query norm", "key norm"), reordered)


@mends(in_a_graph("head-grouping", "groups"), "Reorder the query heads, so that each reads its own keys and values.")
def head_grouping(finding: Finding, copy: WorkingCopy) -> None:
    groups = finding.values["groups"]
    if len(set(np.bincount(groups, minlength=copy.reference.config.num_key_value_heads))) > 1:
        raise CannotEdit("Some heads of the cache are read by no query, which no order of the weights mends.")
    order = np.argsort(np.argsort(groups, kind="stable"))

    def reordered(name: str, right: Array) -> Array:
        module, _, parameter = name.rpartition(".")
        if copy.reference.has_role(module, "query"):
            return right.reshape(len(groups), -1)[order].reshape(right.shape)
        return (
            right if parameter == "bias" else right.reshape(len(right), len(groups), -1)[:, order].reshape(right.shape)
        )

    _rewrite(copy, wrong_layers(finding), ("query", "attention output"), reordered)


def _head_size(copy: WorkingCopy) -> int:
    return next(port.head_size for graph in copy.original.graphs for port in graph.cache)


def _rewrite(copy: WorkingCopy, layers: list[int], roles: tuple[Role, ...], new: Callable[[str, Array], Array]) -> None:
    reference = copy.reference

    def edit(located: Located, names: list[str], _: ModelFile) -> None:
        located.write({name: new(name, right_values(reference, name)) for name in names})

    modules = {module for layer in layers for module in reference.modules(layer, *roles)}
    edit_parameters(copy, lambda name: name.rpartition(".")[0] in modules, edit)


@mends(in_a_graph("rope-theta", "theta"), "Compute the graph's own RoPE tables with theta {model_theta:.10g}.")
def tables_in_the_graph(finding: Finding, copy: WorkingCopy) -> None:
    right = copy.reference.rotary.of(GLOBAL)
    rope = model_settings(copy.reference.checkpoint.folder).rope or Rope()
    rope = replace(Rope() if finding.values["lacks_scaling"] else rope, rope_theta=finding.values["theta"])
    wrong = Rotary(rope.frequencies(len(right.frequencies), copy.original.context), rope.amplitude)

    def edit(file: ModelFile, _: Graph) -> None:
        for name, tensor in file.constants.items():
            sides = [size for size in tensor.dims if size > 1]
            if not sides or len(sides) > 2 or sides[-1] not in (len(right.frequencies), 2 * len(right.frequencies)):
                continue
            held = file.value(name)
            for old, new in zip(_forms(wrong, sides), _forms(right, sides), strict=True):
                if np.allclose(held.reshape(old.shape)[:2], old[:2], rtol=policy.SAME_NUMBER, atol=policy.SAME_TABLES):
                    file.set_value(name, new.astype(held.dtype).reshape(held.shape))
                    break

    copy.edit_graphs(edit)


def _forms(rotary: Rotary, sides: list[int]) -> Iterator[Array]:
    """In which a constant of that shape may hold it: as frequencies, or as cos or sin by position."""
    tables = rotary.tables(np.arange(sides[0])) if len(sides) == 2 else [rotary.frequencies[None]]
    return (np.tile(table, sides[-1] // table.shape[1]) for table in tables)
