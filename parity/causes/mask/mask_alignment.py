"""A mask whose open columns are not the tokens that a row should see."""

from collections.abc import Iterator

import numpy as np

from context_bins.contract.tensors import Array
from parity import policy
from parity.causes.explanation import Explanation
from parity.causes.registry import explains
from parity.causes.symptoms.inputs import WrongMask
from parity.history.fed import open_columns
from parity.report.words import spans

_FIX = (
    "Open exactly the filled cache slots, on the side where the cache is filled, and this call's real tokens up "
    "to the row itself. Update the mask for every step."
)


@explains(WrongMask, "mask-alignment", "host", order=2)
def wrong_columns(symptom: WrongMask) -> Iterator[Explanation]:
    claim = "The mask has one value for open and is made of whole runs of columns"
    proof = symptom.prove_each(claim, lambda mismatch: _is_orderly(symptom.mask(mismatch)))
    opened, right = open_columns(symptom.mask(symptom.first)), symptom.right_patterns(symptom.first)[0]
    wrong_rows = np.flatnonzero((opened != right).any(axis=1))
    if not (proof and wrong_rows.size):
        return
    row, step, slots = wrong_rows[0], symptom.first.step, symptom.call.graph.slots
    sees_ahead = opened[row, slots + step.rows[row] + 1 : slots + step.rows.stop].any()
    subject = "The mask is not causal: it" if sees_ahead else "The mask"
    fed_columns, right_columns = (spans(np.flatnonzero(each[row])) or "none" for each in (opened, right))
    yield Explanation(
        f"{subject} opens columns {fed_columns} for token {step.start + row}, but the tokens that it should see are "
        f"in columns {right_columns}.",
        _FIX,
        proof,
    )


def _is_orderly(mask: Array) -> bool:
    run_starts = np.diff(open_columns(mask).astype(int), axis=1, prepend=0) == 1
    has_few_runs = run_starts.sum(axis=1).max() <= policy.MOST_MASK_RUNS
    return bool(has_few_runs and len(np.unique(mask)) <= policy.MOST_MASK_LEVELS)
