"""Putting the checkpoint's weights back, in the bundle's own basis and precision."""

from collections.abc import Callable, Collection

import numpy as np

from context_bins.bundles.bundle import Bundle
from context_bins.contract.graphs import Graph
from context_bins.contract.tensors import Array
from context_bins.editing.model_file import ModelFile
from context_bins.findings import Finding
from parity import policy
from parity.compare.outputs.quantized_weights import parameters_of
from parity.measure import distance
from parity.mending.located import Located, Part, right_values
from parity.mending.remedies import in_a_graph, mends, wrong_layers
from parity.mending.working_copy import WorkingCopy
from parity.reference.model import Reference

Edit = Callable[[Located, list[str], ModelFile], None]  # gets those of the parameters that the graph has


def edit_parameters(copy: WorkingCopy, is_wanted: Callable[[str], bool], edit: Edit) -> None:
    """In every graph that has some of them."""
    reference = copy.reference

    def wanted_of(graph: Graph) -> list[str]:
        return [name for name, _ in parameters_of(reference, graph) if is_wanted(name)]

    shards = sorted({graph.shard for graph in copy.original.graphs if wanted_of(graph)})
    if shards:
        copy.edit_graphs(lambda file, graph: edit(Located(file, graph, reference), wanted_of(graph), file), shards)


def in_layers(reference: Reference, parameter: str, layers: Collection[int]) -> set[str]:
    """It, and the same parameter of those layers."""
    layer = reference.layer_of(parameter)
    if layer is None:
        return {parameter}
    return {parameter, *(parameter.replace(reference.layers[layer], reference.layers[each], 1) for each in layers)}


def _with_slip(*slips: str | None) -> Callable[[Finding, Bundle], object]:
    fits = in_a_graph("weights-differ", "weight")
    return lambda finding, bundle: fits(finding, bundle) and finding.values.get("slip") in slips


@mends(_with_slip("is exchanged"), "Put {weight} and {with} back in their own places.")
def exchanged(finding: Finding, copy: WorkingCopy) -> None:
    reference = copy.reference
    firsts = in_layers(reference, finding.values["weight"], wrong_layers(finding))

    def swap(located: Located, names: list[str], _: ModelFile) -> None:
        for first in names:
            second = f"{reference.layers[reference.layer_of(first) or 0]}.{finding.values['with']}.weight"
            located.write({first: right_values(reference, second), second: right_values(reference, first)})

    edit_parameters(copy, firsts.__contains__, swap)


@mends(_with_slip("is missing"), "Add the checkpoint's biases where they are missing.")
def missing_biases(finding: Finding, copy: WorkingCopy) -> None:
    reference, layers = copy.reference, wrong_layers(finding)

    def add(located: Located, biases: list[str], file: ModelFile) -> None:
        matrices = {f"{bias.removesuffix('.bias')}.weight": bias for bias in biases if not located.has(bias)}
        parts = [part for part in located.parts if part.parameter in matrices and part.weight.use == "matrix"]
        for weight in dict.fromkeys(part.weight for part in parts):
            values = np.zeros(len(weight.read()), np.float32)
            for part in (part for part in parts if part.weight is weight):
                values[part.rows.start : part.rows.stop] = part.of(reference.weight(matrices[part.parameter]))
            result, shape = weight.reader.output[0], (-1, 1, 1) if weight.reader.op_type == "Conv" else (-1,)
            file.add("Add", file.take_over(result), file.constant(values.reshape(shape)), out=result)

    edit_parameters(copy, lambda name: name.endswith(".bias") and reference.layer_of(name) in layers, add)


def _is_one_weight(finding: Finding, bundle: Bundle) -> object:
    """Where many differ in no orderly way, the checkpoint may be the wrong one, and nothing is overwritten."""
    is_damaged = finding.confirmed or "slip" in finding.values
    is_misplaced = finding.values.get("slip") in ("is exchanged", "is missing")
    return in_a_graph("weights-differ", "weight")(finding, bundle) and is_damaged and not is_misplaced


