"""Our one folder on a phone, and getting files into it."""

import hashlib
import os
import shlex
from collections.abc import Iterable, Mapping
from functools import cached_property, partial
from pathlib import Path, PurePosixPath

from android_push.adb import Adb
from android_push.device import SCRATCH, Device, free_space, read_device
from android_push.sdk import find_sdk
from context_bins.bundles.bundle import Bundle
from context_bins.bundles.genie import find_genie_configs
from context_bins.bundles.socs import Soc, find_soc, require_soc
from context_bins.compiling.binaries import compiled_graph
from context_bins.compiling.qnn import require_file_to_send
from context_bins.contract.graphs import Binary, Graph
from context_bins.findings import QnnRunnerError
from context_bins.system.child import DEFAULT_TIMEOUT
from context_bins.system.files import require_file, sha256
from context_bins.system.progress import log

HOME = f"{SCRATCH}/qnn-runner"
RUNTIME = f"{HOME}/runtime"
WORKER = "qnn_worker"

Files = Mapping[str, Path]  # by path on the phone


class Phone:
    """`sdk` is the QAIRT SDK, and `worker` the folder that the worker's build wrote. Either may be missing.

    `soc` names its chip, where that cannot be read or is not known.
    """

    def __init__(
        self,
        serial: str | None = None,
        *,
        sdk: str | Path | None = None,
        worker: str | Path | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        soc: str | None = None,
    ) -> None:
        self.soc = soc
        self.sdk = find_sdk(sdk)
        self.worker = Path(folder) if (folder := worker or os.environ.get("QNN_RUNNER_WORKER")) else None
        if self.worker and not (self.worker / WORKER).is_file():
            raise QnnRunnerError(f"{self.worker} has no {WORKER}. Build it as `qnn-runner device worker --help` says.")
        self.adb = Adb(serial, timeout)

    @cached_property
    def device(self) -> Device:
        return read_device(self.adb)

    def target(self, bundle: Bundle, soc: str | None = None) -> Soc:
        """The chip to compile and choose libraries for: as told, as read, or else as the binaries have it."""
        if named := soc or self.soc or self.device.chip:
            return require_soc(named)
        if built_for := next((find_soc(graph.binary.soc_model) for graph in bundle.graphs if graph.binary), None):
            return built_for
        raise QnnRunnerError("Neither the phone nor the bundle says which chip it is. Name it with --soc.")

    def runtime_files(self, hexagon: int) -> dict[str, Path]:
        paths = [*self.sdk.runtime(hexagon), *self.sdk.extras()] if self.sdk else []
        paths += [path for path in self.worker.iterdir() if path.is_file()] if self.worker else []
        return {f"{RUNTIME}/{path.name}": path for path in paths}

    def push_bundle(self, bundle: Bundle) -> tuple[str, int]:
        """The bundle's folder on the phone, and how many bytes had to be sent."""
        if not (self.sdk or self.worker):
            log.info("Warning: there is no --sdk or QNN_SDK_ROOT, so the bundle is sent without QNN's libraries.")
        files = bundle_files(bundle) | self.runtime_files(self.target(bundle).hexagon)
        return folder_for(bundle.folder), self.push(files)

    def push(self, files: Files) -> int:
        """Send what the phone lacks. A file gets its name only when it is whole, and a stamp with its hash."""
        due = self.outdated(files)
        if due:  # what an interrupted push left would count against the free space
            self.adb.script(f"find {HOME} -name '.*.partial' -delete")
        needed, free = sum(path.stat().st_size for path in due.values()), free_space(self.adb) if due else None
        if free is not None and needed > free:
            raise QnnRunnerError(
                f"The phone has {free / 1e6:.0f} MB free and {needed / 1e6:.0f} MB are to be sent. Free some "
                f"space, or run `device clean`."
            )
        for remote, path in due.items():
            self._send(path, PurePosixPath(remote))
        return needed

    def outdated(self, files: Files) -> dict[str, Path]:
        due = {}
        for remote, path in files.items():
            stamp, quoted = shlex.quote(_stamp(PurePosixPath(remote))), shlex.quote(remote)
            there = self.adb.script(f"cat {stamp} && stat -c %s {quoted}")[1].split()
            if there != [sha256(require_file(path)), str(path.stat().st_size)]:
                due[remote] = path
        return due

    def install(self, graph: Graph, soc: Soc) -> tuple[Graph, Binary, str]:
        """The graph as compiled, its binary, and the folder on the phone that now holds that."""
        graph, binary = compiled_graph(graph, soc.model, self.adb.timeout)
        folder = folder_for(binary.path.parent)
        self.push({f"{folder}/{binary.path.name}": require_file_to_send(binary)})
        return graph, binary, folder

    def has(self, remote: str) -> bool:
        return self.adb.script(shlex.join(["test", "-e", remote]))[0] == 0

    def clean(self) -> None:
        self.adb.shell(["rm", "-rf", HOME])

    def _send(self, path: Path, remote: PurePosixPath) -> None:
        partial_name, stamp = str(remote.with_name(f".{remote.name}.partial")), _stamp(remote)
        log.debug("Sending %s", path.name)
        self.adb.shell(["mkdir", "-p", str(remote.parent)], ["rm", "-f", stamp])
        self.adb.transfer("push", path.resolve(), partial_name, partial(self._show_progress, path, partial_name))
        whole = ["test", str(path.stat().st_size), "=", self.adb.shell(["stat", "-c", "%s", partial_name]).strip()]
        stamped = ["sh", "-c", 'echo "$0" > "$1"', sha256(path), stamp]
        self.adb.shell(whole, ["chmod", "755", partial_name], ["mv", partial_name, str(remote)], stamped)

    def _show_progress(self, path: Path, remote: str) -> None:
        if (size := self.adb.script(shlex.join(["stat", "-c", "%s", remote]))[1].strip()).isdigit():
            log.debug("Sending %s: %d of %d MB", path.name, int(size) // 10**6, path.stat().st_size // 10**6)


def _stamp(remote: PurePosixPath) -> str:
    return str(remote.with_name(f".{remote.name}.sha256"))


def folder_for(local: Path) -> str:
    """Two folders of one name must not share a place."""
    return f"{HOME}/{local.resolve().name}-{hashlib.sha256(os.fsencode(local.resolve())).hexdigest()[:8]}"


def bundle_files(bundle: Bundle) -> dict[str, Path]:
    """The binaries, the JSON files beside them, and all that Genie's configs name."""
    if not (binaries := {graph.binary.path for graph in bundle.graphs if graph.binary}):
        raise QnnRunnerError(f"{bundle.folder} holds no context binaries. `compile` it for the phone's chip first.")
    beside = sorted({*binaries, *bundle.folder.glob("[!.]*.json")})
    named = [path for genie in find_genie_configs(bundle.folder).own for path in genie.files()]
    return {f"{folder_for(path.parent)}/{path.name}": path for path in beside} | files_below(bundle.folder, named)


def files_below(folder: Path, paths: Iterable[Path]) -> dict[str, Path]:
    """In the same places below the phone's copy of that folder."""
    return {f"{folder_for(folder)}/{path.relative_to(folder).as_posix()}": path for path in paths}


def with_runtime(command: list[str], libraries: str = RUNTIME) -> str:
    """Shell code that runs a command with our libraries. The DSP's search path is joined with `;`, not `:`."""
    dsp = ";".join((libraries, "/vendor/lib/rfsa/adsp", "/vendor/dsp/cdsp", "/system/lib/rfsa/adsp", "/dsp"))
    search = f"LD_LIBRARY_PATH={shlex.quote(libraries)} ADSP_LIBRARY_PATH={shlex.quote(dsp)}"
    return f"export {search}; exec {shlex.join(command)}"
