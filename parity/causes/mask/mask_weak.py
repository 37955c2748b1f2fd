"""A mask of the right shape that lets blocked columns through."""

from collections.abc import Iterator

from parity import policy
from parity.causes.explanation import Explanation
from parity.causes.registry import explains
from parity.causes.symptoms.leak import Leak
from qnn_runner.feeds import BLOCKED


@explains(Leak, "mask-weak", "host")
def too_shallow(leak: Leak) -> Iterator[Explanation]:
    if abs(leak.open_level) >= policy.OPEN_DEPTH:
        return
    lowest, _ = leak.spec.limits
    if leak.blocked_level <= lowest:
        fix = "That is the lowest value that the mask's encoding holds, so calibrate again with a deeper mask."
    else:
        fix = f"Block with {max(lowest, BLOCKED):.5g}."
    yield Explanation(
        f"The mask blocks with {leak.blocked_level:.5g}, which is too weak: padding or empty slots get attention.",
        fix,
        leak.support,
        {"blocked": leak.blocked_level},
    )
