"""How far a cached value may be from the output that it came from."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from context_bins.contract.graphs import Graph
from context_bins.contract.tensors import Array, TensorSpec
from parity import policy
from parity.history.fed import cache_shape, stacked_at


@dataclass(frozen=True)
class InputTolerance:
    """Each is [layers, 2, H, 1, 1]."""

    step: Array  # of this graph's input
    slack: Array  # that, and the coarsest encoding that the value may have passed through on its way
    low: Array  # of this graph's input
    high: Array
    narrowest: tuple[Array, Array]  # of all the inputs that it may have passed through

    def differs(self, fed: Array, sent: Array, further_slack: Array | float = 0) -> Array:
        expected = sent.clip(self.low, self.high)
        with np.errstate(invalid="ignore"):
            allowed = self.slack + further_slack + policy.FP16_TRUNCATION * np.abs(expected)
            close = np.abs(fed - expected) <= allowed
            close |= np.abs(fed - sent.clip(*self.narrowest)) <= allowed
        return np.asarray(~close & np.isfinite(sent))


def tolerance(graph: Graph, siblings: Sequence[Graph]) -> InputTolerance:
    """`siblings` are all the graphs of the shard."""
    step, slack, low, high, floor, ceiling = np.zeros((6, *cache_shape(graph, 1)[:4], 1), np.float32)
    for port, *alike in zip(graph.cache, *(sibling.cache for sibling in siblings), strict=True):
        at, wanted = stacked_at(graph, port), port.past or port.new
        on_the_way = [other.past for other in alike if other.past and other.past.storage != wanted.storage]
        step[at] = code_step(wanted)
        slack[at] = policy.REQUANTIZING_STEPS * (code_step(wanted) + max(map(code_step, on_the_way), default=0))
        low[at], high[at] = wanted.limits
        floor[at] = max(spec.limits[0] for spec in (wanted, *on_the_way))
        ceiling[at] = min(spec.limits[1] for spec in (wanted, *on_the_way))
    return InputTolerance(step, slack + policy.FP16_LEAST, low, high, (floor, ceiling))


def code_step(spec: TensorSpec) -> float:
    return spec.encoding.scale if spec.encoding else 0.0


def differs(fed: Array, sent: Array, wanted: TensorSpec) -> Array:
    """Where a hand-over changed a value by more than requantizing, rounded or truncated, can."""
    expected = sent.clip(*wanted.limits)
    allowed = policy.REQUANTIZING_STEPS * wanted.step(expected) + policy.FLOAT32_SLACK * np.abs(expected)
    with np.errstate(invalid="ignore"):
        close = np.abs(fed - expected) <= allowed
    return np.asarray(~close & np.isfinite(sent))
