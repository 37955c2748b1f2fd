"""A backend that passes everything on to another. Subclasses change what they need to."""

from collections.abc import Sequence

from context_bins.contract.graphs import Graph
from context_bins.contract.tensors import Array, TensorSpec
from qnn_runner.backends.fit import Fit
from qnn_runner.backends.protocol import Backend, Call, Slice


class BackendWrapper(Backend):
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.name, self.precision, self.emulated = backend.name, backend.precision, backend.emulated
        self.runs_binaries = backend.runs_binaries

    def claim(self, user: object) -> bool:
        return self._backend.claim(user)

    def prepare(self, graphs: Sequence[Graph]) -> Fit:
        return self._backend.prepare(graphs)

    def allocate(self, buffer: str, spec: TensorSpec) -> None:
        self._backend.allocate(buffer, spec)

    def write(self, target: Slice, data: Array) -> None:
        self._backend.write(target, data)

    def copy(self, source: Slice, target: Slice) -> None:
        self._backend.copy(source, target)

    def read(self, source: Slice) -> Array:
        return self._backend.read(source)

    def run(self, calls: Sequence[Call]) -> None:
        self._backend.run(calls)

    def unload(self) -> None:
        self._backend.unload()

    def close(self) -> None:
        self._backend.close()
