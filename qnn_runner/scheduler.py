"""The host loop: prefill in chunks, hand over to the token graphs, decode."""

from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from context_bins.bundles.bundle import Bundle
from context_bins.contract.graphs import Graph, Pipeline
from context_bins.contract.images import rope_positions
from context_bins.contract.tensors import Array, TensorSpec
from context_bins.findings import QnnRunnerError
from context_bins.system.progress import log, track
from qnn_runner import feeds
from qnn_runner.backends.fit import Fit
from qnn_runner.backends.protocol import Backend, Call, Slice
from qnn_runner.cache import ShardCache, ShardStates, buffer_name, conversion, hand_over
from qnn_runner.feeds import Step
from qnn_runner.sampling import greedy

Stop = Literal["eos", "length", "context"]


class Scheduler:
    """Drives a bundle's shards on a backend. `ids` are the tokens in the cache; further calls continue them.

    Each step takes the smallest context that fits, among `pipelines` or else among all of the bundle's.
    """

    def __init__(self, bundle: Bundle, backend: Backend, pipelines: Sequence[Pipeline] = ()) -> None:
        bundle.require_graphs()
        self.bundle, self.backend, self._pipelines = bundle, backend, pipelines or bundle.pipelines
        self.fit = backend.prepare(bundle.graphs)
        self._steps, self._claim = 0, object()
        bundle.require_tables()
        groups = [group for graph in bundle.graphs for group in graph.groups]
        self._windows = {group.name: bundle.group_window(group.name) for group in groups}
        self._frequencies = {
            group.name: bundle.group_rope(group.name).frequencies(group.cos.shape[-1], bundle.context)
            for group in groups
            if group.cos
        }
        rings = [group.slots for group in groups if group.update == "ring"]
        self._rewindable = 0 if bundle.has_states else min(rings, default=bundle.context)  # tokens
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.ids: list[int] = []
        shards = zip(*(pipeline.graphs for pipeline in self.bundle.pipelines), strict=True)
        self._caches = {
            (graphs[0].shard, group_name): ShardCache(
                self.backend, [graph.by_group[group_name] for graph in graphs if group_name in graph.by_group]
            )
            for graphs in shards
            for group_name in graphs[0].by_group
        }
        self._states = {graph.shard: ShardStates(self.backend) for graph in self.bundle.pipelines[0].graphs}
        self._buffers: dict[Graph, dict[str, str]] = {}
        self._written: dict[str, int | None] = {}  # for each mask or table buffer, the step that it is for
        self._loaded: Graph | None = None
        self._ran: list[tuple[Graph, Step]] = []  # whose new rows are not in the cache yet

    def generate(
        self, prompt: Sequence[int], limit: int, sample: Callable[[Array], int] = greedy, stop_ids: Collection[int] = ()
    ) -> Generator[int, None, Stop]:
        """Yield up to `limit` tokens, a stop token included, and return why it ended."""
        if self.fit is Fit.FROM_DISK:
            log.info("The shards do not fit in memory together, so every token reads them from disk again.")
        logits = self.prefill(prompt)
        if np.isnan(logits).any():
            log.info("Warning: the logits are NaN, so the tokens mean nothing. `parity` finds where that starts.")
        for count in track(range(1, min(limit, self.bundle.context + 1) + 1), "Generating"):
            yield (token := sample(logits))
            if token in stop_ids:
                return "eos"
            if count == limit:
                break
            if all(pipeline.slots < len(self.ids) for pipeline in self._pipelines):
                return "context"
            logits = self.decode(token)
        return "length"

    def prefill(self, prompt: Sequence[int]) -> Array:
        """Feed a prompt, and give the logits for the token after it."""
        steps = self.plan(prompt, [])
        for step in track(steps, "Reading the prompt"):
            self._run_step(step)
        return self._exit(steps[-1], self.bundle.shards, last_only=True).ravel()

    def decode(self, token: int) -> Array:
        [step] = self.plan([], [token])
        self._run_step(step)
        return self._exit(step, self.bundle.shards, last_only=True).ravel()

    def replay(
        self, prompt: Sequence[int], continuation: Sequence[int], by_shard: bool | None = None
    ) -> Iterator[Array]:
        """Feed known ids, and yield each step's logits as [rows, vocabulary].

        `by_shard` takes every step through one shard before the next is loaded. That is the default for a model
        that would otherwise be read from disk for each step.
        """
        steps = self.plan(prompt, continuation)
        if self.bundle.carries or not (self.fit is Fit.FROM_DISK if by_shard is None else by_shard):
            for step in track(steps, "Replaying"):
                self._run_step(step)
                yield self._exit(step, self.bundle.shards)
            return
        entries, last = [self._step_ids(step) for step in steps], self.bundle.shards
        for shard in range(1, last):
            entries = self.replay_shard(shard, steps, entries)
            self._make_room(shard)
        yield from self._exits(last, steps, entries)  # one by one, since all the logits together can take gigabytes
        self._make_room(last)

    def replay_shard(self, shard: int, steps: Sequence[Step], entries: Sequence[Array]) -> list[Array]:
        """Run one shard alone on each step's ids or hidden state, and give what it makes of them."""
        return list(self._exits(shard, steps, entries))

    def _exits(self, shard: int, steps: Sequence[Step], entries: Sequence[Array]) -> Iterator[Array]:
        if self.bundle.pipelines[0].graphs[shard - 1].carried_in:
            raise QnnRunnerError(
                f"Shard {shard} takes more than the hidden state from those before it, so it cannot run by itself. "
                "Run the whole bundle."
            )
        for step, entry in zip(track(steps, f"Replaying shard {shard}"), entries, strict=True):
            graph = step.pipeline.graphs[shard - 1]
            if not graph.embeds:
                self._write(graph, graph.entry, step.padded(entry))
            self._run_graph(graph, step, entry if graph.embeds else self._step_ids(step))
            self._update_caches()
            yield self._exit(step, shard)

    def warm_up(self) -> None:
        """Run every graph once, so that it is loaded. This empties the cache."""
        for pipeline in self.bundle.pipelines:
            self.rewind()
            self._run_step(replace(self.plan([], [0])[0], pipeline=pipeline))
        self.rewind()

    def rewind(self, tokens: int = 0) -> None:
        """Keep only the first tokens. They are fed again if a ring or a recurrent state has been written over."""
        is_written_over = self._rewindable < len(self.ids) and 0 < tokens < len(self.ids)
        kept, again = (0, self.ids[:tokens]) if is_written_over else (tokens, [])
        del self.ids[kept:]
        for cache in self._caches.values():
            cache.rewind(kept)
        if again:
            self.prefill(again)

    def plan(self, prompt: Sequence[int], continuation: Sequence[int]) -> list[Step]:
        """Take the ids on and give the steps that will feed them: the prompt in chunks, the rest one by one."""
        self._check([*prompt, *continuation])
        self._regain_backend()
        steps = feeds.plan_steps(self._pipelines, self._steps, len(self.ids), len(prompt), len(continuation))
        self.ids += [*prompt, *continuation]
        self._steps += len(steps)
        return steps

    def _make_room(self, shard: int) -> None:
        """Where memory is short, a finished shard's cache goes with its graphs. A further call fills it again."""
        self.backend.unload()
        if self.fit is Fit.FROM_DISK:
            for group_name in self.bundle.pipelines[0].graphs[shard - 1].by_group:
                self._caches[shard, group_name].release()
            self._claim = object()

    def _regain_backend(self) -> None:
        """Another scheduler on the same backend overwrites the cache, which then has to be filled again."""
        if self.backend.claim(self._claim) and self._buffers:
            earlier, self.fit = self.ids, self.backend.prepare(self.bundle.graphs)
            self._start_afresh()
            if earlier:
                self.prefill(earlier)

    def _check(self, ids: Sequence[int]) -> None:
        if not ids:
            raise QnnRunnerError("The prompt has no tokens. Give some text or ids.")
        if (total := len(self.ids) + len(ids)) > self.bundle.context:
            raise QnnRunnerError(
                f"The prompt is too long: {total} tokens for a context of {self.bundle.context}. "
                "Shorten it, or export with a larger --context."
            )
        text = self.bundle.images.as_text(ids) if self.bundle.images else ids
        if (stray := next((token for token in text if not 0 <= token < self.bundle.vocabulary), None)) is not None:
            raise QnnRunnerError(
                f"Token id {stray} is outside the vocabulary of {self.bundle.vocabulary}. Use this model's tokenizer."
            )

    def _run_step(self, step: Step) -> None:
        graphs, ids = step.pipeline.graphs, self._step_ids(step)
        for before, graph in zip((None, *graphs), graphs, strict=False):
            if before:
                self._hand_over(before, before.exit, graph, graph.entry)
            for spec in graph.carried_in:
                if given := step.pipeline.giver(graph, spec):
                    self._hand_over(*given, graph, spec)
            self._run_graph(graph, step, ids)
        self._update_caches()

    def _hand_over(self, giver: Graph, sent: TensorSpec, taker: Graph, wanted: TensorSpec) -> None:
        hand_over(self.backend, self._slice(giver, sent), self._slice(taker, wanted), conversion(sent, wanted))

    def _run_graph(self, graph: Graph, step: Step, ids: Array) -> None:
        if self.fit is not Fit.TOGETHER and graph is not self._loaded:
            self.backend.unload()
        self._loaded = graph
        self._write_inputs(graph, step, ids)
        for group_name, group in graph.by_group.items():
            self._caches[graph.shard, group_name].before(group, step)
        self._states[graph.shard].before(graph, step)
        self.backend.run([Call(graph, self._bound(graph), step.index, step.rows)])
        self._ran.append((graph, step))

    def _update_caches(self) -> None:
        """Not before the step is over, since a later shard may read an earlier one's cache as it was."""
        for graph, step in self._ran:
            for group_name, group in graph.by_group.items():
                self._caches[graph.shard, group_name].after(group, step)
        self._ran.clear()

    def _step_ids(self, step: Step) -> Array:
        return np.array(self.ids[step.start : step.tokens.stop])

    def _write_inputs(self, graph: Graph, step: Step, ids: Array) -> None:
        pad = self.bundle.settings.pad_id or 0
        inputs = feeds.token_inputs(graph, step, ids, pad if 0 < pad < self.bundle.vocabulary else 0)
        if graph.positions and self._is_due(graph, step, graph.positions):
            inputs.append((graph.positions, feeds.positions(step)))
        for group_name, group in graph.by_group.items():
            if self._is_due(graph, step, group.mask, group.index):
                mask = feeds.attention_mask(step, group, self._windows[group_name])
                inputs += feeds.attention_inputs(group, mask, step.start)
            if group.cos and group.sin and self._is_due(graph, step, group.cos, group.sin):
                tables = feeds.rope_tables(
                    self.bundle.group_rope(group_name), self._frequencies[group_name], self._rope_positions(step)
                )
                inputs += zip((group.cos, group.sin), tables, strict=True)
        for spec, real in inputs:
            self._write(graph, spec, real)

    def _rope_positions(self, step: Step) -> Array:
        if self.bundle.images is None:
            return feeds.positions(step)
        ids = np.array(self.ids[: step.tokens.stop])
        return step.padded(rope_positions(self.bundle.images, ids, np.arange(len(ids)))[step.start :])

    def _is_due(self, graph: Graph, step: Step, *specs: TensorSpec | None) -> bool:
        buffers = [self._bound(graph)[spec.name] for spec in specs if spec]
        due = any(self._written[buffer] != step.index for buffer in buffers)
        self._written |= dict.fromkeys(buffers, step.index)
        return due

    def _write(self, graph: Graph, spec: TensorSpec, real: Array) -> None:
        self.backend.write(self._slice(graph, spec), spec.encode(real).reshape(spec.shape))

    def _exit(self, step: Step, shard: int, last_only: bool = False) -> Array:
        graph = step.pipeline.graphs[shard - 1]
        rows = step.rows if graph.exit_rows == graph.width else range(1)
        rows = rows[-1:] if last_only else rows
        part = Slice(self._bound(graph)[graph.exit.name], len(graph.exit.shape) - 2, rows.start, rows.stop)
        return graph.exit.decode(self.backend.read(part)).reshape(len(rows), -1)

    def _slice(self, graph: Graph, spec: TensorSpec) -> Slice:
        return Slice(self._bound(graph)[spec.name])

    def _bound(self, graph: Graph) -> dict[str, str]:
        """The buffer of each tensor. Shards share a mask or table where they store it alike."""
        if graph not in self._buffers:
            buffers = {spec.name: buffer_name(graph, spec) for spec in (*graph.inputs, *graph.outputs)}
            looked_up = (lookup.spec for lookup in graph.lookups)
            own = (graph.entry, graph.ids, *looked_up, *graph.zeros, *graph.carried_in, *graph.outputs)
            for spec in filter(None, dict.fromkeys(own)):
                self.backend.allocate(buffers[spec.name], spec)
            of_groups = (spec for group in graph.groups for spec in (group.mask, group.index, group.cos, group.sin))
            for spec in filter(None, (*of_groups, graph.positions)):
                buffers[spec.name] = shared = repr(spec)
                if shared not in self._written:
                    self.backend.allocate(shared, spec)
                    self._written[shared] = None
            self._buffers[graph] = buffers
        return self._buffers[graph]
