"""A weight in the graph that is not the checkpoint's."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import chain, combinations

import numpy as np
import torch
from torch import nn

from context_bins.contract.graphs import Graph
from context_bins.contract.tensors import Array
from context_bins.system.words import listed, numbered, percent, some_of
from parity.basis.rebased import basis_of
from parity.causes.explanation import Explanation, Mistake
from parity.causes.proof import Lead, Proof, prove
from parity.causes.registry import explains
from parity.causes.symptoms.many_weights import ManyWeights, ReadWeights
from parity.causes.symptoms.outputs import WrongOutputs
from parity.causes.symptoms.reproducible import Reproducible
from parity.causes.symptoms.scopes import is_named, scopes, suspect_modules
from parity.compare.outputs.quantized_weights import RoundedWeights
from parity.compare.weights.differences import Difference, GraphWeights
from parity.compare.weights.held import gain_offset, right_values
from parity.describe.orders import PACKINGS, Order
from parity.describe.simple_maps import MAY_BE_TRAINED, FixedMap, fixed_maps, in_order
from parity.locate.graph_weights import differing_weights
from parity.reference.model import Patch, Reference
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
    """The graph holds other numbers, and with them PyTorch gives the graph's wrong tensors."""
    if symptom.found.graph.source is None:
        return
    weights = GraphWeights(symptom.reference, symptom.found.graph)
    near = _near_the_fault(symptom, weights)
    trials = chain(((alike, []) for alike in _suspect_weights(symptom, weights, near)), _with_the_others(weights, near))
    for alike, others in trials:
        patch = _holding(alike)
        if proof := _proof(symptom, alike, _holding([*alike, *others])):
            explanation = _described(symptom, alike, weights, proof, patch)
            module = alike[0].module
            if _rests_on_a_fit(symptom, module):
                explanation = explanation.in_doubt(_FITTED_VALUES)
            elif alike[0].damage.kind.startswith("rescaled") and not _gets_past(symptom, module, patch):
                explanation = explanation.in_doubt(_MAY_BE_UNDONE)
            yield explanation
            return


def _holding(differences: Sequence[Difference]) -> Patch:
    return with_weights({each.parameter: each.values for each in differences})


def _near_the_fault(symptom: WrongOutputs, weights: GraphWeights) -> Sequence[Difference]:
    reference, found, layers = symptom.reference, symptom.found, symptom.suspects.layers
    last = reference.final_norm, reference.head

    def may_be_behind_it(name: str) -> bool:
        module = name.rpartition(".")[0]
        if module == reference.embedding:
            return found.tap.layer <= 1
        return symptom.suspects.includes_the_head if module in last else reference.layer_of(module) in layers

    return weights.differences(may_be_behind_it)


def _suspect_weights(
    symptom: WrongOutputs, weights: GraphWeights, near: Sequence[Difference]
) -> Iterator[list[Difference]]:
    """All that one map holds for; then those of the first wrong module, and those near the fault, each alone."""
    found = symptom.found
    for index, difference in enumerate(near):
        is_new = not any(difference.damage.is_like(earlier.damage) for earlier in near[:index])
        if is_new and len(alike := weights.like(difference.damage)) > 1:
            yield alike
    if found.inside and found.culprit and found.culprit.point.side == "out":
        inside = differing_weights(found.inside, found.culprit.point.module)
        own = (held for held in inside if not weights.map.is_another_parameters(held))
        yield from ([Difference.of(held)] for held in own if not weights.map.has_moved_factors(held.parameter))
    yield from ([difference] for difference in near)


def _with_the_others(
    weights: GraphWeights, near: Sequence[Difference]
) -> Iterator[tuple[list[Difference], Sequence[Difference]]]:
    """A mistake may change several weights so that none reproduces anything alone, as moving heads does."""
    if len(near) > 1 and all(each.damage.map for each in near):
        yield weights.like(near[0].damage), near


def _proof(symptom: WrongOutputs, alike: Sequence[Difference], patch: Patch) -> Proof | None:
    """By the first wrong tensor inside the graph, which a second fault cannot spoil. Or else by the outputs."""
    inside, culprit = symptom.found.inside, symptom.found.culprit
    if inside and culprit and culprit.point.module == alike[0].module and not _other_weights_may_differ(symptom):
        evidence = f"With the graph's own values for it, PyTorch reproduces the wrong output of {alike[0].module}."
        proof = prove(evidence, mistake_fits=inside.fits(culprit, patch), healthy_fits=not culprit.is_wrong)
        if proof:
            return proof
    return symptom.prove(patch)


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


