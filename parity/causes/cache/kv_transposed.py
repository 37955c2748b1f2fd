"""Keys stored like values."""

from collections.abc import Iterator

import numpy as np

from context_bins.contract.tensors import Array
from parity.causes.explanation import Explanation
from parity.causes.registry import explains
from parity.causes.symptoms.cache import WrongCache
from parity.causes.symptoms.run import WrongRun
from parity.compare.inputs.ordinary import EITHER_SIDE, with_past


@explains(WrongCache, "kv-transposed", "host")
def transposed(symptom: WrongCache) -> Iterator[Explanation]:
    if proof := symptom.prove_routes(lambda route: route.source == route.target and route.transposed):
        head = symptom.routes[0].target
        axis = head.port(symptom.call.graph).time_axis
        layout = "[head size, time]" if axis == 3 else "[time, head size]"
        yield Explanation(
            f"The cache holds the right numbers in the wrong order: {head} have time and channels exchanged.",
            f"Store {head.kind}s as {layout}, and append along axis {axis}.",
            proof,
        )


@explains(WrongRun, "kv-transposed", "host")
def behind_the_logits(run: WrongRun) -> Iterator[Explanation]:
    def misread_keys(past: Array) -> Array:
        heads, slots, size = past[0].shape
        return np.stack((past[0].reshape(heads, size, slots).swapaxes(1, 2), past[1]))

    fix = "Store keys as [head size, time], and append along the last axis."
    yield from run.of_the_cache(with_past(misread_keys), "keys are stored like values", fix, EITHER_SIDE)
