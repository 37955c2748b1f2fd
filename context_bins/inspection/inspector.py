"""`inspect`: what a bundle holds, and what is wrong with it that shows without running it."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from context_bins.bundles.bundle import Bundle, Options
from context_bins.bundles.genai import GENAI_CONFIG
from context_bins.bundles.genie import GenieConfig, find_genie_config, read_genie_config
from context_bins.bundles.manifest import MANIFEST
from context_bins.bundles.reader import read_bundle, read_file
from context_bins.bundles.shaping import CannotRun, Numbered
from context_bins.bundles.socs import find_soc
from context_bins.contract import chain
from context_bins.contract.graphs import GLOBAL, Graph, Signature, input_roles, output_roles
from context_bins.findings import Finding, QnnRunnerError, Verdict, findings_json, verdict_of
from context_bins.inspection import static_checks
from context_bins.model.checkpoint import find_checkpoint
from context_bins.model.config import read_config
from context_bins.model.rope import Rope
from context_bins.model.settings import model_settings


@dataclass(frozen=True)
class Inspection:
    graphs: list[Graph]
    findings: list[Finding]
    notes: list[Finding]
    bundle: Bundle | None = None  # None for a single file
    unread: Numbered = ()  # files whose tensors make no pipeline that is known

    @property
    def verdict(self) -> Verdict:
        return "inconclusive" if self.unread else verdict_of(self.findings)

    def to_json(self) -> dict[str, Any]:
        bundle = self.bundle
        return findings_json(self.findings, self.notes) | {
            "verdict": self.verdict,
            "unread": [_file_json(shard, signature) for shard, signature in self.unread],
            "model": asdict(bundle.model) if bundle and bundle.model else None,
            "precision": bundle and bundle.precision,
            "shards": len({graph.shard for graph in self.graphs}),
            "settings": bundle and asdict(bundle.settings),
            "graphs": [_graph_json(graph) for graph in sorted(self.graphs, key=lambda graph: graph.shard)],
        }


def inspect_bundle(path: Path, options: Options) -> Inspection:
    """`path` is a bundle, one shard's file or folder, or a Genie config."""
    try:
        return _inspect(path, options)
    except CannotRun as refusal:
        return Inspection([], [], [Finding(f"It cannot be run or checked. {refusal}")], unread=refusal.signatures)


def _inspect(path: Path, options: Options) -> Inspection:
    options = replace(options, verify="nothing" if options.verify == "nothing" else "sizes", assume_shapes=True)
    if path.name in (MANIFEST, GENAI_CONFIG):
        path = path.parent
    if path.suffix.lower() == ".json":
        return Inspection([], _against_model(read_genie_config(path), [], None, path.parent, options), [])
    if path.is_file() or path.suffix.lower() in (".onnx", ".aimet"):
        graphs = read_file(path, options)
        findings, notes = static_checks.mask_ranges(graphs)
        return Inspection(graphs, findings, [*notes, *_shared_weights(graphs)])
    bundle = read_bundle(path, options)
    graphs, (findings, notes) = bundle.graphs, static_checks.mask_ranges(bundle.graphs)
    config = bundle.text_file("config.json")
    gaps = chain.gaps(bundle.pipelines, read_config(config).num_hidden_layers if config else None)
    settings = _against_model(find_genie_config(bundle.folder), graphs, bundle.settings.rope, bundle.folder, options)
    notes += [
        *bundle.notes,
        *_shared_weights(graphs),
        *static_checks.encoding_notes(bundle),
        *static_checks.genie_notes(bundle),
        *_missing_tables(bundle),
    ]
    return Inspection(graphs, [*gaps, *findings, *settings], notes, bundle)


def _against_model(
    genie: GenieConfig | None, graphs: list[Graph], rope: Rope | None, folder: Path, options: Options
) -> list[Finding]:
    """Genie's config, and the RoPE that `run` would use, against the graphs and config.json."""
    folder = find_checkpoint(options.model, weights=False).folder if options.model else folder
    model = model_settings(folder)
    config = read_config(folder / "config.json") if model.rope else None
    if not (graphs or config):
        raise QnnRunnerError("There is nothing to check that file against. Pass --model MODEL, or give its bundle.")
    stated = genie.dialog.rope_pairs or 64 if genie and not graphs else 0
    pairs = next((graph.cos.shape[-1] for graph in graphs if graph.cos and graph.group_name == GLOBAL), stated)
    context = max((graph.context for graph in graphs), default=genie and genie.dialog.size) or 1
    findings: list[Finding] = []
    if genie:
        findings += static_checks.rope_against_model(genie.settings.rope, genie.path.name, model, pairs, context)
        findings += [*static_checks.genie_sizes(genie, graphs, config), *static_checks.genie_stop_ids(genie, model)]
        findings += [*static_checks.genie_files(genie, graphs), *static_checks.genie_bos(genie, model)]
    if not findings or (genie and rope != genie.settings.rope):
        findings += static_checks.rope_against_model(
            rope, "--rope-theta" if options.rope_theta else MANIFEST, model, pairs, context
        )
    return findings


def _missing_tables(bundle: Bundle) -> list[Finding]:
    try:
        bundle.require_tables()
    except QnnRunnerError as error:
        return [Finding(str(error))]
    return []


def _shared_weights(graphs: list[Graph]) -> list[Finding]:
    if not any(graph.binary and graph.binary.shares_weights for graph in graphs):
        return []
    fix = "Run them on the phone, or give your app's tensors to `parity --dump`."
    return [Finding("The binaries share weights between graphs, so the x86 emulator cannot run them.", fix=fix)]


def _file_json(shard: int, signature: Signature) -> dict[str, Any]:
    sides = {"inputs": signature.inputs, "outputs": signature.outputs}
    return {"shard": shard, "file": str(signature.path)} | {side: [*map(asdict, sides[side])] for side in sides}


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
