"""Attention that scales, turns or groups its heads in another way than the model's."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from context_bins.bundles.bundle import Bundle
from context_bins.contract.graphs import GLOBAL, Graph
from context_bins.contract.tensors import Array
from context_bins.decoder.module_roles import Role
from context_bins.editing.attention import SAME_NUMBER, multiply_scores, pair_halves, set_score_scale
from context_bins.editing.model_file import ModelFile
from context_bins.findings import Finding
from context_bins.model.rope import Rope
from context_bins.model.settings import model_settings
from parity import policy
from parity.compare.weights.held import right_values
from parity.compare.weights.weight_map import WeightMap
from parity.reference.rotary import Rotary
from parity.repair.remedies import in_a_graph, mends, own_layers, wrong_layers
from parity.repair.weights import edit_parameters, overwrite
from parity.repair.working_copy import WorkingCopy


@mends(in_a_graph("attention-scale"), "Scale attention's scores by {model_scale:.6g}.")
def scale_in_place(finding: Finding, copy: WorkingCopy) -> None:
    wrong, right = finding.values["scale"], finding.values["model_scale"]
    copy.edit_graphs(lambda file, graph: set_score_scale(file, own_layers(finding, graph), wrong, right))


@mends(in_a_graph("attention-scale"), "Add a factor, so that attention's scores are scaled by {model_scale:.6g}.")
def further_factor(finding: Finding, copy: WorkingCopy) -> None:
    factor = finding.values["model_scale"] / finding.values["scale"]
    copy.edit_graphs(lambda file, graph: multiply_scores(file, own_layers(finding, graph), factor))


@mends(in_a_graph("rope-pairing"), "Let RoPE pair channel i with i + half.")
def pairing_by_attribute(finding: Finding, copy: WorkingCopy) -> None:
    copy.edit_graphs(lambda file, graph: pair_halves(file, own_layers(finding, graph)))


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


def _has_even_groups(finding: Finding, bundle: Bundle) -> bool:
    """No order of the weights makes up for heads of the cache that too few queries read."""
    heads = max(port.heads.stop for graph in bundle.graphs for port in graph.cache)
    fits = in_a_graph("head-grouping", "groups")(finding, bundle)
    return bool(fits) and len(set(np.bincount(finding.values["groups"], minlength=heads))) == 1


@mends(_has_even_groups, "Reorder the query heads, so that each reads its own keys and values.")
def head_grouping(finding: Finding, copy: WorkingCopy) -> None:
    groups = finding.values["groups"]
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

    def edit(weight_map: WeightMap, names: list[str], _: ModelFile) -> None:
        overwrite(copy, weight_map, {name: new(name, right_values(reference, name)) for name in names})

    modules = {module for layer in layers for module in reference.modules(layer, *roles)}
    edit_parameters(copy, lambda name: name.rpartition(".")[0] in modules, edit)


@mends(in_a_graph("rope-theta", "theta"), "Compute the graph's own RoPE tables with theta {model_theta:.10g}.")
def tables_in_the_graph(finding: Finding, copy: WorkingCopy) -> None:
    right = copy.reference.rotary.of(GLOBAL)
    rope = model_settings(copy.reference.checkpoint.folder).rope or Rope()
    theta = finding.values["theta"] or np.inf
    rope = replace(Rope() if finding.values["lacks_scaling"] else rope, rope_theta=theta)
    wrong = Rotary(rope.frequencies(len(right.frequencies), copy.original.context), rope.amplitude)

    def edit(file: ModelFile, _: Graph) -> None:
        for name, shape in file.constant_shapes.items():
            sides = [size for size in shape if size > 1]
            if not sides or len(sides) > 2 or sides[-1] not in (len(right.frequencies), 2 * len(right.frequencies)):
                continue
            held = file.value(name)
            for old, new in zip(_forms(wrong, sides), _forms(right, sides), strict=True):
                if np.allclose(held.reshape(old.shape)[:2], old[:2], rtol=SAME_NUMBER, atol=policy.SAME_TABLES):
                    file.set_value(name, new.astype(held.dtype).reshape(held.shape))
                    break

    copy.edit_graphs(edit)


def _forms(rotary: Rotary, sides: list[int]) -> Iterator[Array]:
    """In which a constant of that shape may hold it: as frequencies, or as cos or sin by position."""
    tables = rotary.tables(np.arange(sides[0])) if len(sides) == 2 else [rotary.frequencies[None]]
    return (np.tile(table, sides[-1] // table.shape[1]) for table in tables)
