"""The key/value cache of one shard, kept in the backend's buffers with the oldest token in slot 0."""

from collections.abc import Sequence

from context_bins.contract import Graph
from context_bins.tensors import TensorSpec
from qnn_runner.backends.protocol import Backend, Slice
from qnn_runner.feeds import Step


def buffer_name(graph: Graph, spec: TensorSpec) -> str:
    return f"{graph.shard} {graph.width} {graph.context} {spec.name}"


def hand_over(backend: Backend, source: Slice, sent: TensorSpec, target: Slice, wanted: TensorSpec) -> None:
    """Copy where the two tensors store values alike; otherwise requantize."""
    if sent.storage == wanted.storage:
        backend.copy(source, target)
    else:
        backend.write(target, wanted.encode(sent.decode(backend.read(source))))


class ShardCache:
    """Each graph has cache inputs of its own length. The graph with the most slots for a context is its home:
    it always holds every token, and the others catch up from it."""

    def __init__(self, backend: Backend, graphs: Sequence[Graph]) -> None:
        self._backend = backend
        self._homes = {graph.context: graph for graph in sorted(graphs, key=lambda graph: graph.slots)}
        self._home: Graph | None = None
        self._filled: dict[Graph, int] = {}

    def rewind(self, tokens: int) -> None:
        """Forget all but the first tokens. Their slots keep stale rows, which the mask hides."""
        self._filled = {graph: min(filled, tokens) for graph, filled in self._filled.items()}

    def before(self, graph: Graph, step: Step) -> None:
        home = self._homes[graph.context]
        for target in (home, graph):
            self._catch_up(target, step.start)
        self._home = home

    def after(self, graph: Graph, step: Step) -> None:
        for target in dict.fromkeys((self._homes[graph.context], graph)):
            if count := min(len(step.rows), target.slots - step.start):
                self._move(graph, range(step.rows.start, step.rows.start + count), target, step.start, new=True)
                self._filled[target] = step.start + count

    def _catch_up(self, graph: Graph, tokens: int) -> None:
        if graph not in self._filled:
            for port in graph.cache:
                if port.past:
                    self._backend.allocate(buffer_name(graph, port.past), port.past)
            self._filled[graph] = 0
        if self._home and (filled := self._filled[graph]) < tokens:
            self._move(self._home, range(filled, tokens), graph, filled, new=False)
            self._filled[graph] = tokens

    def _move(self, source: Graph, rows: range, target: Graph, slot: int, new: bool) -> None:
        for giving, taking in zip(source.cache, target.cache, strict=True):
            if (sent := giving.new if new else giving.past) and taking.past:
                origin = Slice(buffer_name(source, sent), giving.time_axis, rows.start, rows.stop)
                place = Slice(buffer_name(target, taking.past), taking.time_axis, slot, slot + len(rows))
                hand_over(self._backend, origin, sent, place, taking.past)
