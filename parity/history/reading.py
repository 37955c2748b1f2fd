"""This room's entry: a trace as conversations, each with every shard's tensors in token order."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from context_bins.bundles.bundle import Bundle
from context_bins.contract.tensors import Array
from context_bins.findings import QnnRunnerError
from parity import policy
from parity.history.fed import fed_rows
from parity.history.loaded import Loaded
from parity.history.missing_inputs import offset_in_keys, recognised_past, recovered_ids
from parity.history.offset import fed_offset, first_with_positions
from parity.history.shard_view import ShardView, view_shards
from parity.history.timeline import Conversation, Placing, Timeline, read_timeline
from parity.reference.model import Reference
from parity.reference.rotary import Rotary
from qnn_runner.feeds import Step
from qnn_runner.trace import Trace


@dataclass(frozen=True, eq=False)
class ConversationView:
    """One conversation."""

    bundle: Bundle
    conversation: Conversation
    views: list[ShardView]
    tables: tuple[Array, Array]  # the cos and sin that each token should have been fed
    offset: int | None  # that the host adds to every position; None if its first row is no position at all
    shows_positions: bool  # in its tables, or in its keys
    goes_by_length: bool = False  # its RoPE is that for the text so far, and not for the whole context


@dataclass(frozen=True, eq=False)
class History:
    bundle: Bundle
    reference: Reference
    trace: Trace
    known_ids: Mapping[int, Array]  # padded, for steps whose calls do not show them
    loaded: Loaded | None
    timeline: Timeline
    chosen: Mapping[int, Placing | None] = field(default_factory=dict)  # rivals taken in place of the likeliest reading

    def with_rival(self, index: int, rival: Placing | None) -> "History":
        chosen = {**self.chosen, index: rival}
        timeline = read_timeline(self.bundle, self.trace, self.known_ids, self.loaded, chosen)
        return replace(self, timeline=timeline, chosen=chosen)

    def view(self, conversation: Conversation) -> ConversationView:
        if id(conversation) not in self._views:
            self._views[id(conversation)] = self._read(conversation)
        return self._views[id(conversation)]

    @cached_property
    def _views(self) -> dict[int, ConversationView]:
        """Each has read every output of its conversation, which in a dump are thousands of files."""
        return {}

    def _read(self, conversation: Conversation) -> ConversationView:
        rotary = self.reference.rotary
        self._refuse_turned_keys(conversation)
        calls = [(step, call) for step in conversation.steps for call in conversation.calls_of(step)]
        first = first_with_positions(calls)
        if first is None:
            offset = offset_in_keys(self.reference, view_shards(conversation, rotary))
            return self._viewed(conversation, offset, offset is not None)
        position = int(conversation.positions[first[0].start])
        group_name = first[1].graph.group_name
        offset = fed_offset(*first, position, rotary.of(group_name).tables)
        if offset is None:
            offset = fed_offset(*first, position, self.reference.rotary_for(1).of(group_name).tables)
        if conversation.loaded and conversation.loaded.offset is not None:
            offset = conversation.loaded.offset
        return self._viewed(conversation, offset, True)

    def _refuse_turned_keys(self, conversation: Conversation) -> None:
        shifting = [step for step in conversation.steps if conversation.link(step).shifts]
        if shifting and not self.reference.rotates_halves:
            raise QnnRunnerError(
                f"In step {shifting[0].index} the host turns its cached keys back. That is followed only in models "
                "whose every layer pairs channel i with i + half. Dump the steps before it."
            )

    def _viewed(self, conversation: Conversation, offset: int | None, shows_positions: bool) -> ConversationView:
        rotary, positions = self.reference.rotary, conversation.rope_positions + (offset or 0)
        cos, sin = rotary.tables(positions)
        by_length = False
        for step in conversation.steps if self._has_other_short_tables() else ():
            theirs = self.reference.rotary_for(int(positions[step.tokens].max()) + 1)
            if _fits_better(conversation, step, positions[step.tokens], theirs, rotary, by_length):
                cos[step.tokens], sin[step.tokens] = theirs.tables(positions[step.tokens])
                by_length = True
        views = view_shards(conversation, rotary, (cos, sin))
        return ConversationView(self.bundle, conversation, views, (cos, sin), offset, shows_positions, by_length)

    def _has_other_short_tables(self) -> bool:
        return not np.array_equal(self.reference.rotary_for(1).frequencies, self.reference.rotary.frequencies)


def _fits_better(
    conversation: Conversation, step: Step, positions: Array, rotary: Rotary, other: Rotary, as_before: bool
) -> bool:
    """Than the `other`, by the step's sin table. Where that cannot tell, a host is taken to do as it did before."""
    for call in conversation.calls_of(step):
        fed = fed_rows(call, call.graph.sin)
        if fed is not None:
            sines = (each.of(call.graph.group_name).tables(positions)[1] for each in (rotary, other))
            error, others = (np.abs(fed[step.rows] - sin).max() for sin in sines)
            return as_before if error == others else bool(error < others and error < policy.SAME_POSITION)
    return as_before


def read_history(
    bundle: Bundle, reference: Reference, trace: Trace, known_ids: Mapping[int, Array] | None = None
) -> History:
    """Ids that are neither in the trace nor in `known_ids` are recovered from the first shard's outputs."""
    ids = known_ids or recovered_ids(reference, trace)
    first_step = read_timeline(bundle, [call for call in trace if call.step == 0], ids).conversations
    loaded = recognised_past(reference, first_step[0]) if first_step else None
    return History(bundle, reference, trace, ids, loaded, read_timeline(bundle, trace, ids, loaded))
