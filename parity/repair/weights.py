"""Putting the checkpoint's weights back, in the bundle's own basis and precision."""

from collections.abc import Callable, Collection, Mapping

import numpy as np

from context_bins.bundles.bundle import Bundle
from context_bins.contract.graphs import Graph
from context_bins.contract.tensors import Array
from context_bins.editing.maths import add_bias
from context_bins.editing.model_file import ModelFile
from context_bins.editing.stored import weights_of
from context_bins.editing.workspace import CannotEdit
from context_bins.findings import Finding
from parity import policy
from parity.compare.weights.differences import damage_of
from parity.compare.weights.held import HeldWeight, right_values
from parity.compare.weights.weight_map import WeightMap, parameters_of
from parity.describe.simple_maps import MAY_BE_TRAINED, DamageKind
from parity.reference.model import Reference
from parity.repair.remedies import Fits, in_a_graph, mends, wrong_layers
from parity.repair.working_copy import WorkingCopy

Edit = Callable[[WeightMap, list[str], ModelFile], None]  # gets those of the parameters that the graph has


def edit_parameters(copy: WorkingCopy, is_wanted: Callable[[str], bool], edit: Edit) -> None:
    """In every graph that has some of them."""
    reference = copy.reference

    def wanted_of(graph: Graph) -> list[str]:
        return [name for name in parameters_of(reference, graph) if is_wanted(name)]

    def edit_file(file: ModelFile, graph: Graph) -> None:
        weight_map = WeightMap(reference, graph, [*weights_of(file)], parameters_of(reference, graph))
        edit(weight_map, wanted_of(graph), file)

    shards = sorted({graph.shard for graph in copy.original.graphs if wanted_of(graph)})
    if shards:
        copy.edit_graphs(edit_file, shards)


def in_layers(reference: Reference, parameter: str, layers: Collection[int]) -> set[str]:
    """It, and the same parameter of those layers."""
    layer = reference.layer_of(parameter)
    if layer is None:
        return {parameter}
    return {parameter, *(parameter.replace(reference.layers[layer], reference.layers[each], 1) for each in layers)}


def overwrite(copy: WorkingCopy, weight_map: WeightMap, new: Mapping[str, Array], bits: int | None = None) -> None:
    """With values that are made of the checkpoint's. Nothing that training could have put there is lost unasked."""
    for held in map(weight_map.held, () if copy.restores_any_weight else new):
        if held.differs and (damage := damage_of(held)).kind in MAY_BE_TRAINED:
            raise CannotEdit(
                f"That would overwrite {held.parameter}, which {damage.words}. --restore-weights allows it."
            )
    weight_map.write(new, bits)


def _restore(copy: WorkingCopy, is_wanted: Callable[[str], bool], is_accused: bool = False) -> None:
    """A float weight that is accused by name is restored however little it differs."""

    def is_damaged(held: HeldWeight) -> bool:
        return held.differs or (is_accused and not held.pair.codes and held.difference > policy.LEAST_FLOOR)

    def restore(weight_map: WeightMap, names: list[str], _: ModelFile) -> None:
        damaged = [name for name in names if weight_map.has(name) and is_damaged(weight_map.held(name))]
        overwrite(copy, weight_map, {name: right_values(copy.reference, name) for name in damaged})

    edit_parameters(copy, is_wanted, restore)


def _with_damage(*kinds: DamageKind) -> Fits:
    fits = in_a_graph("weights-differ")
    return lambda finding, bundle: fits(finding, bundle) and finding.values.get("damage") in kinds


@mends(_with_damage("exchanged"), "Put {weight} and {with} back in their own places.")
def exchanged(finding: Finding, copy: WorkingCopy) -> None:
    reference = copy.reference
    firsts = in_layers(reference, finding.values["weight"], wrong_layers(finding))

    def swap(weight_map: WeightMap, names: list[str], _: ModelFile) -> None:
        for first in names:
            second = f"{reference.layers[reference.layer_of(first) or 0]}.{finding.values['with']}.weight"
            overwrite(
                copy, weight_map, {first: right_values(reference, second), second: right_values(reference, first)}
            )

    edit_parameters(copy, firsts.__contains__, swap)


