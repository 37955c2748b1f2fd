"""Keys fed as values, and values as keys."""

from collections.abc import Iterator

from parity.causes.explanation import Explanation
from parity.causes.registry import explains
from parity.causes.symptoms.cache import WrongCache
from parity.causes.symptoms.host import UnseenHost
from parity.compare.logits.hosts import with_past


@explains(WrongCache, "kv-swapped", "host")
def swapped(symptom: WrongCache) -> Iterator[Explanation]:
    if proof := symptom.prove_routes(lambda route: route.source == route.target.twin):
        route = symptom.routes[0]
        yield Explanation(
            f"Keys and values are exchanged. For one, the input for {route.target} "
            f"holds that head's {route.source.kind}s.",
            "Copy cache outputs to inputs by name. A compiled graph orders its outputs (values first) "
            "unlike its inputs.",
            proof,
        )


@explains(UnseenHost, "kv-swapped", "host")
def behind_the_logits(host: UnseenHost) -> Iterator[Explanation]:
    swap = with_past(lambda past: past[::-1])
    yield from host.of_copying(swap, "keys and values are exchanged", "Copy cache outputs to inputs by name.")
