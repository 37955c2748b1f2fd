"""Compiling some shards of a copy again, into the files that they had and for the same chip."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from context_bins.bundles.bundle import Bundle
from context_bins.bundles.descriptions import description_file, description_of
from context_bins.bundles.manifest import MANIFEST, GraphEntry, read_manifest
from context_bins.compiling import qnn
from context_bins.compiling.binaries import compile_graphs
from context_bins.contract.graphs import Binary, Graph
from context_bins.editing.json_files import set_keys
from context_bins.editing.workspace import CannotEdit, Workspace
from context_bins.system.files import json_text
from context_bins.system.progress import track


def recompile(
    workspace: Workspace, bundle: Bundle, source: Bundle, shards: Collection[int], soc_model: int | None, timeout: float
) -> None:
    """`soc_model` is for binaries that do not say which chip they are for."""
    sources = {_shape(graph): graph for graph in source.graphs}
    files: dict[Path, dict[Binary, Graph]] = {}
    for graph in (graph for graph in bundle.graphs if graph.shard in shards):
        if graph.binary is None or _shape(graph) not in sources:
            raise CannotEdit(f"There is no ONNX source for {graph.label}.")
        files.setdefault(graph.binary.path, {})[graph.binary] = sources[_shape(graph)]
    for path in track(files, "Compiling again"):
        binaries = sorted(files[path], key=lambda binary: binary.graph_index)
        chip = binaries[0].soc_model or soc_model
        if chip is None:
            raise CannotEdit(f"Nothing says which chip {path.name} is for. Name it with --soc.")
        graphs = [files[path][binary] for binary in binaries]
        built = compile_graphs(graphs, bundle.shards, workspace.make_way(path), chip, timeout)
        compiled = [
            replace(each.apply(graph), binary=replace(old, graph_name=each.name, soc_model=chip))
            for each, graph, old in zip(built, graphs, binaries, strict=True)
        ]
        _describe(workspace, bundle.folder, path, compiled)


def _shape(graph: Graph) -> tuple[int, int, int]:
    return graph.shard, graph.width, graph.context


def _describe(workspace: Workspace, folder: Path, path: Path, graphs: Sequence[Graph]) -> None:
    if not (folder / MANIFEST).exists():
        text = json_text(description_of(graphs, qnn.qairt_version()))
        workspace.write(description_file(path) or path.with_suffix(".json"), text.encode())
        return
    new = iter(graphs)
    entries = [
        _entry(next(new), entry.file) if folder / entry.file == path else entry
        for entry in read_manifest(folder, "nothing").graphs
    ]
    keys = {"graphs": [entry.model_dump(mode="json") for entry in entries], "compiled.compiler": qnn.qairt_version()}
    set_keys(workspace, folder / MANIFEST, keys)


def _entry(graph: Graph, file: str) -> GraphEntry:
    name = graph.binary.graph_name if graph.binary else None
    return GraphEntry(shard=graph.shard, file=file, name=name, inputs=graph.inputs, outputs=graph.outputs)
