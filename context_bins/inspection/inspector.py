"""`inspect`: what a bundle holds, and what is wrong with it that shows without running it."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from context_bins.bundles.bundle import Bundle, Options
from context_bins.bundles.genai import GENAI_CONFIG
from context_bins.bundles.genie import GenieConfig, find_genie_configs, read_genie_config
from context_bins.bundles.manifest import MANIFEST
from context_bins.bundles.reader import read_bundle, read_file
from context_bins.bundles.shaping import CannotRun, Numbered
from context_bins.bundles.socs import find_soc
from context_bins.contract import chain
from context_bins.contract.graphs import Binary, Graph, Signature, input_roles, output_roles
from context_bins.findings import Finding, QnnRunnerError
from context_bins.inspection import static_checks
from context_bins.inspection.coarse_sums import coarse_sums
from context_bins.inspection.config_fields import against_the_model
from context_bins.model.checkpoint import find_checkpoint
from context_bins.model.config import model_config_in, read_config
from context_bins.model.settings import model_settings
from context_bins.results.bundle_rows import OWN_CONFIG, bundle_rows, genie_subject, graphs_left_out
from context_bins.results.table import Row, Subject, Table

_NOT_RUN = Row.left_out(Subject("run"), "the files alone")
_NO_MODEL = Row.left_out(Subject("config", "of the model"), "not against the model's config")


@dataclass(frozen=True)
class Inspection:
    graphs: list[Graph]
    table: Table
    notes: list[Finding]
    bundle: Bundle | None = None  # None for a single file
    unread: Numbered = ()  # files whose tensors make no pipeline that is known

    @property
    def findings(self) -> list[Finding]:
        return self.table.findings

    def to_json(self) -> dict[str, Any]:
        bundle = self.bundle
        return self.table.to_json(self.findings, self.notes) | {
            "unread": [_file_json(shard, signature) for shard, signature in self.unread],
            "model": asdict(bundle.model) if bundle and bundle.model else None,
            "precision": bundle and bundle.precision,
            "shards": len({graph.shard for graph in self.graphs}),
            "settings": bundle and asdict(bundle.settings),
            "encoder": _graph_json(bundle.encoder) if bundle and bundle.encoder else None,
            "graphs": [_graph_json(graph) for graph in sorted(self.graphs, key=lambda graph: graph.shard)],
        }


def inspect_bundle(path: Path, options: Options) -> Inspection:
    """`path` is a bundle, one shard's file or folder, or a Genie config."""
    try:
        return _inspect(path, options)
    except CannotRun as refusal:
        row = Row.blocked(Subject("file", "of the graphs"), "It cannot be run or checked.", str(refusal))
        note = Finding(f"It cannot be run or checked. {refusal}")
        return Inspection([], Table().with_rows([row, _NOT_RUN]), [note], unread=refusal.signatures)


def _inspect(path: Path, options: Options) -> Inspection:
    options = replace(options, verify="nothing" if options.verify == "nothing" else "sizes", assume_shapes=True)
    if path.name in (MANIFEST, GENAI_CONFIG):
        path = path.parent
    if path.suffix.lower() == ".json":
        return _inspect_config(read_genie_config(path), options)
    is_a_whole_model = path.suffix.lower() in (".pte", ".gguf")
    if (path.is_file() and not is_a_whole_model) or path.suffix.lower() in (".onnx", ".aimet"):
        graphs = read_file(path, options)
        masks, notes = _masks(graphs)
        return Inspection(graphs, Table().with_rows([masks, _NOT_RUN]), [*notes, *_shared_weights(graphs)])
    return _inspect_folder(read_bundle(path, options))


def _inspect_config(genie: GenieConfig, options: Options) -> Inspection:
    folder = _model_folder(genie.path.parent, options)
    if not model_settings(folder).rope:
        raise QnnRunnerError("There is nothing to check that file against. Pass --model MODEL, or give its bundle.")
    if not genie.dialog.is_one_htp_engine:
        raise QnnRunnerError(f"{genie.path} is not for one QnnHtp engine, and only such configs can be checked.")
    row = Row.with_findings(genie_subject(genie), static_checks.genie_config(genie, [], folder))
    return Inspection([], Table().with_rows([row, _NOT_RUN]), [*static_checks.sampler_notes([genie])])


