"""Keys fed as values, and values as keys."""

from collections.abc import Iterator

from parity.causes.registry import Explanation, explains
from parity.causes.symptoms.cache import Route, WrongCache


@explains(WrongCache, "kv-swapped")
def swapped(symptom: WrongCache) -> Iterator[Explanation]:
    def is_twin(route: Route) -> bool:
        return route.source != route.target and route.source._replace(kind=route.target.kind) == route.target

    if proof := symptom.prove_routes(is_twin):
        route = symptom.routes[0]
        yield Explanation(
            f"Keys and values are exchanged: the input for {route.target} holds that head's {route.source.kind}s.",
            "Copy cache outputs to inputs by name. A compiled graph orders its outputs (values first) "
            "unlike its inputs.",
            proof,
        )