@mends(_with_damage("missing"), "Add the checkpoint's biases where they are missing.")
def missing_biases(finding: Finding, copy: WorkingCopy) -> None:
    reference, layers = copy.reference, wrong_layers(finding)

    def add(weight_map: WeightMap, biases: list[str], file: ModelFile) -> None:
        matrices = {f"{bias.removesuffix('.bias')}.weight": bias for bias in biases if not weight_map.has(bias)}
        parts = [part for part in weight_map.parts if part.parameter in matrices and part.weight.use == "matrix"]
        for weight in dict.fromkeys(part.weight for part in parts):
            values = np.zeros(len(weight.read()), np.float32)
            for part in (part for part in parts if part.weight is weight):
                values[part.rows.start : part.rows.stop] = part.of(reference.weight(matrices[part.parameter]))
            add_bias(file, weight, values)

    edit_parameters(copy, lambda name: name.endswith(".bias") and reference.layer_of(name) in layers, add)


def _is_one_weight(finding: Finding, bundle: Bundle) -> object:
    is_in_place = finding.values.get("damage") not in ("exchanged", "missing", "another checkpoint")
    return in_a_graph("weights-differ", "weight")(finding, bundle) and is_in_place


def _is_alone(finding: Finding, bundle: Bundle) -> object:
    return _is_one_weight(finding, bundle) and "weights" not in finding.values


@mends(in_a_graph("weights-differ", "weights"), "Restore {weight} from the checkpoint, and all that differ as it does.")
def weights_alike(finding: Finding, copy: WorkingCopy) -> None:
    _restore(copy, set(finding.values["weights"]).__contains__)


@mends(_is_alone, "Restore {weight} from the checkpoint, and the same matrix in any other wrong layer.")
def named_weight(finding: Finding, copy: WorkingCopy) -> None:
    names = in_layers(copy.reference, finding.values["weight"], finding.values.get("wrong_layers", ()))
    _restore(copy, names.__contains__, is_accused=True)


@mends(_is_one_weight, "Put the rows of {weight} back in the checkpoint's order.")
def rows_in_order(finding: Finding, copy: WorkingCopy) -> None:
    """A matrix that is cut by head may have every piece whole, and in another's place."""
    reference = copy.reference

    def put_in_order(weight_map: WeightMap, names: list[str], file: ModelFile) -> None:
        order = [weight.output for weight in weights_of(file)]
        for name in (name for name in names if len(weight_map.parts_of(name)) > 1):
            parts = sorted(weight_map.parts_of(name), key=lambda part: order.index(part.weight.output))
            right = right_values(reference, name)
            moved = np.empty_like(right)
            for part, rows in zip(parts, np.split(right, len(parts)), strict=True):
                part.of(moved)[:] = rows
            overwrite(copy, weight_map, {name: moved})

    wrong = in_layers(reference, finding.values["weight"], wrong_layers(finding))
    edit_parameters(copy, wrong.__contains__, put_in_order)


@mends(_with_damage("another checkpoint"), "Restore every weight that differs from the checkpoint's.")
def every_weight(_: Finding, copy: WorkingCopy) -> None:
    _restore(copy, lambda _: True)


def _is_unexplained_or_in_doubt(finding: Finding, bundle: Bundle) -> object:
    could_be_weights = finding.cause is None or not (finding.confirmed or finding.cause == "weights-differ")
    return finding.origin == "graph" and could_be_weights and in_a_graph(finding.cause)(finding, bundle)


@mends(
    _is_unexplained_or_in_doubt,
    "Restore whatever weights of those layers differ from the checkpoint's.",
    is_a_guess=True,
)
def weights_at_the_place(finding: Finding, copy: WorkingCopy) -> None:
    reference, layers = copy.reference, wrong_layers(finding)
    ends = [stage for stage in (reference.embedding, reference.final_norm, reference.head) if not finding.layer]
    stages = tuple(f"{stage}." for stage in (*(reference.layers[layer] for layer in layers), *ends))
    _restore(copy, lambda name: name.startswith(stages))


@mends(in_a_graph("resolution", "keep_8bit"), "Give the matrices that lose most 8 bits.")
def eight_bits(finding: Finding, copy: WorkingCopy) -> None:
    names = {f"{module}.weight" for module in finding.values["keep_8bit"]}

    def raise_bits(weight_map: WeightMap, own: list[str], _: ModelFile) -> None:
        coarse = [name for name in own if any(part.weight.bits < 8 for part in weight_map.parts_of(name))]
        joined = {part.weight for part in weight_map.parts if part.parameter in coarse}
        with_them = dict.fromkeys(part.parameter for part in weight_map.parts if part.weight in joined)
        overwrite(copy, weight_map, {name: right_values(copy.reference, name) for name in with_them}, bits=8)

    edit_parameters(copy, names.__contains__, raise_bits)
