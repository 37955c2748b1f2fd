"""A mask of the right shape that lets blocked columns through."""

from collections.abc import Iterator

from parity.causes.registry import Explanation, Proof, explains
from parity.causes.symptoms.leak import Leak


@explains(Leak, "mask-weak")
def too_shallow(leak: Leak) -> Iterator[Explanation]:
    if abs(leak.open_level) < 1:
        at_limit = leak.blocked_level <= leak.spec.limits[0]
        yield Explanation(
            f"The mask blocks with {leak.blocked_level:.5g}, which is too weak: padding or empty slots get attention.",
            "That is the lowest value that the mask's encoding holds, so calibrate again with a deeper mask."
            if at_limit
            else f"Block with {max(leak.spec.limits[0], -1e9):.5g}.",
            Proof(leak.evidence),
            {"blocked": leak.blocked_level},
        )
