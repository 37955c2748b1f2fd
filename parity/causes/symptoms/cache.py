"""A wrong cache: which output, laid out how, the wrong rows really came from."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np

from context_bins.contract.graphs import CachePort, Graph
from context_bins.contract.tensors import Array, TensorSpec
from parity.causes.fitting import fit_line
from parity.causes.registry import Proof
from parity.causes.symptoms.inputs import WrongInput
from parity.compare.inputs.attention import port_at
from parity.compare.inputs.entries import Mismatch
from parity.history.shard_view import KINDS, ShardView
from qnn_runner.trace import TracedCall

_HEADS = 12  # of each call, spread over the wrong ones


class Head(NamedTuple):
    shard: int
    layer: int
    kind: str
    head: int

    def __str__(self) -> str:
        return f"the {self.kind}s of layer {self.layer}, head {self.head}"

    def port(self, graph: Graph) -> CachePort:
        return port_at(graph, self.layer, self.kind, self.head)

    def fed(self, call: TracedCall) -> Array:
        """[slots, D]"""
        port = self.port(call.graph)
        spec = port.past or port.new
        return spec.decode(port.to_rows(call.inputs[spec.name])[self.head - port.heads.start])


@dataclass(frozen=True, eq=False)
class WrongHead:
    """One head's cache input in one call."""

    head: Head
    mismatch: Mismatch
    spec: TensorSpec
    fed: Array  # [slots, D]
    tokens: Array  # in sight
    slots: Array  # that should hold them
    sent: Array  # [tokens, D]
    wrong: Array  # [tokens]
    slack: float

    def close(self, fed: Array, made: Array, slack: float = 1) -> Array:
        made = made.clip(*self.spec.limits)
        with np.errstate(invalid="ignore"):
            return np.asarray(np.abs(fed - made) <= slack * self.slack + 2.0**-9 * np.abs(made) + 1e-6)

    @cached_property
    def found_at(self) -> Array:
        """[tokens, slots]: where each token's row is."""
        with np.errstate(all="ignore"):
            distances = ((self.fed**2).sum(axis=1) - 2 * self.sent @ self.fed.T).astype(np.float64)
        nearest = np.nan_to_num(distances, nan=np.inf).argmin(axis=1)
        found = np.asarray(self.close(self.fed[nearest], self.sent).all(axis=1))
        return np.asarray(found[:, None] & np.isclose(distances, distances.min(axis=1, keepdims=True), rtol=1e-5))


@dataclass(frozen=True)
class Route:
    """How a head's wrong rows got there."""

    target: Head
    source: Head
    transposed: bool  # [D, time] was read as [time, D], or the reverse
    line: tuple[float, float] | None  # received = a * sent + b, if the values changed too


