"""ONNX Runtime on the CPU, for speed and not for judging: graphs are edited to skip the cache's empty slots."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from context_bins.contract.graphs import Graph, Source
from context_bins.contract.tensors import Array, TensorSpec
from context_bins.graph_files.onnx_files import load_to_read
from context_bins.graph_files.short_cache import allow_a_short_cache
from qnn_runner.backends.ort import OrtBackend, session_of
from qnn_runner.backends.protocol import Call, Slice

_STRIDE = 64  # slots by which a short cache grows
_SHUT = -1e8  # a column that is masked this far down has a weight of exactly 0


@dataclass(frozen=True)
class _Shortened:
    whole: Array  # out of date in its first slots, for which a short copy stands in
    axis: int
    slots: int


class QuickOrtBackend(OrtBackend):
    """A graph that cannot be edited runs as it is. To its user, every buffer keeps its full size."""

    _packs_weights = True

    def __init__(self, threads: int = 0) -> None:
        super().__init__(threads)
        self._edited: dict[Graph, list[tuple[str, int]]] = {}  # each cache input, and its time axis
        self._shortened: dict[str, _Shortened] = {}

    def allocate(self, buffer: str, spec: TensorSpec) -> None:
        self._shortened.pop(buffer, None)
        super().allocate(buffer, spec)

    def write(self, target: Slice, data: Array) -> None:
        super().write(self._reachable(target), data)

    def copy(self, source: Slice, target: Slice) -> None:
        super().copy(self._reachable(source), self._reachable(target))

    def read(self, source: Slice) -> Array:
        return super().read(self._reachable(source))

    def run(self, calls: Sequence[Call]) -> None:
        for call in calls:
            self._session(call.graph)
            if call.graph in self._edited:
                self._shorten(call)
            else:
                self._restore(*call.buffers.values())
            super().run([call])

    def close(self) -> None:
        self._shortened.clear()
        super().close()

    def _loaded(self, graph: Graph, source: Source, as_written: bool, packs: bool) -> Any:
        model = load_to_read(source)
        if allow_a_short_cache(model, graph):
            self._edited[graph] = [(port.past.name, port.time_axis) for port in graph.cache if port.past]
        return session_of(model, source, self._threads, as_written, packs)

    def _shorten(self, call: Call) -> None:
        slots = self._slots_needed(call)
        for name, axis in self._edited[call.graph]:
            buffer = call.buffers[name]
            if self._buffers[buffer].shape[axis] != slots:
                self._restore(buffer)
                self._shortened[buffer] = _Shortened(self._buffers[buffer], axis, slots)
                self._buffers[buffer] = self._buffers[buffer][Slice(buffer, axis, 0, slots).index].copy()
                self._bindings.clear()

    def _slots_needed(self, call: Call) -> int:
        """Up to the last one that the mask opens, and one more for the next token's row."""
        graph = call.graph
        mask = self._buffers[call.buffers[graph.groups[0].mask.name]].reshape(graph.width, -1)
        is_shut = mask[:, : graph.slots] - mask.max(axis=1, keepdims=True) < _SHUT
        in_use = int(np.flatnonzero(~is_shut.all(axis=0)).max(initial=-1)) + 1
        return min((in_use // _STRIDE + 1) * _STRIDE, graph.slots)

    def _reachable(self, part: Slice) -> Slice:
        short = self._shortened.get(part.buffer)
        if short and (part.axis != short.axis or part.stop is None or part.stop > short.slots):
            self._restore(part.buffer)
        return part

    def _restore(self, *buffers: str) -> None:
        for buffer in filter(self._shortened.__contains__, buffers):
            short = self._shortened.pop(buffer)
            short.whole[Slice(buffer, short.axis, 0, short.slots).index] = self._buffers[buffer]
            self._buffers[buffer] = short.whole
            self._bindings.clear()
