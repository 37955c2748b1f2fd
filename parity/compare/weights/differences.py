"""The weights of a graph that are not the checkpoint's, each with what has happened to it."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from context_bins.contract.graphs import Graph
from context_bins.contract.tensors import Array
from parity.basis.rebased import Rebased
from parity.compare.weights.held import HeldWeight, right_values
from parity.compare.weights.weight_map import WeightMap, parameters_of
from parity.describe.damage import Damage, describe
from parity.describe.sample import Pair
from parity.describe.simple_maps import FixedMap, SimpleMap
from parity.reference.model import Reference
from parity.reference.patches import is_norm
from qnn_runner.programs import weights_of


@dataclass(frozen=True, eq=False)
class Difference:
    held: HeldWeight
    damage: Damage

    @classmethod
    def of(cls, held: HeldWeight) -> "Difference":
        return cls(replace(held), damage_of(held))  # a copy keeps nothing that was read

    @property
    def parameter(self) -> str:
        return self.held.parameter

    @cached_property
    def values(self) -> Array:
        return replace(self.held).values

    @property
    def module(self) -> str:
        return self.parameter.rpartition(".")[0]


def map_of(reference: Reference, graph: Graph) -> WeightMap:
    return WeightMap(reference, graph, weights_of(graph), parameters_of(reference, graph))


class GraphWeights:
    """Each weight is described when it is first asked for."""

    def __init__(self, reference: Reference, graph: Graph) -> None:
        self._reference, self.map = reference, map_of(reference, graph)
        self._names = [name for name in parameters_of(reference, graph) if self.map.has(name)]
        self._described: dict[str, Difference | None] = {}

    def differences(self, is_wanted: Callable[[str], bool]) -> list[Difference]:
        """In execution order."""
        names = list(filter(is_wanted, self._names))
        for held in (self.map.held(name) for name in names if name not in self._described):
            self._described[held.parameter] = Difference.of(held) if held.differs else None
        return [difference for name in names if (difference := self._described[name])]

    def like(self, damage: Damage) -> list[Difference]:
        """All that its map holds for."""
        return [each for each in self.differences(lambda _: bool(damage.map)) if each.damage.is_like(damage)]

    @cached_property
    def classes(self) -> dict[str, list[str]]:
        """The parameters that an exporter treats alike, by the words for one of them."""
        classes = defaultdict(list)
        for held in map(self.map.held, self._names):
            module, _, name = held.parameter.rpartition(".")
            if held.use == "matrix":
                classes[f"{held.bits}-bit matrix" if held.bits <= 8 else "float matrix"].append(held.parameter)
                classes["matrix"].append(held.parameter)
                classes["matrix of the layers"] += [] if module == self._reference.head else [held.parameter]
            elif name == "bias":
                classes["bias"].append(held.parameter)
            elif is_norm(module, self._reference.skeleton(module)):
                classes["gain"].append(held.parameter)
        return classes


def damage_of(held: HeldWeight) -> Damage:
    """In a rotated bundle, the damage may have been done before the rotation or after it."""
    sides = ("token", "hidden") if held.use == "table" else ("output", "input")
    damages = []
    for pair, known in _views(held):
        damages.append(describe(pair, sides, known))
        if damages[-1].map and damages[-1].kind != "low rank":
            break
    damage = next((each for each in reversed(damages) if each.map), damages[0])
    # Adapters put factors on the channels of matrices, and leave the table alone.
    return replace(damage, kind="rescaled") if (held.use, damage.kind) == ("table", "rescaled by channel") else damage


def _views(held: HeldWeight) -> Iterator[tuple[Pair, list[FixedMap]]]:
    reference, pair = held.reference, held.pair
    if not (isinstance(reference, Rebased) and reference.basis.hidden):
        yield pair, list(_with_a_gain(held))
        return
    stored = reference.as_in_the_checkpoint(held.parameter).reshape(pair.right.shape)
    as_stored = SimpleMap("not rotated", "is still the checkpoint's, though the others were rewritten for a rotation")
    yield pair, [FixedMap(as_stored, lambda _: stored)]
    axis = reference.stream_axis(held.parameter)
    if axis is not None:
        noise = np.sqrt(np.mean(pair.noise**2, axis=axis, keepdims=True))
        noise = np.hypot(noise, reference.basis.hidden.error * np.sqrt(np.mean(pair.held**2)))
        values, right = (reference.unrotated(each, axis) for each in (pair.held, pair.right))
        yield Pair(values, right, np.broadcast_to(noise, right.shape)), list(_with_a_gain(held))


def _with_a_gain(held: HeldWeight) -> Iterator[FixedMap]:
    """Folding a norm's gain goes wrong by one time too many or too few. A tied table gets the last norm's."""
    reference, module = held.reference, held.parameter.rpartition(".")[0]
    norm = reference.final_norm if held.use == "table" else reference.stream_norm_before(module)
    if held.use == "vector" or norm is None or getattr(reference.skeleton(norm), "weight", None) is None:
        return
    name = f"{norm}.weight"
    gain = reference.as_in_the_checkpoint(name) if isinstance(reference, Rebased) else right_values(reference, name).T
    whose = "the last norm's gain" if held.use == "table" else "the gain of the norm before it"
    if gain.size == held.pair.right.shape[1]:
        yield FixedMap(SimpleMap("rescaled", f"has a factor for each channel: {whose}"), lambda right: right * gain)
    if gain.size == held.pair.right.shape[1] and gain.all():
        lacks = SimpleMap("rescaled", f"has a factor for each channel: the inverse of {whose}")
        yield FixedMap(lacks, lambda right: right / gain)
