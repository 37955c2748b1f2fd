"""A weight in the graph that is not the checkpoint's."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import combinations

import numpy as np
import torch
from torch import nn

from context_bins.system.words import listed
from parity.basis.rebased import basis_of
from parity.causes.explanation import Explanation, Mistake
from parity.causes.proof import Lead, Proof, prove
from parity.causes.registry import explains
from parity.causes.slips import MAY_BE_TRAINED, Slip, damage_behind, slip_behind, slips_of
from parity.causes.symptoms.many_weights import ManyWeights
from parity.causes.symptoms.outputs import WrongOutputs
from parity.causes.symptoms.reproducible import Reproducible
from parity.causes.symptoms.scopes import is_named, scopes, suspect_modules
from parity.compare.outputs.quantized_weights import RoundedWeights
from parity.compare.outputs.weight_map import HeldWeight
from parity.locate.graph_weights import differing_weights
from parity.measure import distance
from parity.reference.model import Patch
from parity.reference.patches import changing, is_linear, is_norm, set_parameter, with_weights

_DAMAGED_FIX = "Export again from the checkpoint, and compare the file's hash with the original's."
_TRAINED_FIX = (
    "If the bundle is of a tuned model, give that with --model, or its adapter with --adapter. If not, export again, "
    "or let `fix --restore-weights` overwrite it."
)
_MAY_BE_UNDONE = "But that does not account for the layer's result, and a recipe may undo the factor elsewhere."
_FITTED_VALUES = (
    "But the values' basis was fitted, so the fault may be in the matrix before or after attention's values."
)
_SLIP_FIX = "Correct how the exporter reads that weight, and export again."


@explains(WrongOutputs, "weights-differ", "graph", order=0)
def read_from_the_source(symptom: WrongOutputs) -> Iterator[Explanation]:
    """The graph holds other numbers, and with them PyTorch gives the graph's inner tensor."""
    inside, culprit = symptom.found.inside, symptom.found.culprit
    if inside is None or culprit is None or culprit.point.side == "in":
        return
    module = culprit.point.module
    evidence = f"With the graph's own values for it, PyTorch reproduces the wrong output of {module}."
    for held in differing_weights(inside, module):
        patch = with_weights({held.parameter: held.values})
        fits = inside.fits(culprit, patch)
        proof = prove(evidence, mistake_fits=fits, healthy_fits=not culprit.is_wrong)
        if proof and _other_weights_may_differ(symptom):
            proof = symptom.prove(patch)
        if proof:
            explanation = replace(_described(symptom, held, proof), node=held.node)
            if _rests_on_a_fit(symptom, module):
                explanation = explanation.in_doubt(_FITTED_VALUES)
            elif explanation.values["damage"] == "rescaled" and not _gets_past(symptom, module, patch):
                explanation = explanation.in_doubt(_MAY_BE_UNDONE)
            yield explanation
            return


def _other_weights_may_differ(symptom: WrongOutputs) -> bool:
    """By a recipe that we cannot follow. Then a weight is at fault only if it accounts for the shard's outputs."""
    return bool(symptom.found.check.precision.weight_bits) or any(
        each.is_fitted for each in basis_of(symptom.reference).keys.values()
    )


def _gets_past(symptom: WrongOutputs, module: str, patch: Patch) -> bool:
    """Whether an output after the module's layer is right once PyTorch makes the mistake."""
    layer, granted = symptom.reference.layer_of(module), symptom.found.check.granting(patch)
    return layer is None or any(tap.layer > layer for tap in list(granted.errors)[: granted.progress])


def _rests_on_a_fit(symptom: WrongOutputs, module: str) -> bool:
    layer = symptom.reference.layer_of(module)
    values = None if layer is None else basis_of(symptom.reference).values.get(layer)
    return values is not None and values.is_fitted and symptom.reference.has_role(module, "value", "attention output")


