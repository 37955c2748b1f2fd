"""What a step's tensors say about its past: the cache by its rows, the tables by position, the ids by the logits."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from context_bins.contract.graphs import GLOBAL, CachePort, Graph
from context_bins.contract.tensors import Array
from context_bins.model.logits import log_softmax
from parity import policy
from parity.history.fed import KINDS, StepInputs, has_past, port_at
from parity.history.lineage import ROOT, Lineage, Link
from parity.history.loaded import Loaded
from qnn_runner.feeds import Step
from qnn_runner.trace import TracedCall

UNKNOWN = -1


class Transcript:
    """The steps of one conversation so far, and what later ones are recognised by."""

    def __init__(self, calls: Mapping[tuple[int, int], TracedCall], loaded: Loaded | None = None) -> None:
        self.calls, self.loaded = calls, loaded
        self.lineage = Lineage()
        self.steps: list[Step] = []
        self.ids: list[int] = []
        self.rope_rows: dict[int, Array] = {}  # by position, the first that was seen
        if loaded and loaded.rope_rows is not None:
            self.rope_rows.update(enumerate(loaded.rope_rows))
        self._rows: dict[tuple[int, int], Array] = {}  # by step and shard

    def add(self, step: Step, link: Link, ids: Array, rope_rows: Array | None) -> None:
        """The step, after any tokens before it that no step of the trace fed."""
        unseen = step.start - len(self.lineage)
        self.lineage.add_unseen(unseen)
        self.ids += self.loaded.ids.tolist() if self.loaded and not self.steps else [UNKNOWN] * unseen
        self.lineage.add(step, link)
        self.steps.append(step)
        self.ids += ids.tolist()
        for token, row in zip(step.tokens, step.rows, strict=True) if rope_rows is not None else ():
            self.rope_rows.setdefault(int(self.lineage.positions[token]), np.asarray(rope_rows)[row])

    def logits_after(self, token: int) -> Array | None:
        step = next((step for step in reversed(self.steps) if token in step.tokens), None)
        call = self.calls.get((step.index, len(step.pipeline.graphs))) if step else None
        if step is None or call is None or call.graph.exit.name not in call.outputs:
            return None
        graph = call.graph
        row = step.rows[token - step.start] - (graph.width - graph.exit_rows)
        return graph.exit.decode(call.outputs[graph.exit.name].reshape(graph.exit_rows, -1)[row]) if row >= 0 else None

    def made_rows(self, graph: Graph) -> Array:
        """Each token's telling rows as that shard gave them, [2, tokens, channels]. NaN where they are not known."""
        port = _telling_ports(graph)[0]
        rows = np.full((len(KINDS), len(self.lineage), len(port.heads) * graph.widest_cache[1]), np.nan, np.float32)
        for step in self.steps:
            call = self.calls.get((step.index, graph.shard))
            if call and self.loaded and step is self.steps[0] and has_past(call):
                rows[:, : step.start] = _fed_rows(call)[:, self.loaded.slots]
            if call and all(port.new.name in call.outputs for port in _telling_ports(call.graph)):
                if (step.index, graph.shard) not in self._rows:
                    self._rows[step.index, graph.shard] = _new_rows(call)[:, step.rows]
                rows[:, step.tokens] = self._rows[step.index, graph.shard]
        return rows


def _telling_ports(graph: Graph) -> list[CachePort]:
    """A shard's last global layer knows most of each token's past, and so tells equal ids apart."""
    return [port_at(graph, graph.by_group[GLOBAL].cache[-1].layer, kind, 0) for kind in KINDS]


def _by_token(graph: Graph, port: CachePort, values: Array) -> Array:
    rows = np.pad(port.to_rows(values), ((0, 0), (0, 0), (0, graph.widest_cache[1] - port.head_size))).swapaxes(0, 1)
    return rows.reshape(len(rows), -1)


