"""Turning a shard's calls into batches for the reference, checking each one's mask and cache on the way.

Calls whose mask and cache were right are merged, since their past is then just the earlier tokens. Any other
call is a batch of its own, exactly as it was fed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from context_bins.bundles.bundle import Bundle
from context_bins.contract.graphs import Graph
from context_bins.contract.tensors import Array
from context_bins.system.progress import track
from parity import policy
from parity.compare.inputs.attention import AttentionInputs
from parity.compare.inputs.leeway import Leeway, leeway
from parity.compare.inputs.mismatch import Mismatch
from parity.history.fed import KINDS, fed_ids, fed_mask, fed_past, fed_rows, has_mask, has_past
from parity.history.shard_view import ShardView
from parity.reference.batch import BATCH_ROWS, HARD, Batch
from qnn_runner.feeds import BLOCKED, Step


@dataclass(frozen=True, eq=False)
class Batching:
    """What came of reading one shard's masks and caches."""

    view: ShardView
    window: int | None
    leeways: Mapping[Graph, Leeway]  # of each of the shard's graphs
    pasts: Mapping[Graph, Array]  # the cache as each graph was fed it, [layers, 2, H, T, D]
    mismatches: Sequence[Mismatch] = ()
    batches: Sequence[Batch] = ()  # the calls that can be put to the reference

    def attention(self, step: Step) -> AttentionInputs:
        return AttentionInputs(self.view, step, self.window, self.leeways[self.view.call(step).graph])

    def steps_of(self, batches: Sequence[Batch]) -> list[Step]:
        tokens = {token for batch in batches for token in batch.tokens}
        return [step for step, _ in self.view.calls() if step.start in tokens]

    def with_outputs(self, outputs: Mapping[int, Mapping[str, Array]]) -> "Batching":
        """The same inputs, with the native outputs that something else gave for them, by step."""
        return replace(self, view=self.view.with_outputs(outputs), batches=self.batches if outputs else ())

    def is_complete(self, step: Step) -> bool:
        call = self.view.call(step)
        return has_mask(call) and has_past(call)

    def alone(self, step: Step) -> Batch:
        """One call, exactly as fed if its mask and cache are in the trace."""
        return self._exact(step) if self.is_complete(step) else self.merged([step])

    def merged(self, steps: Sequence[Step]) -> Batch:
        view, graph = self.view, self.view.call(steps[0]).graph
        tokens, slots = range(steps[0].start, steps[-1].tokens.stop), steps[-1].start
        at, past = slice(tokens.start, tokens.stop), self.pasts.get(graph, view.cache)
        return Batch(
            graph,
            tokens,
            real=range(len(tokens)),
            entry=view.entry[at],
            cos=view.cos[at],
            sin=view.sin[at],
            mask=partial(self._merged_mask, steps),
            past=lambda layer: past[layer - graph.layers.start, :, :, :slots],
        )

    def full_inputs(self, step: Step) -> dict[str, Array]:
        """Native inputs for running the call again. What the trace lacks is made as our scheduler would."""
        view, call = self.view, self.view.call(step)
        graph = call.graph
        made = [
            (graph.entry, step.padded(view.entry[step.tokens])),
            (graph.cos, step.padded(view.cos[step.tokens])),
            (graph.sin, step.padded(view.sin[step.tokens])),
            (graph.positions, step.padded(view.conversation.positions[step.tokens])),
        ]
        inputs = {spec.name: spec.encode(rows).reshape(spec.shape) for spec, rows in made if spec}
        inputs |= {name: call.inputs[name] for name in call.inputs}
        return inputs if self.is_complete(step) else inputs | self._own_attention_inputs(step, graph)

    def _merged_mask(self, steps: Sequence[Step]) -> Array:
        """A row sees its own call among the batch's columns, and earlier calls in the past, as they were fed back."""
        first, slots, stop = steps[0].start, steps[-1].start, steps[-1].tokens.stop
        seen = np.zeros((stop - first, slots + stop - first), bool)
        for step in steps:
            sight = self.view.conversation.lineage.sight(step, self.window)
            rows = slice(step.start - first, step.tokens.stop - first)
            seen[rows, : step.start] = sight[:, : step.start]
            seen[rows, slots + rows.start : slots + rows.stop] = sight[:, step.start :]
        return np.where(seen, np.float32(0), HARD)

    def _exact(self, step: Step) -> Batch:
        """Pad rows count too, since a wrong mask may show them."""
        view, call = self.view, self.view.call(step)
        graph = call.graph

        def padded(fed: Array | None, by_token: Array) -> Array:
            return step.padded(by_token[step.tokens]) if fed is None else fed

        return Batch(
            graph,
            step.tokens,
            real=step.rows,
            entry=padded(fed_ids(call) if graph.embeds else fed_rows(call, graph.entry), view.entry),
            cos=padded(fed_rows(call, graph.cos), view.cos),
            sin=padded(fed_rows(call, graph.sin), view.sin),
            mask=lambda: np.asarray(fed_mask(call)),
            past=lambda layer: fed_past(call, layer=layer),
        )

    def _own_attention_inputs(self, step: Step, graph: Graph) -> dict[str, Array]:
        inputs, past = {}, self.pasts.get(graph, self.view.cache)
        attention = self.attention(step)
        tokens = attention.in_sight
        if graph.mask:
            opened = np.eye(graph.width, graph.context, graph.slots, bool)  # a pad row sees itself
            opened[step.rows] = attention.expected_open(np.arange(len(tokens)))
            mask = np.where(opened, np.float32(0), np.float32(BLOCKED))
            inputs[graph.mask.name] = graph.mask.encode(mask).reshape(graph.mask.shape)
        for port in graph.cache:
            if port.past:
                rows = past[port.layer - graph.layers.start, KINDS.index(port.kind), port.heads][:, tokens]
                slots = np.pad(rows, ((0, 0), (0, graph.slots - len(tokens)), (0, 0)))
                inputs[port.past.name] = port.past.encode(port.from_rows(slots))
        return inputs


