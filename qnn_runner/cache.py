"""What a shard keeps between calls, in the backend's buffers: keys and values, and recurrent states."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from context_bins.contract.graphs import Graph
from context_bins.contract.tensors import Array, TensorSpec
from qnn_runner.backends.protocol import Backend, Slice
from qnn_runner.feeds import Step, runs_of_slots

Conversion = Callable[[Array], Array] | None  # None where two tensors store values alike
_Route = tuple[str, int, str, int, Conversion]  # from a buffer and its time axis, to another


def buffer_name(graph: Graph, spec: TensorSpec) -> str:
    return f"{graph.shard} {graph.width} {graph.context} {spec.name}"


def conversion(sent: TensorSpec, wanted: TensorSpec) -> Conversion:
    return None if sent.storage == wanted.storage else lambda native: wanted.encode(sent.decode(native))


def hand_over(backend: Backend, source: Slice, target: Slice, convert: Conversion) -> None:
    if convert:
        backend.write(target, convert(backend.read(source)))
    else:
        backend.copy(source, target)


class ShardCache:
    """The keys and values of one shard and group. Token t is in slot t, or around a ring.

    Each graph has cache inputs of its own length. The graph with the most room for a context is its home:
    it always holds every token, and the others catch up from it.
    """

    def __init__(self, backend: Backend, graphs: Sequence[Graph]) -> None:
        self._backend = backend
        self._homes = {graph.context: graph for graph in sorted(graphs, key=lambda graph: graph.room)}
        self._home: Graph | None = None
        self._filled: dict[Graph, int] = {}
        self._routes: dict[tuple[Graph, Graph, bool], list[_Route]] = {}

    def rewind(self, tokens: int) -> None:
        """Forget all but the first tokens. Their slots keep stale rows, which the mask hides."""
        self._filled = {graph: min(filled, tokens) for graph, filled in self._filled.items()}

    def release(self) -> None:
        """Forget every token, and give the buffers' memory back."""
        for graph in self._filled:
            for past in (port.past for port in graph.cache if port.past):
                self._backend.allocate(buffer_name(graph, past), replace(past, shape=(1,)))
        self._home, self._filled = None, {}

    def before(self, graph: Graph, step: Step) -> None:
        home = self._home_for(graph, step)
        for target in (home, graph):
            self._catch_up(target, step.start)
        self._home = home

    def after(self, graph: Graph, step: Step) -> None:
        for target in dict.fromkeys((self._home_for(graph, step), graph)):
            stop = step.tokens.stop if target.update == "ring" else min(step.tokens.stop, target.slots)
            for token, slot, count in runs_of_slots(range(max(step.start, stop - target.slots), stop), target.slots):
                row = step.rows.start + token - step.start
                self._move(graph, range(row, row + count), target, slot, new=True)
                self._filled[target] = stop

    def _home_for(self, graph: Graph, step: Step) -> Graph:
        """The token that fills a context has no slot in it, and goes to the next larger one."""
        homes = [home for context, home in sorted(self._homes.items()) if context >= graph.context]
        return next((home for home in homes if home.room >= step.tokens.stop), homes[-1])

    def _catch_up(self, graph: Graph, tokens: int) -> None:
        if graph not in self._filled:
            for port in graph.cache:
                if port.past:
                    self._backend.allocate(buffer_name(graph, port.past), port.past)
            self._filled[graph] = 0
        if self._home and (filled := self._filled[graph]) < tokens:
            home = self._home
            missing = range(max(filled, tokens - min(home.slots, graph.slots)), tokens)
            for token, slot, count in runs_of_slots(missing, home.slots, graph.slots):
                self._move(home, range(token % home.slots, token % home.slots + count), graph, slot, new=False)
            self._filled[graph] = tokens

    def _move(self, source: Graph, rows: range, target: Graph, slot: int, new: bool) -> None:
        if (source, target, new) not in self._routes:
            self._routes[source, target, new] = _routes(source, target, new)
        backend, first, last, end = self._backend, rows.start, rows.stop, slot + len(rows)
        for origin, origin_axis, place, place_axis, convert in self._routes[source, target, new]:
            hand_over(backend, Slice(origin, origin_axis, first, last), Slice(place, place_axis, slot, end), convert)


class ShardStates:
    """The recurrent states of one shard. They wait in the outputs of whichever of its graphs ran last."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._last: Graph | None = None
        self._allocated: set[Graph] = set()

    def before(self, graph: Graph, step: Step) -> None:
        if step.start == 0 or graph not in self._allocated:
            for port in graph.states:
                self._backend.allocate(buffer_name(graph, port.past), port.past)
            self._allocated.add(graph)
        if step.start and (last := self._last):
            for giving, taking in zip(last.states, graph.states, strict=True):
                source, target = Slice(buffer_name(last, giving.new)), Slice(buffer_name(graph, taking.past))
                hand_over(self._backend, source, target, conversion(giving.new, taking.past))
        self._last = graph


def _routes(source: Graph, target: Graph, new: bool) -> list[_Route]:
    """Worked out once, since every token takes them again."""
    return [
        (
            buffer_name(source, sent),
            giving.time_axis,
            buffer_name(target, taking.past),
            taking.time_axis,
            conversion(sent, taking.past),
        )
        for giving, taking in zip(source.cache, target.cache, strict=True)
        if (sent := giving.new if new else giving.past) and taking.past
    ]
