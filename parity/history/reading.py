"""This room's entry: a trace as conversations, each with every shard's tensors in token order."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from context_bins.bundles.bundle import Bundle
from context_bins.contract.tensors import Array
from parity.history.missing_inputs import offset_in_keys, recovered_ids
from parity.history.offset import fed_offset, first_with_positions
from parity.history.shard_view import ShardView, view_shards
from parity.history.timeline import Conversation, Timeline, read_timeline
from parity.reference.model import Reference
from qnn_runner.feeds import Step
from qnn_runner.trace import Trace


@dataclass(frozen=True, eq=False)
class Viewed:
    """One conversation."""

    bundle: Bundle
    conversation: Conversation
    views: list[ShardView]
    offset: int | None  # that the host adds to every position; None if its first row is no position at all
    shows_positions: bool  # in its tables, or in its keys


@dataclass(frozen=True, eq=False)
class History:
    bundle: Bundle
    reference: Reference
    trace: Trace
    known_ids: Mapping[int, Array]  # padded, for steps whose calls do not show them
    timeline: Timeline
    chosen: Mapping[int, Step | None] = field(default_factory=dict)  # rivals taken in place of the likeliest reading

    def with_rival(self, index: int, rival: Step | None) -> "History":
        chosen = {**self.chosen, index: rival}
        return replace(self, timeline=read_timeline(self.bundle, self.trace, self.known_ids, chosen), chosen=chosen)

    def view(self, conversation: Conversation) -> Viewed:
        rotary = self.reference.rotary
        calls = [(step, call) for step in conversation.steps for call in conversation.calls_of(step)]
        first = first_with_positions(calls)
        if first:
            offset = fed_offset(*first, rotary.tables)
            return Viewed(self.bundle, conversation, view_shards(conversation, rotary, offset or 0), offset, True)
        views = view_shards(conversation, rotary)
        offset = offset_in_keys(self.reference, views)
        if offset:
            views = view_shards(conversation, rotary, offset)
        return Viewed(self.bundle, conversation, views, offset, offset is not None)


def read_history(
    bundle: Bundle, reference: Reference, trace: Trace, known_ids: Mapping[int, Array] | None = None
) -> History:
    """Ids that are neither in the trace nor in `known_ids` are recovered from the first shard's outputs."""
    ids = known_ids or recovered_ids(reference, trace)
    return History(bundle, reference, trace, ids, read_timeline(bundle, trace, ids))
