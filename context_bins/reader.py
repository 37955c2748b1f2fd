"""Opening a folder as a bundle."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from context_bins import chain, roles
from context_bins.bundle import Bundle, Options
from context_bins.checkpoint import find_checkpoint
from context_bins.contract import Binary, Graph, Pipeline, Signature, Source
from context_bins.files import inside
from context_bins.findings import Finding, QnnRunnerError
from context_bins.manifest import MANIFEST, Compiled, Manifest, check_lengths, read_manifest, verify_files
from context_bins.onnx_files import edited, load_model, read_signature, set_edges, weight_files
from context_bins.output import UNFINISHED
from context_bins.settings import Rope, Settings, model_settings
from context_bins.tensors import DYNAMIC


def open_bundle(
    folder: str | Path,
    *,
    model: str | Path | None = None,
    chunk: int | None = None,
    context: int | None = None,
    rope_theta: float | None = None,
    rename: Mapping[str, str] | None = None,
    verify: bool = True,
) -> Bundle:
    """Read a folder of shards and work out what each tensor means.

    `model` supplies the reference and whatever the folder lacks. `chunk` and `context` fix dynamic shapes or
    choose among static ones. `rename` says what a tensor is whose name is not recognised.
    """
    options = Options(model, chunk, context, rope_theta, rename or {}, "hashes" if verify else "nothing")
    return whole_bundle(Path(folder), options)


def whole_bundle(folder: Path, options: Options) -> Bundle:
    bundle = read_bundle(folder, options)
    for gap in chain.gaps(bundle.pipelines, None):
        raise QnnRunnerError(f"{folder}: {gap.message} {gap.fix}")
    return bundle


def read_bundle(folder: Path, options: Options) -> Bundle:
    """The bundle as it is, gaps included."""
    if not folder.is_dir():
        raise QnnRunnerError(f"{folder} is not a folder. Give the folder that holds the shards.")
    if (folder / UNFINISHED).exists():
        raise QnnRunnerError(f"{folder} is what an interrupted command left. Delete it and run that again.")
    manifest = read_manifest(folder, options.verify)
    given = find_checkpoint(options.model, weights=False) if options.model else None
    text_folders = (folder, given.folder) if given else (folder,)
    settings = _settings(text_folders, manifest, options)
    pipelines = _pipelines(folder, _listed(folder, manifest), options, settings)
    bundle = Bundle(
        folder, pipelines, settings, given.ref if given else manifest.model, text_folders, options, manifest.precision
    )
    return _with_source(bundle, manifest.compiled, options) if manifest.compiled else bundle


def _settings(text_folders: Sequence[Path], manifest: Manifest, options: Options) -> Settings:
    settings = Settings()
    for folder in reversed(text_folders):
        settings = model_settings(folder).over(settings)
    settings = manifest.settings.over(settings)
    if options.rope_theta is not None:
        if not options.rope_theta > 1:
            raise QnnRunnerError(f"--rope-theta is {options.rope_theta}. Give a number above 1, such as 10000.")
        settings = replace(settings, rope=replace(settings.rope or Rope(), rope_theta=options.rope_theta))
    return settings


def _listed(folder: Path, manifest: Manifest) -> list[tuple[int, Signature]]:
    signatures = []
    for entry in manifest.graphs:
        path = inside(folder, entry.file, folder / MANIFEST)
        if built := manifest.compiled:
            names = [other.name for other in manifest.graphs if other.file == entry.file]
            shared = built.shares_weights and len(names) > 1
            binary = Binary(
                path, entry.name or "", names.index(entry.name), len(names), shared, built.soc_model, built.compiler
            )
            signatures.append((entry.shard, Signature(path, entry.inputs, entry.outputs, binary=binary)))
        else:
            model = load_model(Source(path))
            weight_files(model, path)
            signatures.append((entry.shard, read_signature(Source(path), model)))
    return signatures


def _pipelines(
    folder: Path, signatures: list[tuple[int, Signature]], options: Options, settings: Settings
) -> tuple[Pipeline, ...]:
    graphs = [graph for shard, signature in signatures for graph in _graphs(signature, shard, options, settings)]
    pipelines = chain.link(graphs)
    if not pipelines:
        raise QnnRunnerError(f"No graph in {folder} takes an attention mask. Give the folder with every part.")
    chosen = tuple(
        pipeline
        for pipeline in pipelines
        if options.context in (None, pipeline.context)
        and (options.chunk is None or pipeline.width in (1, options.chunk))
    )
    if not chosen or (options.chunk and options.chunk not in {pipeline.width for pipeline in chosen}):
        have = ", ".join(f"chunk {pipeline.width} at context {pipeline.context}" for pipeline in pipelines)
        raise QnnRunnerError(f"{folder} has only these static shapes: {have}. Change or drop --chunk and --context.")
    return chosen


def _graphs(signature: Signature, shard: int, options: Options, settings: Settings) -> list[Graph]:
    """One graph from a static signature; a prompt and a token graph from a dynamic one."""
    roles.refuse_unsupported(signature)
    dynamic = next((spec for spec in signature.inputs if DYNAMIC in spec.shape), None)
    if dynamic is None:
        return [roles.infer_graph(signature, shard)]
    chunk, context = options.chunk, options.context or settings.context
    if chunk is None or context is None:
        flags = " and ".join(flag for flag, value in (("--chunk", chunk), ("--context", context)) if value is None)
        raise QnnRunnerError(f"{signature.path}: `{dynamic.name}` has a dynamic shape. Fix it with {flags}.")
    check_lengths(chunk, context)
    graphs = [roles.infer_graph(roles.with_shapes(signature, width, context), shard) for width in {chunk, 1}]
    return [edited(graph, partial(set_edges, graph.inputs, graph.outputs)) for graph in graphs]


def _with_source(bundle: Bundle, compiled: Compiled, options: Options) -> Bundle:
    """Attach the ONNX graphs that the binaries were made from, provided that they are still the same files."""
    folder = Path(compiled.source)
    try:
        verify_files(folder, compiled.source_files, "sizes" if options.verify == "sizes" else "hashes")
        source = read_bundle(folder, Options(None, compiled.chunk, compiled.context, None, compiled.rename, "nothing"))
    except QnnRunnerError:
        message = f"The ONNX source, {folder}, is gone or has changed since it was compiled, so it is not used."
        return replace(bundle, notes=(*bundle.notes, Finding(message)))
    sources = {(graph.shard, graph.width, graph.context): graph.source for graph in source.graphs}
    pipelines = tuple(
        Pipeline(tuple(replace(g, source=sources.get((g.shard, g.width, g.context))) for g in pipeline.graphs))
        for pipeline in bundle.pipelines
    )
    return replace(bundle, pipelines=pipelines)
