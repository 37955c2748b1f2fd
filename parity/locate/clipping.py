"""Clipping: values beyond the range that calibration gave their tensor."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from context_bins.contract.graphs import Graph, Source
from context_bins.contract.tensors import Array
from context_bins.findings import Finding
from context_bins.graph_files.onnx_files import edited, load_model
from context_bins.graph_files.qdq import Quantizer, quantizers, with_float_activations
from parity.compare.inputs.batches import Batching
from parity.compare.outputs.local import LocalCheck
from parity.compare.outputs.quantized import as_taps, checked_steps, rerun
from parity.history.shard_view import tap_specs
from parity.locate.probes import graph_values
from parity.measure import FACTOR, decibels, relative_error
from parity.reference.forward import Taps
from qnn_runner.feeds import Step

_NOTABLE = 0.15  # of a row, lost to the limits; less is what any calibration leaves on new text
_FIX = (
    "Calibrate on whole conversations like this one: the first token, decoding with a filled cache, and each language."
)


@dataclass(frozen=True)
class _Clipped:
    tensor: str
    peak: float
    low: float
    high: float
    loss: float  # of the worst real row


def find_clipping(check: LocalCheck, shard: Batching, has_source: bool) -> Finding | None:
    """`check` holds what the shard should give, and `shard` what it gave."""
    steps = checked_steps(shard, shard.batches)
    firsts, lasts = ({step.pipeline: step for step in order} for order in (steps[::-1], steps))
    for step in sorted({*firsts.values(), *lasts.values()}, key=lambda step: step.index):
        graph = shard.view.call(step).graph
        if found := (has_source and graph.source and _inside(shard, step, graph, graph.source)) or _at_outputs(
            check, shard, step, graph
        ):
            return found
    return None


def _inside(shard: Batching, step: Step, graph: Graph, source: Source) -> Finding | None:
    """Confirmed if the float graph, with those limits and no rounding at all, gives the quantized graph's error."""
    plain = source.edited(with_float_activations)
    values = graph_values(graph, plain, shard.full_inputs(step), max(graph.exit.shape[-1], 1 << 16))
    every = list(quantizers(load_model(source), source.path.parent))
    clipped = [
        found for each in every if each.tensor in values and (found := _clipped(each, values[each.tensor], step))
    ]
    if not clipped:
        return None

    def run(limits: list[Quantizer]) -> Taps:
        return as_taps(
            shard, [step], rerun(shard, [step], lambda g: edited(g, partial(with_float_activations, clipped=limits)))
        )

    quantized, unlimited = as_taps(shard, [step], rerun(shard, [step], lambda g: g)), run([])
    error, left = _worst(quantized, unlimited), _worst(quantized, run(every))
    if error < max(FACTOR * left, _NOTABLE):
        return None
    by_name = {each.tensor: each for each in every}
    first = next(
        (each for each in clipped[:8] if _worst(run([by_name[each.tensor]]), unlimited) > min(error / 4, _NOTABLE)),
        clipped[0],
    )
    evidence = (
        f"{len(clipped)} tensor(s) of the graph are clipped. With their limits alone, and no rounding, the float "
        f"graph comes from {decibels(error)} dB to {decibels(left)} dB of the quantized one."
    )
    return _finding(first, step, graph, evidence)


def _clipped(quantizer: Quantizer, values: Array, step: Step) -> _Clipped | None:
    width = step.pipeline.width
    if not values.size or (quantizer.low <= values.min() and values.max() <= quantizer.high):
        return None
    # Padding may clip as it likes. Where several axes could be the tokens', take the one that shows least.
    views = [
        np.moveaxis(values, axis, 0).reshape(width, -1)[step.rows]
        for axis, size in enumerate(values.shape)
        if size == width
    ]
    losses = [(float(relative_error(rows.clip(quantizer.low, quantizer.high), rows).max()), rows) for rows in views]
    loss, rows = min(losses, key=lambda each: each[0], default=(0.0, values))
    peak = rows.flat[np.maximum(rows - quantizer.high, quantizer.low - rows).argmax()]
    return _Clipped(quantizer.tensor, float(peak), quantizer.low, quantizer.high, loss) if loss > _NOTABLE else None


def _at_outputs(check: LocalCheck, shard: Batching, step: Step, graph: Graph) -> Finding | None:
    """Direct evidence: an output sits at its limit just where PyTorch's value lies beyond it."""
    rows = np.isin(check.tokens, step.tokens)
    for tap, expected in check.expected.items():
        observed, known = (each[step.tokens] for each in shard.view.tap(tap))
        for head, spec in enumerate(tap_specs(graph, tap)):
            right = expected[rows][known[:, head], head]
            if not (spec.encoding and right.size) or (
                graph.predicts and tap.kind == "exit" and right.max() <= spec.limits[1]
            ):
                continue
            limited = right.clip(*spec.limits)
            loss, beyond = float(relative_error(limited, right).max()), limited != right
            if loss > _NOTABLE and np.mean(observed[known[:, head], head][beyond] == limited[beyond]) > 0.5:
                clipped = _Clipped(spec.name, float(right.flat[np.abs(right - limited).argmax()]), *spec.limits, loss)
                return _finding(
                    clipped,
                    step,
                    graph,
                    f"The codes are piled at the limits, where {beyond.sum()} value(s) lie beyond them.",
                )
    return None


def _worst(taps: Taps, expected: Taps) -> float:
    return max(float(relative_error(taps[tap], rows).max()) for tap, rows in expected.items())


def _finding(clipped: _Clipped, step: Step, graph: Graph, evidence: str) -> Finding:
    # Quantizers rename the tensor that they take, and put the old name on what they give.
    tensor = clipped.tensor.removesuffix("/float").removesuffix("/16").removesuffix("_QuantizeLinear_Input")
    return Finding(
        f"`{tensor}` reaches {clipped.peak:.4g}, but its encoding ends at {clipped.low:.4g} and {clipped.high:.4g}: "
        f"{clipped.loss:.0%} of a token's values is cut off.",
        origin="quantization",
        cause="clipping",
        confirmed=True,
        step=step.index,
        graph=graph.kind,
        shard=graph.shard,
        layers=(graph.layers[0], graph.layers[-1]) if graph.layers else None,
        tensor=tensor,
        fix=_FIX,
        evidence=(evidence,),
        values={"peak": clipped.peak, "low": clipped.low, "high": clipped.high, "loss": clipped.loss},
    )
