"""A conversation as the reference needs it to run freely: who sees whom, at which position."""

import numpy as np

from context_bins.contract.tensors import Array
from parity.history.reading import ConversationView
from parity.reference.batch import BATCH_ROWS, Segment


def segments_of(sequence: ConversationView, count: int, window: int | None) -> list[Segment]:
    """For the first so many tokens. A stretch ends where keys are turned, since all its rows read the same ones."""
    seen, rotations = _sight(sequence, count, window)
    starts, cuts = [0], _where_states_pass(sequence) if sequence.bundle.has_states else set()
    for token in range(1, count):
        start = starts[-1]
        sees_other_turns = (rotations[token] != rotations[start])[:count][seen[token]].any()
        if token - start == BATCH_ROWS or sees_other_turns or token in cuts:
            starts.append(token)
    cos, sin = sequence.tables
    segments = []
    for start, stop in zip(starts, [*starts[1:], count], strict=True):
        rotation = sequence.views[0].rotary.rotation(rotations[start][:start]) if rotations[start].any() else None
        ids = sequence.conversation.ids[start:stop]
        segments.append(
            Segment(range(start, stop), ids, cos[start:stop], sin[start:stop], seen[start:stop, :stop], rotation)
        )
    return segments


def _where_states_pass(sequence: ConversationView) -> set[int]:
    """Only a stretch's last token leaves a recurrent state. So one begins with each call, where a token goes back,
    and after the token that it goes back to."""
    parents = sequence.conversation.lineage.parents.tolist()
    forks = {each for token, parent in enumerate(parents) if parent != token - 1 for each in (token, parent + 1)}
    return forks | {step.start for step in sequence.conversation.steps}


def _sight(sequence: ConversationView, count: int, window: int | None) -> tuple[Array, list[Array]]:
    """Which tokens each one sees, and by how many positions it finds their keys turned."""
    conversation, total = sequence.conversation, len(sequence.conversation.ids)
    seen, unturned = np.zeros((total, total), bool), np.zeros(total, int)
    rotations, done = [unturned] * total, 0
    for step in conversation.steps:
        for token in range(done, step.start):  # no step of the trace fed these
            seen[token, conversation.lineage.path(token)[-(window or 0) :]] = True
        seen[step.start : step.tokens.stop, : step.tokens.stop] = conversation.lineage.sight(step, window)
        past, done = conversation.past(step), step.tokens.stop
        if past.shift_counts.any():
            rotated = unturned.copy()
            rotated[past.tokens] = past.shift_counts
            rotations[step.start : done] = [rotated] * len(step.rows)
    return seen[:count, :count], rotations