def _new_rows(call: TracedCall) -> Array:
    ports = _telling_ports(call.graph)
    return np.stack([_by_token(call.graph, port, port.new.decode(call.outputs[port.new.name])) for port in ports])


def _fed_rows(call: TracedCall) -> Array:
    ports = _telling_ports(call.graph)
    return np.stack(
        [_by_token(call.graph, port, port.past.decode(call.inputs[port.past.name])) for port in ports if port.past]
    )


class PrefixMatcher:
    """Compares the first real row of one step with the earlier tokens that it may follow."""

    def __init__(self, transcript: Transcript, step: Step, now: StepInputs, calls: Sequence[TracedCall]) -> None:
        self.transcript, self.step, self._calls = transcript, step, calls
        row = step.rows[0]
        self.id = UNKNOWN if now.ids is None else int(now.ids[row])
        self.rope_rows = None if now.rope_rows is None else now.rope_rows[row]
        self.slots = None if now.opened is None else np.flatnonzero(now.opened[row, : -now.width])
        window_is_full = self.slots is not None and now.window and len(self.slots) >= now.window - 1
        self.count = None if self.slots is None or window_is_full else len(self.slots)

    def allows_position(self, positions: Array) -> Array:
        """A position that has been fed before must have the same tables now, and a new one new tables."""
        if self.rope_rows is None:
            return np.ones(len(positions), bool)
        if self._earlier_positions:
            return np.isin(positions, self._earlier_positions)
        return ~np.isin(positions, list(self.transcript.rope_rows))

    @cached_property
    def _earlier_positions(self) -> list[int]:
        rope_rows = self.transcript.rope_rows
        if self.rope_rows is None or not rope_rows:
            return []
        is_same = (np.abs(np.array(list(rope_rows.values())) - self.rope_rows) <= policy.SAME_ROPE_ROW).all(axis=1)
        return [position for position, same in zip(rope_rows, is_same, strict=True) if same]

    @cached_property
    def distances(self) -> Array | None:
        """For each earlier token, the error of the nearest open slot. Its key or its value will do, since a shift turns
        the one and a fault may spoil the other. None if the dump cannot tell."""
        if self.slots is None or not self.slots.size:
            return None
        for call in reversed(self._calls):
            has_global_cache = any(port.group == GLOBAL for port in call.graph.cache)
            made = self.transcript.made_rows(call.graph) if has_global_cache and has_past(call) else None
            if made is not None and not np.isnan(made).all():
                fed = np.nan_to_num(_fed_rows(call)[:, self.slots], posinf=0, neginf=0)
                nearest = np.minimum(*map(_nearest, made, fed))
                return np.asarray(np.nan_to_num(nearest, nan=policy.SAME_CACHED / 2).clip(max=policy.UNRELATED))
        return None

    def is_top_after(self, token: int) -> bool:
        logits = self.transcript.logits_after(token)
        return logits is not None and 0 <= self.id < len(logits) and bool(logits[self.id] == logits.max())

    def chance_after(self, token: int) -> float:
        """The log of the probability that the model gave this step's first id there."""
        logits = self.transcript.logits_after(token)
        return float(log_softmax(logits)[self.id]) if logits is not None and 0 <= self.id < len(logits) else -np.inf

    def was_fed_after(self, token: int) -> bool:
        """Before now, as when an answer is generated again."""
        children = np.flatnonzero(self.transcript.lineage.parents == token)
        return self.id != UNKNOWN and any(self.transcript.ids[child] == self.id for child in children)

    def suits(self, parent: int) -> bool:
        return self.was_fed_after(parent) or (parent != ROOT and self.is_top_after(parent))


def _nearest(made: Array, fed: Array) -> Array:
    made, fed = made.astype(np.float64), fed.astype(np.float64)
    with np.errstate(all="ignore"):
        squares = (made**2).sum(axis=1)
        least = (squares[:, None] - 2 * made @ fed.T + (fed**2).sum(axis=1)).min(axis=1)
        return np.asarray(np.sqrt(least.clip(min=0) / squares))
