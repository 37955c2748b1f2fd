"""What produced a trace, at what precision, and what else can run its calls."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from context_bins.bundles.bundle import Bundle
from context_bins.contract.graphs import Graph
from context_bins.findings import QnnRunnerError
from context_bins.graph_files.onnx_files import edited
from context_bins.graph_files.qdq import with_float_activations
from parity.reference.noise import Precision
from qnn_runner.backends.ort import OrtBackend
from qnn_runner.backends.protocol import Backend, run_alone
from qnn_runner.trace import Trace


@dataclass(frozen=True)
class Ladder:
    name: str  # a backend's, or "dump"
    precision: Precision
    graphs: list[Graph]
    backend: Backend | None = None

    @cached_property
    def simulates(self) -> bool:
        """Whether the graphs are quantized inside and can be run on the host."""
        return all(graph.source for graph in self.graphs) and any(
            g.source and g.source.weight_bits for g in self.graphs
        )

    def on_host(self, graph: Graph) -> Graph:
        """The graph as it is compared with PyTorch: a quantized one with its activations in float."""
        return self._twins.get(graph, graph)

    @cached_property
    def _twins(self) -> dict[Graph, Graph]:
        return {graph: edited(graph, with_float_activations) for graph in self.graphs if self.simulates}


def ladder_for_run(bundle: Bundle, backend: Backend) -> Ladder:
    return Ladder(backend.name, Precision(backend.precision, bundle.weight_bits), bundle.graphs, backend)


def ladder_for_dump(bundle: Bundle, trace: Trace) -> Ladder:
    floats = "float32" if ran_in_float32(trace) or _ran_on_host(trace) else "float16"
    return Ladder("dump", Precision(floats, bundle.weight_bits), bundle.graphs)


def _ran_on_host(trace: Trace) -> bool:
    """Integer and fp16 edges hide the arithmetic, but ONNX Runtime here may give the very same codes."""
    for call in trace:
        graph = call.graph
        if graph.source and graph.cache and len(call.inputs) == len(graph.inputs) and graph.exit.name in call.outputs:
            if graph.exit.dtype == "float32":
                return False
            with OrtBackend() as backend, suppress(QnnRunnerError):
                return bool(
                    np.mean(run_alone(backend, graph, call.inputs)[graph.exit.name] == call.outputs[graph.exit.name])
                    > 0.98
                )
            return False
    return False


def ran_in_float32(trace: Trace) -> bool:
    """No dump says what ran it, but float32 outputs of fp16 arithmetic have 13 empty low bits."""
    for call in trace:
        for spec in call.graph.outputs:
            if call.graph.cache and spec.dtype == "float32" and spec.name in call.outputs:
                values = call.outputs[spec.name]
                if (telling := np.isfinite(values) & (values != 0)).any():
                    return bool(np.mean(values[telling].view(np.uint32) & 0x1FFF != 0) > 0.5)
    return False
