"""Outputs that are wrong whatever the model is. These need no reference, and no inputs."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from context_bins.contract.tensors import Array, TensorSpec
from context_bins.findings import Finding
from parity.history.shard_view import ShardView
from parity.history.timeline import Timeline
from qnn_runner.trace import Trace, TracedCall

_NAN_FIX = "Dump that step's inputs too, with the cache, to see whether it comes in or is made there."
_EMPTY_FIX = "Check that the graph ran without an error, and that its outputs are read from the buffers bound to it."


def first_dead_output(trace: Trace, timeline: Timeline, views: Sequence[ShardView] = ()) -> Finding | None:
    """The earliest that holds NaN or infinity in a real row, or nothing but one value.

    Keys and values that `views` show to be finite are not read again.
    """
    sound = [view for view in views if np.isfinite(view.cache).all()]
    seen = {(step.index, view.graph.shard) for view in sound for step, _ in view.calls()}
    rows = {step.index: step.rows for conversation in timeline.conversations for step in conversation.steps}
    for call in sorted(trace, key=lambda call: (call.step, call.graph.shard)):
        if found := _not_finite(call, rows, (call.step, call.graph.shard) not in seen) or _constant(call):
            return found
    return None


def _not_finite(call: TracedCall, rows: Mapping[int, range], with_the_cache: bool) -> Finding | None:
    for spec, values in _float_outputs(call, with_the_cache):
        is_bad = np.asarray(~np.isfinite(values).all(axis=1))
        if len(values) > 1 and call.step in rows:
            is_bad = is_bad[rows[call.step]]
        if is_bad.any():
            return _finding(call, spec, "holds NaN or infinity", _NAN_FIX)
    return None


def _float_outputs(call: TracedCall, with_the_cache: bool) -> Iterator[tuple[TensorSpec, Array]]:
    """In execution order, each as [rows, channels]."""
    graph = call.graph
    for port in graph.cache if with_the_cache else ():
        if port.new.name in call.outputs and not port.new.encoding:
            yield port.new, port.to_rows(call.outputs[port.new.name]).swapaxes(0, 1).reshape(graph.width, -1)
    if graph.exit.name in call.outputs and not graph.exit.encoding:
        yield graph.exit, call.outputs[graph.exit.name].reshape(graph.exit_rows, -1)


def _constant(call: TracedCall) -> Finding | None:
    """A pad token's embedding may be zero, and its first keys and values with it; a pruned layer's values too.
    So this goes by the exit of a shard with layers or a head, or else by all the keys after the first layer's."""
    graph = call.graph
    if graph.exit.name in call.outputs and (graph.cache or graph.predicts):
        telling = [graph.exit]
    else:
        later_keys = [port.new for port in graph.cache if port.kind == "key" and port.layer > 0]
        telling = [spec for spec in later_keys if spec.name in call.outputs]
    if not telling or any(np.ptp(call.outputs[spec.name]) for spec in telling):
        return None
    value = call.outputs[telling[0].name].flat[0]
    return _finding(call, telling[0], f"holds nothing but {value:g}", _EMPTY_FIX)


def _finding(call: TracedCall, spec: TensorSpec, problem: str, fix: str) -> Finding:
    graph = call.graph
    return Finding(
        f"In step {call.step}, the output `{spec.name}` of shard {graph.shard} {problem}.",
        step=call.step,
        graph=graph.kind,
        shard=graph.shard,
        tensor=spec.name,
        fix=fix,
        evidence=("No model gives that, so it takes no reference to tell.",),
    )
