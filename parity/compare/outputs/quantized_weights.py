"""Giving the reference the weights that a quantized graph computes with, so that their rounding is no error."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field

import torch
from torch import nn

from context_bins.contract.graphs import Graph
from context_bins.contract.tensors import Array
from parity import policy
from parity.compare.outputs.weight_map import WeightMap, all_alike, parameters_of
from parity.measure import distance
from parity.reference.model import Reference
from parity.reference.noise import round_weights
from parity.reference.patches import set_parameter, with_weights
from qnn_runner.programs import program_of


@dataclass(frozen=True, eq=False)
class GraphsOwnWeights:
    """A patch. A weight that is further from the checkpoint's than quantizing explains is left out, and so shows
    as a fault."""

    weights: Mapping[str, Array]
    is_another_recipe: bool = False  # too many are left out for faults: scales have been moved between them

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


def own_weights(reference: Reference, graph: Graph) -> GraphsOwnWeights:
    stored, parameters = program_of(graph).weights(), parameters_of(reference, graph)
    weight_map = WeightMap(reference, graph, stored, parameters)
    weights, differing = {}, []
    for name in parameters:
        held = weight_map.held(name) if weight_map.has(name) else next(iter(all_alike(reference, name, stored)), None)
        if held is None or distance(held.values, reference.weight(name)) > (held.rounding or policy.EXACT_MAP):
            differing.append(name)
        elif held.rounding:
            weights[name] = held.values
    # No recipe touches the embedding, but for a rotation. If that differs too, so does the checkpoint.
    embedding = f"{reference.embedding}.weight"
    is_another_checkpoint = embedding in differing and weight_map.has(embedding)
    are_many = len(differing) >= max(policy.LEFT_OUT_BY_A_RECIPE, len(graph.layers))
    return GraphsOwnWeights(weights, are_many and not is_another_checkpoint)
