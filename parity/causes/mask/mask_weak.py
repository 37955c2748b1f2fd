"""A mask of the right shape that lets blocked columns through."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from parity import policy
from parity.causes.explanation import Explanation
from parity.causes.registry import explains
from parity.causes.symptoms.leak import Leak
from parity.causes.symptoms.run import WrongRun
from parity.compare.inputs.ordinary import (
    ANY_PADS,
    FaultyHost,
    HostConventions,
    with_levels,
)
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


@explains(WrongRun, "mask-weak", "host", order=3)
def behind_the_logits(run: WrongRun) -> Iterator[Explanation]:
    for conventions in () if run.shows("mask") else ANY_PADS:
        if fitted := run.fit(partial(_with_depth, conventions), np.array([3.0, 7.0, 14.0])):
            message = f"The mask blocks with about {-fitted.value:.3g}, which is too weak."
            yield Explanation(
                message, "Block with the lowest value.", fitted.proof, {"blocked": -fitted.value}, shard=1
            )
            return


def _with_depth(conventions: HostConventions, depth: float) -> FaultyHost:
    return FaultyHost(with_levels(0, -depth), conventions)
