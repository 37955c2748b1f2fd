"""Turning a shard's calls into batches for the reference.

Calls whose mask and cache were right are merged, since their past is then just the earlier tokens. Any other
call is a batch of its own, exactly as it was fed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from context_bins.bundles.bundle import Bundle
from context_bins.contract.graphs import Graph
from context_bins.contract.tensors import Array
from context_bins.system.progress import track
from parity.compare.inputs.attention import AttentionInputs, Leeway, leeway
from parity.compare.inputs.entries import Mismatch
from parity.history.shard_view import ShardView, fed_past, has_past, read_outputs, view_shards
from parity.history.timeline import Conversation, fed_mask
from parity.reference.forward import BATCH_ROWS, Batch, causal_mask
from parity.reference.rotary import Rotary
from qnn_runner import feeds
from qnn_runner.feeds import Step

MAX_EXACT = 6  # calls with a wrong mask or cache that are put to the reference, for each graph


@dataclass
class _Past:
    """The cache as one graph was fed it, [layers, 2, H, T, D]. The first `settled` tokens have been relied on."""

    rows: Array
    settled: int = 0

    def agrees(self, tokens: range, fed: Array) -> bool:
        old = max(min(self.settled, tokens.stop) - tokens.start, 0)
        if not np.array_equal(self.rows[:, :, :, tokens.start : tokens.start + old], fed[:, :, :, :old]):
            return False
        self.rows[:, :, :, tokens.start + old : tokens.stop] = fed[:, :, :, old:]
        self.settled = max(self.settled, tokens.stop)
        return True


@dataclass
class Batching:
    """What came of reading one shard's masks and caches."""

    view: ShardView
    window: int | None
    leeways: dict[Graph, Leeway]
    mismatches: list[Mismatch] = field(default_factory=list)
    batches: list[Batch] = field(default_factory=list)
    skipped: list[Step] = field(default_factory=list)
    pasts: dict[Graph, _Past] = field(default_factory=dict)

    def attention(self, step: Step) -> AttentionInputs:
        return AttentionInputs(self.view, step, self.window, self.leeways[self.view.call(step).graph])

    def with_outputs(self, outputs: Mapping[int, Mapping[str, Array]]) -> "Batching":
        """The same inputs, with the native outputs that something else gave for them, by step."""
        blank = {
            name: np.zeros_like(getattr(self.view, name)) for name in ("cache", "cache_known", "exit", "exit_known")
        }
        view = replace(self.view, **blank)
        for step, call in view.calls():
            read_outputs(view, step, replace(call, outputs=outputs.get(step.index, {})))
        return replace(self, view=view, batches=self.batches if outputs else [])

    def alone(self, step: Step) -> Batch:
        """One call, exactly as fed if its mask and cache are in the trace."""
        return exact_batch(self.view, step) if is_complete(self.view, step) else self.merged([step])

    def merged(self, steps: Sequence[Step]) -> Batch:
        view, graph = self.view, self.view.call(steps[0]).graph
        tokens, slots = range(steps[0].start, steps[-1].tokens.stop), steps[-1].start
        starts, at = (np.array([step.start for step in steps for _ in step.rows]), slice(tokens.start, tokens.stop))
        past = self.pasts[graph].rows if graph in self.pasts else view.cache
        mask = partial(causal_mask, tokens, starts, slots, self.window)
        return Batch(
            graph,
            tokens,
            range(len(tokens)),
            view.entry[at],
            view.cos[at],
            view.sin[at],
            mask,
            lambda layer: past[layer - graph.layers.start, :, :, :slots],
        )

    def full_inputs(self, step: Step) -> dict[str, Array]:
        """Native inputs for running the call again. What the trace lacks is made as our scheduler would."""
        view, call = self.view, self.view.call(step)
        graph, at = call.graph, slice(step.start, step.tokens.stop)
        made = [
            (graph.entry, step.padded(view.entry[at])),
            (graph.cos, step.padded(view.cos[at])),
            (graph.sin, step.padded(view.sin[at])),
            (graph.positions, feeds.positions(step)),
        ]
        inputs = {spec.name: spec.encode(rows).reshape(spec.shape) for spec, rows in made if spec}
        inputs |= {name: call.inputs[name] for name in call.inputs}
        return inputs if is_complete(view, step) else inputs | self._own_attention_inputs(step, graph)

    def _own_attention_inputs(self, step: Step, graph: Graph) -> dict[str, Array]:
        inputs, past = {}, self.merged([step]).past
        if graph.mask:
            inputs[graph.mask.name] = graph.mask.encode(feeds.attention_mask(step, self.window)).reshape(
                graph.mask.shape
            )
        for port in graph.cache:
            if port.past:
                rows = past(port.layer)[int(port.kind == "value"), port.heads.start : port.heads.stop]
                inputs[port.past.name] = port.past.encode(
                    port.from_rows(np.pad(rows, ((0, 0), (0, graph.slots - step.start), (0, 0))))
                )
        return inputs


