"""Looking into a graph, whatever its file format."""

from context_bins.contract.graphs import Graph
from context_bins.findings import QnnRunnerError
from qnn_runner.programs.onnx_program import OnnxProgram
from qnn_runner.programs.protocol import Node, Program, Quantizer, Weight

__all__ = ["Node", "Program", "Quantizer", "Weight", "program_of"]


def program_of(graph: Graph) -> Program:
    """Of a graph that has a source. A binary alone has a signature and runs, and shows nothing more."""
    if graph.source is None:
        raise QnnRunnerError(f"There is no ONNX source for {graph.label}. Give the bundle it was compiled from.")
    return OnnxProgram(graph, graph.source)
