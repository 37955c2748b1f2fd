"""Running the calls of a trace again on a backend that takes them all at once."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from context_bins.contract.tensors import Array
from qnn_runner.backends.protocol import Backend, Call, Slice
from qnn_runner.trace import Trace, TracedCall


def submit(backend: Backend, traces: Mapping[str, Trace]) -> dict[str, list[Call]]:
    """Each call gets buffers of its own, so none waits for another. Traces and their calls go by the run's name."""
    calls = {run: [_bound(backend, run, traced) for traced in trace] for run, trace in traces.items()}
    every = [call for of_a_run in calls.values() for call in of_a_run]
    backend.run(sorted(every, key=lambda call: (call.graph.shard, call.graph.width, call.graph.context)))
    return calls


def _bound(backend: Backend, run: str, traced: TracedCall) -> Call:
    graph = traced.graph
    specs = (*graph.inputs, *graph.outputs)
    buffers = {spec.name: f"{run} {traced.step} {graph.shard} {spec.name}" for spec in specs}
    for spec in specs:
        backend.allocate(buffers[spec.name], spec)
    for name, values in traced.inputs.items():
        backend.write(Slice(buffers[name]), values)
    return Call(graph, buffers, traced.step)


def collect(backend: Backend, calls: Sequence[Call]) -> dict[int, dict[int, Mapping[str, Array]]]:
    """Their native outputs, by shard and step."""
    results: dict[int, dict[int, Mapping[str, Array]]] = defaultdict(dict)
    for call in calls:
        outputs = {spec.name: backend.read(Slice(call.buffers[spec.name])) for spec in call.graph.outputs}
        results[call.graph.shard][call.step] = outputs
    return results
