"""A conversation as the reference needs it to run freely: who sees whom, at which position."""

import numpy as np

from context_bins.contract.tensors import Array
from parity.history.reading import Viewed
from parity.reference.batch import BATCH_ROWS, Stretch


def stretches_of(viewed: Viewed, count: int, window: int | None) -> list[Stretch]:
    """For the first so many tokens. A stretch ends where keys are turned, since all its rows read the same ones."""
    seen, turns = _sight(viewed, count, window)
    starts = [0]
    for token in range(1, count):
        start = starts[-1]
        sees_other_turns = (turns[token] != turns[start])[:count][seen[token]].any()
        if token - start == BATCH_ROWS or sees_other_turns:
            starts.append(token)
    cos, sin = viewed.tables
    stretches = []
    for start, stop in zip(starts, [*starts[1:], count], strict=True):
        turn = viewed.views[0].rotary.turn(turns[start][:start]) if turns[start].any() else None
        ids = viewed.conversation.ids[start:stop]
        stretches.append(
            Stretch(range(start, stop), ids, cos[start:stop], sin[start:stop], seen[start:stop, :stop], turn)
        )
    return stretches


def _sight(viewed: Viewed, count: int, window: int | None) -> tuple[Array, list[Array]]:
    """Which tokens each one sees, and by how many positions it finds their keys turned."""
    conversation, total = viewed.conversation, len(viewed.conversation.ids)
    seen, unturned = np.zeros((total, total), bool), np.zeros(total, int)
    turns, done = [unturned] * total, 0
    for step in conversation.steps:
        for token in range(done, step.start):  # no step of the trace fed these
            seen[token, conversation.lineage.path(token)[-(window or 0) :]] = True
        seen[step.start : step.tokens.stop, : step.tokens.stop] = conversation.lineage.sight(step, window)
        past, done = conversation.past(step), step.tokens.stop
        if past.turns.any():
            turned = unturned.copy()
            turned[past.tokens] = past.turns
            turns[step.start : done] = [turned] * len(step.rows)
    return seen[:count, :count], turns
