"""Whether a bundle's graphs fit in this machine's memory, and so how they have to be run."""

from collections.abc import Callable, Sequence
from enum import Enum, auto

from context_bins.contract.graphs import Graph
from context_bins.system.limits import check_memory, memory_budget


class Fit(Enum):
    TOGETHER = auto()  # every graph stays loaded
    IN_TURN = auto()  # one graph is loaded at a time, from files that the system keeps in memory
    FROM_DISK = auto()  # each pass through the shards reads them from disk again


def fit_here(graphs: Sequence[Graph], loaded: Callable[[Graph], int], alone: Callable[[Graph], int]) -> Fit:
    """`loaded` is the bytes that a graph takes to stay loaded, and `alone` the least that it can run in."""
    buffers = sum(spec.nbytes for graph in graphs for spec in (*graph.inputs, *graph.outputs))
    check_memory(
        buffers + max(map(alone, graphs)),
        "The largest shard, with the cache,",
        "Close other programs, or export with more --shards or a smaller --context.",
    )
    budget = memory_budget()
    if buffers + sum(map(loaded, graphs)) <= budget / 2:
        return Fit.TOGETHER
    one_pass = sum({graph.shard: alone(graph) for graph in graphs}.values())
    return Fit.IN_TURN if buffers + one_pass <= 0.75 * budget else Fit.FROM_DISK
