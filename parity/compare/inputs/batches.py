"""Turning a shard's calls into batches for the reference, checking each one's mask and cache on the way.

Calls whose mask and cache were right are merged, since their past is then just the earlier tokens. Any other
call is a batch of its own, exactly as it was fed. Calls with recurrent states are never merged: each has its own.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise

import numpy as np

from context_bins.bundles.bundle import Bundle
from context_bins.contract.graphs import Graph, GroupName, StatePort
from context_bins.contract.tensors import Array
from context_bins.system.progress import track
from parity import policy
from parity.compare.inputs.attention import AttentionInputs
from parity.compare.inputs.further import carried_value, check_carried_in
from parity.compare.inputs.mismatch import Mismatch
from parity.compare.inputs.states import check_states, known_state, shows_its_states, step_before
from parity.compare.inputs.tolerance import InputTolerance, tolerance
from parity.history.fed import (
    KINDS,
    fed_ids,
    fed_mask,
    fed_past,
    fed_rows,
    has_mask,
    has_past,
    in_group,
    output_taps,
    stacked_at,
)
from parity.history.shard_view import ShardView
from parity.measure import as_slice
from parity.reference.batch import BATCH_ROWS, HARD, Batch, Rows, States, Tap, joined
from qnn_runner.backends.ort import OrtBackend
from qnn_runner.backends.protocol import run_alone
from qnn_runner.feeds import BLOCKED, Step, always_seen, attention_inputs, token_inputs


@dataclass(frozen=True, eq=False)
class Batching:
    """What came of reading one shard's masks and caches."""

    view: ShardView
    windows: Mapping[GroupName, int | None]  # that the masks apply
    tolerances: Mapping[Graph, InputTolerance]  # of each of the shard's graphs
    pasts: Mapping[Graph, Array]  # the cache as each graph was fed it, [layers, 2, H, T, D]
    earlier: Sequence["Batching"] = ()  # the shards before it, whose keys and values its layers may read
    mismatches: Sequence[Mismatch] = ()
    batches: Sequence[Batch] = ()  # the calls that can be put to the reference
    mergeable: frozenset[Step] = frozenset()  # those whose past is just the earlier tokens
    _states_on_host: dict[Step, dict[StatePort, Array]] = field(default_factory=dict)  # before each step

    def attention(self, step: Step, view: ShardView | None = None) -> AttentionInputs:
        """`view` is that of one cache group, by default the first."""
        view = view or self.view.by_group[0]
        return AttentionInputs(
            view, step, self.windows[view.graph.group_name], self.tolerances[self.view.call(step).graph]
        )

    def steps_of(self, batches: Sequence[Batch]) -> list[Step]:
        tokens = {token for batch in batches for token in batch.tokens}
        return [step for step, _ in self.view.calls() if step.start in tokens]

    def with_outputs(self, outputs: Mapping[int, Mapping[str, Array]]) -> "Batching":
        """The same inputs, with the native outputs that something else gave for them, by step."""
        return replace(self, view=self.view.with_outputs(outputs), batches=self.batches if outputs else ())

    def is_complete(self, step: Step) -> bool:
        call = self.view.call(step)
        kv_sources = self.kv_sources(step)
        return has_mask(call) and has_past(call) and all(has_past(each.view.call(step)) for each in kv_sources)

    def knows_its_entries(self, step: Step) -> bool:
        """Its hidden state or ids, and all that is carried over to it."""
        view, graph = self.view, self.view.call(step).graph
        needs_ids = bool(graph.lookups or graph.carried_in or (graph.images and graph.deepstack))
        if not view.entry_known[step.tokens].all() or (needs_ids and view.conversation.unbroken < step.tokens.stop):
            return False
        has_givers = all(carried_value(view, step, spec) is not None for spec in graph.carried_in)
        is_wrong = any(check_carried_in(view, step))
        return (
            has_givers
            and not is_wrong
            and all(each.view.cache_known[..., : step.tokens.stop].all() for each in self.kv_sources(step))
        )

    def alone(self, step: Step) -> Batch:
        """One call, exactly as fed if its mask and cache are in the trace."""
        return self._exact(step) if self.is_complete(step) else self.merged([step])

    def merged(self, steps: Sequence[Step]) -> Batch:
        view, graph = self.view, self.view.call(steps[0]).graph
        tokens = range(steps[0].start, steps[-1].tokens.stop)
        at = slice(tokens.start, tokens.stop)
        return Batch(
            graph,
            tokens,
            real=range(len(tokens)),
            entry=view.entry[at],
            cos=view.cos[at],
            sin=view.sin[at],
            mask=partial(self._merged_mask, steps),
            past=partial(self._merged_past, steps),
            ids=view.conversation.ids[at],
            states=partial(self._states, steps[0]),
            earlier=partial(self._earlier, steps[0]),
        )

    def full_inputs(self, step: Step) -> dict[str, Array]:
        """Native inputs for running the call again. What the trace lacks is made as our scheduler would."""
        view, call = self.view, self.view.call(step)
        graph, conversation = call.graph, view.conversation
        made = [
            (None if graph.embeds else graph.entry, step.padded(view.entry[step.tokens])),
            *token_inputs(graph, step, conversation.ids[step.tokens].clip(0)),
            *((each.call(step).graph.cos, step.padded(each.cos[step.tokens])) for each in view.by_group),
            *((each.call(step).graph.sin, step.padded(each.sin[step.tokens])) for each in view.by_group),
            (graph.positions, step.padded(conversation.positions[step.tokens])),
            *((spec, np.asarray(carried_value(view, step, spec))) for spec in graph.carried_in),
            *((port.past, state) for port, state in self._states_to_feed(step).items()),
        ]
        inputs = {spec.name: spec.encode(rows).reshape(spec.shape) for spec, rows in made if spec}
        inputs |= call.inputs
        has_index = graph.index is None or graph.index.name in call.inputs
        for group in () if self.is_complete(step) and has_index else view.by_group:
            inputs |= self._own_attention_inputs(step, group)
        return inputs

    def as_run_again(self, batch: Batch) -> Batch:
        """With the recurrent states that `full_inputs` has."""
        step = self.view.conversation.step_of(batch.tokens.start)

        def states(layer: int) -> States:
            fed = {port: state for port, state in self._states_to_feed(step).items() if port.layer == layer}
            return {port.kind: port.past.decode(port.past.encode(state)) for port, state in fed.items()}

        return replace(batch, states=states, earlier=lambda: None)

    def kv_sources(self, step: Step) -> list["Batching"]:
        """The earlier shards whose keys and values it reads."""
        graph = self.view.call(step).graph
        given = filter(None, (step.pipeline.giver(graph, spec) for spec in graph.carried_in))
        shards = {giver.shard for giver, spec in given if any(spec == port.new for port in giver.cache)}
        return [self.earlier[shard - 1] for shard in shards]

    def _states(self, step: Step, layer: int) -> States | None:
        if not shows_its_states(self.view, step):
            return None
        return {
            port.kind: known_state(self.view, step, port)
            for port in self.view.call(step).graph.states
            if port.layer == layer
        }

    def _earlier(self, step: Step) -> Batch | None:
        before = None if shows_its_states(self.view, step) else step_before(self.view, step)
        return self.merged([before]) if before else None

    def _states_to_feed(self, step: Step) -> dict[StatePort, Array]:
        """Where the trace does not show them, the calls before are run again for them."""
        view, chain = self.view, [step]
        while chain[0] not in self._states_on_host and not shows_its_states(view, chain[0]):
            chain.insert(0, step_before(view, chain[0]) or view.conversation.steps[0])
        for before, after in pairwise(chain):
            with OrtBackend() as backend:
                given = run_alone(backend, view.call(before).graph, self.full_inputs(before))
            ports = zip(view.call(before).graph.states, view.call(after).graph.states, strict=True)
            self._states_on_host[after] = {
                taking: giving.new.decode(given[giving.new.name]) for giving, taking in ports
            }
        return self._states_on_host.get(step) or {
            port: known_state(view, step, port) for port in view.call(step).graph.states
        }

    def _owner(self, layer: int) -> "Batching":
        return next(shard for shard in (self, *self.earlier) if layer in shard.view.graph.layers)

    def _merged_past(self, steps: Sequence[Step], layer: int) -> Rows:
        owner = self._owner(layer)
        graph = owner.view.call(steps[0]).graph
        past = owner.pasts.get(graph, owner.view.cache)[layer - graph.layers.start, :, :, : steps[-1].start]
        if owner is self:
            return past
        tokens = slice(steps[0].start, steps[-1].tokens.stop)
        return joined(past, [owner.view.tap(Tap(layer, kind))[0][tokens].swapaxes(0, 1) for kind in KINDS])

    def _exact_past(self, step: Step, layer: int) -> Rows:
        owner = self._owner(layer)
        call = owner.view.call(step)
        if owner is self:
            return fed_past(call, layer=layer)
        outputs = output_taps(call.graph, call.outputs, range(call.graph.width))
        return joined(fed_past(call, layer=layer), [outputs[Tap(layer, kind)].swapaxes(0, 1) for kind in KINDS])

    def _merged_mask(self, steps: Sequence[Step], group_name: GroupName) -> Array:
        """A row sees its own call among the batch's columns, and earlier calls in the past, as they were fed back."""
        first, slots, stop = steps[0].start, steps[-1].start, steps[-1].tokens.stop
        seen = np.zeros((stop - first, slots + stop - first), bool)
        for step in steps:
            sight = self.view.conversation.lineage.sight(step, self.windows[group_name])
            rows = slice(step.start - first, step.tokens.stop - first)
            seen[rows, : step.start] = sight[:, : step.start]
            seen[rows, slots + rows.start : slots + rows.stop] = sight[:, step.start :]
        return np.where(seen, np.float32(0), HARD)

    def _exact(self, step: Step) -> Batch:
        """Pad rows count too, since a wrong mask may show them."""
        view, call = self.view, self.view.call(step)
        graph = call.graph
        cos, sin = step.padded(view.cos[step.tokens]), step.padded(view.sin[step.tokens])
        for group in graph.groups:
            for table, spec in ((cos, group.cos), (sin, group.sin)):
                if (fed := fed_rows(call, spec)) is not None:
                    table[:, view.rotary.columns(group.name)] = fed
        entry = fed_ids(call) if graph.embeds else fed_rows(call, graph.entry)
        return Batch(
            graph,
            step.tokens,
            real=step.rows,
            entry=step.padded(view.entry[step.tokens]) if entry is None else entry,
            cos=cos,
            sin=sin,
            mask=lambda group_name: np.asarray(fed_mask(in_group(call, group_name))),
            past=partial(self._exact_past, step),
            ids=step.padded(view.conversation.ids[step.tokens]),
            states=partial(self._states, step),
            earlier=partial(self._earlier, step),
        )

    def _own_attention_inputs(self, step: Step, view: ShardView) -> dict[str, Array]:
        graph, attention = view.call(step).graph, self.attention(step, view)
        past, tokens = self.pasts.get(self.view.call(step).graph, self.view.cache), attention.in_sight
        opened = np.arange(graph.columns) == graph.slots + always_seen(step)[:, None]
        opened[step.rows] = attention.expected_open(np.arange(len(tokens)))
        made = attention_inputs(graph, np.where(opened, np.float32(0), np.float32(BLOCKED)), len(tokens))
        for port in graph.cache:
            if port.past:
                rows = past[stacked_at(graph, port)][:, tokens, : port.head_size]
                made.append((port.past, port.from_rows(np.pad(rows, ((0, 0), (0, graph.slots - len(tokens)), (0, 0))))))
        return {spec.name: spec.encode(values).reshape(spec.shape) for spec, values in made}