class WrongCache(WrongInput):
    @cached_property
    def heads(self) -> list[WrongHead]:
        return [head for mismatch in self.sample for head in self._wrong_heads(mismatch)]

    @cached_property
    def routes(self) -> list[Route]:
        """A route for every sampled head, each found in its first call and holding in the others; or none."""
        routes: dict[Head, tuple[Route, tuple[bool, bool]]] = {}
        for wrong in self.heads:
            known = routes.get(wrong.head)
            ways = [(known[0].source, *known[1])] if known else self._likely_ways(wrong)
            found = next(((route, way[1:]) for way in ways if (route := self._follow(wrong, *way))), None)
            if found is None:
                return []
            routes.setdefault(wrong.head, found)
        return [route for route, _ in routes.values()]

    def prove_routes(self, fits: Callable[[Route], bool]) -> Proof | None:
        if not self.routes or not all(map(fits, self.routes)):
            return None
        return self.proof("Copying the outputs that way gives the wrong rows exactly")

    def proof(self, claim: str) -> Proof:
        count = len({wrong.head for wrong in self.heads})
        return Proof(f"{claim}, in all {count} head(s) tried, in {self.sample_in_words}.")

    def _wrong_heads(self, mismatch: Mismatch) -> Iterator[WrongHead]:
        inputs, slots = self.attention(mismatch), np.asarray(mismatch.slots)
        graph, wrong = inputs.graph, inputs.wrong_rows(slots)
        places = np.argwhere(wrong.any(axis=-1))
        for layer, kind, index in places[np.unique(np.linspace(0, len(places) - 1, _HEADS).astype(int))].tolist():
            head, at = Head(graph.shard, layer + graph.layers.start, KINDS[kind], index), (layer, kind, index)
            port, tokens, slack = head.port(graph), np.array(inputs.in_sight), float(inputs.leeway.slack[at].max())
            yield WrongHead(
                head,
                mismatch,
                port.past or port.new,
                head.fed(inputs.call),
                tokens,
                slots,
                inputs.sent[at],
                wrong[at],
                slack,
            )

    def _likely_ways(self, wrong: WrongHead) -> Iterator[tuple[Head, bool, bool]]:
        """(source, whether its output was misread, whether the whole buffer was), the plainest first."""
        twin = wrong.head._replace(kind=KINDS[wrong.head.kind == "key"])
        yield from product((wrong.head, twin), (False, True), (False, True))
        first = int(wrong.wrong.argmax())
        row, scores = np.nan_to_num(wrong.fed[wrong.slots[first]], posinf=0, neginf=0), {}
        for view in (shard.view for shard in self.shards if shard.view.graph.cache):
            rows = view.cache[:, :, :, wrong.tokens[first]]
            for (layer, kind, head), score in np.ndenumerate(_correlation(rows, row)):
                scores[Head(view.graph.shard, layer + view.graph.layers.start, KINDS[kind], head)] = score
        yield from ((source, False, False) for source in sorted(scores, key=lambda each: -scores[each])[:3])

    def _follow(self, wrong: WrongHead, source: Head, output_misread: bool, buffer_misread: bool) -> Route | None:
        view, port = self.shards[source.shard - 1].view, wrong.head.port(self.view.call(wrong.mismatch.step).graph)
        tokens = wrong.tokens[wrong.wrong]
        fed = (_misread(wrong.fed, port.time_axis) if buffer_misread else wrong.fed)[wrong.slots[wrong.wrong]]
        if (sent := _produced(view, source, tokens, output_misread)) is None:
            return None
        route = Route(wrong.head, source, output_misread or buffer_misread, None)
        if wrong.close(fed, sent).all():
            return route
        # Bytes that pass between tensors of different encodings change by a line, one for each graph that gave them.
        widths, lines = np.array([view.conversation.step_of(token).pipeline.width for token in tokens]), []
        for rows in (widths == width for width in dict.fromkeys(widths)):
            unclipped = (fed[rows] > wrong.spec.limits[0]) & (fed[rows] < wrong.spec.limits[1])
            lines.append(line := fit_line(sent[rows], fed[rows], unclipped))
            varies = np.ptp(fed[rows]) > 6 * wrong.slack
            if not (
                wrong.spec.encoding and varies and wrong.close(fed[rows], line[0] * sent[rows] + line[1], 1.5).all()
            ):
                return None
        return Route(route.target, source, route.transposed, lines[0])


def _misread(rows: Array, time_axis: int) -> Array:
    """[time, D] rows that were stored along one time axis, as read along the other."""
    return rows.T.reshape(rows.shape) if time_axis == 3 else rows.reshape(rows.shape[::-1]).T


def _produced(view: ShardView, source: Head, tokens: Array, misread: bool) -> Array | None:
    at = source.layer - view.graph.layers.start, int(source.kind == "value"), source.head
    if not view.cache_known[at][tokens].all():
        return None
    rows = view.cache[at].copy()
    for step, call in view.calls() if misread else ():
        port = source.port(call.graph)
        if call.graph.width > 1 and port.new.name in call.outputs:
            given = port.new.decode(port.to_rows(call.outputs[port.new.name])[source.head - port.heads.start])
            rows[step.tokens] = _misread(given, port.time_axis)[step.rows]
    return np.asarray(rows[tokens])


def _correlation(rows: Array, row: Array) -> Array:
    rows, row = rows - rows.mean(axis=-1, keepdims=True), row - row.mean()
    with np.errstate(all="ignore"):
        return np.asarray(np.nan_to_num(rows @ row / np.linalg.norm(rows, axis=-1)))
