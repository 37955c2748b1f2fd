"""Keys stored like values."""

from collections.abc import Iterator

import numpy as np

from context_bins.contract.tensors import Array
from parity.causes.explanation import Explanation
from parity.causes.registry import explains
from parity.causes.symptoms.cache import WrongCache
from parity.causes.symptoms.host import UnseenHost
from parity.compare.logits.hosts import EITHER_SIDE, HostCall, reading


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


@explains(UnseenHost, "kv-transposed", "host")
def behind_the_logits(host: UnseenHost) -> Iterator[Explanation]:
    fix = "Store keys as [head size, time], and append along the last axis."
    yield from host.of_the_cache(reading(_misread_keys), "keys are stored like values", fix, EITHER_SIDE)


def _misread_keys(call: HostCall, layer: int, slots: Array) -> Array:
    keys, values = call.past(layer, np.arange(call.graph.slots))
    heads, time, size = keys.shape
    return np.stack((keys.reshape(heads, size, time).swapaxes(1, 2)[:, slots], values[:, slots]))
