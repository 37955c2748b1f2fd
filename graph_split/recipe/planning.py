"""`--recipe auto`: the fewest bits for which the predicted KL is small enough."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from context_bins.contract.tensors import TensorSpec
from context_bins.graph_files.qdq import MOVES
from graph_split.quantizing.calibration import Ranges
from graph_split.quantizing.choices import FP16, Choices, Grid, QuantizeOptions
from graph_split.quantizing.encodings import activation_encodings, covering, of_the_cache
from graph_split.quantizing.matrices import nearest
from graph_split.quantizing.recurrent import recurrent_tensors
from graph_split.recipe.model import FloatModel
from graph_split.recipe.sensitivity import Sensitivity

_AIMS = {4: 0.1, 8: 0.03}  # by the weights' bits: the KL that is aimed at where the user gives none
_EXTRA_BITS = 0.4  # for each of the layers' weights, at most, in that case: a tenth of them at 8 bits
_SHARE = 0.1  # of the aim, that each of the activations, the embedding and HTP's sums may cost
_CACHE_SHARE = 0.5  # more, since a cache of floats takes four times the memory
_HEADROOM = 2.0  # it costs one bit of 16, and whatever misses that bit goes to fp16
_FP16_GAIN = 4  # how many times less fp16 must cost
_FP16_LIMIT = float(np.finfo(np.float16).max)
_TRUNCATION = 180  # the error of an integer product on HTP, in steps of its input times steps of its weights
_BLOCK = 64
_BLOCKS = Grid(4, _BLOCK)

Grids = Mapping[str, Grid]
Encodings = Mapping[str, TensorSpec]


@dataclass(frozen=True, eq=False)
class Planner:
    model: FloatModel
    sensitivity: Sensitivity
    options: QuantizeOptions

    @property
    def aim(self) -> float:
        return _AIMS[self.options.bits] if self.options.max_kl is None else self.options.max_kl

    @cached_property
    def _sizes(self) -> dict[str, int]:
        return {node.input[1]: math.prod(self.model.constants[node.input[1]].dims) for node in self.model.products}

    def _room(self, grids: Grids) -> float:
        """For extra bits, beside those that these grids have already."""
        *layers, _ = self._sizes
        left = (_EXTRA_BITS + self.options.bits - grids[name].bits_per_weight for name in layers)
        room = sum(bits * self._sizes[name] for name, bits in zip(layers, left, strict=True))
        return max(room, 0) if self.options.max_kl is None else math.inf

    def all_but_the_matrices(self, asked: Choices, ranges: Ranges) -> tuple[Choices, float]:
        """With the KL that they are expected to cost."""
        allowed, table = _SHARE * self.aim, self.model.weight(self.model.lookup.input[0])
        cache = [port.new.name for graph in self.model.bundle.pipelines[0].graphs for port in graph.cache]
        by_table = self._cost(self.model.lookup.output[0], covering(float(table.min()), float(table.max()), 8))
        by_cache = sum(self._cost(name, of_the_cache(ranges[name])) for name in cache)
        choices = replace(
            asked,
            embedding_bits=self.options.embedding_bits or (8 if by_table <= allowed else 16),
            cache_bits=self.options.cache_bits or (8 if by_cache <= _CACHE_SHARE * self.aim else 16),
            headroom=_HEADROOM,
        )
        encodings = activation_encodings(self.model.bundle, ranges, choices.headroom)
        choices, by_activations = self._with_fp16(choices, ranges, encodings, allowed)
        choices = self._with_exact_products(choices, encodings, allowed)
        return choices, by_activations + by_table * (choices.embedding_bits == 8) + by_cache * (choices.cache_bits == 8)

    def _cost(self, tensor: str, spec: TensorSpec) -> float:
        return self.sensitivity.of_noise(tensor, _step(spec) ** 2 / 12)

    def _with_fp16(
        self, choices: Choices, ranges: Ranges, encodings: Encodings, allowed: float
    ) -> tuple[Choices, float]:
        """Until the others are cheap enough. Those beside a matrix come last, since it must then be fp16 too."""
        model = self.model
        computed = [node.output[0] for node in model.nodes[:-1] if node.op_type not in (*MOVES, "Gather")]
        shards = zip(model.shards, model.bundle.pipelines[0].graphs, strict=True)
        quantized = encodings.keys() - {name for shard, roles in shards for name in recurrent_tensors(shard, roles)}
        costs = {name: self._cost(name, encodings[name]) for name in computed if name in quantized}
        left = {name: self.sensitivity.of_fp16(name) for name in costs if max(map(abs, ranges[name])) < _FP16_LIMIT}
        gains = {name: costs[name] - cost for name, cost in left.items() if _FP16_GAIN * cost < costs[name]}
        chosen, grids, cost, room = set[str](), dict(choices.grids), sum(costs.values()), self._room(choices.grids)

        def extra_bits(tensor: str) -> float:
            return sum((FP16.bits - grids[name].bits_per_weight) * self._sizes[name] for name in self._beside[tensor])

        while cost > allowed and (affordable := [name for name in gains if extra_bits(name) <= room]):
            name = max(affordable, key=lambda name: gains[name] / (1 + extra_bits(name)))
            if extra_bits(name) and gains[name] < _SHARE * allowed:
                del gains[name]
                continue
            chosen.add(name)
            cost, room = cost - gains.pop(name), room - extra_bits(name)
            grids |= dict.fromkeys(self._beside[name], FP16)
        cuts = [graph.exit.name for graph in model.bundle.pipelines[0].graphs[:-1]]
        chosen.update([cut for cut in cuts if self._source_of(cut) in chosen])
        return replace(choices, grids=grids, in_fp16=frozenset(chosen)), cost

    def _with_exact_products(self, choices: Choices, encodings: Encodings, allowed: float) -> Choices:
        """HTP drops the low bits of each sum, which a 4-bit matrix with a coarse input feels. The CPU does not, so no
        measurement shows it. Blocks are multiplied in fp16, and 8-bit weights have far finer steps."""
        grids, costs = dict(choices.grids), {}
        for node in (node for node in self.model.products if grids[node.input[1]] == Grid(4)):
            steps = self.model.weight(node.input[1]).abs().amax(dim=0) / 8
            errors = _TRUNCATION * _step(encodings[self._source_of(node.input[0])]) * steps
            costs[node.input[1]] = self.sensitivity.of_noise(node.output[0], float(errors.square().mean()))
        while sum(costs.values()) > allowed:
            name = max(costs, key=lambda name: costs[name] / self._sizes[name])
            grids[name] = _BLOCKS if self._takes_blocks(name) else Grid(8)
            del costs[name]
        return replace(choices, grids=grids)

    def _takes_blocks(self, matrix: str) -> bool:
        return self.model.constants[matrix].dims[0] % _BLOCK == 0

    @cached_property
    def _beside(self) -> Mapping[str, list[str]]:
        """By tensor, the matrices that read or write it."""
        matrices = defaultdict(list)
        for node in self.model.products:
            for tensor in (self._source_of(node.input[0]), node.output[0]):
                matrices[tensor].append(node.input[1])
        return matrices

    def _source_of(self, tensor: str) -> str:
        """The tensor that it is only moved from."""
        node = self.model.producers[tensor]
        return self._source_of(node.input[0]) if node.op_type in MOVES else tensor

    def matrix_costs(self, asked: Grids) -> "MatrixCosts":
        costs = {}
        for name in (name for name, grid in asked.items() if grid.bits == 4):
            weight = self.model.weight(name)
            blocks = [_BLOCKS] if self._takes_blocks(name) and not asked[name].block else []
            grids = [asked[name], *blocks, Grid(8)]
            errors = (torch.from_numpy(nearest(weight.numpy(), grid).values) - weight for grid in grids)
            costs[name] = {
                grid: self.sensitivity.of_an_error(name, error) for grid, error in zip(grids, errors, strict=True)
            }
        return MatrixCosts(asked, costs, self._sizes, self._room(asked))


def _step(spec: TensorSpec) -> float:
    return spec.encoding.scale if spec.encoding else 0.0


@dataclass(frozen=True, eq=False)
class MatrixCosts:
    """The KL of rounding each 4-bit matrix to nearest, on each grid that it may have. GPTQ loses a part of that."""

    asked: Grids
    costs: Mapping[str, Mapping[Grid, float]]
    sizes: Mapping[str, int]
    room: float  # for extra bits

    def total(self, grids: Grids) -> float:
        return sum(by_grid[grids[name]] for name, by_grid in self.costs.items())

    def extra_bits(self, grids: Grids) -> float:
        return sum(self._bits(name, self.asked[name], grids[name]) for name in self.costs)

    def refined(self, start: Grids, finer: Sequence[Grid], allowed: float) -> Grids:
        """Whatever saves most for its bits comes first."""
        grids, room = dict(start), self.room - self.extra_bits(start)
        while self.total(grids) > allowed:
            bits = {
                (name, grid): self._bits(name, grids[name], grid)
                for name, by_grid in self.costs.items()
                for grid in by_grid
                if grid in finer
            }
            gains = {
                (name, grid): (self.costs[name][grids[name]] - self.costs[name][grid]) / added
                for (name, grid), added in bits.items()
                if 0 < added <= room
            }
            if not gains:
                break
            name, grids[name] = best = max(gains, key=lambda each: gains[each])
            room -= bits[best]
        return grids

    @property
    def grids(self) -> list[Grid]:
        return [*{grid for by_grid in self.costs.values() for grid in by_grid}]

    def _bits(self, name: str, old: Grid, new: Grid) -> float:
        return (new.bits_per_weight - old.bits_per_weight) * self.sizes[name]
