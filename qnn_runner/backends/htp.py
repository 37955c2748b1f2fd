"""HTP on this machine: Qualcomm's emulator on x86 Linux, the NPU itself on Snapdragon."""

from collections.abc import Sequence

from context_bins.bundles.socs import DEFAULT_SOC, require_soc
from context_bins.compiling import qnn
from context_bins.compiling.binaries import compiled_graph
from context_bins.contract.graphs import Binary, Graph
from context_bins.system.child import DEFAULT_TIMEOUT, Child, python_module
from qnn_runner.backends.fit import Fit, fit_here
from qnn_runner.backends.remote import RemoteBackend


class HtpBackend(RemoteBackend):
    """Runs context binaries in a child process. ONNX graphs are compiled first, into a cache.

    They are compiled for `soc`: by default this machine's own NPU, or sm8650 on the emulator.
    """

    name = "htp"

    def __init__(self, soc: str | None = None, timeout: float = DEFAULT_TIMEOUT) -> None:
        qnn.require_qnn()
        super().__init__()
        self.emulated = qnn.is_emulated()
        self._soc_model = require_soc(soc or DEFAULT_SOC).model if soc or self.emulated else 0
        self._timeout = timeout

    def prepare(self, graphs: Sequence[Graph]) -> Fit:
        return fit_here(graphs, _binary_bytes, _binary_bytes)

    def _start(self) -> Child:
        return Child(python_module("qnn_runner.backends.htp_worker"), "QNN", self._timeout)

    def _install(self, graph: Graph) -> tuple[Graph, Binary, str]:
        graph, binary = compiled_graph(graph, self._soc_model, self._timeout)
        qnn.require_runnable(binary)
        return graph, binary, str(binary.path.parent.resolve())

    def _explain(self, problem: str, log: str) -> str:
        return f"{qnn.first_complaint(log) or problem[-300:]} Check that the file is a whole context binary."


def _binary_bytes(graph: Graph) -> int:
    if graph.binary:
        return graph.binary.path.stat().st_size // graph.binary.graph_count
    return 2 * graph.source.weights if graph.source else 0
