"""Keys stored like values."""

from collections.abc import Iterator

from parity.causes.explanation import Explanation
from parity.causes.registry import explains
from parity.causes.symptoms.cache import WrongCache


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
