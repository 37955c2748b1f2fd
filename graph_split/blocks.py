"""The pieces that every export has, written so that HTP takes them and fp16 holds their values.

Shapes: AR tokens per call, H cache heads, G query heads per cache head, D head size.
"""

from dataclasses import dataclass
from typing import Literal

from graph_split.writer import GraphWriter

Norm = Literal["fused", "decomposed"]


@dataclass(frozen=True)
class Cached:
    """The names of a layer's keys, [H, 1, D, time], and values, [H, 1, time, D]."""

    past_key: str
    past_value: str
    key: str
    value: str
    slots: int
    width: int


def attend(
    graph: GraphWriter, module: str, query: str, cached: Cached, mask: str, scale: float, cap: float | None = None
) -> str:
    """[H, G, AR, D] in and out. Past and new rows are multiplied apart, so that the cache is never copied."""
    query = graph.node(module, "Mul", query, graph.scalar(scale / (cap or 1)))
    parts = [graph.node(module, "MatMul", query, keys) for keys in (cached.past_key, cached.key)]
    scores = graph.node(module, "Concat", *parts, axis=-1)
    if cap:
        scores = graph.node(module, "Mul", graph.node(module, "Tanh", scores), graph.scalar(cap))
    weights = graph.node(module, "Softmax", graph.node(module, "Add", scores, mask), axis=-1)
    on_past, on_new = graph.split(module, weights, cached.slots, cached.width)
    parts = [
        graph.node(module, "MatMul", on_past, cached.past_value),
        graph.node(module, "MatMul", on_new, cached.value),
    ]
    return graph.node(module, "Add", *parts)


def rms_norm(
    graph: GraphWriter, module: str, tensor: str, gain: str, epsilon: float, form: Norm, out: str | None
) -> str:
    if form == "fused":
        return graph.node(module, "RMSNormalization", tensor, gain, epsilon=epsilon, axis=-1, out=out)
    mean = graph.node(module, "ReduceMean", graph.node(module, "Mul", tensor, tensor), graph.ints(-1))
    root = graph.node(module, "Sqrt", graph.node(module, "Add", mean, graph.scalar(epsilon)))
    return graph.node(module, "Mul", graph.node(module, "Div", tensor, root), gain, out=out)
