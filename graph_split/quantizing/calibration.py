"""The range of every activation, from real prefill and decode steps with a filled cache."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from context_bins.bundles.bundle import Bundle
from context_bins.contract.graphs import Graph, Source
from context_bins.contract.tensors import Array
from context_bins.findings import QnnRunnerError
from context_bins.graph_files.onnx_files import keep_only, load_model
from context_bins.graph_files.qdq import MOVES
from context_bins.system.cache import entry_path, writing
from context_bins.system.files import sha256
from context_bins.system.progress import log, track
from graph_split.quantizing.texts import Windows
from qnn_runner.backends.host import HostBackend
from qnn_runner.backends.ort import cpu_session
from qnn_runner.backends.protocol import Backend, Call
from qnn_runner.scheduler import Scheduler

_DECODED = 2  # tokens at the end of each window

Ranges = dict[str, tuple[float, float]]


def calibrate(bundle: Bundle, windows: Windows) -> Ranges:
    """Ranges by tensor name. Both graphs of a shard use the same names, and so do both sides of a cut.

    They depend on no choice of bits, and so are kept for a retry.
    """
    sources = [graph.source for graph in bundle.graphs if graph.source]
    hashes = [sha256(path) for path in sorted({path for each in sources for path in (each.path, *each.weight_files)})]
    hashes += [hashlib.sha256(bundle.images.rows.tobytes()).hexdigest()] if bundle.images else []
    hashes += [sha256(table.path) for table in bundle.tables]
    entry = entry_path("calibration", hashlib.sha256(repr((hashes, bundle.settings, windows)).encode()).hexdigest())
    with suppress(FileNotFoundError, ValueError):
        ranges = {name: (low, high) for name, (low, high) in json.loads(entry.read_bytes()).items()}
        log.info("The ranges are those of an earlier export of this model on this text.")
        return ranges
    with _Watching() as backend:
        through_the_shards(bundle, backend, windows, _DECODED, "Calibrating shards")
    with writing(entry) as scratch:
        scratch.write_text(json.dumps(backend.ranges), encoding="utf-8")
    return backend.ranges


def through_the_shards(bundle: Bundle, backend: Backend, windows: Windows, decoded: int, label: str) -> list[Array]:
    """Each step's logits. One shard is loaded at a time."""
    scheduler, entries = Scheduler(bundle, backend), dict[int, list[Array]]()  # by window, each step's
    for shard in track(range(1, bundle.shards + 1), label):
        for index, window in enumerate(windows):
            scheduler.rewind()
            prompt = max(len(window) - decoded, 1)
            steps = scheduler.plan(window[:prompt], window[prompt:])
            given = entries.get(index) or [np.array(window[step.start : step.tokens.stop]) for step in steps]
            entries[index] = scheduler.replay_shard(shard, steps, given)
        backend.unload()
    return [logits for results in entries.values() for logits in results]


class _Watching(HostBackend):
    """Runs float graphs, and notes the extremes of all that they compute."""

    name, precision, runs_binaries = "ort", "float32", False

    def __init__(self) -> None:
        super().__init__()
        self.ranges: Ranges = {}
        self._sessions: dict[Graph, Any] = {}

    def run(self, calls: Sequence[Call]) -> None:
        for call in calls:
            graph = call.graph
            if graph.source and graph not in self._sessions:
                self._sessions[graph] = _with_inner_results(graph, graph.source)
            session = self._sessions[graph]
            values = {spec.name: self._buffers[call.buffers[spec.name]] for spec in graph.inputs}
            values |= zip([each.name for each in session.get_outputs()], session.run(None, values), strict=True)
            for spec in graph.outputs:
                np.copyto(self._buffers[call.buffers[spec.name]], values[spec.name])
            for name in (name for name, tensor in values.items() if tensor.dtype.kind == "f"):
                self._widen(name, float(values[name].min()), float(values[name].max()))

    def _widen(self, name: str, low: float, high: float) -> None:
        if not np.isfinite([low, high]).all():
            raise QnnRunnerError(f"`{name}` is NaN or infinite in float, so it has no range. Check the checkpoint.")
        old_low, old_high = self.ranges.get(name, (0.0, 0.0))
        self.ranges[name] = min(old_low, low), max(old_high, high)

    def unload(self) -> None:
        self._sessions.clear()


def _with_inner_results(graph: Graph, source: Source) -> Any:
    computed = [name for node in load_model(source).graph.node if node.op_type not in MOVES for name in node.output]
    names = list(dict.fromkeys([*computed, *(spec.name for spec in graph.outputs)]))
    return cpu_session(source.edited(partial(keep_only, graph.inputs, names)), as_written=True)
