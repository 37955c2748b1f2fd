"""Layers, heads or shards mixed up in the cache."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from parity.causes.explanation import Explanation
from parity.causes.registry import explains
from parity.causes.symptoms.cache import WrongCache
from parity.causes.symptoms.host import UnseenHost
from parity.compare.logits.hosts import HostCall, with_past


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


@explains(UnseenHost, "kv-order", "host")
def behind_the_logits(host: UnseenHost) -> Iterator[Explanation]:
    fix = "Pair each cache output with its input by name. Names sort as text (10 before 2)."
    orders: dict[str, Callable[[list[int]], list[int]]] = {
        "each holds the rows of the one before": lambda items: items[-1:] + items[:-1],
        "each holds the rows of the one after": lambda items: items[1:] + items[:1],
        "they are in reverse order": lambda items: items[::-1],
        "they are sorted as text": lambda items: sorted(items, key=str),
    }
    for words, order in orders.items():
        yield from host.of_copying(partial(_other_layers, order), f"the layers are mixed up: {words}", fix)
        yield from host.of_copying(partial(_other_heads, order), f"the heads are mixed up: {words}", fix)


def _other_layers(order: Callable[[list[int]], list[int]], call: HostCall) -> HostCall:
    layers = list(call.graph.layers)
    if order(layers) == layers or not call.filled.size:
        return call
    return replace(call, past=lambda layer, slots: call.past(order(layers)[layers.index(layer)], slots))


def _other_heads(order: Callable[[list[int]], list[int]], call: HostCall) -> HostCall:
    heads = list(range(max((port.heads.stop for port in call.graph.cache), default=0)))
    reorder = with_past(lambda past: past[:, order(heads)])
    return call if order(heads) == heads else reorder(call)
