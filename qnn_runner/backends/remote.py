"""A backend whose buffers and graphs live in a worker process, here or on a phone."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence

import numpy as np
from onnx import helper

from context_bins.compiling import qnn
from context_bins.contract.graphs import Binary, Graph
from context_bins.contract.tensors import Array, TensorSpec
from context_bins.findings import QnnRunnerError
from context_bins.system.child import Child
from context_bins.system.progress import log
from qnn_runner.backends import wire
from qnn_runner.backends.protocol import Backend, Call, Slice
from qnn_runner.backends.wire import Op


class RemoteBackend(Backend):
    precision = "float16"

    def __init__(self) -> None:
        self._child: Child | None = None
        self._version = wire.VERSION  # of the worker
        self._buffers: dict[str, tuple[int, TensorSpec]] = {}
        self._loaded: dict[Graph, tuple[int, Graph]] = {}
        self._requests: dict[Graph, tuple[Mapping[str, str], bytes]] = {}
        self._queue: list[bytes] = []  # requests that need no answer wait for one that does
        self.worker_seconds = 0.0  # time inside graphs, by the worker's own clock

    @abstractmethod
    def _start(self) -> Child: ...

    @abstractmethod
    def _install(self, graph: Graph) -> tuple[Graph, Binary, str]:
        """The graph as compiled, its binary, and the folder in which the worker will find that."""

    @abstractmethod
    def _explain(self, problem: str, log: str) -> str: ...

    def allocate(self, buffer: str, spec: TensorSpec) -> None:
        number = self._buffers[buffer][0] if buffer in self._buffers else len(self._buffers)
        self._buffers[buffer] = number, spec
        self._send(Op.ALLOCATE, wire.pack(number, spec.nbytes, spec.encode(np.zeros(1)).tobytes()))

    def write(self, target: Slice, data: Array) -> None:
        self._send(Op.WRITE, self._region(target) + wire.pack(data.tobytes()))

    def copy(self, source: Slice, target: Slice) -> None:
        self._send(Op.COPY, self._region(source) + self._region(target))

    def read(self, source: Slice) -> Array:
        data = self._ask(Op.READ, self._region(source), "reading a result")
        spec = self._buffers[source.buffer][1]
        shape = (*spec.shape[: source.axis], -1, *spec.shape[source.axis + 1 :])
        return np.frombuffer(data, spec.dtype).reshape(shape).copy()

    def run(self, calls: Sequence[Call]) -> None:
        for call in calls:
            reply = self._ask(Op.RUN, self._run_request(call), f"running {call.graph.label}")
            self.worker_seconds += wire.Fields(reply).number() / 1e6

    def unload(self) -> None:
        # ONNX Runtime holds on to the unused graphs of a shared context, and would refuse their file a second time.
        if any(graph.binary and _shares_a_context(graph.binary) for _, graph in self._loaded.values()):
            return
        self._loaded.clear()
        self._requests.clear()
        self._send(Op.UNLOAD, b"")
        if self._child:  # any question takes the queue with it, so that the memory is free now
            self._ask(Op.HELLO, wire.pack(wire.VERSION), "unloading")

    def close(self) -> None:
        if self._child:
            self._child.close()
        RemoteBackend.__init__(self)

    def _run_request(self, call: Call) -> bytes:
        buffers, request = self._requests.get(call.graph, (None, b""))
        if buffers is not call.buffers:
            number, graph = self._load(call.graph)
            request = wire.pack(number, len(graph.inputs), len(graph.outputs))
            specs = (*graph.inputs, *graph.outputs)
            for spec, inside in zip(specs, graph.binary.as_named_inside(specs) if graph.binary else specs, strict=True):
                dtype = helper.np_dtype_to_tensor_dtype(np.dtype(spec.dtype))
                buffer = self._buffers[call.buffers[spec.name]][0]
                request += wire.pack(inside.name.encode(), buffer, dtype, len(spec.shape), *spec.shape)
            self._requests[call.graph] = call.buffers, request
        return request

    def _load(self, graph: Graph) -> tuple[int, Graph]:
        if graph not in self._loaded:
            compiled, binary, folder = self._install(graph)
            log.debug("Loading %s", graph.label)
            model = qnn.wrapper(compiled, binary).SerializeToString()
            is_shared = _shares_a_context(binary)
            self._require_version(wire.VERSION if is_shared else wire.OLDEST_VERSION)
            request = wire.pack(len(self._loaded), model, f"{folder}/wrapper.onnx".encode(), is_shared)
            self._ask(Op.LOAD, request, f"loading {binary.given_path}")
            self._loaded[graph] = len(self._loaded), compiled
        return self._loaded[graph]

    def _region(self, part: Slice) -> bytes:
        number, spec = self._buffers[part.buffer]
        item = math.prod(spec.shape[part.axis + 1 :]) * np.dtype(spec.dtype).itemsize
        start, stop, _ = slice(part.start, part.stop).indices(spec.shape[part.axis])
        rows = math.prod(spec.shape[: part.axis])
        return wire.pack(number, start * item, rows, (stop - start) * item, spec.shape[part.axis] * item)

    def _send(self, op: Op, payload: bytes) -> None:
        self._queue += [wire.HEADER.pack(op, len(payload)), payload]

    def _ask(self, op: Op, payload: bytes, task: str) -> bytes:
        child = self._child or self._greeted()
        self._send(op, payload)
        requests, self._queue = b"".join(self._queue), []
        return self._exchange(child, requests, task)

    def _greeted(self) -> Child:
        self._child = self._start()
        hello = wire.HEADER.pack(Op.HELLO, 8) + wire.pack(wire.VERSION)
        self._version = wire.Fields(self._exchange(self._child, hello, "starting")).number()
        self._require_version(wire.OLDEST_VERSION)
        return self._child

    def _require_version(self, oldest: int) -> None:
        if self._child is None:
            self._greeted()
        if not oldest <= self._version <= wire.VERSION:
            raise QnnRunnerError(f"The worker speaks protocol {self._version}, not {wire.VERSION}. Build it again.")

    def _exchange(self, child: Child, requests: bytes, task: str) -> bytes:
        with child.exchange(task):
            child.send(requests)
            status, size = wire.HEADER.unpack(child.receive(wire.HEADER.size))
            if status not in (wire.OK, wire.FAILED):
                raise QnnRunnerError(f"The worker's answer while {task} is not in the protocol. Build it again.")
            reply = child.receive(size)
        if status == wire.FAILED:
            raise QnnRunnerError(
                f"QNN failed while {task}: {self._explain(reply.decode(errors='replace'), child.log())}"
            )
        return reply


def _shares_a_context(binary: Binary) -> bool:
    """ONNX Runtime keeps a file's other graphs for later under their names, and a program's shards have equal ones."""
    return binary.graph_count > 1 and binary.program is None
