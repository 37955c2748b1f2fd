"""What produced a trace, at what precision, and what else can run its calls."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from context_bins.bundles.bundle import Bundle
from context_bins.contract.graphs import Graph
from context_bins.contract.tensors import Array
from context_bins.findings import QnnRunnerError
from parity import policy
from parity.reference.batch import Precision
from qnn_runner.backends.ort import OrtBackend
from qnn_runner.backends.protocol import Backend, run_alone
from qnn_runner.programs import program_of
from qnn_runner.trace import Trace, TracedCall

_BITS_THAT_FP16_LACKS = 0x1FFF


@dataclass(frozen=True)
class ExecutionTargets:
    """A call can run in PyTorch, on the host, on the emulator and on the backend. The first wrong one is the origin."""

    name: str  # a backend's, or "dump"
    precision: Precision
    graphs: list[Graph]
    backend: Backend | None = None

    @cached_property
    def simulates(self) -> bool:
        """Whether the graphs are quantized inside and can be run on the host."""
        sources = [graph.source for graph in self.graphs]
        return all(sources) and any(source and source.weight_bits for source in sources)

    @property
    def is_the_host(self) -> bool:
        """ONNX Runtime here made the trace, with nothing around it or changed in it."""
        return type(self.backend) is OrtBackend

    def on_host(self, graph: Graph) -> Graph:
        """The graph as it is compared with PyTorch: a quantized one with its activations in float."""
        return self._twins.get(graph, graph)

    @cached_property
    def _twins(self) -> dict[Graph, Graph]:
        return {graph: program_of(graph).with_float_activations() for graph in self.graphs if self.simulates}


def targets_for_run(bundle: Bundle, backend: Backend) -> ExecutionTargets:
    return ExecutionTargets(backend.name, Precision.of(bundle, backend.precision), bundle.graphs, backend)


def targets_for_dump(bundle: Bundle, trace: Trace) -> ExecutionTargets:
    floats = "float32" if ran_in_float32(trace) or _ran_on_host(trace) else "float16"
    return ExecutionTargets("dump", Precision.of(bundle, floats), bundle.graphs)


def hides_its_weights(bundle: Bundle) -> bool:
    """Binaries with quantized edges that do not say what is inside them."""
    graphs = bundle.graphs
    has_integer_edges = any(graph.exit.encoding for graph in graphs)
    return bundle.precision is None and has_integer_edges and not all(graph.source for graph in graphs)


def ran_in_float32(trace: Trace) -> bool:
    """No dump says what ran it, but float32 outputs of fp16 arithmetic have 13 empty low bits."""
    for values in _computed_floats(trace):
        telling = values[np.isfinite(values) & (values != 0)]
        if telling.size:
            return bool(np.mean(telling.view(np.uint32) & _BITS_THAT_FP16_LACKS != 0) > policy.FLOAT32_SHARE)
    return False


def _computed_floats(trace: Trace) -> Iterator[Array]:
    for call in (call for call in trace if call.graph.cache or call.graph.predicts):
        specs = [spec for spec in call.graph.outputs if spec.dtype == "float32"]
        yield from (call.outputs[spec.name] for spec in specs if spec.name in call.outputs)
        if call.last_logits is not None and call.graph.exit in specs:
            yield call.last_logits


def _ran_on_host(trace: Trace) -> bool:
    """Integer and fp16 edges hide the arithmetic, but ONNX Runtime here may give the very same codes."""
    call = next(filter(_can_run_again, trace), None)
    if call is None or call.graph.exit.dtype == "float32":
        return False
    name = call.graph.exit.name
    try:
        with OrtBackend() as backend:
            again = run_alone(backend, call.graph, call.inputs)[name]
    except QnnRunnerError:
        return False
    return bool(np.mean(again == call.outputs[name]) > policy.SAME_CODES)


def _can_run_again(call: TracedCall) -> bool:
    graph = call.graph
    is_whole = len(call.inputs) == len(graph.inputs) and graph.exit.name in call.outputs
    return bool(graph.source and graph.cache and is_whole)