def is_complete(view: ShardView, step: Step) -> bool:
    call = view.call(step)
    return call.graph.mask is not None and call.graph.mask.name in call.inputs and has_past(call)


def exact_batch(view: ShardView, step: Step) -> Batch:
    call, at = view.call(step), slice(step.start, step.tokens.stop)
    graph = call.graph
    rows = [step.padded(values[at]) for values in (view.entry, view.cos, view.sin)]
    for index, spec in enumerate((graph.entry, graph.cos, graph.sin)):
        if spec and spec.name in call.inputs:  # pad rows count too, since a wrong mask may show them
            fed = call.inputs[spec.name].reshape(rows[index].shape)
            rows[index] = fed if index == 0 and graph.embeds else spec.decode(fed)
    return Batch(
        graph,
        step.tokens,
        step.rows,
        rows[0],
        rows[1],
        rows[2],
        lambda: np.asarray(fed_mask(call)),
        lambda layer: fed_past(call, layer=layer),
    )


def read_shards(bundle: Bundle, conversation: Conversation, rotary: Rotary, window: int | None) -> list[Batching]:
    """`rotary` supplies the tables that the trace does not hold."""
    siblings = zip(*(pipeline.graphs for pipeline in bundle.pipelines), strict=True)
    views = track(view_shards(conversation, rotary), "Checking inputs")
    return [_batch_calls(view, window, list(graphs)) for view, graphs in zip(views, siblings, strict=True)]


def _batch_calls(view: ShardView, window: int | None, siblings: list[Graph]) -> Batching:
    result = Batching(view, window, {graph: leeway(graph, siblings) for graph in siblings})
    groups: list[list[Step]] = []
    exact: list[Step] = []
    for step, call in view.calls():
        mergeable = _read_attention(result, step) if call.graph.cache else True
        usable = view.entry_known[step.start : step.tokens.stop].all()
        if usable and mergeable:
            if not groups or not _joins(groups[-1], step):
                groups.append([])
            groups[-1].append(step)
        elif usable and is_complete(view, step) and sum(s.pipeline is step.pipeline for s in exact) < MAX_EXACT:
            exact.append(step)
        else:
            result.skipped.append(step)
    # A cache that is wrong in other steps only happened to look like one that is filled from the other side.
    if any(mismatch.role == "cache" for mismatch in result.mismatches):
        result.mismatches = [mismatch.otherwise or mismatch for mismatch in result.mismatches]
    batches = [*map(result.merged, groups), *(exact_batch(view, step) for step in exact)]
    result.batches = sorted(batches, key=lambda batch: batch.tokens.start)
    return result


def _joins(group: list[Step], step: Step) -> bool:
    last = group[-1]
    return (
        last.pipeline is step.pipeline
        and last.tokens.stop == step.start
        and step.tokens.stop - group[0].start <= BATCH_ROWS
    )


def _read_attention(result: Batching, step: Step) -> bool:
    """Check the call's mask and cache, and say whether it can be merged with others."""
    inputs = result.attention(step)
    result.mismatches += (mismatches := list(inputs.check()) or list(inputs.poison()))
    if mismatches or not inputs.in_sight:
        return not mismatches
    if (fed := inputs.past) is None:
        if not inputs.known.all():
            return False
        fed = inputs.sent.clip(inputs.leeway.low, inputs.leeway.high)
    past = result.pasts.get(inputs.graph) or result.pasts.setdefault(
        inputs.graph, _Past(np.zeros_like(result.view.cache))
    )
    return past.agrees(inputs.in_sight, fed)
