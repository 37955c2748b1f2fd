"""A mask with the right pattern whose values make a difference."""

from dataclasses import dataclass

import numpy as np

from context_bins.contract.tensors import TensorSpec
from parity.compare.inputs.batches import is_complete
from parity.compare.outputs.local import LocalCheck, worst_excess
from parity.history.timeline import open_columns
from parity.locate.divergence import first_failure
from parity.measure import FACTOR
from qnn_runner.feeds import Step


@dataclass(frozen=True)
class Leak:
    step: Step
    spec: TensorSpec
    open_level: float
    blocked_level: float
    evidence: str


def find_leak(check: LocalCheck) -> Leak | None:
    """Merged batches block perfectly. If the mask as fed makes PyTorch give something else, it leaks."""
    step, batching = first_failure(check)[0], check.batching
    if not is_complete(check.view, step) or any(mismatch.step is step for mismatch in batching.mismatches):
        return None
    spec, mask = check.batches[0].graph.mask, np.asarray(batching.attention(step).mask)
    blocked = mask[~open_columns(mask)]
    if spec is None or not blocked.size or blocked.max() < -1e8:
        return None
    perfect, as_fed = check.of([batching.merged([step])]), check.of([batching.alone(step)])
    effect = worst_excess(perfect.compare(perfect.expected, as_fed.expected))
    if effect <= FACTOR and not (as_fed.passes and worst_excess(perfect.errors) > 2 * worst_excess(as_fed.errors)):
        return None
    result = "reproduces the shard's outputs" if as_fed.passes else "differs too"
    evidence = (
        f"PyTorch with this very mask {result}: {effect:.3g} times the noise floor from PyTorch with a perfect one."
    )
    return Leak(step, spec, float(mask.max()), float(blocked.max()), evidence)