def _described(
    symptom: WrongOutputs, alike: Sequence[Difference], weights: GraphWeights, proof: Proof, patch: Patch
) -> Explanation:
    first, reference = alike[0], symptom.reference
    damage = first.damage
    fix = _TRAINED_FIX if damage.kind in MAY_BE_TRAINED else _SLIP_FIX if damage.map else _DAMAGED_FIX
    values = {"weight": first.parameter, "difference": first.held.difference, "damage": damage.kind}
    message = f"The graph's {first.parameter} is not the checkpoint's: it {damage.words}."
    alone = Explanation(message, fix, proof, values, module=first.module, node=first.held.node, patch=patch)
    if damage.map is None:
        return alone

    # One map is told once, whichever shard shows it.
    shards = [weights if graph is None else GraphWeights(reference, graph) for graph in _pipeline(symptom)]
    group = [each for shard in shards for each in (alike if shard is weights else shard.like(damage))]
    names = [each.parameter for each in group]
    layers = _layers_of(reference, names)
    values |= {"slip": damage.words}
    if len(group) == 1:
        message_of_one = _slip_message(symptom, first.module, first.parameter.rpartition(".")[2], damage.words)
        return replace(alone, message=message_of_one, values=values, layers=layers)
    of_many = _of_many(reference, names, _whole_class(group, shards), damage.words)
    patch = _holding(group)
    return replace(alone, message=of_many, values=values | {"weights": names}, layers=layers, patch=patch)


def _pipeline(symptom: WrongOutputs) -> list[Graph | None]:
    """For each shard that has source, the graph that runs with the wrong one. None stands for that one itself."""
    own = symptom.found.graph
    graphs = [graph for graph in symptom.targets.graphs if graph.source]
    by_shard = {graph.shard: graph for graph in graphs if (graph.kind, graph.context) == (own.kind, own.context)}
    return [None if shard == own.shard else by_shard[shard] for shard in sorted({*by_shard, own.shard})]


def _layers_of(reference: Reference, names: Sequence[str]) -> list[int]:
    return sorted({layer for layer in map(reference.layer_of, names) if layer is not None})


def _whole_class(group: Sequence[Difference], shards: Sequence[GraphWeights]) -> str | None:
    """What they all are, if no other weight is that."""
    names, classes = {each.parameter for each in group}, [each for shard in shards for each in shard.classes.items()]
    for label in dict.fromkeys(label for label, _ in classes):
        if names == {name for other, members in classes if other == label for name in members}:
            return label
    return None


def _of_many(reference: Reference, names: Sequence[str], whole_class: str | None, how: str) -> Mistake:
    layers = _layers_of(reference, names)
    local_names = list(dict.fromkeys(map(reference.local_name, names)))
    per_layer = {reference.local_name(name) for name in names if reference.layer_of(name) is not None}
    is_regular = layers and len(names) - len(local_names) == len(per_layer) * (len(layers) - 1)
    where = "in every layer" if len(layers) == len(reference.layers) else f"in {numbered('layer', layers)}"
    if whole_class:
        words = f"The graphs' weights are not the checkpoint's: every {whole_class} {how}."
    elif is_regular and len(local_names) == 1:
        words = f"The graph's {local_names[0]} is not the checkpoint's {where}: it {how}."
    elif is_regular:
        words = f"The graph's {listed(local_names)} are not the checkpoint's {where}: each {how}."
    else:
        words = f"The graph's {some_of(names)} are not the checkpoint's: each {how}."
    return Mistake("{words}", {"words": words})


def _slip_message(symptom: WrongOutputs, module: str, parameter: str, how: str) -> str | Mistake:
    name = f"{symptom.reference.local_name(module)}.{parameter}"
    if symptom.reference.layer_of(module) is None:
        return f"The graph's {name} is not the checkpoint's: it {how}."
    return Mistake("The graph's {name} is not the checkpoint's {where}: it {how}.", {"name": name, "how": how})


@explains(WrongOutputs, "weights-differ", "graph", order=2)
def tried_on_each_suspect(symptom: WrongOutputs) -> Iterator[Explanation]:
    """Where the weights cannot be read, the maps that have nothing to fit can still be tried."""
    if of_a_class := list(_in_a_whole_class(symptom)):
        yield from of_a_class
        return
    for path, module in suspect_modules(symptom, _has_a_weight).items():
        layer, shape = symptom.reference.layer_of(path), module.get_parameter("weight").shape
        for slip in fixed_maps((shape[0], shape[1:].numel())):
            if alone := _slipped(symptom, path, slip, () if layer is None else (layer,)):
                yield _repeated(symptom, path, slip) or alone


