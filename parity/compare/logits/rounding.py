"""The rounding of a whole run, from the first id to the logits."""

from dataclasses import replace

import numpy as np

from context_bins.bundles.bundle import Bundle
from context_bins.contract.graphs import Graph
from context_bins.contract.tensors import Array
from parity.compare.inputs.tolerance import code_step
from parity.history.fed import cache_shape, stacked_at
from parity.reference.batch import Precision
from parity.reference.model import Patch, Reference
from parity.reference.noise import cache_through_edges, rounding


def chain_noise(reference: Reference, bundle: Bundle, precision: Precision, seed: int = 0) -> list[Patch]:
    """All the rounding inside the graphs and in their cache."""
    by_layer: dict[str, Array] = {}
    for graph in bundle.pipelines[0].graphs:
        by_layer |= _cache_edges(reference, bundle, graph)
    if any(graph.exit.dtype != "float32" for graph in bundle.graphs):
        precision = replace(precision, floats="float16")
    return [cache_through_edges(by_layer, seed), rounding(precision, seed)]


def _cache_edges(reference: Reference, bundle: Bundle, graph: Graph) -> dict[str, Array]:
    """By layer: the coarsest way from an output to an input, and the narrowest limits on it. [3, 2, H]"""
    found = np.zeros((len(graph.layers), 3, *cache_shape(graph, 0)[1:3]), np.float32)
    siblings = [each for each in bundle.graphs if each.shard == graph.shard]
    for ports in zip(*(sibling.cache for sibling in siblings), strict=True):
        layer, kind, heads = stacked_at(graph, ports[0])
        outputs, inputs = [port.new for port in ports], [port.past for port in ports if port.past]
        step = max(map(code_step, outputs)) / 2 + max(map(code_step, inputs), default=0)
        lows, highs = zip(*(spec.limits for spec in (*outputs, *inputs)), strict=True)
        found[layer, :, kind, heads] = np.array([step, max(lows), min(highs)])[:, None]
    return {reference.layers[layer]: found[index] for index, layer in enumerate(graph.layers)}
