"""Norms, activations and factors that are not the model's."""

from context_bins.bundles.bundle import Bundle
from context_bins.editing import maths, softplus
from context_bins.editing.model_file import ModelFile
from context_bins.editing.workspace import CannotEdit
from context_bins.findings import Finding
from parity.compare.weights.held import right_values
from parity.compare.weights.weight_map import WeightMap
from parity.reference.model import Reference
from parity.reference.patches import epsilon_name
from parity.repair.remedies import in_a_graph, mends, wrong_layers
from parity.repair.weights import edit_parameters
from parity.repair.working_copy import WorkingCopy
from qnn_runner.programs import program_of


def overflows_in_arithmetic_norms(finding: Finding, bundle: Bundle) -> bool:
    if not (in_a_graph("fp16-overflow")(finding, bundle) and finding.values.get("in_a_norm")):
        return False
    return program_of(bundle.pipelines[0].graphs[(finding.shard or 1) - 1]).has_arithmetic_norms()


@mends(overflows_in_arithmetic_norms, "Write each norm as one node, which HTP computes without overflow.")
def overflowing_norms(_: Finding, copy: WorkingCopy) -> None:
    copy.edit_graphs(lambda file, _: maths.fuse_norms(file))


@mends(in_a_graph("kernel", "operator", "clamp"), "Clamp the input of each {operator} to where the backend is right.")
def operators_range(finding: Finding, copy: WorkingCopy) -> None:
    copy.edit_graphs(lambda file, _: maths.clamp_inputs(file, finding.values["operator"], *finding.values["clamp"]))


def _is_softplus(finding: Finding, bundle: Bundle) -> object:
    return in_a_graph("kernel")(finding, bundle) and finding.values.get("operator") == softplus.OPERATOR


@mends(_is_softplus, "Write each Softplus as plain arithmetic.")
def coarse_softplus(_: Finding, copy: WorkingCopy) -> None:
    copy.edit_graphs(lambda file, _: softplus.write_out(file))


@mends(in_a_graph("norm-epsilon"), "Set the norms' epsilon to {model_epsilon:g}.")
def epsilon(finding: Finding, copy: WorkingCopy) -> None:
    wrong, right = finding.values["epsilon"], finding.values["model_epsilon"]
    copy.edit_graphs(lambda file, _: maths.set_epsilon(file, wrong, right))


def _has_a_known_activation(finding: Finding, bundle: Bundle) -> object:
    return in_a_graph("activation")(finding, bundle) and maths.can_write_activation(finding.values["model_activation"])


@mends(_has_a_known_activation, "Use {model_activation} in the MLP.")
def activation(finding: Finding, copy: WorkingCopy) -> None:
    gates = {f"{gate}.weight" for layer in wrong_layers(finding) for gate in copy.reference.modules(layer, "gate")}

    def edit(weight_map: WeightMap, names: list[str], file: ModelFile) -> None:
        for gate in (weight_map.parts_of(name)[0] for name in names):
            maths.set_activation(file, gate.weight, gate.rows.start > 0, finding.values["model_activation"])

    edit_parameters(copy, gates.__contains__, edit)


@mends(in_a_graph("output-scale"), "Scale the embeddings or the logits as the model does.")
def output_scale(finding: Finding, copy: WorkingCopy) -> None:
    factor, cap = finding.values.get("factor"), getattr(copy.reference.config, "final_logit_softcapping", None)

    def edit(weight_map: WeightMap, names: list[str], file: ModelFile) -> None:
        for part in (part for name in names for part in weight_map.parts_of(name)):
            if factor:
                maths.multiply_result(file, part.weight, 1 / factor)
            elif cap:
                maths.cap_tensor(file, part.weight.output, cap)
            else:
                raise CannotEdit("What the model does there is no factor and no cap. Export again.")

    edit_parameters(copy, lambda name: name == f"{finding.module}.weight", edit)


@mends(in_a_graph("missing-norm", "norms"), "Add the norms that are missing.")
def missing_norms(finding: Finding, copy: WorkingCopy) -> None:
    reference, names = copy.reference, finding.values["norms"]
    norms = [f"{reference.layers[layer]}.{name}" for layer in wrong_layers(finding) for name in names]
    if reference.final_norm in names:
        norms = [reference.final_norm]

    def edit(weight_map: WeightMap, gains: list[str], file: ModelFile) -> None:
        for name in (gain.removesuffix(".weight") for gain in gains):
            norm, projections = (
                _rms_norm(reference, name),
                reference.modules(reference.layer_of(name) or 0, "query", "key"),
            )
            for matrix in (matrix for matrix in projections if name in reference.readers_of(matrix)):
                for part in weight_map.parts_of(f"{matrix}.weight"):
                    norm.add_after(file, part.weight, part.rows)
            readers = [f"{reader}.weight" for reader in reference.readers_of(name)]
            norm.add_before(file, (part.weight for reader in readers for part in weight_map.parts_of(reader)))

    edit_parameters(copy, {f"{norm}.weight" for norm in norms}.__contains__, edit)


def _rms_norm(reference: Reference, name: str) -> maths.RmsNorm:
    module = reference.skeleton(name)
    if "RMS" not in type(module).__name__:
        raise CannotEdit(f"{name} is no RMS norm, and only those are added. Export again.")
    return maths.RmsNorm(right_values(reference, f"{name}.weight").ravel(), getattr(module, epsilon_name(module)))
