"""From calls to steps: which tokens each pass fed, and where a new conversation begins."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from context_bins.bundles.bundle import Bundle
from context_bins.contract.tensors import Array
from parity import policy
from parity.history.fed import Witnesses, witnesses
from parity.history.padding import Later, possible_rows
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
    def first_turn_length(self) -> int:
        """Of the prompt and its answer."""
        later_prompts = (step for step in self.steps if step.start > self.prompt_length and step.pipeline.width > 1)
        return next((step.start for step in later_prompts), len(self.ids))

    @property
    def unbroken(self) -> int:
        """How many tokens from the start are known."""
        return int(np.argmax(np.append(self.ids, UNKNOWN) == UNKNOWN))

    def step_of(self, token: int) -> Step:
        return next(step for step in self.steps if token in step.tokens)

    def calls_of(self, step: Step) -> list[TracedCall]:
        keys = [(step.index, graph.shard) for graph in step.pipeline.graphs]
        return [self.calls[key] for key in keys if key in self.calls]


@dataclass(frozen=True)
class Timeline:
    """One reading of a trace. A partial dump can have others."""

    conversations: list[Conversation]
    unplaced: list[int]  # steps whose place in a conversation nothing shows
    rivals: Mapping[int, list[Step | None]]  # by step, its other readings; None leaves it unplaced


def read_timeline(
    bundle: Bundle, trace: Trace, known_ids: Mapping[int, Array], chosen: Mapping[int, Step | None] | None = None
) -> Timeline:
    """`known_ids` has the padded ids for steps whose calls do not show them, and `chosen` has rivals to take."""
    reader = _Reader(bundle, trace, known_ids)
    groups: list[list[Step]] = []
    unplaced: list[int] = []
    rivals: dict[int, list[Step | None]] = {}
    for index in sorted(reader.calls):
        earlier = groups[-1] if groups else []
        if chosen and index in chosen:
            step = chosen[index]
        else:
            step, *rivals[index] = reader.readings(index, earlier, rivals)
        if step is None:
            unplaced.append(index)
        elif earlier and _continues(earlier[-1], step):
            earlier.append(step)
        else:
            groups.append([step])
    calls = {(call.step, call.graph.shard): call for call in trace}
    conversations = [Conversation(steps, calls, reader.ids(steps)) for steps in groups]
    return Timeline(conversations, unplaced, {index: others for index, others in rivals.items() if others})


def _continues(previous: Step, step: Step) -> bool:
    """Steps that are missing between the two are taken to have decoded one token each."""
    missing = step.index - previous.index - 1
    return step.start == previous.tokens.stop + missing


class _Reader:
    def __init__(self, bundle: Bundle, trace: Trace, known_ids: Mapping[int, Array]) -> None:
        self._bundle, self._known_ids = bundle, known_ids
        self.calls: dict[int, list[TracedCall]] = defaultdict(list)
        for call in trace:
            self.calls[call.step].append(call)
        self._count = cache(lambda index: self._witnesses(index).open_slots)

    def readings(
        self, index: int, earlier: Sequence[Step], rivals: Mapping[int, Sequence[object]]
    ) -> list[Step | None]:
        """The likeliest first."""
        first, now = self.calls[index][0], self._witnesses(index)
        pipeline = next(pipeline for pipeline in self._bundle.pipelines if first.graph in pipeline.graphs)
        start, *other_starts = [0] if index == 0 or pipeline.slots == 0 else self._starts(index, now, earlier)
        if start is None:
            return [None]
        rows, *other_rows = self._rows(index, now, start)
        readings: list[Step | None] = [Step(index, pipeline, start, each) for each in (rows, *other_rows)]
        for other in other_starts:
            readings.append(None if other is None else Step(index, pipeline, other, self._rows(index, now, other)[0]))
        # Without ids there may be more ways to pad this step, or the one before, than can be tried.
        is_open = bool(other_rows) and now.ids is None
        follows_open = bool(rivals.get(index - 1)) and self._witnesses(index - 1).ids is None
        if (is_open or follows_open) and now.opened is None:
            readings.append(None)
        return readings

    def ids(self, steps: list[Step]) -> Array:
        ids = np.full(steps[-1].tokens.stop, UNKNOWN)
        for step in steps:
            padded = self._witnesses(step.index).ids
            if padded is not None:
                real = padded[step.rows.start : step.rows.stop]
                is_token = (real >= 0) & (real < self._bundle.vocabulary)
                ids[step.start : step.tokens.stop] = np.where(is_token, real, UNKNOWN)
        return ids

    def _starts(self, index: int, now: Witnesses, earlier: Sequence[Step]) -> list[int | None]:
        """How many tokens may have come before the step. None stands for a number that nothing shows."""
        if not earlier:
            return [now.open_slots]
        previous = earlier[-1]
        missing = index - previous.index - 1
        continuing = previous.tokens.stop + missing
        if missing and (previous.pipeline.width > 1 or now.width > 1):
            return [now.open_slots]
        if missing and now.open_slots != continuing:
            return [continuing, now.open_slots]
        if now.width > 1 and previous.pipeline.width == 1:
            return self._starts_of_a_prompt(now, earlier)
        return [continuing]

    def _starts_of_a_prompt(self, now: Witnesses, earlier: Sequence[Step]) -> list[int | None]:
        """A host starts again, or from an earlier token, when its mask and its positions both say so."""
        continuing = earlier[-1].tokens.stop
        rewound = 0 if now.opened is None else now.open_slots
        if rewound is None or rewound >= continuing:
            return [continuing]
        clock_agrees = self._has_position_of(rewound, now, earlier)
        if now.opened is not None and clock_agrees is not None:
            return [rewound if clock_agrees else continuing]
        one_says_so = now.opened is not None or clock_agrees
        return [rewound, continuing] if one_says_so else [continuing, rewound]

    def _has_position_of(self, token: int, now: Witnesses, earlier: Sequence[Step]) -> bool | None:
        step = next((step for step in earlier if token in step.tokens), None)
        then = self._witnesses(step.index).clock if step else None
        if step is None or then is None or now.clock is None:
            return None
        position = then[step.rows[token - step.start]]
        return bool(np.isclose(now.clock, position, atol=policy.SAME_CLOCK).all(axis=1).any())

    def _rows(self, index: int, now: Witnesses, start: int) -> list[range]:
        recorded = self.calls[index][0].rows
        if recorded or now.width == 1:
            return [recorded or range(1)]
        return possible_rows(now, self._later(index, start), self._bundle.settings)

    def _later(self, index: int, start: int) -> Later:
        """The first mask after the step counts its rows, if only decoding lies between."""
        later = index + 1
        while self._decodes(later) and self._count(later) is None:
            later += 1
        count = self._count(later) if later in self.calls else None
        rows = None if count is None else count - start - (later - index - 1)
        clock = self._witnesses(index + 1).clock if self._decodes(index + 1) else None
        return Later(rows, None if clock is None else clock[0])

    def _decodes(self, index: int) -> bool:
        return index in self.calls and self.calls[index][0].graph.width == 1

    def _witnesses(self, index: int) -> Witnesses:
        return witnesses(self.calls[index], self._known_ids.get(index), self._bundle.settings.window)
