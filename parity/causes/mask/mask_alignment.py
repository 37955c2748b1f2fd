"""A mask whose open columns are not the tokens that a row should see."""

from collections.abc import Iterator

import numpy as np

from context_bins.contract.tensors import Array
from parity.causes.registry import Explanation, Proof, explains
from parity.causes.symptoms.inputs import WrongMask
from parity.compare.coverage import spans
from parity.history.timeline import open_columns

_MOST_RUNS = 3  # the past, the new tokens and one hole; more is noise, not miscounting


@explains(WrongMask, "mask-alignment", order=2)
def wrong_columns(symptom: WrongMask) -> Iterator[Explanation]:
    masks = symptom.masks()
    if not all(_is_orderly(mask) for mask, _ in masks):
        return
    opened, right, step = open_columns(masks[0][0]), masks[0][1][0], symptom.first.step
    if not (rows := np.flatnonzero((opened != right).any(axis=1))).size:
        return
    row, graph = rows[0], symptom.call.graph
    sees_ahead = opened[row, graph.slots + step.rows[row] + 1 : graph.slots + step.rows.stop].any()
    yield Explanation(
        f"{'The mask is not causal: it' if sees_ahead else 'The mask'} opens columns "
        f"{spans(np.flatnonzero(opened[row])) or 'none'} "
        f"for token {step.start + row}, but the tokens that it should see are in columns "
        f"{spans(np.flatnonzero(right[row]))}.",
        "Open exactly the filled cache slots, on the side where the cache is filled, and this call's real tokens up "
        "to the row itself. Update the mask for every step.",
        Proof(f"The mask has one value for open and is made of whole runs of columns in {symptom.sample_in_words}."),
    )


def _is_orderly(mask: Array) -> bool:
    opened = open_columns(mask)
    runs = (np.diff(opened.astype(int), axis=1, prepend=0) == 1).sum(axis=1)
    return bool(runs.max() <= _MOST_RUNS and len(np.unique(mask)) <= 3)
