"""What a backend is. It knows nothing of tokens, caches or layouts."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Self

from context_bins.contract.graphs import Graph
from context_bins.contract.tensors import Array, TensorSpec
from qnn_runner.backends.fit import Fit

InnerPrecision = Literal["float32", "float16"]


@dataclass(frozen=True, slots=True)
class Slice:
    """Part of a buffer along one axis; by default all of it."""

    buffer: str
    axis: int = 0
    start: int = 0
    stop: int | None = None

    @property
    def index(self) -> tuple[slice, ...]:
        return (slice(None),) * self.axis + (slice(self.start, self.stop),)


@dataclass(frozen=True, slots=True)
class Call:
    """One run of a graph, with the buffer for each of its tensors. `step` and `rows` only label it for traces."""

    graph: Graph
    buffers: Mapping[str, str]
    step: int = 0
    rows: range | None = None  # the rows that hold real tokens


class Backend(ABC):
    """Holds buffers in native dtypes and runs graphs on them. Operations take effect in the order given."""

    name: str
    precision: InnerPrecision  # of arithmetic on float tensors inside a graph
    emulated: bool = False
    runs_binaries: bool = True  # where a graph has one, and not its ONNX source
    _user: object = None

    def claim(self, user: object) -> bool:
        """Take the buffers over, and say whether somebody else has had them since this user's last claim."""
        changed, self._user = self._user is not user, user
        return changed

    def prepare(self, graphs: Sequence[Graph]) -> Fit:
        """Learn which graphs are coming and say how they fit, or refuse them if they cannot."""
        return Fit.TOGETHER

    def preload(self, graphs: Sequence[Graph]) -> None:  # noqa: B027  Doing nothing is a whole implementation.
        """Load some of these graphs ahead of their first call, if that is cheap."""

    @abstractmethod
    def allocate(self, buffer: str, spec: TensorSpec) -> None:
        """Make or replace a buffer, filled with the tensor's encoded zero."""

    @abstractmethod
    def write(self, target: Slice, data: Array) -> None: ...

    @abstractmethod
    def copy(self, source: Slice, target: Slice) -> None: ...

    @abstractmethod
    def read(self, source: Slice) -> Array:
        """An array that belongs to the caller."""

    @abstractmethod
    def run(self, calls: Sequence[Call]) -> None:
        """Run the calls in order, loading each graph when it is first needed."""

    @abstractmethod
    def unload(self) -> None:
        """Let go of loaded graphs. Buffers stay."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def independent_batches(calls: Sequence[Call]) -> list[list[Call]]:
    """Runs of calls to one graph in which none reads or writes what an earlier one writes."""
    batches: list[list[Call]] = []
    written: set[str] = set()
    for call in calls:
        if not batches or batches[-1][0].graph is not call.graph or not written.isdisjoint(call.buffers.values()):
            batches.append([])
            written = set()
        batches[-1].append(call)
        written.update(call.buffers[spec.name] for spec in call.graph.outputs)
    return batches


def run_alone(backend: Backend, graph: Graph, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """One call, from arrays to arrays."""
    buffers = {spec.name: f"alone {spec.name}" for spec in (*graph.inputs, *graph.outputs)}
    for spec in (*graph.inputs, *graph.outputs):
        backend.allocate(buffers[spec.name], spec)
    for spec in graph.inputs:
        backend.write(Slice(buffers[spec.name]), inputs[spec.name])
    backend.run([Call(graph, buffers)])
    return {spec.name: backend.read(Slice(buffers[spec.name])) for spec in graph.outputs}
