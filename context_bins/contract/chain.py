"""Joining single graphs into pipelines, and checking that the chain has no gap."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from context_bins.contract.graphs import GLOBAL, Graph, Pipeline
from context_bins.contract.names import layer_in
from context_bins.contract.tensors import plain_name
from context_bins.findings import Finding

_NORM_OPERATORS = ("Norm", "Reduce", "Sqrt", "Pow")


def link(graphs: Sequence[Graph], shared_layers: int = 0) -> tuple[Pipeline, ...]:
    """One pipeline for each width and context: smallest context first, and in it the widest.

    The model's last `shared_layers` have no cache of their own.
    """
    shapes = {(graph.context, graph.width) for graph in graphs if has_context(graph)}
    ordered = sorted(shapes, key=lambda shape: (shape[0], -shape[1]))
    return tuple(_pipeline(graphs, width, context, shared_layers) for context, width in ordered)


def has_context(graph: Graph) -> bool:
    """A part without global layers has none of its own, and fits every pipeline of its width that has room for it."""
    return bool(graph.groups) and graph.group_name == GLOBAL


def _pipeline(graphs: Sequence[Graph], width: int, context: int, shared_layers: int) -> Pipeline:
    alike = sorted((graph for graph in graphs if graph.width == width), key=lambda graph: graph.context)
    fitting = {g.shard: g for g in alike if g.context == context or (g.context < context and not has_context(g))}
    chain = [fitting[shard] for shard in sorted(fitting)]
    restarts = all(graph.layers.start == 0 for graph in chain)
    linked, next_layer = list[Graph](), 0
    for graph in chain:
        first = next_layer if restarts or not graph.layers else graph.layers.start
        graph = _renumbered(graph, first, context)
        later = [other for other in chain if other.shard > graph.shard]
        if shared_layers and graph.groups and not any(other.cache for other in later):
            owners = max(port.layer for each in (*linked, graph) for port in each.cache) + 1
            graph = _with_borrowing_layers(graph, owners + shared_layers, any(other.groups for other in later))
        linked.append(graph)
        next_layer = graph.layers.stop
    return Pipeline(_with_the_final_norm_placed(linked))


def _with_borrowing_layers(graph: Graph, layers: int, is_followed: bool) -> Graph:
    named = layer_in(graph.exit_alias or graph.exit.name)
    if not is_followed:
        stop = layers
    elif graph.source and graph.source.depth:
        stop = graph.layers.start + graph.source.depth
    elif named is not None:
        stop = named + 1
    else:
        return replace(graph, knows_its_layers=False)
    return replace(graph, layers=range(graph.layers.start, stop))


def _with_the_final_norm_placed(graphs: Sequence[Graph]) -> tuple[Graph, ...]:
    """A part with just the head's matrix takes a hidden state that has been through the norm."""
    *others, last = graphs
    operators = last.source.operators if last.source else _NORM_OPERATORS
    if last.groups or last.states or not others or any(word in name for name in operators for word in _NORM_OPERATORS):
        return tuple(graphs)
    return *others[:-1], replace(others[-1], has_final_norm=True), replace(last, has_final_norm=False)


def _renumbered(graph: Graph, first: int, context: int) -> Graph:
    shift = first - graph.layers.start
    cache = tuple(replace(port, layer=port.layer + shift) for port in graph.cache)
    states = tuple(replace(port, layer=port.layer + shift) for port in graph.states)
    return replace(graph, context=context, layers=range(first, first + len(graph.layers)), cache=cache, states=states)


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
        for spec in after.carried_in:
            given = Pipeline(tuple(graphs)).giver(after, spec)
            if given is None or given[1].shape != spec.shape:
                return after.shard, f"shard {after.shard} takes `{spec.name}`, which no earlier shard has"
    if not last.predicts:
        return last.shard + 1, f"the last shard, {last.shard}, gives `{last.exit.name}` and no logits"
    if layers is not None and last.layers.stop != layers:
        return last.shard, f"the shards hold {last.layers.stop} layers and the model has {layers}"
    return None