def batch_shards(bundle: Bundle, views: Sequence[ShardView], windows: Mapping[GroupName, int | None]) -> list[Batching]:
    shards: list[Batching] = []
    for view in track(views, "Checking inputs"):
        siblings = [graph for graph in bundle.graphs if graph.shard == view.graph.shard]
        tolerances = {graph: tolerance(graph, siblings) for graph in siblings}
        shards.append(_batch_calls(Batching(view, windows, tolerances, {}, tuple(shards))))
    return shards


class _FedPasts:
    """Gathers the cache as each graph was fed it. Calls can be merged for as long as they agree on it."""

    def __init__(self, view: ShardView) -> None:
        self._view = view
        self.rows: dict[Graph, Array] = {}
        self._relied_on: dict[tuple[Graph, GroupName], Array] = {}  # by group, [tokens]

    def take(self, graph: Graph, group: Graph, tokens: Array, fed: Array) -> bool:
        if graph not in self.rows:
            self.rows[graph] = np.zeros_like(self._view.cache)
        relied_on = self._relied_on.setdefault((graph, group.group_name), np.zeros(len(self._view.entry), bool))
        is_old, rows = relied_on[tokens], self.rows[graph]
        old, old_in_fed = as_slice(tokens[is_old]), as_slice(np.flatnonzero(is_old))
        layers = sorted({port.layer - graph.layers.start for port in group.cache})
        if not all(np.array_equal(rows[layer][:, :, old], fed[layer][:, :, old_in_fed]) for layer in layers):
            return False
        for layer in layers:
            rows[layer][:, :, tokens[~is_old]] = fed[layer][:, :, ~is_old]
        relied_on[tokens] = True
        return True


