"""`compile`: a bundle of ONNX graphs to a bundle of context binaries that remembers its source."""

import shutil
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from context_bins.bundles.bundle import Bundle
from context_bins.bundles.genie import GENIE_ROPE_TYPES, GenieSizes, write_genie_config
from context_bins.bundles.manifest import Compiled, GraphEntry, Manifest, file_entries, write_manifest
from context_bins.bundles.socs import DEFAULT_SOC, Soc, require_soc
from context_bins.compiling import qnn
from context_bins.compiling.binaries import Built, compile_graphs
from context_bins.contract.graphs import SLIDING, Graph, Source
from context_bins.findings import QnnRunnerError
from context_bins.graph_files.onnx_files import load_model, weight_files
from context_bins.inspection.static_checks import genie_notes
from context_bins.model.checkpoint import copy_text_files
from context_bins.system.child import DEFAULT_TIMEOUT
from context_bins.system.limits import check_space, memory_budget
from context_bins.system.output import staged
from context_bins.system.progress import log

_COMPILER_BYTES = (500_000_000, 24)  # to start, and for each weight


def compile_bundle(
    bundle: Bundle,
    out: str | Path,
    *,
    soc: str = DEFAULT_SOC,
    share_weights: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
) -> Path:
    """Compile every graph for `soc`: a file for each graph, or with `share_weights` one for each shard."""
    bundle.require_graphs()
    chip, out = require_soc(soc), Path(out)
    check_space(out, sum(path.stat().st_size for path in source_files(bundle)))
    qnn.require_qnn()
    with staged(out, "compile", bundle.input_folders) as stage:
        files = binary_files(bundle, share_weights)

        def compile_file(name: str) -> list[GraphEntry]:
            built = compile_graphs(files[name], bundle.shards, stage / name, chip.model, timeout)
            return [_entry(graph, name, result) for graph, result in zip(files[name], built, strict=True)]

        with ThreadPoolExecutor(_compilers_at_once(files.values())) as pool:
            entries = [entry for each in pool.map(compile_file, files) for entry in each]
        finish_bundle(bundle, stage, entries, chip, qnn.qairt_version(), share_weights)
    return out


def _compilers_at_once(files: Iterable[list[Graph]]) -> int:
    """The compiler uses one core, so there is one for each, as far as memory goes."""
    weights = max(sum(graph.source.weights for graph in graphs if graph.source) for graphs in files)
    return max(
        1,
        min(
            len(psutil.Process().cpu_affinity()),
            memory_budget() // 2 // (_COMPILER_BYTES[0] + _COMPILER_BYTES[1] * weights),
        ),
    )


def finish_bundle(
    source: Bundle, folder: Path, entries: list[GraphEntry], chip: Soc | None, compiler: str | None, shared: bool
) -> None:
    """All that goes beside the binaries."""
    copy_text_files(source.text_folders, folder)
    for table in source.tables:
        (folder / table.spec.name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(table.path, folder / table.spec.name)
    compiled = Compiled(
        soc_model=chip.model if chip else None,
        compiler=compiler,
        shares_weights=shared,
        source=str(source.folder.resolve()),
        source_files=file_entries(source.folder, source_files(source)),
        chunk=source.options.chunk,
        context=source.options.context,
        rename=dict(source.options.rename),
    )
    write_manifest(
        folder,
        Manifest(
            model=source.model, precision=source.precision, settings=source.settings, graphs=entries, compiled=compiled
        ),
    )
    if chip and not _suits_our_genie_config(source):
        log.info("No Genie config is written: these graphs or their RoPE need settings that it would not have.")
    elif chip:  # after the manifest, because people edit these and that is no damage
        write_genie_config(
            folder,
            list(dict.fromkeys(entry.file for entry in entries if entry.shard)),
            _sizes(source),
            source.settings,
            chip,
        )
    for note in genie_notes(source):
        log.info("%s %s", note.message, note.fix)


def _suits_our_genie_config(bundle: Bundle) -> bool:
    has_known_rope = bundle.settings.rope is None or bundle.settings.rope.rope_type in GENIE_ROPE_TYPES
    has_further_inputs = bundle.carries or any(graph.lookups for graph in bundle.graphs)
    return has_known_rope and SLIDING not in bundle.group_names and not has_further_inputs


def _sizes(bundle: Bundle) -> GenieSizes:
    layered = next(graph for graph in bundle.graphs if graph.cache)
    pairs = next((graph.cos.shape[-1] for graph in bundle.graphs if graph.cos), 0)
    return GenieSizes(bundle.context, bundle.vocabulary, layered.cache[0].head_size, pairs)


def source_files(bundle: Bundle) -> list[Path]:
    if any(graph.binary for graph in bundle.graphs):
        raise QnnRunnerError(f"{bundle.folder} is compiled already. Give the ONNX bundle.")
    paths = {graph.source.path for graph in bundle.all_graphs if graph.source}
    encodings = {graph.source.encodings for graph in bundle.all_graphs if graph.source and graph.source.encodings}
    return sorted(paths | encodings | {file for path in paths for file in weight_files(load_model(Source(path)), path)})


def binary_files(bundle: Bundle, share_weights: bool) -> dict[str, list[Graph]]:
    files: dict[str, list[Graph]] = {"vision_encoder.bin": [bundle.encoder]} if bundle.encoder else {}
    for graph in sorted(bundle.graphs, key=lambda graph: graph.shard):
        role = "TokenGenerator" if graph.width == 1 else "PromptProcessor"
        shape = f"_ar{graph.width}_cl{graph.context}" if len(bundle.pipelines) > 2 else ""
        stem = "part" if share_weights else role + shape
        files.setdefault(f"{stem}_{graph.shard}_of_{bundle.shards}.bin", []).append(graph)
    return files


def _entry(graph: Graph, file: str, built: Built) -> GraphEntry:
    graph = built.apply(graph)
    return GraphEntry(shard=graph.shard, file=file, name=built.name, inputs=graph.inputs, outputs=graph.outputs)
