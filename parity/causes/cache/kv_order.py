"""Layers, heads or shards mixed up in the cache."""

from collections.abc import Iterator

from parity.causes.explanation import Explanation
from parity.causes.registry import explains
from parity.causes.symptoms.cache import WrongCache


@explains(WrongCache, "kv-order", "host")
def mixed_up(symptom: WrongCache) -> Iterator[Explanation]:
    if proof := symptom.prove_routes(lambda route: route.source not in (route.target, route.target.twin)):
        route = symptom.routes[0]
        yield Explanation(
            f"The cache is mixed up: the input for {route.target} holds {route.source}.",
            "Pair each cache output with its input by name, and keep a separate cache for each shard. Names sort as "
            "text (10 before 2), and layer numbers may start again in every shard.",
            proof,
            {"routes": {str(each.target): str(each.source) for each in symptom.routes}},
        )
