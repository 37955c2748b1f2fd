"""Joining single graphs into pipelines, and checking that the chain has no gap."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from context_bins.contract.graphs import Graph, Pipeline
from context_bins.contract.tensors import plain_name
from context_bins.findings import Finding


def link(graphs: Sequence[Graph]) -> tuple[Pipeline, ...]:
    """One pipeline for each width and context: smallest context first, and in it the widest."""
    shapes = {(graph.context, graph.width) for graph in graphs if graph.mask}
    ordered = sorted(shapes, key=lambda shape: (shape[0], -shape[1]))
    return tuple(_pipeline(graphs, width, context) for context, width in ordered)


def _pipeline(graphs: Sequence[Graph], width: int, context: int) -> Pipeline:
    # A part without layers has no context of its own, and fits every pipeline of its width.
    fitting = {g.shard: g for g in graphs if g.width == width and (g.context == context or not g.mask)}
    chain = [fitting[shard] for shard in sorted(fitting)]
    restarts = all(graph.layers.start == 0 for graph in chain)
    linked, next_layer = [], 0
    for graph in chain:
        first = next_layer if restarts or not graph.cache else graph.layers.start
        linked.append(_renumbered(graph, first, context))
        next_layer = linked[-1].layers.stop
    return Pipeline(tuple(linked))


def _renumbered(graph: Graph, first: int, context: int) -> Graph:
    shift = first - graph.layers.start
    cache = tuple(replace(port, layer=port.layer + shift) for port in graph.cache)
    return replace(graph, context=context, layers=range(first, first + len(graph.layers)), cache=cache)


def gaps(pipelines: Sequence[Pipeline], layers: int | None) -> list[Finding]:
    """The first break in the chain, if there is one. `layers` is the model's count where it is known."""
    shards = max(graph.shard for pipeline in pipelines for graph in pipeline.graphs)
    for pipeline in pipelines:
        if found := _gap(pipeline.graphs, shards, layers):
            shard, problem = found
            kind = pipeline.graphs[0].kind
            return [
                Finding(
                    f"The chain of {kind} graphs has a gap: {problem}.",
                    origin="host",
                    cause="shard-order",
                    confirmed=True,
                    graph=kind,
                    shard=shard,
                    fix="Put every part of one export in the folder, each under its own number.",
                )
            ]
    return []


def _gap(graphs: Sequence[Graph], shards: int, layers: int | None) -> tuple[int, str] | None:
    if missing := sorted(set(range(1, shards + 1)) - {graph.shard for graph in graphs}):
        return missing[0], f"shard {missing[0]} is missing"
    first, last = graphs[0], graphs[-1]
    if not first.embeds or first.layers.start:
        return 1, f"shard 1 takes `{first.entry.name}` {first.entry.describe()}, not token ids"
    exits = {plain_name(graph.exit.name) for graph in graphs}
    for before, after in pairwise(graphs):
        if after.layers.start != before.layers.stop:
            return (after.shard, f"shard {after.shard} starts at layer {after.layers.start}, not {before.layers.stop}")
        name = plain_name(after.entry.name)
        from_elsewhere = name in exits and name != plain_name(before.exit.name)
        if after.embeds or before.exit.size != after.entry.size or from_elsewhere:
            return (after.shard, f"shard {before.shard} gives `{before.exit.name}`, but the next takes `{name}`")
    if not last.predicts:
        return last.shard + 1, f"the last shard, {last.shard}, gives `{last.exit.name}` and no logits"
    if layers is not None and last.layers.stop != layers:
        return last.shard, f"the shards hold {last.layers.stop} layers and the model has {layers}"
    return None
