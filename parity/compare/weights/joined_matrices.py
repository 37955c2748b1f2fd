"""Matrices that an exporter has joined because they read the same input, such as those of queries, keys and values."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, combinations, pairwise

from torch import nn

from context_bins.contract.graphs import Graph
from parity.reference.model import Reference

Joined = Mapping[int, Sequence[tuple[int, int]]]  # by the outputs of a joined matrix, the span of each part


def possible_joins(reference: Reference, graph: Graph) -> Joined:
    """Any run of a module's linear children that are equally wide."""
    joins: dict[int, set[tuple[int, int]]] = {}
    for stage in reference.stages_of(graph):
        for parent in reference.skeleton(stage).modules():
            linear = [child for child in parent.children() if isinstance(child, nn.Linear)]
            for first, last in combinations(range(len(linear)), 2):
                run = linear[first : last + 1]
                if len({each.in_features for each in run}) == 1:
                    ends = [0, *accumulate(each.out_features for each in run)]
                    joins.setdefault(ends[-1], set()).update(pairwise(ends))
    return {size: sorted(spans) for size, spans in joins.items()}
