"""Keys stored like values."""

from collections.abc import Iterator

from parity.causes.registry import Explanation, explains
from parity.causes.symptoms.cache import WrongCache


@explains(WrongCache, "kv-transposed")
def transposed(symptom: WrongCache) -> Iterator[Explanation]:
    if proof := symptom.prove_routes(lambda route: route.source == route.target and route.transposed):
        head = symptom.routes[0].target
        axis = head.port(symptom.call.graph).time_axis
        yield Explanation(
            f"The cache holds the right numbers in the wrong order: {head} have time and channels exchanged.",
            f"Store {head.kind}s as {'[head size, time]' if axis == 3 else '[time, head size]'}, and append "
            f"along axis {axis}.",
            proof,
        )
