"""The child process in which QNN runs, serving the protocol of `wire` on its standard streams."""

import sys
import time
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper

from context_bins.compiling.qnn import htp_session
from context_bins.contract.tensors import Array
from context_bins.system.child import private_stdout
from qnn_runner.backends import wire
from qnn_runner.backends.wire import Fields, Op


class _Worker:
    """One method for each operation. Those that are answered return the answer."""

    def __init__(self) -> None:
        self._buffers: dict[int, Array] = {}
        self._sessions: dict[int, Any] = {}

    def hello(self, _: Fields) -> bytes:
        return wire.pack(wire.VERSION)

    def allocate(self, fields: Fields) -> None:
        number, size, element = fields.number(), fields.number(), fields.string()
        self._buffers[number] = np.tile(np.frombuffer(element, np.uint8), size // len(element))

    def write(self, fields: Fields) -> None:
        target = self._region(fields)
        target[...] = np.frombuffer(fields.string(), np.uint8).reshape(target.shape)

    def copy(self, fields: Fields) -> None:
        source, target = self._region(fields), self._region(fields)
        target[...] = source.reshape(target.shape)

    def read(self, fields: Fields) -> bytes:
        return self._region(fields).tobytes()

    def load(self, fields: Fields) -> bytes:
        number, model, path = fields.number(), fields.string(), fields.string().decode()
        entries = {"ep.context_file_path": path, "ep.share_ep_contexts": str(fields.number())}
        self._sessions[number] = _session(model, entries)
        return b""

    def run(self, fields: Fields) -> bytes:
        session, counts = self._sessions[fields.number()], (fields.number(), fields.number())
        inputs, outputs = (dict(self._tensor(fields) for _ in range(count)) for count in counts)
        started = time.perf_counter()
        for target, result in zip(outputs.values(), session.run(list(outputs), inputs), strict=True):
            target[...] = result
        return wire.pack(int((time.perf_counter() - started) * 1e6))

    def unload(self, _: Fields) -> None:
        self._sessions.clear()

    def _region(self, fields: Fields) -> Array:
        buffer, offset, rows, size, stride = (fields.number() for _ in range(5))
        return self._buffers[buffer].reshape(rows, stride)[:, offset : offset + size]

    def _tensor(self, fields: Fields) -> tuple[str, Array]:
        name, buffer = fields.string().decode(), self._buffers[fields.number()]
        dtype = helper.tensor_dtype_to_np_dtype(fields.number())
        return name, buffer.view(dtype).reshape([fields.number() for _ in range(fields.number())])


def _session(model: bytes, entries: dict[str, str]) -> Any:
    """Whatever is in no binary was left to the CPU on purpose."""
    operators = {node.op_type for node in onnx.load_from_string(model).graph.node}
    if "EPContext" not in operators:
        return onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    return htp_session(model, entries | {"session.disable_cpu_ep_fallback": str(int(len(operators) == 1))})


def main() -> None:
    requests, replies, worker = sys.stdin.buffer, private_stdout(), _Worker()
    while header := requests.read(wire.HEADER.size):
        op, size = wire.HEADER.unpack(header)
        try:
            status, reply = wire.OK, getattr(worker, Op(op).name.lower())(Fields(requests.read(size)))
        except Exception as error:  # ONNX Runtime's exceptions share no base class.
            if op not in (Op.LOAD, Op.RUN):
                raise
            status, reply = wire.FAILED, str(error).encode()
        if reply is not None:
            replies.write(wire.HEADER.pack(status, len(reply)) + reply)
            replies.flush()


if __name__ == "__main__":
    main()
