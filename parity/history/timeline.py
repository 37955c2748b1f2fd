"""From calls to steps: which tokens each pass fed, and where a new conversation begins."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from context_bins.bundles.bundle import Bundle
from context_bins.contract.tensors import Array
from parity.history.padding import Witnesses, real_rows
from qnn_runner.feeds import Step
from qnn_runner.trace import Trace, TracedCall

UNKNOWN = -1


@dataclass(frozen=True, eq=False)
class Conversation:
    """Steps that build on one cache. In a partial dump some steps, calls and ids are missing."""

    steps: list[Step]
    calls: Mapping[tuple[int, int], TracedCall]  # by step and shard
    ids: Array  # [tokens], UNKNOWN where they were not seen

    @property
    def prompt_length(self) -> int:
        first_decode = next((step for step in self.steps[1:] if step.pipeline.width == 1), None)
        return first_decode.start if first_decode else len(self.ids)

    @property
    def unbroken(self) -> int:
        """How many tokens from the start are known."""
        return int(np.argmax(np.append(self.ids, UNKNOWN) == UNKNOWN))

    def step_of(self, token: int) -> Step:
        return next(step for step in self.steps if token in step.tokens)


def open_columns(mask: Array) -> Array:
    """Softmax only sees differences, so the open columns are those at the mask's highest level."""
    top = np.nanmax(mask)
    return np.asarray(mask >= top - min(1, (top - np.nanmin(mask)) / 4))


def fed_mask(call: TracedCall) -> Array | None:
    spec = call.graph.mask
    return spec.decode(call.inputs[spec.name]).reshape(spec.shape[-2:]) if spec and spec.name in call.inputs else None


def fed_ids(call: TracedCall) -> Array | None:
    graph = call.graph
    return call.inputs[graph.entry.name].reshape(-1) if graph.embeds and graph.entry.name in call.inputs else None


def conversations(bundle: Bundle, trace: Trace, known_ids: Mapping[int, Array]) -> list[Conversation]:
    """`known_ids` has, by step, the padded ids for steps whose calls do not show them."""
    by_step: dict[int, list[TracedCall]] = defaultdict(list)
    for call in trace:
        by_step[call.step].append(call)
    reader = _Reader(bundle, by_step, known_ids)
    for index in sorted(by_step):
        reader.add(index)
    calls = {(call.step, call.graph.shard): call for call in trace}
    return [Conversation(steps, calls, reader.ids(steps)) for steps in reader.groups]


class _Reader:
    def __init__(self, bundle: Bundle, calls: Mapping[int, list[TracedCall]], known_ids: Mapping[int, Array]) -> None:
        self._bundle, self._calls, self._known_ids = bundle, calls, known_ids
        self.groups: list[list[Step]] = []

    def add(self, index: int) -> None:
        first, now = self._calls[index][0], self._witnesses(index)
        pipeline = next(pipeline for pipeline in self._bundle.pipelines if first.graph in pipeline.graphs)
        previous = self.groups[-1][-1] if self.groups else None
        start = 0 if pipeline.slots == 0 else self._start(index, now, previous)
        if start is None:
            return
        rows = first.rows or range(1)
        if first.rows is None and now.width > 1:
            following = self._witnesses(index + 1) if index + 1 in self._calls else None
            rows = real_rows(now, following, start, self._bundle.settings)
        if previous is None or start < previous.tokens.stop:
            self.groups.append([])
        self.groups[-1].append(Step(index, pipeline, start, rows))

    def ids(self, steps: list[Step]) -> Array:
        ids = np.full(steps[-1].tokens.stop, UNKNOWN)
        for step in steps:
            if (padded := self._ids(step.index)) is not None:
                real = padded[step.rows.start : step.rows.stop]
                ids[step.start : step.tokens.stop] = np.where(
                    (real >= 0) & (real < self._bundle.vocabulary), real, UNKNOWN
                )
        return ids

    def _start(self, index: int, now: Witnesses, previous: Step | None) -> int | None:
        """How many tokens came before the step, or None where a gap in the dump hides that."""
        if index == 0:
            return 0
        if previous is None:
            return now.open_slots
        missing = index - previous.index - 1
        if missing and (previous.pipeline.width > 1 or now.width > 1):
            return None if now.open_slots is None else max(now.open_slots, previous.tokens.stop + missing)
        if now.width > 1 and previous.pipeline.width == 1 and self._rewinds(now):
            return now.open_slots
        return previous.tokens.stop + missing

    def _rewinds(self, now: Witnesses) -> bool:
        """A host starts again, or from an earlier token, when its mask and its positions both say so."""
        slots, steps = now.open_slots, self.groups[-1]
        if slots is None or now.clock is None or (step := next((s for s in steps if slots in s.tokens), None)) is None:
            return False
        then = self._witnesses(step.index).clock
        if then is None:
            return slots == 0
        position = then[step.rows[slots - step.start]]
        return bool(np.isclose(now.clock, position, atol=1e-2).all(axis=1).any())

    def _ids(self, index: int) -> Array | None:
        seen = (ids for call in self._calls[index] if (ids := fed_ids(call)) is not None)
        return next(seen, self._known_ids.get(index))

    def _witnesses(self, index: int) -> Witnesses:
        calls = self._calls[index]
        mask = next((mask for call in calls if (mask := fed_mask(call)) is not None), None)
        clock = next((clock for call in calls if (clock := _clock(call)) is not None), None)
        return Witnesses(
            calls[0].graph.width,
            self._ids(index),
            None if mask is None else open_columns(mask),
            clock,
            self._bundle.settings.window,
        )


def _clock(call: TracedCall) -> Array | None:
    graph = call.graph
    specs = [spec for spec in (graph.cos, graph.sin, graph.positions) if spec and spec.name in call.inputs]
    parts = [spec.decode(call.inputs[spec.name]).reshape(graph.width, -1) for spec in specs]
    return np.nan_to_num(np.concatenate(parts, axis=1), posinf=0, neginf=0) if parts else None