def _inspect_folder(bundle: Bundle) -> Inspection:
    config = next(filter(None, map(model_config_in, bundle.text_folders)), None)
    gaps = chain.gaps(bundle.pipelines, read_config(config).num_hidden_layers if config else None)
    masks, notes = _masks(bundle.graphs)
    own_config, on_its_type = _own_config(bundle)
    rows = [
        *bundle_rows(bundle),
        *graphs_left_out(bundle.graphs),
        _NOT_RUN,
        Row.with_findings(Subject("file", "of each shard"), gaps),
        masks,
        *_settings(bundle),
        *own_config,
    ]
    notes += [
        *on_its_type,
        *bundle.notes,
        *_shared_weights(bundle.graphs),
        *static_checks.encoding_notes(bundle),
        *coarse_sums(bundle.graphs),
        *static_checks.genie_notes(bundle),
        *static_checks.config_notes(find_genie_configs(bundle.folder)),
        *_missing_tables(bundle),
    ]
    return Inspection(bundle.graphs, Table().with_rows(rows), notes, bundle)


def _masks(graphs: list[Graph]) -> tuple[Row, list[Finding]]:
    findings, notes = static_checks.mask_ranges(graphs)
    return Row.with_findings(Subject("input", "masks"), findings), notes


def _settings(bundle: Bundle) -> Iterator[Row]:
    """Genie's configs, and the RoPE that `run` would use, against the graphs and config.json."""
    folder, configs = _model_folder(bundle.folder, bundle.options), find_genie_configs(bundle.folder).own
    model, rope = model_settings(folder), bundle.settings.rope
    for genie in configs:
        yield Row.with_findings(genie_subject(genie), static_checks.genie_config(genie, bundle.graphs, folder))
    if not model.rope:
        yield _NO_MODEL
    elif all(rope != genie.settings.rope for genie in configs):
        where, pairs = (
            "--rope-theta" if bundle.options.rope_theta else MANIFEST,
            static_checks.rope_pairs(bundle.graphs),
        )
        wrong = static_checks.rope_against_model(rope, where, model, pairs, bundle.context)
        yield Row.with_findings(Subject("config", "of RoPE"), wrong)
    if bundle.unchosen:
        yield Row.left_out(Subject("file", "of other shapes"), "only the shapes that --chunk and --context choose")


def _own_config(bundle: Bundle) -> tuple[list[Row], list[Finding]]:
    own, model = model_config_in(bundle.folder), _model_folder(bundle.folder, bundle.options) / "config.json"
    if own is None or own == model:
        return [], []
    findings, notes = against_the_model(own, model, bundle.graphs)
    limit = "not config.json, which is of another type"
    return [Row.left_out(OWN_CONFIG, limit) if notes else Row.with_findings(OWN_CONFIG, findings)], notes


def _model_folder(own: Path, options: Options) -> Path:
    return find_checkpoint(options.model, weights=False).folder if options.model else own


def _missing_tables(bundle: Bundle) -> list[Finding]:
    try:
        bundle.require_tables()
    except QnnRunnerError as error:
        return [Finding(str(error))]
    return []


def _shared_weights(graphs: list[Graph]) -> list[Finding]:
    if not any(graph.binary and graph.binary.shares_weights for graph in graphs):
        return []
    fix = "Run them on the device, or give a dump of your app to `parity --dump`."
    return [Finding("The binaries share weights between graphs, so the x86 emulator cannot run them.", fix=fix)]


def _file_json(shard: int, signature: Signature) -> dict[str, Any]:
    sides = {"inputs": signature.inputs, "outputs": signature.outputs}
    return {"shard": shard, "file": str(signature.path)} | {side: [*map(asdict, sides[side])] for side in sides}


def _binary_json(binary: Binary) -> dict[str, Any]:
    keys = {key: value for key, value in vars(binary).items() if key not in ("wrapper", "program", "own_names")}
    return keys | {"path": str(binary.given_path)}


def _graph_json(graph: Graph) -> dict[str, Any]:
    binary, soc = graph.binary, find_soc(graph.binary.soc_model) if graph.binary else None
    return {
        "shard": graph.shard,
        "graph": graph.kind,
        "chunk": graph.width,
        "context": graph.context,
        "layers": [graph.layers[0], graph.layers[-1]] if graph.layers else None,
        "binary": binary and {**_binary_json(binary), "soc": soc and soc.name},
        "source": (file := graph.source or graph.weights_file) and str(file.path),
        "inputs": [asdict(spec) | {"role": role} for role, spec in input_roles(graph)],
        "outputs": [asdict(spec) | {"role": role} for role, spec in output_roles(graph)],
    }
