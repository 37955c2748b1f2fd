"""A file of weights with no graph, beside the checkpoint. A run of it is judged by PyTorch with those weights."""

from functools import cached_property

import numpy as np

from context_bins.contract.graphs import Graph
from context_bins.contract.tensors import Array
from context_bins.system.files import file_identity
from context_bins.system.progress import track
from parity.compare.weights.differences import GraphWeights
from parity.compare.weights.weight_map import parameters_of
from parity.reference.model import Reference


class StoredWeights:
    """`plain` has the checkpoint's weights. None is kept here, so a large model is still read a layer at a time."""

    def __init__(self, plain: Reference, graph: Graph) -> None:
        self.plain, self.graph, self.in_the_file = plain, graph, GraphWeights(plain, graph)
        self.changed: set[str] = set()  # at all, and to numbers
        self.differing: list[str] = []  # by more than rounding does, in execution order
        self.unmatched: list[str] = []
        for name in track(parameters_of(plain, graph), "Comparing weights with the checkpoint"):
            held = self.in_the_file.map.held_or_shared(name)
            if held is None:
                self.unmatched.append(name)
                continue
            if held.differs:
                self.differing.append(name)
            if held.difference and np.isfinite(held.pair.held).all():
                self.changed.add(name)

    @cached_property
    def reference(self) -> Reference:
        file = self.graph.weights_file
        return self.plain.with_own_weights(self._own_values, file_identity(file.path) if file else "")

    def _own_values(self, name: str) -> Array | None:
        held = self.in_the_file.map.held_or_shared(name) if name in self.changed else None
        return held.values if held else None
