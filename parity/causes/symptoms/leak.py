"""A mask with the right pattern whose values make a difference."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from context_bins.contract.tensors import TensorSpec
from parity import policy
from parity.causes.proof import Lead, Support, prove
from parity.compare.outputs.errors import where_it_failed
from parity.history.fed import open_columns
from parity.measure import is_nearer, relative_error
from qnn_runner.feeds import Step

if TYPE_CHECKING:  # `diff` loads the mask's causes, and no PyTorch
    from parity.compare.outputs.local import LocalCheck


@dataclass(frozen=True)
class Leak:
    step: Step
    spec: TensorSpec
    open_level: float
    blocked_level: float
    support: Support


def find_leak(check: "LocalCheck") -> Leak | None:
    """Merged batches block perfectly. If the mask as fed makes PyTorch give something else, it leaks."""
    step, _ = check.first_failure
    shard, spec = check.batching, check.batches[0].graph.mask
    if spec is None or not shard.is_complete(step) or any(mismatch.step is step for mismatch in shard.mismatches):
        return None
    if (mask := shard.attention(step).mask) is None:  # this graph has none of the group's layers
        return None
    blocked = mask[~open_columns(mask)]
    if not blocked.size or blocked.max() < policy.BLOCKED_SCORE:
        return None
    support = _test_leak(check.of([shard.merged([step])]), check.of([shard.alone(step)]))
    return Leak(step, spec, float(mask.max()), float(blocked.max()), support) if support else None


def _test_leak(perfect: "LocalCheck", as_fed: "LocalCheck") -> Support | None:
    effects = [
        relative_error(as_fed.expected[tap], rows) / perfect.errors[tap].floor for tap, rows in perfect.expected.items()
    ]
    effect = max(float(each.max()) for each in effects)
    errors, healthy_errors, _ = where_it_failed(perfect.errors, as_fed.errors, list(perfect.errors))
    matters = f"{effect:.3g} times as far from PyTorch with a perfect one as rounding explains"
    proof = prove(
        f"PyTorch with this very mask reproduces the shard's outputs, and is {matters}.",
        mistake_fits=as_fed.passes,
        healthy_fits=effect <= policy.FACTOR and not is_nearer(errors, healthy_errors),
    )
    if proof or effect <= policy.FACTOR:
        return proof
    return Lead(f"PyTorch with this very mask is {matters}, but does not give the shard's outputs either.")
