"""ONNX Runtime on the CPU."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from context_bins.compiling.qnn import DATA_FOLDER
from context_bins.contract.graphs import Graph, Source
from context_bins.contract.tensors import TensorSpec
from context_bins.findings import QnnRunnerError
from context_bins.graph_files.onnx_files import follow_links, load_to_read
from context_bins.system.limits import memory_budget
from context_bins.system.progress import log
from qnn_runner.backends.fit import Fit, fit_here
from qnn_runner.backends.host import HostBackend
from qnn_runner.backends.protocol import Call

_BUSY_CALLS = 40


def cpu_session(source: Source, threads: int = 0, as_written: bool = False) -> Any:
    """`as_written` keeps every node as it is and the weights mapped: slower to run, quicker to load."""
    return session_of(load_to_read(source), source, threads, as_written, packs=False)


def session_of(model: onnx.ModelProto, source: Source, threads: int, as_written: bool, packs: bool) -> Any:
    """With `packs`, the weights are copied into the order that the kernels like. That pays in a long run."""
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    options.add_session_config_entry(DATA_FOLDER, str(follow_links(model, source.path)))
    # Each graph has a thread pool, and an idle one that spins starves the one at work.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Fusing Q/DQ into integer kernels would add errors that the graph does not ask for.
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    # With the scale folded in, a product of one row misses the matrix-vector kernel.
    options.add_session_config_entry("optimization.disable_specified_optimizers", "MatMulScaleFusion")
    if as_written:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    if as_written or not packs:
        options.add_session_config_entry("session.disable_prepacking", "1")
        # Such a session serves a check, and PyTorch works beside it.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    packed = model.SerializeToString()
    try:
        return ort.InferenceSession(packed, options, providers=["CPUExecutionProvider"], enable_fallback=False)
    except Exception as error:  # ONNX Runtime's exceptions share no base class.
        raise QnnRunnerError(f"ONNX Runtime cannot load {source.path}: {error} Export it again.") from error


class OrtBackend(HostBackend):
    """Runs the ONNX graphs in place on the buffers. `threads` 0 means one for each core."""

    name = "ort"
    precision = "float32"
    runs_binaries = False
    _packs_weights = False

    def __init__(self, threads: int = 0) -> None:
        super().__init__()
        self._threads = threads
        self._sessions: dict[Graph, Any] = {}
        self._bindings: dict[Graph, tuple[Mapping[str, str], Any]] = {}
        self._fit: Fit | None = None
        self._calls: Counter[Graph] = Counter()

    def prepare(self, graphs: Sequence[Graph]) -> Fit:
        self._fit = fit_here(graphs, _packed_bytes, _stored_bytes)
        return self._fit

    def preload(self, graphs: Sequence[Graph]) -> None:
        if graphs and self.prepare(graphs) is Fit.TOGETHER:
            for graph in (graph for graph in graphs if graph.context == graphs[0].context):
                self._session(graph)

    def allocate(self, buffer: str, spec: TensorSpec) -> None:
        if buffer in self._buffers:
            self._bindings.clear()
        super().allocate(buffer, spec)

    def run(self, calls: Sequence[Call]) -> None:
        for call in calls:
            self._calls[call.graph] += 1
            if self._calls[call.graph] == _BUSY_CALLS and not self._packs_weights and self._is_busy(call.graph):
                self._sessions.pop(call.graph, None)
                self._bindings.pop(call.graph, None)
            session = self._session(call.graph)
            try:
                session.run_with_iobinding(self._binding(session, call))
            except Exception as error:
                message = f"ONNX Runtime failed in {call.graph.label}: {error} Check --chunk and --context."
                raise QnnRunnerError(message) from error

    def unload(self) -> None:
        self._bindings.clear()
        self._sessions.clear()
        self._calls.clear()

    def _is_busy(self, graph: Graph) -> bool:
        """A float graph that keeps being called is loaded again with its weights packed. A short check never is."""
        is_float = graph.source is not None and not graph.source.weight_bits
        return is_float and self._fit is Fit.TOGETHER and self._calls[graph] >= _BUSY_CALLS

    def _session(self, graph: Graph) -> Any:
        if graph not in self._sessions:
            if graph.source is None:
                raise QnnRunnerError(f"There is only a context binary for {graph.label}. Use --backend htp.")
            if self._fit:  # a call that a check makes again is shown as a part of that check
                log.debug("Loading %s", graph.label)
            has_room = self._fit is Fit.TOGETHER if self._fit else _packed_bytes(graph) < memory_budget() / 16
            # MatMulNBits rounds its input to 8 bits, as in an app, only once its weights are packed.
            packs = self._packs_weights or self._is_busy(graph) or "MatMulNBits" in graph.source.operators
            self._sessions[graph] = self._loaded(graph, graph.source, not has_room, packs)
        return self._sessions[graph]

    def _loaded(self, graph: Graph, source: Source, as_written: bool, packs: bool) -> Any:
        return session_of(load_to_read(source), source, self._threads, as_written, packs)

    def _binding(self, session: Any, call: Call) -> Any:
        buffers, binding = self._bindings.get(call.graph, (None, None))
        if buffers is not call.buffers:
            binding = session.io_binding()
            for specs, bind in ((call.graph.inputs, binding.bind_input), (call.graph.outputs, binding.bind_output)):
                for spec in specs:
                    array = self._buffers[call.buffers[spec.name]]
                    bind(spec.name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)
            self._bindings[call.graph] = call.buffers, binding
        return binding


class UnoptimizedOrtBackend(OrtBackend):
    """For up to `FEW_CALLS` of a graph, which take less time than optimizing it."""

    FEW_CALLS = 3

    def _loaded(self, graph: Graph, source: Source, as_written: bool, packs: bool) -> Any:
        return cpu_session(source, as_written=True)


def _packed_bytes(graph: Graph) -> int:
    """A session that packs or dequantizes its weights has a float32 copy of its own."""
    return 4 * graph.source.weights if graph.source else 0


def _stored_bytes(graph: Graph) -> int:
    return _packed_bytes(graph) // 4 if graph.source and graph.source.weight_bits else _packed_bytes(graph)
