"""A mask of the right shape that lets blocked columns through."""

from collections.abc import Iterator
from functools import partial

from parity import policy
from parity.causes.explanation import Explanation
from parity.causes.registry import explains
from parity.causes.symptoms.host import UnseenHost, suppose_values, supposing
from parity.causes.symptoms.leak import Leak
from parity.compare.logits.hosts import (
    ANY_PADS,
    FaultyHost,
    HostConventions,
    with_levels,
)
from qnn_runner.feeds import BLOCKED

_USUAL_DEPTHS = (3.0, 6.0, 10.0)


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


@explains(UnseenHost, "mask-weak", "host")
def behind_the_logits(host: UnseenHost) -> Iterator[Explanation]:
    for conventions in () if host.shows("mask") else ANY_PADS:
        yield from suppose_values(partial(_with_depth, conventions), _USUAL_DEPTHS)


def _with_depth(conventions: HostConventions, depth: float) -> Explanation:
    host = FaultyHost(with_levels(0, -depth), conventions)
    message = f"The mask blocks with about {-depth:.3g}, which is too weak."
    return supposing(host, message, "Block with the lowest value.", values={"blocked": -depth})
