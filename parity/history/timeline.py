"""From calls to steps: which tokens each pass fed, which ones they follow, and where a new conversation begins."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache

import numpy as np

from context_bins.bundles.bundle import Bundle
from context_bins.contract.graphs import Pipeline
from context_bins.contract.images import FIRST_IMAGE_ID, is_image, rope_positions
from context_bins.contract.tensors import Array
from parity.history.drafts import Tree, as_a_chain, find_tree
from parity.history.fed import StepInputs, witnesses
from parity.history.lineage import ROOT, Lineage, Link, Past
from parity.history.links import read_links
from parity.history.loaded import Loaded
from parity.history.padding import LaterSteps, possible_rows
from parity.history.prefix_matching import UNKNOWN, PrefixMatcher, Transcript
from qnn_runner.feeds import Step
from qnn_runner.trace import Trace, TracedCall

__all__ = ["UNKNOWN", "Conversation", "Placing", "Timeline", "read_timeline"]


@dataclass(frozen=True, eq=False)
class Conversation:
    """Steps that build on one cache. In a partial dump some steps, calls and ids are missing.

    A step's `start` and `tokens` are numbers in the lineage. They are positions too, until the host first goes back.
    """

    steps: list[Step]
    calls: Mapping[tuple[int, int], TracedCall]  # by step and shard
    ids: Array  # [tokens], UNKNOWN where they were not seen
    lineage: Lineage
    loaded: Loaded | None

    @cached_property
    def prompt_length(self) -> int:
        """Of the first request. All of a prompt's chunks are full, but for the first or the last."""
        last = self.steps[0]
        for step in self.steps[1:]:
            link = self.link(step)
            goes_on = step.pipeline.width > 1 and link.parent == step.start - 1 and not link.branches
            if not (goes_on and any(len(each.rows) == each.pipeline.width for each in (last, step))):
                break
            last = step
        return last.tokens.stop

    @cached_property
    def main_line(self) -> Array:
        """The first prompt and what was kept after it, as far as their ids are known."""
        for token in reversed(range(self.prompt_length, self.unbroken)):
            path = self.lineage.path(token)
            if self.prompt_length - 1 in path:
                return path
        return np.arange(min(self.prompt_length, self.unbroken))

    @property
    def first_turn_length(self) -> int:
        """Of the prompt and its answer, along the main line."""
        later_prompts = (step for step in self.steps if step.start > self.prompt_length and step.pipeline.width > 1)
        return int(np.searchsorted(self.main_line, next((step.start for step in later_prompts), len(self.ids))))

    @property
    def unbroken(self) -> int:
        """How many tokens from the start are known."""
        return int(np.argmax(np.append(self.ids, UNKNOWN) == UNKNOWN))

    @property
    def positions(self) -> Array:
        """[tokens], before the host's offset"""
        return self.lineage.positions

    @cached_property
    def rope_positions(self) -> Array:
        """The same, or [tokens, pairs] where images have positions on several axes."""
        return rope_positions(self.steps[0].pipeline.graphs[0].images, self.ids, self.positions, self.lineage.parents)

    def link(self, step: Step) -> Link:
        return self.lineage.links[step.index]

    def past(self, step: Step) -> Past:
        return self.lineage.past(self.link(step))

    def only_appends(self, last: Step) -> bool:
        """Whether, up to that step, each one just follows the one before."""
        return all(self.link(step) == Link(step.start - 1) for step in self.steps if step.index <= last.index)

    def step_of(self, token: int) -> Step:
        """For a token that no step of the trace fed, the next step."""
        return next(step for step in self.steps if token < step.tokens.stop)

    def calls_of(self, step: Step) -> list[TracedCall]:
        keys = [(step.index, graph.shard) for graph in step.pipeline.graphs]
        return [self.calls[key] for key in keys if key in self.calls]


@dataclass(frozen=True)
class Placing:
    """One reading of a step."""

    step: Step
    link: Link
    tree: Tree | None
    opens: bool = False  # a conversation, after `step.start` tokens that were not seen


