"""A trace: every call of a run, with its inputs and outputs exactly as they were, read when asked for."""

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from context_bins.contract.graphs import Graph
from context_bins.contract.tensors import Array, TensorSpec
from context_bins.system.spilling import Shelf
from qnn_runner.backends.host import empty
from qnn_runner.backends.protocol import Backend, Call, Slice
from qnn_runner.backends.wrapper import BackendWrapper


@dataclass(frozen=True, eq=False)
class Rewritten:
    """The only slots of a graph's cache inputs that were written since its call in an earlier step."""

    since: int
    slots: range
    inputs: Mapping[str, Array]  # each cache input, cut to those slots


@dataclass(frozen=True, eq=False)
class TracedCall:
    """Tensors are native, by name. A partial dump lacks some, and no dump says which rows are real."""

    step: int
    graph: Graph
    inputs: Mapping[str, Array]
    outputs: Mapping[str, Array]
    rows: range | None = None
    float_ids: bool = False  # a dump held the ids as floats: either converted for the dump, or fed that way
    last_logits: Array | None = None  # in place of `outputs`: the last real row, decoded, with -inf where not given
    rewritten: Rewritten | None = None  # known in our own runs alone


Trace = Sequence[TracedCall]


class _Lazy(Mapping[str, Array]):
    def __init__(self, loaders: Mapping[str, Callable[[], Array]]) -> None:
        self._loaders = loaders

    def __getitem__(self, name: str) -> Array:
        return self._loaders[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._loaders

    def __iter__(self) -> Iterator[str]:
        return iter(self._loaders)

    def __len__(self) -> int:
        return len(self._loaders)


class _History:
    """The writes to a buffer since it was last replaced whole. Any earlier state can be rebuilt from them."""

    def __init__(self, spec: TensorSpec) -> None:
        self.spec = spec
        self.writes: list[tuple[Slice, Callable[[], Array]]] = []
        self._state: Array | None = None
        self._applied = 0

    def after(self, count: int) -> Array:
        if count and self.writes[0][0].stop is None and len(self.writes) == 1:
            return self.writes[0][1]()
        # A write may be a copy of a copy of this very buffer, and reading it then comes back here for an earlier state.
        state, applied = (self._state, self._applied) if self._applied <= count else (None, 0)
        if writes := self.writes[applied:count]:
            state = self._grown(state, writes)
            for target, data in writes:
                state[target.index] = data()
        self._state, self._applied = state, count
        return self._padded(state, self.spec.shape)

    def _grown(self, state: Array | None, writes: Sequence[tuple[Slice, Callable[[], Array]]]) -> Array:
        """The state is kept only as far along each axis as writes have reached."""
        reach = [state.shape] if state is not None else []
        for target, _ in writes:
            reach.append(
                tuple(target.stop or size if axis == target.axis else size for axis, size in enumerate(self.spec.shape))
            )
        return self._padded(state, tuple(map(max, zip(*reach, strict=True))))

    def _padded(self, state: Array | None, shape: tuple[int, ...]) -> Array:
        padded = empty(replace(self.spec, shape=shape))
        if state is not None:
            padded[tuple(map(slice, state.shape))] = state
        return padded


class Recorder(BackendWrapper):
    """Wraps a backend and keeps what was written to its buffers, so memory grows with tokens, not with context."""

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        self._histories: dict[str, _History] = {}
        self._last_calls: dict[Graph, tuple[int, list[tuple[_History, int]]]] = {}  # the step, and each cache's writes
        self._logits = Shelf()
        self.trace: list[TracedCall] = []

    def allocate(self, buffer: str, spec: TensorSpec) -> None:
        self._backend.allocate(buffer, spec)
        self._histories[buffer] = _History(spec)

    def write(self, target: Slice, data: Array) -> None:
        self._backend.write(target, data)
        # A mask is as wide as the context, and nearly all alike.
        self._note(target, partial(_unpack, zlib.compress(data.tobytes(), 1), data.dtype.name, data.shape))

    def copy(self, source: Slice, target: Slice) -> None:
        self._backend.copy(source, target)
        history = self._histories[source.buffer]
        self._note(target, partial(_part, history, len(history.writes), source))

    def run(self, calls: Sequence[Call]) -> None:
        for call in calls:
            inputs, rewritten = self._snapshot(call, call.graph.inputs), self._rewritten(call)
            self._backend.run([call])
            for spec in call.graph.outputs:
                whole = Slice(call.buffers[spec.name])
                result, is_logits = self._backend.read(whole), spec is call.graph.exit and call.graph.predicts
                self._note(whole, self._logits.keep(result) if is_logits else result.copy)
            outputs = self._snapshot(call, call.graph.outputs)
            self.trace.append(TracedCall(call.step, call.graph, inputs, outputs, call.rows, rewritten=rewritten))

    def release(self) -> None:
        """Give back the memory of the graphs and buffers. The trace needs neither."""
        self._backend.claim(self)
        for buffer, history in self._histories.items():
            self._backend.allocate(buffer, replace(history.spec, shape=(1,)))
        self._backend.unload()

    def _note(self, target: Slice, data: Callable[[], Array]) -> None:
        if target.stop is None:
            self._histories[target.buffer] = _History(self._histories[target.buffer].spec)
        self._histories[target.buffer].writes.append((target, data))

    def _rewritten(self, call: Call) -> Rewritten | None:
        """None unless each cache input was written once, and all in the same slots."""
        ports = [(port.past.name, port.time_axis) for port in call.graph.cache if port.past]
        histories = [self._histories[call.buffers[name]] for name, _ in ports]
        last = self._last_calls.get(call.graph)
        self._last_calls[call.graph] = call.step, [(history, len(history.writes)) for history in histories]
        if last is None or last[1] != [(history, len(history.writes) - 1) for history in histories]:
            return None
        writes = {port: history.writes[-1] for port, history in zip(ports, histories, strict=True)}
        places = {(target.axis == axis, target.start, target.stop) for (_, axis), (target, _) in writes.items()}
        if len(places) != 1:
            return None
        [(is_along_time, start, stop)] = places
        if not is_along_time or stop is None:
            return None
        return Rewritten(last[0], range(start, stop), _Lazy({name: data for (name, _), (_, data) in writes.items()}))

    def _snapshot(self, call: Call, specs: Sequence[TensorSpec]) -> _Lazy:
        histories = {spec.name: self._histories[call.buffers[spec.name]] for spec in specs}
        return _Lazy({name: partial(history.after, len(history.writes)) for name, history in histories.items()})


def _unpack(packed: bytes, dtype: str, shape: tuple[int, ...]) -> Array:
    return np.frombuffer(zlib.decompress(packed), dtype).reshape(shape).copy()


def _part(history: _History, count: int, source: Slice) -> Array:
    return history.after(count)[source.index]
