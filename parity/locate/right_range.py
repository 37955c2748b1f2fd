"""For an operator that works on each value by itself: the range of inputs in which a backend gets it right."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from context_bins.contract.graphs import Graph
from context_bins.contract.tensors import Array
from parity.report.reproduction import RightRange
from qnn_runner.backends.protocol import Backend, run_alone
from qnn_runner.programs import program_of

_SWEEP = 2048  # inputs that are tried between a right one and a wrong one
_MOST_CALLS = 64


def find_right_range(graph: Graph, inputs: Mapping[str, Array], backend: Backend, limit: float) -> RightRange | None:
    """`graph` is the node alone. None unless one range holds most of the right inputs, and no wrong one."""
    if len(graph.inputs) != 1 or [spec.shape for spec in graph.outputs] != [graph.inputs[0].shape]:
        return None
    fed = inputs[graph.inputs[0].name].ravel()
    node = _OneNode(graph, backend, limit * np.abs(_on_host(graph, fed)).max())
    if not np.array_equal(_on_host(graph, fed[::-1])[::-1], _on_host(graph, fed), equal_nan=True):
        return None  # its results depend on their neighbours
    is_wrong = node.is_wrong(fed)
    if is_wrong.all() or not is_wrong.any():
        return None
    middle = float(np.median(fed[~is_wrong]))
    low, high = (node.last_right(middle, fed[is_wrong & side]) for side in (fed < middle, fed > middle))
    is_inside = (fed >= (-np.inf if low is None else low)) & (fed <= (np.inf if high is None else high))
    if 2 * is_inside.sum() < (~is_wrong).sum():
        return None  # it is wrong here and there

    # Halfway to the end leaves room for the values that the sweep has not met.
    clamp = [None if end is None else float(f"{(end + middle) / 2:.2g}") for end in (low, high)]
    change = np.abs(_on_host(graph, np.clip(fed, clamp[0], clamp[1])) - _on_host(graph, fed)).max()
    is_harmless = change <= np.finfo(np.float16).smallest_subnormal
    return RightRange(low, high, (clamp[0], clamp[1]) if is_harmless else None)


@dataclass(frozen=True)
class _OneNode:
    graph: Graph
    backend: Backend
    allowed: float  # difference of a result

    def is_wrong(self, values: Array) -> Array:
        [spec], [result] = self.graph.inputs, self.graph.outputs
        given = [
            run_alone(self.backend, self.graph, {spec.name: each})[result.name] for each in _calls(self.graph, values)
        ]
        return np.asarray(~(np.abs(np.ravel(given)[: values.size] - _on_host(self.graph, values)) <= self.allowed))

    def last_right(self, start: float, wrong: Array) -> float | None:
        """On the way from a right input to the nearest wrong one."""
        if not wrong.size:
            return None
        nearest = wrong[np.abs(wrong - start).argmin()]
        sweep = np.linspace(start, nearest, min(_SWEEP, _MOST_CALLS * self.graph.inputs[0].size))
        return float(f"{sweep[max(int(self.is_wrong(sweep).argmax()) - 1, 0)]:.4g}")


def _calls(graph: Graph, values: Array) -> list[Array]:
    """As many inputs of the node's shape as those values fill."""
    [spec] = graph.inputs
    return list(np.resize(values, (-(-values.size // spec.size), *spec.shape)).astype(spec.dtype))


def _on_host(graph: Graph, values: Array) -> Array:
    [spec], [result] = graph.inputs, graph.outputs
    given = program_of(graph).values([result.name], [{spec.name: each} for each in _calls(graph, values)])
    return np.asarray(np.ravel([each[result.name] for each in given])[: values.size])
