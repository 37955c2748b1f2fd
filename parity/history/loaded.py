"""A cache that was loaded from disk, so that step 0 has a past."""

from dataclasses import dataclass

import numpy as np

from context_bins.contract.tensors import Array
from parity.history.fed import global_open_columns
from qnn_runner.feeds import Step
from qnn_runner.trace import TracedCall


@dataclass(frozen=True, eq=False)
class Loaded:
    slots: Array  # that hold its tokens, the oldest first
    ids: Array  # negative where they are not known
    offset: int | None = None  # that its keys show on all positions
    rope_rows: Array | None = None  # what each token was fed as its position, [tokens, channels]
    doubt: str | None = None  # why it may be left over, and not loaded


def opened_before_any_token(step: Step, calls: list[TracedCall]) -> Loaded | None:
    """The slots that step 0's mask opens, taken as they lie."""
    opened = global_open_columns(calls)
    if step.index or opened is None:
        return None
    slots = np.flatnonzero(opened[step.rows[0], : -len(opened)])
    return Loaded(slots, np.full(len(slots), -1)) if slots.size else None
