"""The adb backend: through the resident worker where there is one, and otherwise through qnn-net-run."""

from android_push.failures import explain_failure, recent_logcat
from android_push.net_run import NetRunBackend
from android_push.phone import RUNTIME, WORKER, Phone, with_runtime
from android_push.sdk import NET_RUN
from context_bins.bundles.bundle import Bundle
from context_bins.bundles.socs import Soc
from context_bins.contract.graphs import Binary, Graph
from context_bins.findings import QnnRunnerError
from context_bins.system.child import Child
from qnn_runner.backends.protocol import Backend
from qnn_runner.backends.remote import RemoteBackend


def open_adb_backend(phone: Phone, bundle: Bundle, soc: str | None = None) -> Backend:
    """Sends the runtime now, and each binary when it is first needed. ONNX graphs are compiled here first."""
    target = phone.target(bundle, soc)
    phone.push(phone.runtime_files(target.hexagon))
    if phone.worker:
        return WorkerBackend(phone, target)
    if not phone.has(f"{RUNTIME}/{NET_RUN}"):
        raise QnnRunnerError("There is nothing to run graphs with on the phone. Pass --sdk or set QNN_SDK_ROOT.")
    return NetRunBackend(phone, target)


class WorkerBackend(RemoteBackend):
    """Graphs stay loaded and the cache stays on the phone."""

    name = "adb"

    def __init__(self, phone: Phone, soc: Soc) -> None:
        super().__init__()
        self._phone, self._soc = phone, soc

    def _start(self) -> Child:
        adb = self._phone.adb
        command = adb.stream_command(with_runtime([f"{RUNTIME}/{WORKER}", RUNTIME]))
        return Child(
            command, "The worker on the phone", adb.timeout, "Check the cable and `adb devices`, and run again"
        )

    def _install(self, graph: Graph) -> tuple[Graph, Binary, str]:
        return self._phone.install(graph, self._soc)

    def _explain(self, problem: str, log: str) -> str:
        return explain_failure("\n".join((log, problem, recent_logcat(self._phone.adb))))
