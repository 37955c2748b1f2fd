"""Looking into a graph, whatever its file format."""

from context_bins.contract.graphs import Graph
from context_bins.findings import QnnRunnerError
from qnn_runner.programs.gguf_weights import gguf_weights
from qnn_runner.programs.onnx_program import OnnxProgram
from qnn_runner.programs.protocol import Node, Program, Quantizer, Weight

__all__ = ["Node", "Program", "Quantizer", "Weight", "program_of", "weights_of"]


def program_of(graph: Graph) -> Program:
    """Of a graph that has a source. A binary alone has a signature and runs, and shows nothing more."""
    if graph.source is None:
        raise QnnRunnerError(f"There is no ONNX source for {graph.label}. Give the bundle it was compiled from.")
    return OnnxProgram(graph, graph.source)


def weights_of(graph: Graph) -> list[Weight]:
    """Of a graph that shows them."""
    return list(gguf_weights(graph.weights_file.path)) if graph.weights_file else program_of(graph).weights()