def batch_shards(bundle: Bundle, views: Sequence[ShardView], window: int | None) -> list[Batching]:
    shards = []
    for view in track(views, "Checking inputs"):
        siblings = [graph for graph in bundle.graphs if graph.shard == view.graph.shard]
        shards.append(_batch_calls(view, window, {graph: leeway(graph, siblings) for graph in siblings}))
    return shards


class _FedPasts:
    """Gathers the cache as each graph was fed it. Calls can be merged for as long as they agree on it."""

    def __init__(self, view: ShardView) -> None:
        self._view = view
        self.rows: dict[Graph, Array] = {}
        self._relied_on: dict[Graph, Array] = {}  # [tokens]

    def take(self, graph: Graph, tokens: Array, fed: Array) -> bool:
        if graph not in self.rows:
            self.rows[graph] = np.zeros_like(self._view.cache)
            self._relied_on[graph] = np.zeros(len(self._view.entry), bool)
        is_old = self._relied_on[graph][tokens]
        if not np.array_equal(self.rows[graph][:, :, :, tokens[is_old]], fed[:, :, :, is_old]):
            return False
        self.rows[graph][:, :, :, tokens[~is_old]] = fed[:, :, :, ~is_old]
        self._relied_on[graph][tokens] = True
        return True


def _batch_calls(view: ShardView, window: int | None, leeways: Mapping[Graph, Leeway]) -> Batching:
    pasts = _FedPasts(view)
    shard = Batching(view, window, leeways, pasts.rows)
    mismatches: list[Mismatch] = []
    mergeable, separate, faulty = list[Step](), list[Step](), list[Step]()
    for step, call in view.calls():
        if not call.graph.cache:
            mergeable.append(step)
            continue
        inputs = shard.attention(step)
        attended = inputs.check()
        mismatches += attended.mismatches
        if attended.mismatches:
            faulty.append(step)
        elif attended.past is not None and pasts.take(call.graph, inputs.in_sight, attended.past):
            mergeable.append(step)
        else:
            separate.append(step)
    exact = [step for step in (*separate, *_first_few(faulty)) if shard.is_complete(step)]
    batches = [shard.merged(group) for group in _groups(_with_known_entry(view, mergeable))]
    batches += [shard.alone(step) for step in _with_known_entry(view, exact)]
    return replace(shard, mismatches=_blamed(mismatches), batches=sorted(batches, key=lambda batch: batch.tokens.start))


def _with_known_entry(view: ShardView, steps: Sequence[Step]) -> list[Step]:
    return [step for step in steps if view.entry_known[step.tokens].all()]


def _first_few(steps: Sequence[Step]) -> list[Step]:
    kept: list[Step] = []
    for step in steps:
        if sum(other.pipeline is step.pipeline for other in kept) < policy.MAX_FAULTY_CALLS:
            kept.append(step)
    return kept


def _blamed(mismatches: list[Mismatch]) -> list[Mismatch]:
    """A cache that is wrong in other steps only happened to look like one that is filled from the other side."""
    if any(mismatch.role == "cache" for mismatch in mismatches):
        return [mismatch.otherwise or mismatch for mismatch in mismatches]
    return mismatches


def _groups(steps: Sequence[Step]) -> list[list[Step]]:
    groups: list[list[Step]] = []
    for step in steps:
        if groups and _joins(groups[-1], step):
            groups[-1].append(step)
        else:
            groups.append([step])
    return groups


def _joins(group: list[Step], step: Step) -> bool:
    follows = group[-1].pipeline is step.pipeline and group[-1].tokens.stop == step.start
    return follows and step.tokens.stop - group[0].start <= BATCH_ROWS