def _described(symptom: WrongOutputs, held: HeldWeight, proof: Proof) -> Explanation:
    name, right = held.parameter, symptom.reference.weight(held.parameter)
    damage, patch = damage_behind(held.values, right, held.rounding), with_weights({name: held.values})
    values = {"weight": name, "difference": distance(held.values, right), "damage": damage.kind}
    if not damage.is_orderly:
        fix = _TRAINED_FIX if damage.kind in MAY_BE_TRAINED else _DAMAGED_FIX
        return Explanation(
            f"The graph's {name} is not the checkpoint's: it {damage.words}.", fix, proof, values, patch=patch
        )

    module, _, parameter = name.rpartition(".")
    layer = symptom.reference.layer_of(module)
    message, layers = _slip_message(symptom, module, parameter, damage.words), () if layer is None else (layer,)
    alone = Explanation(message, _SLIP_FIX, proof, values | {"slip": damage.words}, layers=layers, patch=patch)
    slip = slip_behind(held.values, right)
    repeated = _repeated(symptom, module, slip) if slip and parameter == "weight" else None
    return replace(repeated, values=alone.values) if repeated else alone


def _slip_message(symptom: WrongOutputs, module: str, parameter: str, how: str) -> str | Mistake:
    name = f"{symptom.reference.local_name(module)}.{parameter}"
    if symptom.reference.layer_of(module) is None:
        return f"The graph's {name} is not the checkpoint's: it {how}."
    return Mistake("The graph's {name} is not the checkpoint's {where}: it {how}.", {"name": name, "how": how})


def _repeated(symptom: WrongOutputs, module: str, slip: Slip) -> Explanation | None:
    """The slip in that module's layer and all later ones of the shard, if that leaves nothing unexplained."""
    layer = symptom.reference.layer_of(module)
    layers = range(0) if layer is None else range(layer, symptom.found.graph.layers.stop)
    explanation = _slipped(symptom, module, slip, layers) if len(layers) > 1 else None
    return explanation if explanation and symptom.cures_the_shard(explanation.support) else None


def _slipped(symptom: WrongOutputs, module: str, slip: Slip, layers: Collection[int]) -> Explanation | None:
    reference, local_name = symptom.reference, symptom.reference.local_name(module)
    rounding = next((patch for patch in symptom.found.check.base if isinstance(patch, RoundedWeights)), None)
    paths = {f"{reference.layers[layer]}.{local_name}" for layer in layers} or {module}

    def patch(name: str, stage: nn.Module, _: ExitStack) -> None:
        for path, owner in stage.named_modules(prefix=name):
            if path in paths:
                values = torch.from_numpy(np.ascontiguousarray(slip.apply(reference.weight(f"{path}.weight"))))
                is_rounded = rounding is not None and values.ndim == 2
                set_parameter(owner, "weight", rounding.rounded(name, values) if rounding and is_rounded else values)

    proof = symptom.prove(patch)
    if proof is None:
        return None
    values = {"weight": f"{module}.weight", "damage": slip.damage.kind, "slip": slip.damage.words}
    message = _slip_message(symptom, module, "weight", slip.damage.words)
    return Explanation(message, _SLIP_FIX, proof, values, layers=layers, module=module, patch=patch)


@explains(WrongOutputs, "weights-differ", "graph", order=2)
def tried_on_each_suspect(symptom: WrongOutputs) -> Iterator[Explanation]:
    """Where the weights cannot be read, the slips that have no value to fit can still be tried."""
    for path, module in suspect_modules(symptom, _has_a_weight).items():
        layer = symptom.reference.layer_of(path)
        for slip in slips_of(tuple(module.get_parameter("weight").shape)):
            if alone := _slipped(symptom, path, slip, () if layer is None else (layer,)):
                yield _repeated(symptom, path, slip) or alone


def _has_a_weight(path: str, module: nn.Module) -> bool:
    return (is_linear(path, module) or is_norm(path, module)) and getattr(module, "weight", None) is not None


