"""Fields of the model's config that the graphs have another value for."""

from collections.abc import Callable

from context_bins.editing import factors
from context_bins.editing.model_file import ModelFile
from context_bins.editing.stored import Weight
from context_bins.findings import Finding
from parity.compare.weights.weight_map import WeightMap
from parity.repair.remedies import Fits, in_a_graph, mends, own_layers, wrong_layers
from parity.repair.weights import edit_parameters
from parity.repair.working_copy import WorkingCopy


def _of_a_field(field: str | None = None, may_be_left_out: bool = False) -> Fits:
    """With a number for the model's value, and for the graph's."""

    def fits(finding: Finding) -> bool:
        used, wanted = finding.values["value"], finding.values["model_value"]
        are_numbers = _is_a_number(wanted) and (_is_a_number(used) or (may_be_left_out and used is None))
        return are_numbers and field in (None, finding.values["field"])

    return lambda finding, bundle: in_a_graph("config-field")(finding, bundle) and fits(finding)


def _is_a_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and value > 0


def _edit_matrices(copy: WorkingCopy, modules: list[str], edit: Callable[[ModelFile, Weight], None]) -> None:
    def edit_each(weight_map: WeightMap, names: list[str], file: ModelFile) -> None:
        for matrix in dict.fromkeys(part.weight for name in names for part in weight_map.parts_of(name)):
            edit(file, matrix)

    edit_parameters(copy, {f"{module}.weight" for module in modules}.__contains__, edit_each)


@mends(
    in_a_graph("config-field", "block_factor"),
    "Scale what each attention and MLP adds to the residual stream, for {field} {model_value:g}.",
)
def block_factor(finding: Finding, copy: WorkingCopy) -> None:
    writers = [module for layer in wrong_layers(finding) for module in copy.reference.modules(layer, "writer")]
    factor = 1 / finding.values["block_factor"]
    _edit_matrices(copy, writers, lambda file, matrix: factors.scale_result(file, matrix, factor))


@mends(_of_a_field("attn_logit_softcapping", may_be_left_out=True), "Cap attention's scores at {model_value:g}.")
def cap_on_the_scores(finding: Finding, copy: WorkingCopy) -> None:
    used, wanted = finding.values["value"], finding.values["model_value"]
    copy.edit_graphs(lambda file, graph: factors.set_score_cap(file, own_layers(finding, graph), used, wanted))


@mends(_of_a_field("final_logit_softcapping"), "Cap the logits at {model_value:g}.")
def cap_on_the_logits(finding: Finding, copy: WorkingCopy) -> None:
    used, wanted = finding.values["value"], finding.values["model_value"]
    _edit_matrices(copy, [copy.reference.head], lambda file, head: factors.set_result_cap(file, head, used, wanted))


@mends(_of_a_field(), "Write {model_value:g} where the graphs have {value:g}, for {field}.", is_a_guess=True)
def number_in_place(finding: Finding, copy: WorkingCopy) -> None:
    used, wanted = finding.values["value"], finding.values["model_value"]
    copy.edit_graphs(lambda file, _: factors.replace_number(file, used, wanted))
