"""Graph calls through the SDK's qnn-net-run. It needs no build, but loads the binary again for each invocation."""

import shlex
import tempfile
import uuid
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from android_push.failures import explain_failure, recent_logcat
from android_push.phone import HOME, RUNTIME, Phone, with_runtime
from android_push.sdk import NET_RUN
from context_bins.bundles.socs import Soc
from context_bins.compiling import qnn
from context_bins.contract.graphs import Binary, Graph
from context_bins.contract.tensors import Array, TensorSpec, plain_name
from context_bins.findings import QnnRunnerError
from qnn_runner.backends.host import HostBackend
from qnn_runner.backends.protocol import Call, independent_batches


class NetRunBackend(HostBackend):
    name = "adb"
    precision = "float16"

    def __init__(self, phone: Phone, soc: Soc) -> None:
        super().__init__()
        self._phone, self._soc = phone, soc
        self._installed: dict[Graph, tuple[Graph, Binary, str]] = {}

    def run(self, calls: Sequence[Call]) -> None:
        for batch in independent_batches(calls):
            if (graph := batch[0].graph) not in self._installed:
                self._installed[graph] = self._phone.install(graph, self._soc)
            with tempfile.TemporaryDirectory() as scratch:
                self._invoke(batch, *self._installed[graph], Path(scratch))

    def unload(self) -> None:
        self._installed.clear()

    def _invoke(self, calls: Sequence[Call], graph: Graph, binary: Binary, folder: str, scratch: Path) -> None:
        adb, remote = self._phone.adb, f"{HOME}/call-{uuid.uuid4().hex}"
        self._write_inputs(calls, graph, binary, scratch / "in")
        adb.transfer("push", scratch / "in", remote)
        command = _command(binary, f"{folder}/{binary.path.name}")
        status, output = adb.script(f"cd {shlex.quote(remote)} && {{ {with_runtime(command)}; }}", slow=True)
        if not status:
            adb.transfer("pull", f"{remote}/out", scratch / "out")
        adb.shell(["rm", "-rf", remote])
        if status:
            raise QnnRunnerError(f"{NET_RUN} failed on {binary.path}: {explain_failure(output + recent_logcat(adb))}")
        for line, call in enumerate(calls):
            for spec, inside in zip(graph.outputs, binary.as_named_inside(graph.outputs), strict=True):
                self._buffers[call.buffers[spec.name]][...] = _result(scratch / "out", binary, line, inside)

    def _write_inputs(self, calls: Sequence[Call], graph: Graph, binary: Binary, folder: Path) -> None:
        """A line of the list for each call. Its paths cannot hold spaces, so files are numbered."""
        folder.mkdir()
        lines, inside = [], binary.as_named_inside(graph.inputs)
        for line, call in enumerate(calls):
            for index, spec in enumerate(graph.inputs):
                self._buffers[call.buffers[spec.name]].tofile(folder / f"{line}_{index}.raw")
            lines.append(" ".join(f"{spec.name}:={line}_{index}.raw" for index, spec in enumerate(inside)))
        (folder / "list.txt").write_text("\n".join(lines) + "\n", newline="\n")


def _command(binary: Binary, path: str) -> list[str]:
    qnn.require_name(binary)
    lists = ",".join("list.txt" if index == binary.graph_index else "__" for index in range(binary.graph_count))
    files = ["--retrieve_context", path, "--input_list", lists, "--output_dir", "out"]
    # Without the first of these, every input is read as float32, and int32 ids silently become zeros.
    return [
        f"{RUNTIME}/{NET_RUN}",
        "--backend",
        f"{RUNTIME}/libQnnHtp.so",
        *files,
        "--use_native_input_files",
        "--use_native_output_files",
    ]


def _result(folder: Path, binary: Binary, line: int, spec: TensorSpec) -> Array:
    places = [folder / f"Result_{line}", folder / binary.graph_name / f"Result_{line}"]  # one graph, or several
    stems = dict.fromkeys((spec.name.lstrip("/").replace("..", "_"), plain_name(spec.name)))
    paths = (place / f"{stem}{suffix}" for place in places for stem in stems for suffix in ("_native.raw", ".raw"))
    path = next((path for path in paths if path.exists()), None)
    if path is None or path.stat().st_size != spec.nbytes:
        raise QnnRunnerError(
            f"{NET_RUN} wrote no {spec.nbytes} bytes for `{spec.name}` of the graph {binary.graph_name}. Put "
            "qnn-context-binary-utility's JSON beside the binary."
        )
    return np.fromfile(path, spec.dtype).reshape(spec.shape)