def _in_a_whole_class(symptom: WrongOutputs) -> Iterator[Explanation]:
    """In every gain, in every matrix of the layers, and where those have 4 bits, in how their codes are packed."""
    reference = symptom.reference
    stages = [*reference.layers, reference.final_norm]
    modules = [each for stage in stages for each in reference.skeleton(stage).named_modules(prefix=stage)]
    gains = {path for path, module in modules if _has_a_weight(path, module) and is_norm(path, module)}
    matrices = {path: module.weight.shape[1] for path, module in modules if isinstance(module, nn.Linear)}
    trials = [("gain", gains, slip) for slip in fixed_maps((1, 1))]
    trials += [("matrix of the layers", set(matrices), slip) for slip in fixed_maps((2, 3))]
    for order in PACKINGS if symptom.found.check.precision.weight_bits == 4 else ():
        if not any(inputs % order.period for inputs in matrices.values()):
            trials.append(("4-bit matrix", set(matrices), FixedMap(in_order(order, "input"), partial(_packed, order))))
    for label, paths, slip in trials:
        patch = _slipping(symptom, paths, slip)
        proof = symptom.prove(patch)
        if proof and symptom.cures_the_shard(proof):
            names = [f"{path}.weight" for path, _ in modules if path in paths]
            values = {"weight": names[0], "weights": names, "damage": slip.map.kind, "slip": slip.map.words}
            message = _of_many(reference, names, label, slip.map.words)
            yield Explanation(message, _SLIP_FIX, proof, values, layers=symptom.found.graph.layers, patch=patch)


def _packed(order: Order, right: Array) -> Array:
    return right[:, order.sources(right.shape[1])]


def _repeated(symptom: WrongOutputs, module: str, slip: FixedMap) -> Explanation | None:
    """The slip in that module's layer and all later ones of the shard, if that leaves nothing unexplained."""
    layer = symptom.reference.layer_of(module)
    layers = range(0) if layer is None else range(layer, symptom.found.graph.layers.stop)
    explanation = _slipped(symptom, module, slip, layers) if len(layers) > 1 else None
    return explanation if explanation and symptom.cures_the_shard(explanation.support) else None


def _slipped(symptom: WrongOutputs, module: str, slip: FixedMap, layers: Collection[int]) -> Explanation | None:
    reference, local_name = symptom.reference, symptom.reference.local_name(module)
    patch = _slipping(symptom, {f"{reference.layers[layer]}.{local_name}" for layer in layers} or {module}, slip)
    proof = symptom.prove(patch)
    if proof is None:
        return None
    values = {"weight": f"{module}.weight", "damage": slip.map.kind, "slip": slip.map.words}
    message = _slip_message(symptom, module, "weight", slip.map.words)
    return Explanation(message, _SLIP_FIX, proof, values, layers=layers, module=module, patch=patch)


def _slipping(symptom: WrongOutputs, paths: Collection[str], slip: FixedMap) -> Patch:
    reference = symptom.reference
    rounding = next((patch for patch in symptom.found.check.base if isinstance(patch, RoundedWeights)), None)

    def patch(name: str, stage: nn.Module, _: ExitStack) -> None:
        for path, owner in stage.named_modules(prefix=name):
            if path in paths:
                weight = f"{path}.weight"
                slipped = slip.apply(right_values(reference, weight)) - gain_offset(reference, weight)
                values = torch.from_numpy(np.ascontiguousarray(slipped)).reshape(owner.get_parameter("weight").shape)
                is_rounded = rounding is not None and is_linear(path, owner)
                set_parameter(owner, "weight", rounding.rounded(name, values) if rounding and is_rounded else values)

    return patch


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
    modules = dict(stage.named_modules())
    if first in modules and second in modules:  # a hybrid's layers are of two kinds
        a, b = modules[first], modules[second]
        a.weight, b.weight = b.weight, a.weight


@explains(ReadWeights, "weights-differ", "graph")
def read_from_the_file(symptom: ReadWeights) -> Iterator[Explanation]:
    """Where the file has only weights, no operator can undo what has changed one."""
    first, names = symptom.alike[0], [each.parameter for each in symptom.alike]
    held, damage = replace(first.held), first.damage
    evidence = f"`{held.node}` differs from the checkpoint's by {percent(held.difference)}, which no rounding explains."
    if proof := prove(evidence, mistake_fits=held.differs, healthy_fits=not held.differs):
        values = {"weight": names[0], "weights": names, "difference": held.difference, "damage": damage.kind}
        values |= {"slip": damage.words} if damage.map else {}
        alone = f"The graph's {names[0]} is not the checkpoint's: it {damage.words}."
        message = _of_many(symptom.reference, names, None, damage.words) if names[1:] else alone
        yield Explanation(message, _DAMAGED_FIX, proof, values, module=first.module, node=held.node)


@explains(ManyWeights, "weights-differ", "graph")
def another_checkpoint(symptom: ManyWeights) -> Iterator[Explanation]:
    """Only that checkpoint could prove it."""
    yield Explanation(
        "The shards seem to have been made from another checkpoint than the reference.",
        "Give --model the checkpoint and revision that were exported (base or chat?), or export this one.",
        Lead(symptom.observation),
        {**symptom.values, "damage": "another checkpoint"},
    )