@explains(Reproducible, "weights-differ", "graph")
def missing_biases(symptom: Reproducible) -> Iterator[Explanation]:
    for names in _names_with_biases(symptom):
        for scope in scopes(symptom, is_named(symptom, *names)):
            if scope.module and len(names) > 1:
                continue
            patch = scope.patch(lambda module, _: setattr(module, "bias", None))
            if proof := symptom.prove(patch):
                in_layers = Mistake(
                    "The biases of {names} are missing from the graph {where}.", {"names": listed(names)}
                )
                message = f"The bias of {scope.module} is missing from the graph." if scope.module else in_layers
                values = {"weight": f"{scope.module or names[0]}.bias", "damage": "missing", "slip": "is missing"}
                fix = "Export with code that is written for this model's type, and check that no weight goes unused."
                yield scope.placed(Explanation(message, fix, proof, values, patch=patch))


def _names_with_biases(symptom: Reproducible) -> list[tuple[str, ...]]:
    """Each suspect alone, those that read the same input, those of its block, and all of its layer."""
    groups: list[Sequence[str]] = []
    for path in suspect_modules(symptom, _has_a_bias):
        local_name, layer = symptom.reference.local_name(path), symptom.reference.layer_of(path)
        groups.append([local_name])
        if layer is not None:
            modules = symptom.reference.skeleton(symptom.reference.layers[layer]).named_modules()
            linear = [name for name, module in modules if _has_a_bias(name, module) and is_linear(name, module)]
            block = [name for name in linear if name.partition(".")[0] == local_name.partition(".")[0]]
            projections = symptom.reference.roles[layer].having("query", "key", "value")
            groups += [[name for name in block if name in projections], block, linear]
    return list(dict.fromkeys(tuple(group) for group in groups if group))


def _has_a_bias(_: str, module: nn.Module) -> bool:
    return getattr(module, "bias", None) is not None


@explains(WrongOutputs, "weights-differ", "graph")
def exchanged_matrices(symptom: WrongOutputs) -> Iterator[Explanation]:
    """Two matrices of one shape in each other's place, such as gate and up."""
    reference = symptom.reference
    for layer in symptom.suspects.layers:
        stage = reference.layers[layer]
        modules = reference.skeleton(stage).named_modules()
        shapes = {local_name: module.weight.shape for local_name, module in modules if isinstance(module, nn.Linear)}
        pairs = [(first, second) for first, second in combinations(shapes, 2) if shapes[first] == shapes[second]]
        for first, second in pairs:
            for stages, layers in ((reference.layers, symptom.found.graph.layers), ([stage], (layer,))):
                patch = _exchanging(stages, first, second)
                if proof := symptom.prove(patch):
                    yield Explanation(
                        Mistake("The weights of {names} are exchanged {where}.", {"names": listed([first, second])}),
                        "Export again, pairing weights by name.",
                        proof,
                        {
                            "weight": f"{stage}.{first}.weight",
                            "damage": "exchanged",
                            "slip": "is exchanged",
                            "with": second,
                        },
                        layers=layers,
                        module=f"{stage}.{first}",
                        patch=patch,
                    )


def _exchanging(stages: Collection[str], first: str, second: str) -> Patch:
    return changing(lambda path, _: path in stages, partial(_exchange, first, second))


def _exchange(first: str, second: str, stage: nn.Module, _: ExitStack) -> None:
    a, b = stage.get_submodule(first), stage.get_submodule(second)
    a.weight, b.weight = b.weight, a.weight


@explains(ManyWeights, "weights-differ", "graph")
def another_checkpoint(symptom: ManyWeights) -> Iterator[Explanation]:
    """Only that checkpoint could prove it."""
    yield Explanation(
        "The shards seem to have been made from another checkpoint than the reference.",
        "Give --model the checkpoint and revision that were exported (base or chat?), or export this one.",
        Lead(symptom.observation),
        {**symptom.values, "damage": "another checkpoint"},
    )
