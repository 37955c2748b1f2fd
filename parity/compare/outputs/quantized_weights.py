"""Giving the reference the weights that a quantized graph computes with, so that their rounding is no error."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch
from torch import nn

from context_bins.contract.graphs import Graph
from context_bins.contract.tensors import Array
from context_bins.editing.stored import KeptWeight
from parity.compare.weights.differences import damage_of
from parity.compare.weights.weight_map import WeightMap, parameters_of
from parity.describe.simple_maps import DamageKind
from parity.reference.model import Reference
from parity.reference.noise import round_weights
from parity.reference.patches import set_parameter, with_weights
from qnn_runner.programs import Weight, weights_of

_BY_NO_RECIPE: tuple[DamageKind, ...] = ("transposed", "zeroed", "offset", "misread codes", "not finite")
_BY_TUNING: tuple[DamageKind, ...] = ("diffuse", "low rank")  # errors are made up for along a few strong directions


@dataclass(frozen=True, eq=False)
class GraphsOwnWeights:
    """A patch. A weight that is further from the checkpoint's than quantizing explains is left out, and so shows
    as a fault."""

    weights: Mapping[str, Array]
    is_another_recipe: bool = False  # too many are left out for faults, and they may undo each other
    lone: Mapping[str, Array] = field(default_factory=dict)  # those left out, if no layer has two
    # Those left out whose difference tuning could make: as they are held, and as rounding to nearest would have them.
    maybe_tuned: Mapping[str, tuple[Array, Array]] = field(default_factory=dict)

    def __call__(self, name: str, stage: nn.Module, stack: ExitStack) -> None:
        with_weights(self.weights)(name, stage, stack)


@dataclass(frozen=True, eq=False)
class RoundedWeights:
    """A patch: every matrix rounded to nearest, and the head to no fewer than 8 bits."""

    reference: Reference
    bits: int
    slack: float = 0.5
    _kept: dict[str, torch.Tensor] = field(default_factory=dict, repr=False)

    def __call__(self, name: str, stage: nn.Module, _: ExitStack) -> None:
        """It must be the first patch: what it has rounded once is used again, if the model fits in memory."""
        for path, module in stage.named_modules(prefix=name):
            if isinstance(module, nn.Linear):
                weight = self._kept[path] if path in self._kept else self.rounded(name, module.weight)
                set_parameter(module, "weight", weight)
                if self.reference.fits_in_memory:
                    self._kept[path] = weight

    def rounded(self, module: str, weight: torch.Tensor) -> torch.Tensor:
        return round_weights(weight, max(self.bits, 8) if module == self.reference.head else self.bits, self.slack)


_READ: WeakKeyDictionary[Reference, dict[object, GraphsOwnWeights]] = WeakKeyDictionary()


def own_weights(reference: Reference, graph: Graph) -> GraphsOwnWeights:
    """A shard's graphs hold the same ones as a rule, and each run asks again. So they are kept, where there is room."""
    weights = weights_of(graph)
    if not reference.fits_in_memory:
        return _read(reference, graph, weights)
    stored = ((each.storage.identity, each.use, each.is_transposed) for each in weights)
    known, key = _READ.setdefault(reference, {}), (*reference.stages_of(graph), *stored)
    if key not in known:
        known[key] = _read(reference, graph, [*map(KeptWeight.of, weights)])
    return known[key]


def _read(reference: Reference, graph: Graph, stored: Sequence[Weight]) -> GraphsOwnWeights:
    weight_map = WeightMap(reference, graph, stored, parameters_of(reference, graph))
    weights, differing = {}, []
    for name in parameters_of(reference, graph):
        held = weight_map.held_or_shared(name)
        if held is None:
            differing += [] if weight_map.has_moved_factors(name) else [name]
        elif held.differs:
            differing.append(name)
        elif held.difference or held.moved is not None:
            weights[name] = held.values
    if not _may_be_a_recipe(reference, graph, weight_map, differing):
        maybe_tuned = {
            held.parameter: (held.values, held.rounded_to_nearest)
            for held in map(weight_map.held, filter(weight_map.has, differing))
            if held.may_be_tuned and damage_of(held).kind in _BY_TUNING
        }
        return GraphsOwnWeights(weights, maybe_tuned=maybe_tuned)
    are_lone = len({*map(reference.layer_of, differing)}) == len(differing) and all(map(weight_map.has, differing))
    lone = {name: weight_map.held(name).values for name in differing if are_lone}
    return GraphsOwnWeights(weights, is_another_recipe=True, lone=lone)


def _may_be_a_recipe(reference: Reference, graph: Graph, weight_map: WeightMap, differing: Sequence[str]) -> bool:
    """One that we cannot follow. It changes every layer, and what it does to one weight it undoes in another."""
    if len(differing) == 1 or len(differing) < max(len(graph.layers), 1):
        return False
    # No recipe touches the embedding, but for a rotation. If that differs too, so does the checkpoint.
    embedding = f"{reference.embedding}.weight"
    if embedding in differing and weight_map.has(embedding):
        return False
    return any(
        not weight_map.has(name) or damage_of(weight_map.held(name)).kind not in _BY_NO_RECIPE for name in differing
    )