@mends(_is_one_weight, "Restore {weight} from the checkpoint, and the same matrix in any other wrong layer.")
def named_weight(finding: Finding, copy: WorkingCopy) -> None:
    names = in_layers(copy.reference, finding.values["weight"], finding.values.get("wrong_layers", ()))
    _restore(copy, names.__contains__, policy.SAME_WEIGHT)


@mends(_is_one_weight, "Put the rows of {weight} back in the checkpoint's order.")
def rows_in_order(finding: Finding, copy: WorkingCopy) -> None:
    """A matrix that is cut by head may have every piece whole, and in another's place."""
    reference = copy.reference

    def put_in_order(located: Located, names: list[str], file: ModelFile) -> None:
        order = {name: at for at, node in enumerate(file.graph.node) for name in node.output}
        for name in names:
            parts = sorted(located.parts_of(name), key=lambda part: order[part.weight.reader.output[0]])
            right = right_values(reference, name)
            moved = np.empty_like(right)
            for part, rows in zip(parts, np.split(right, len(parts)), strict=True):
                part.of(moved)[:] = rows
            located.write({name: moved} if len(parts) > 1 else {})

    edit_parameters(
        copy, in_layers(reference, finding.values["weight"], wrong_layers(finding)).__contains__, put_in_order
    )


def _is_unexplained_or_in_doubt(finding: Finding, bundle: Bundle) -> object:
    could_be_weights = finding.cause is None or not (finding.confirmed or finding.cause == "weights-differ")
    return finding.origin == "graph" and could_be_weights and in_a_graph(finding.cause)(finding, bundle)


@mends(_is_unexplained_or_in_doubt, "Restore whatever weights of those layers differ from the checkpoint's.")
def weights_at_the_place(finding: Finding, copy: WorkingCopy) -> None:
    reference, layers = copy.reference, wrong_layers(finding)
    ends = [stage for stage in (reference.embedding, reference.final_norm, reference.head) if not finding.layer]
    stages = tuple(f"{stage}." for stage in (*(reference.layers[layer] for layer in layers), *ends))
    _restore(copy, lambda name: name.startswith(stages), policy.DAMAGED_WEIGHT)


@mends(in_a_graph("resolution", "keep_8bit"), "Give the matrices that lose most 8 bits.")
def eight_bits(finding: Finding, copy: WorkingCopy) -> None:
    names = {f"{module}.weight" for module in finding.values["keep_8bit"]}

    def raise_bits(located: Located, own: list[str], _: ModelFile) -> None:
        coarse = [name for name in own if any(_bits_of(part) < 8 for part in located.parts_of(name))]
        joined = {part.weight for part in located.parts if part.parameter in coarse}
        with_them = dict.fromkeys(part.parameter for part in located.parts if part.weight in joined)
        located.write({name: right_values(copy.reference, name) for name in with_them}, bits=8)

    edit_parameters(copy, names.__contains__, raise_bits)


def _bits_of(part: Part) -> int:
    params = part.weight.storage.quant_params()
    return params.bits if params else 32


def _restore(copy: WorkingCopy, is_wanted: Callable[[str], bool], least_damage: float) -> None:
    def restore(located: Located, names: list[str], _: ModelFile) -> None:
        right = {name: right_values(copy.reference, name) for name in names if located.has(name)}
        damaged = [part for part in located.parts if part.parameter in right and _is_damaged(part, right, least_damage)]
        located.write({part.parameter: right[part.parameter] for part in damaged})

    edit_parameters(copy, is_wanted, restore)


def _is_damaged(part: Part, right: dict[str, Array], least_damage: float) -> bool:
    """Beyond what its rounding, or a recipe that tunes it, explains."""
    wanted, held, params = part.of(right[part.parameter]), part.read(), part.weight.storage.quant_params()
    if params is None or not np.isfinite(held).all():
        return distance(held, wanted) > least_damage
    rounding = np.sqrt(np.mean(params.scale.astype(np.float64) ** 2) / 12)
    error = np.sqrt(np.mean((held - wanted) ** 2))
    return bool(error > policy.RECIPE_ALLOWANCE * rounding) or distance(held, wanted) > policy.UNRELATED
