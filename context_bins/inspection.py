"""`inspect`: what a bundle holds, and what is wrong with it that shows without running it."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from context_bins import chain
from context_bins.bundle import Bundle, Options
from context_bins.contract import Graph
from context_bins.findings import Finding, findings_json
from context_bins.reader import read_bundle
from context_bins.socs import find_soc
from context_bins.tensors import TensorSpec


@dataclass(frozen=True)
class Inspection:
    bundle: Bundle
    findings: list[Finding]
    notes: list[Finding]

    def to_json(self) -> dict[str, Any]:
        bundle = self.bundle
        return findings_json(self.findings, self.notes) | {
            "model": asdict(bundle.model) if bundle.model else None,
            "precision": bundle.precision,
            "shards": bundle.shards,
            "settings": asdict(bundle.settings),
            "graphs": [_graph_json(graph) for graph in sorted(bundle.graphs, key=lambda graph: graph.shard)],
        }


def inspect_bundle(path: Path, options: Options) -> Inspection:
    bundle = read_bundle(path, replace(options, verify="nothing" if options.verify == "nothing" else "sizes"))
    return Inspection(bundle, chain.gaps(bundle.pipelines, None), list(bundle.notes))


def _graph_json(graph: Graph) -> dict[str, Any]:
    binary, soc = graph.binary, find_soc(graph.binary.soc_model) if graph.binary else None
    return {
        "shard": graph.shard,
        "graph": graph.kind,
        "chunk": graph.width,
        "context": graph.context,
        "layers": [graph.layers[0], graph.layers[-1]] if graph.layers else None,
        "binary": binary and {**asdict(binary), "path": str(binary.path), "soc": soc and soc.name},
        "source": graph.source and str(graph.source.path),
        "inputs": [asdict(spec) | {"role": role} for role, spec in input_roles(graph)],
        "outputs": [asdict(spec) | {"role": role} for role, spec in output_roles(graph)],
    }


def input_roles(graph: Graph) -> list[tuple[str, TensorSpec]]:
    roles = [
        ("ids" if graph.embeds else "hidden", graph.entry),
        ("mask", graph.mask),
        ("cos", graph.cos),
        ("sin", graph.sin),
        ("positions", graph.positions),
        *((port.kind, port.past) for port in graph.cache),
    ]
    return [(role, spec) for role, spec in roles if spec]


def output_roles(graph: Graph) -> list[tuple[str, TensorSpec]]:
    return [("logits" if graph.predicts else "hidden", graph.exit), *((port.kind, port.new) for port in graph.cache)]
