"""A wrong cache: which output, laid out how, the wrong rows really came from."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from context_bins.contract.graphs import CachePort, Graph
from context_bins.contract.tensors import Array, TensorSpec
from context_bins.system.words import numbered
from parity import policy
from parity.causes.fitting import fit_line
from parity.causes.proof import Proof
from parity.causes.symptoms.inputs import WrongInput
from parity.compare.inputs.mismatch import Mismatch
from parity.history.fed import KINDS, port_at
from parity.history.shard_view import ShardView
from qnn_runner.trace import TracedCall

_HEADS = 12  # of each call, spread over the wrong ones
_SOURCES = 3  # the likeliest other heads that are tried


class Head(NamedTuple):
    shard: int
    layer: int
    kind: str
    head: int

    def __str__(self) -> str:
        return f"the {self.kind}s of layer {self.layer}, head {self.head}"

    @property
    def twin(self) -> "Head":
        return self._replace(kind="value" if self.kind == "key" else "key")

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

    def close(self, fed: Array, made: Array, steps: float = 1) -> Array:
        made = made.clip(*self.spec.limits)
        allowed = steps * self.slack + policy.SAME_ROW * np.abs(made) + policy.FLOAT32_SLACK
        with np.errstate(invalid="ignore"):
            return np.asarray(np.abs(fed - made) <= allowed)

    @cached_property
    def found_at(self) -> Array:
        """[tokens, slots]: where each token's row is."""
        with np.errstate(all="ignore"):
            distances = ((self.fed**2).sum(axis=1) - 2 * self.sent @ self.fed.T).astype(np.float64)
        nearest = np.nan_to_num(distances, nan=np.inf).argmin(axis=1)
        is_found = np.asarray(self.close(self.fed[nearest], self.sent).all(axis=1))
        is_as_near = np.isclose(distances, distances.min(axis=1, keepdims=True))
        return np.asarray(is_found[:, None] & is_as_near)

    @property
    def lost(self) -> Array:
        """[tokens]: whose row is in no slot."""
        return np.asarray(self.wrong & ~self.found_at.any(axis=1))


@dataclass(frozen=True)
class Route:
    """How a head's wrong rows got there. To misread is to take [D, time] for [time, D], or the reverse."""

    target: Head
    source: Head
    misreads_output: bool = False
    misreads_buffer: bool = False
    line: tuple[float, float] | None = None  # received = a * sent + b, if the values changed too

    @property
    def transposed(self) -> bool:
        return self.misreads_output or self.misreads_buffer


class WrongCache(WrongInput):
    @cached_property
    def heads(self) -> list[WrongHead]:
        return [head for mismatch in self.sample for head in self._wrong_heads(mismatch)]

    def heads_of(self, mismatch: Mismatch) -> list[WrongHead]:
        return [wrong for wrong in self.heads if wrong.mismatch is mismatch]

    @cached_property
    def routes(self) -> list[Route]:
        """A route for every sampled head, each found in its first call and holding in the others; or none."""
        routes: dict[Head, Route] = {}
        for wrong in self.heads:
            guesses = [routes[wrong.head]] if wrong.head in routes else self._likely_routes(wrong)
            route = next(filter(None, (self._follow(wrong, guess) for guess in guesses)), None)
            if route is None:
                return []
            routes.setdefault(wrong.head, route)
        return list(routes.values())

    def prove_routes(self, fits: Callable[[Route], bool]) -> Proof | None:
        claim = "Copying the outputs that way gives the wrong rows exactly"
        return self.prove_heads(claim, [fits(route) for route in self.routes])

    def prove_heads(self, claim: str, mistake_fits: ArrayLike) -> Proof | None:
        count = len({wrong.head for wrong in self.heads})
        steps = numbered("step", [mismatch.step.index for mismatch in self.sample])
        return self.prove(f"{claim}, in all {count} head(s) tried, in {steps}.", mistake_fits)

    def _wrong_heads(self, mismatch: Mismatch) -> Iterator[WrongHead]:
        inputs, slots = self.attention(mismatch), np.asarray(mismatch.slots)
        graph, wrong = inputs.graph, inputs.wrong_rows(slots)
        places = np.argwhere(wrong.any(axis=-1))
        spread = np.unique(np.linspace(0, len(places) - 1, _HEADS).astype(int))
        for layer, kind, index in places[spread].tolist():
            at = layer, kind, index
            head = Head(graph.shard, layer + graph.layers.start, KINDS[kind], index)
            port = head.port(graph)
            yield WrongHead(
                head,
                mismatch,
                spec=port.past or port.new,
                fed=head.fed(inputs.call),
                tokens=inputs.in_sight,
                slots=slots,
                sent=inputs.sent[at],
                wrong=wrong[at],
                slack=float(inputs.tolerance.slack[at].max()),
            )

    def _likely_routes(self, wrong: WrongHead) -> Iterator[Route]:
        """The plainest first."""
        for source, in_output, in_buffer in product((wrong.head, wrong.head.twin), (False, True), (False, True)):
            yield Route(wrong.head, source, in_output, in_buffer)
        first = int(wrong.wrong.argmax())
        row = np.nan_to_num(wrong.fed[wrong.slots[first]], posinf=0, neginf=0)
        likeness = {}
        for view in (shard.view for shard in self.shards if shard.view.graph.cache):
            rows = view.cache[:, :, :, wrong.tokens[first]]
            for (layer, kind, head), score in np.ndenumerate(_correlation(rows, row)):
                likeness[Head(view.graph.shard, layer + view.graph.layers.start, KINDS[kind], head)] = score
        for source in sorted(likeness, key=lambda each: -likeness[each])[:_SOURCES]:
            yield Route(wrong.head, source)

    def _follow(self, wrong: WrongHead, route: Route) -> Route | None:
        view, tokens = self.shards[route.source.shard - 1].view, wrong.tokens[wrong.wrong]
        sent = _produced(view, route.source, tokens, route.misreads_output)
        if sent is None:
            return None
        port = wrong.head.port(self.view.call(wrong.mismatch.step).graph)
        buffer = _misread(wrong.fed, port.time_axis) if route.misreads_buffer else wrong.fed
        fed = buffer[wrong.slots[wrong.wrong]]
        if wrong.close(fed, sent).all():
            return replace(route, line=None)
        # Bytes that pass between tensors of different encodings change by a line, one for each graph that gave them.
        widths = np.array([view.conversation.step_of(token).pipeline.width for token in tokens])
        lines = [_line(wrong, sent[widths == width], fed[widths == width]) for width in dict.fromkeys(widths)]
        return replace(route, line=lines[0]) if all(lines) else None


def _line(wrong: WrongHead, sent: Array, fed: Array) -> tuple[float, float] | None:
    if not wrong.spec.encoding or np.ptp(fed) <= policy.LINE_CACHE_SPAN * wrong.slack:
        return None
    slope, intercept = fit_line(sent, fed, wrong.spec.limits)
    fits = wrong.close(fed, slope * sent + intercept, policy.LINE_CACHE_STEPS).all()
    return (slope, intercept) if fits else None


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
