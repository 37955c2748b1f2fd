"""Finding values beyond the range that calibration gave their tensor."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from context_bins.contract.graphs import Graph
from context_bins.contract.tensors import Array, TensorSpec
from parity import policy
from parity.compare.inputs.batches import Batching
from parity.compare.outputs.local import LocalCheck
from parity.compare.outputs.quantized import as_taps, rerun, rerun_in_float
from parity.history.fed import tap_specs
from parity.measure import relative_error
from parity.reference.batch import Taps
from qnn_runner.feeds import Step
from qnn_runner.programs import Quantizer, program_of

_WIDEST = 1 << 16  # channels a row, of the tensors that are looked at


@dataclass(frozen=True)
class Clipped:
    tensor: str
    peak: float
    low: float
    high: float
    loss: float  # of the worst real row


@dataclass(frozen=True, eq=False)
class ClippedCall:
    shard: Batching
    step: Step

    @property
    def graph(self) -> Graph:
        return self.shard.view.call(self.step).graph


@dataclass(frozen=True, eq=False)
class ClippedInside(ClippedCall):
    """With float activations, these tensors of the graph leave their ranges."""

    clipped: list[Clipped]  # in execution order
    quantizers: list[Quantizer]  # all of the graph's

    def quantized(self) -> Taps:
        return as_taps(self.shard, [self.step], rerun(self.shard, [self.step]))

    def with_limits(self, kept: Sequence[Quantizer]) -> Taps:
        """The graph with no rounding at all, and only these limits."""
        limited = program_of(self.graph).with_float_activations(kept)
        return as_taps(self.shard, [self.step], rerun_in_float(self.shard, [self.step], lambda _: limited))


@dataclass(frozen=True, eq=False)
class ClippedOutput(ClippedCall):
    """PyTorch's values for an output lie beyond its range."""

    clipped: Clipped
    observed: Array  # at those values
    limits: Array  # the limit that each of them lies beyond


def as_users_know_it(tensor: str) -> str:
    """Quantizers rename the tensor that they take, and put the old name on what they give."""
    return re.sub(r"(/float|/16|/moved(_DequantizeLinear_Output)?|_QuantizeLinear_Input)$", "", tensor)


def find_clipping(check: LocalCheck, shard: Batching, has_source: bool) -> Iterator[ClippedCall]:
    """In the first and last call of each graph. `check` holds what the shard should give, and `shard` what it gave."""
    steps, inside = shard.steps_of(shard.batches), cache(_Ranges)
    firsts = {step.pipeline: step for step in reversed(steps)}
    lasts = {step.pipeline: step for step in steps}
    for step in sorted({*firsts.values(), *lasts.values()}, key=lambda step: step.index):
        if has_source:
            yield from inside(shard.view.call(step).graph).clipping(shard, step)
        yield from _at_outputs(check, shard, step)


class _Ranges:
    """Those of one graph's activations, and the graph that shows those activations in float."""

    def __init__(self, graph: Graph) -> None:
        program = program_of(graph)
        self._width, self._quantizers = graph.width, program.quantizers()
        tensors, widest = {each.tensor for each in self._quantizers}, max(graph.exit.shape[-1], _WIDEST)
        self._values = program_of(program.with_float_activations()).inner_values(widest, only=tensors)

    def clipping(self, shard: Batching, step: Step) -> Iterator[ClippedInside]:
        values = self._values(shard.full_inputs(step))
        shown = [each for each in self._quantizers if each.tensor in values]
        measured = [clipping_of(each, values[each.tensor], self._width, step.rows) for each in shown]
        if clipped := [each for each in measured if each and each.loss > policy.NOTABLE_CLIPPING]:
            yield ClippedInside(shard, step, clipped, self._quantizers)


def clipping_of(quantizer: Quantizer, values: Array, width: int, real: range) -> Clipped | None:
    if not values.size or (quantizer.low <= values.min() and values.max() <= quantizer.high):
        return None
    # Padding may clip as it likes. Where several axes could be the tokens', take the one that shows least.
    axes = [axis for axis, size in enumerate(values.shape) if size == width]
    readings = [np.moveaxis(values, axis, 0).reshape(width, -1)[real] for axis in axes]
    found = [_measure(quantizer.tensor, rows, quantizer.low, quantizer.high) for rows in readings]
    return min(found, key=lambda each: each.loss, default=None)


def _measure(tensor: str, rows: Array, low: float, high: float) -> Clipped:
    limited = rows.clip(low, high)
    peak = rows.flat[np.abs(rows - limited).argmax()]
    return Clipped(tensor, float(peak), low, high, float(relative_error(limited, rows).max()))


def _at_outputs(check: LocalCheck, shard: Batching, step: Step) -> Iterator[ClippedOutput]:
    graph, rows = shard.view.call(step).graph, np.isin(check.tokens, step.tokens)
    for tap, expected in check.expected.items():
        observed, known = (each[step.tokens] for each in shard.view.tap(tap))
        for head, spec in enumerate(tap_specs(graph, tap)):
            right, seen = (values[known[:, head], head] for values in (expected[rows], observed))
            if not (spec.encoding and right.size) or _only_low_logits(graph, spec, right):
                continue
            clipped, limited = _measure(spec.name, right, *spec.limits), right.clip(*spec.limits)
            if clipped.loss > policy.NOTABLE_CLIPPING:
                beyond = limited != right
                yield ClippedOutput(shard, step, clipped, seen[beyond], limited[beyond])


def _only_low_logits(graph: Graph, spec: TensorSpec, right: Array) -> bool:
    """Those are never chosen, however low they should be."""
    return graph.predicts and spec == graph.exit and right.max() <= spec.limits[1]