def _batch_calls(shard: Batching) -> Batching:
    view, pasts = shard.view, _FedPasts(shard.view)
    shard = replace(shard, pasts=pasts.rows)
    mismatches: list[Mismatch] = []
    mergeable, separate, faulty = list[Step](), list[Step](), list[Step]()
    last_right: dict[Graph, AttentionInputs] = {}
    for step, call in view.calls():
        inputs = [shard.attention(step, group) for group in view.by_group if group.call(step).graph.groups]
        checks = [each.check(last_right.get(each.graph)) for each in inputs]
        wrong = [mismatch for each in checks for mismatch in each.mismatches]
        mismatches += wrong
        are_taken = (
            found.past is not None and pasts.take(call.graph, each.graph, found.tokens, found.past)
            for each, found in zip(inputs, checks, strict=True)
        )
        lends_rightly = all(step in kv_source.mergeable for kv_source in shard.kv_sources(step))
        (faulty if wrong else mergeable if lends_rightly and all(are_taken) else separate).append(step)
        if mergeable and mergeable[-1] is step:
            last_right |= {each.graph: each for each in inputs}
    if view.graph.states:  # a wrong mask tells a graph wrongly which rows are real, each graph in its own way
        faulty = [step for step in faulty if not any(each.role == "mask" and each.step is step for each in mismatches)]
    exact = [step for step in (*separate, *_first_few(faulty)) if shard.is_complete(step)]
    usable = _with_known_states(view, [*filter(shard.knows_its_entries, (*mergeable, *exact))])
    batches = [shard.merged(group) for group in _groups([step for step in mergeable if step in usable])]
    batches += [shard.alone(step) for step in exact if step in usable]
    batches.sort(key=lambda batch: batch.tokens.start)
    mismatches = [*_blamed(mismatches), *check_states(view)]
    return replace(shard, mismatches=mismatches, batches=batches, mergeable=frozenset(mergeable))


def _with_known_states(view: ShardView, steps: Sequence[Step]) -> set[Step]:
    """Those whose recurrent states the trace shows, or the reference can work out from the steps before."""
    known: set[Step] = set()
    for step in sorted(steps, key=lambda step: step.index):
        if shows_its_states(view, step) or step_before(view, step) in known:
            known.add(step)
    return known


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
    return follows and not step.pipeline.has_states and step.tokens.stop - group[0].start <= BATCH_ROWS