@dataclass(frozen=True)
class Timeline:
    """One reading of a trace. A partial dump can have others."""

    conversations: list[Conversation]
    unplaced: list[int]  # steps whose place in a conversation nothing shows
    rivals: Mapping[int, list[Placing | None]]  # by step, its other readings; None leaves it unplaced


def read_timeline(
    bundle: Bundle,
    trace: Trace,
    known_ids: Mapping[int, Array],
    loaded: Loaded | None = None,
    chosen: Mapping[int, Placing | None] | None = None,
) -> Timeline:
    """`known_ids` has the padded ids for steps whose calls do not show them, and `chosen` has rivals to take."""
    reader = _Reader(bundle, trace, known_ids, loaded)
    for index in sorted(reader.by_step):
        placing, *others = placings = reader.placings(index)
        if chosen and index in chosen and chosen[index] in placings:
            placing = chosen[index]
        elif others:
            reader.rivals[index] = others
        reader.take(index, placing)
    conversations = [
        Conversation(
            transcript.steps, transcript.calls, np.array(transcript.ids), transcript.lineage, transcript.loaded
        )
        for transcript in reader.transcripts
    ]
    return Timeline(conversations, reader.unplaced, reader.rivals)


class _Reader:
    def __init__(self, bundle: Bundle, trace: Trace, known_ids: Mapping[int, Array], loaded: Loaded | None) -> None:
        self._bundle, self._known_ids, self._loaded = bundle, known_ids, loaded
        self._calls = {(call.step, call.graph.shard): call for call in trace}
        self.by_step: dict[int, list[TracedCall]] = defaultdict(list)
        for call in trace:
            self.by_step[call.step].append(call)
        self._inputs = lru_cache(maxsize=2)(self._read_inputs)
        self._count = cache(lambda index: self._inputs(index).open_slots)
        self.transcripts: list[Transcript] = []
        self.unplaced: list[int] = []
        self.rivals: dict[int, list[Placing | None]] = {}

    def placings(self, index: int) -> list[Placing | None]:
        """The likeliest first."""
        now = self._inputs(index)
        is_recorded = self.by_step[index][0].rows is not None
        tree = None if is_recorded or now.width == 1 else find_tree(now)
        likeliest, *other_rows = [tree.rows] if tree else self._rows(index, now)
        placings = self._with_rows(index, likeliest, tree)
        placings[1:1] = [self._with_rows(index, rows, tree)[0] for rows in other_rows]
        # Without ids there may be more ways to pad this step, or the one before, than can be tried.
        is_open = bool(other_rows) and now.ids is None
        follows_open = bool(self.rivals.get(index - 1)) and self._inputs(index - 1).ids is None
        if (is_open or follows_open) and now.opened is None:
            placings.append(None)
        return list(dict.fromkeys(placings))

    def take(self, index: int, placing: Placing | None) -> None:
        if placing is None:
            self.unplaced.append(index)
            return
        step, link, now = placing.step, placing.link, self._inputs(index)
        tree = placing.tree or as_a_chain(now, step.rows)
        if placing.opens:
            self.transcripts.append(Transcript(self._calls, self._loaded if index == 0 else None))
        link = replace(link, branches=tree.branches, doubt=link.doubt or tree.doubt)
        ids = np.full(len(step.rows), UNKNOWN) if now.ids is None else now.ids[step.rows]
        is_a_token = (ids >= 0) & ((ids < self._bundle.vocabulary) | (is_image(ids) & bool(self._bundle.images)))
        self.transcripts[-1].add(step, link, np.where(is_a_token, ids, UNKNOWN), now.rope_rows)

    def _with_rows(self, index: int, rows: range, tree: Tree | None) -> list[Placing | None]:
        now, pipeline = self._inputs(index), self._pipeline(index)

        def opening(unseen: int | None, doubt: str | None = None) -> Placing | None:
            if unseen is None:
                return None
            return Placing(Step(index, pipeline, unseen, rows), Link(unseen - 1, doubt=doubt), tree, opens=True)

        if index == 0 and self._loaded:
            return [opening(len(self._loaded.slots), self._loaded.doubt)]
        if index == 0 or pipeline.slots == 0:
            return [opening(0)]
        if not self.transcripts:
            return [opening(now.open_slots)]
        transcript = self.transcripts[-1]
        lineage, previous = transcript.lineage, transcript.steps[-1]
        missing = index - previous.index - 1
        step = Step(index, pipeline, len(lineage) + missing, rows)
        if not missing:
            links = read_links(PrefixMatcher(transcript, step, now, self.by_step[index]), self._room(pipeline))
            return [opening(0, link.doubt) if link.parent == ROOT else Placing(step, link, tree) for link in links]
        # Each missing step is taken to have decoded one token.
        link = replace(lineage.following(lineage.tip), parent=step.start - 1)
        count = int(lineage.held[-1]) + missing
        if now.open_slots == count:
            return [Placing(step, link, tree)]
        if previous.pipeline.width == pipeline.width == 1 and count <= pipeline.slots:
            return [Placing(step, link, tree), opening(now.open_slots)]
        return [opening(now.open_slots)]

    def _pipeline(self, index: int) -> Pipeline:
        graph = self.by_step[index][0].graph
        return next(pipeline for pipeline in self._bundle.pipelines if graph in pipeline.graphs)

    def _room(self, pipeline: Pipeline) -> int:
        """A host may make room as soon as one more chunk would not fit the widest graph of that context."""
        alike = [each for each in self._bundle.pipelines if each.context == pipeline.context and each.slots]
        return min(each.slots - (each.width - 1) * (pipeline.width > 1) for each in alike)

    def _rows(self, index: int, now: StepInputs) -> list[range]:
        recorded = self.by_step[index][0].rows
        if recorded or now.width == 1:
            return [recorded or range(1)]
        if self._bundle.images and now.ids is not None:  # a run of placeholders is no padding
            distinct = FIRST_IMAGE_ID + np.arange(now.width)
            now = replace(now, ids=np.where(now.ids == self._bundle.images.marks.placeholder, distinct, now.ids))
        return possible_rows(now, self._later(index, self._count_before(index)), self._bundle.settings)

    def _count_before(self, index: int) -> int:
        """Of the tokens in the cache, as well as that can be said before the padding is known."""
        if index == 0 or self._pipeline(index).slots == 0:
            return len(self._loaded.slots) if self._loaded and index == 0 else 0
        held = int(self.transcripts[-1].lineage.held[-1]) if self.transcripts else 0
        by_mask = self._count(index)
        is_next = bool(self.transcripts) and self.transcripts[-1].steps[-1].index == index - 1
        return held if by_mask is None or (is_next and by_mask > held) else by_mask

    def _later(self, index: int, count_before: int) -> LaterSteps:
        """The first mask after the step counts its rows, if only decoding lies between."""
        later = index + 1
        while self._decodes(later) and self._count(later) is None:
            later += 1
        count = self._count(later) if later in self.by_step else None
        rows = None if count is None else count - count_before - (later - index - 1)
        rope_rows = self._inputs(index + 1).rope_rows if self._decodes(index + 1) else None
        return LaterSteps(rows, None if rope_rows is None else rope_rows[0], may_be_a_draft=count_before > 0)

    def _decodes(self, index: int) -> bool:
        return index in self.by_step and self.by_step[index][0].graph.width == 1

    def _read_inputs(self, index: int) -> StepInputs:
        """Positions on several axes do not count the tokens, and so are no witness."""
        shown = witnesses(self.by_step[index], self._known_ids.get(index), self._bundle.settings.window)
        has_axes = self._bundle.images is not None and self._bundle.images.axes is not None
        return replace(shown, rope_rows=None) if has_axes else shown
