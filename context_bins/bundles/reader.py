"""Opening a folder as a bundle."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import combinations
from pathlib import Path, PureWindowsPath

from context_bins.bundles.bundle import Bundle, Options
from context_bins.bundles.composed import calls_binaries
from context_bins.bundles.discovery import Found, discover, encoder_files
from context_bins.bundles.genai import genai_settings
from context_bins.bundles.genie import find_genie_config
from context_bins.bundles.llama_cpp import gguf_bundle
from context_bins.bundles.locating import locate, named_model
from context_bins.bundles.manifest import (
    MANIFEST,
    Compiled,
    Manifest,
    read_manifest,
    verify_files,
)
from context_bins.bundles.metadata import read_metadata
from context_bins.bundles.shaping import CannotRun, shaped_graphs
from context_bins.contract import chain, roles
from context_bins.contract.graphs import Binary, Encoder, Graph, Pipeline, Signature, precision_name
from context_bins.contract.names import shard_number
from context_bins.findings import Finding, QnnRunnerError
from context_bins.graph_files.onnx_files import open_onnx
from context_bins.model.checkpoint import find_checkpoint, model_ref
from context_bins.model.rope import Rope
from context_bins.model.settings import Settings, model_settings
from context_bins.system.files import inside
from context_bins.system.output import is_unfinished


def open_bundle(
    folder: str | Path,
    *,
    model: str | Path | None = None,
    chunk: int | None = None,
    context: int | None = None,
    rope_theta: float | None = None,
    rename: Mapping[str, str] | None = None,
    precision: str | None = None,
    template: str | None = None,
    verify: bool = True,
    adapter: str | Path | None = None,
    sdk: str | Path | None = None,
    variant: str | None = None,
    image_size: tuple[int, int] | None = None,
) -> Bundle:
    """Read a folder of shards, an .onnx, .pte or .gguf file or a Hugging Face repository, and work out its contract.

    `model` supplies the reference and whatever the folder lacks. `chunk` and `context` fix dynamic shapes or
    choose among static ones. `rename` says what a tensor is whose name is not recognised. `precision`
    (float, w8a16 or w4a16) says what is inside binaries that do not say. `template` is a built-in chat
    template's name or a Jinja file. `adapter` is a PEFT adapter to merge into the model. `sdk` is the QAIRT SDK,
    whose utility describes binaries. `variant`, such as q4f16, chooses among several exports of one model.
    `image_size` is the width and height that an image encoder was exported for, where nothing says so.
    """
    options = Options(
        model, chunk, context, rope_theta, rename or {}, "hashes" if verify else "nothing", precision, template
    )
    options = replace(options, adapter=adapter, sdk=Path(sdk) if sdk else None, variant=variant, image_size=image_size)
    return whole_bundle(Path(folder), options)


def whole_bundle(folder: Path, options: Options) -> Bundle:
    bundle = read_bundle(folder, options)
    for gap in chain.gaps(bundle.pipelines, None):
        raise QnnRunnerError(f"{folder}: {gap.message} {gap.fix}")
    return bundle


def read_bundle(folder: Path, options: Options) -> Bundle:
    """The bundle as it is, gaps included."""
    bundle = read_every_shape(folder, options)
    chosen = _chosen(bundle.folder, bundle.pipelines, options)
    return replace(bundle, pipelines=chosen, unchosen=tuple(each for each in bundle.pipelines if each not in chosen))


def read_every_shape(folder: Path, options: Options) -> Bundle:
    """With the static graphs that --chunk and --context do not choose, too."""
    if folder.suffix.lower() == ".gguf":
        return gguf_bundle(folder, options)
    folder, options = locate(folder, options)
    if is_unfinished(folder):
        raise QnnRunnerError(f"{folder} is what an interrupted command left. Delete it and run that again.")
    manifest = read_manifest(folder, options.verify) if (folder / MANIFEST).exists() else None
    listed = _listed(folder, manifest) if manifest else []
    found = Found([each for each in listed if each[0]], [], []) if manifest else discover(folder, options)
    if not found.signatures:
        fix = (
            "Give one of its .gguf files."
            if any(folder.glob("*.gguf"))
            else "If it is a checkpoint, `export` it first."
        )
        raise QnnRunnerError(f"{folder} holds no .onnx or .bin shards. {fix}")
    given = find_checkpoint(model_ref(options.model, options.adapter), weights=False) if options.model else None
    text_folders = (folder, given.folder) if given else (folder,)
    settings = _settings(text_folders, manifest, options)
    shaped = shaped_graphs(found.signatures, options, settings, folder)
    named = manifest.model_from(folder) if manifest else None
    implied, on_the_model = (named, []) if given or manifest else named_model(folder)
    remembered = model_ref(implied, options.adapter) if implied else None
    if options.adapter and not (given or remembered):
        raise QnnRunnerError(f"{folder} does not say which model it came from, so --adapter needs --model too.")
    encoder, on_the_encoder = _listed_encoder(listed) if manifest else _found_encoder(folder, options)
    bundle = Bundle(
        folder=folder,
        pipelines=_pipelines(folder, found, shaped.graphs, settings),
        settings=settings,
        model=given.ref if given else remembered,
        text_folders=text_folders,
        options=options,
        precision=options.precision or _precision(folder, manifest, found),
        notes=(*found.notes, *shaped.notes, *_unread_operators(shaped.graphs), *on_the_model, *on_the_encoder),
        exported_from=named,
        unopened_binaries=_unopened_binaries(folder, found),
        encoder=encoder,
    )
    if found.sources:
        return _with_sources(bundle, shaped_graphs(found.sources, _shapes_of(bundle), settings, folder).graphs)
    return _with_remembered_source(bundle, manifest, manifest.compiled) if manifest and manifest.compiled else bundle


def _listed_encoder(listed: Sequence[tuple[int, Signature]]) -> tuple[Encoder | None, list[Finding]]:
    return next((roles.infer_encoder(signature) for shard, signature in listed if not shard), None), []


def _found_encoder(folder: Path, options: Options) -> tuple[Encoder | None, list[Finding]]:
    """A binary comes before its ONNX source. One that cannot be read leaves the bundle to text."""
    encoders, notes = list[Encoder](), list[Finding]()
    for path in encoder_files(folder):
        try:
            found = discover(folder, replace(options, variant=None), path).signatures
            encoders += [roles.infer_encoder(replace(each, aliases=options.rename)) for _, each in found]
        except QnnRunnerError as error:
            notes.append(Finding(f"{path.name} was ignored: {error}"))
    source = next((each.source for each in encoders if not each.binary), None)
    chosen = max(encoders, key=lambda each: each.binary is not None, default=None)
    return chosen and replace(chosen, source=source), notes


def read_source(bundle: Bundle) -> Bundle:
    """With its ONNX graphs, of every shape and as they are on disk now, in place of any binaries."""
    folder, options = bundle.folder, replace(bundle.options, verify="nothing")
    if not bundle.graphs[0].binary:
        return read_every_shape(folder, options)
    manifest = read_manifest(folder, "nothing") if (folder / MANIFEST).exists() else None
    if manifest and manifest.compiled:
        graphs = _compiled_from(folder / manifest.compiled.source, manifest.compiled).graphs
    else:
        sources = discover(folder, options).sources
        graphs = shaped_graphs(sources, _shapes_of(bundle), bundle.settings, folder).graphs
    return replace(bundle, pipelines=chain.link(graphs, bundle.settings.shared_layers or 0))


def source_folder(bundle: Bundle, manifest: Manifest, compiled: Compiled) -> Path | None:
    """Of the ONNX graphs that the binaries were made from, provided that they are still the same files."""
    for folder in manifest.places_of(compiled.source, bundle.folder):
        with suppress(QnnRunnerError):
            verify_files(folder, compiled.source_files, "sizes" if bundle.options.verify == "sizes" else "hashes")
            return folder
    return None


def read_file(path: Path, options: Options) -> list[Graph]:
    """The graphs of one shard's file."""
    folder = path.parent
    if (folder / MANIFEST).exists():
        return [graph for graph in read_bundle(folder, options).all_graphs if _file_of(graph) == path]
    signatures = discover(folder, replace(options, verify="hashes"), path).signatures if path.exists() else []
    if not signatures:
        raise QnnRunnerError(f"{path} is not a shard. Give a bundle's folder, a .bin or .onnx file, or a Genie config.")
    if path in encoder_files(folder):
        return [roles.infer_encoder(signature) for _, signature in signatures]
    return shaped_graphs(signatures, options, genai_settings(folder), folder).graphs


def _precision(folder: Path, manifest: Manifest | None, found: Found) -> str | None:
    signatures = [each for _, each in found.sources or found.signatures]
    read = [each.source.arithmetic for each in signatures if each.source and not calls_binaries(each)]
    bits = min((each.weight_bits for each in read if each.weight_bits), default=None)
    if bits and len(read) == len(signatures):
        activation_bits = max((each.activation_bits or 0 for each in read), default=0)
        return precision_name(bits, activation_bits, min(each.floats for each in read))
    return manifest.precision if manifest else read_metadata(folder)[1].precision


def _unread_operators(graphs: Sequence[Graph]) -> list[Finding]:
    unread = sorted({name for graph in graphs if graph.source for name in graph.source.arithmetic.unread})
    message = "How {} packs its weights is not known here. They are taken to have 4 bits, so only gross faults show."
    return [Finding(message.format(name)) for name in unread]


def _unopened_binaries(folder: Path, found: Found) -> tuple[Path, ...]:
    """Those that nothing describes, and any further down that Genie's config names or that are named as shards."""
    genie = find_genie_config(folder)
    listed = {PureWindowsPath(path).name for path in (genie.dialog.files if genie else None) or ()}
    below = [path for path in sorted(folder.rglob("*.bin")) if path.name in listed or shard_number(path.stem)]
    signatures = [signature for _, signature in (*found.signatures, *found.sources)]
    weights = [path for each in signatures if each.source for path in each.source.weight_files]
    opened = {path.resolve() for path in (*(each.path for each in signatures), *weights, *encoder_files(folder))}
    return tuple(path for path in dict.fromkeys([*found.undescribed, *below]) if path.resolve() not in opened)


def _file_of(graph: Graph) -> Path | None:
    holder = graph.binary or graph.source or graph.weights_file
    return holder.path if holder else None


def _settings(text_folders: Sequence[Path], manifest: Manifest | None, options: Options) -> Settings:
    """Flags, then bundle.json, then Genie's config, then config.json: a wrong value that ships must show."""
    settings = Settings()
    for folder in reversed(text_folders):
        settings = model_settings(folder).over(settings)
    settings = genai_settings(text_folders[0]).over(settings)
    if genie := find_genie_config(text_folders[0]):
        settings = genie.settings.over(settings)
    if manifest:
        settings = manifest.settings.over(settings)
    elif pictures := read_metadata(text_folders[0])[1].pictures:
        settings = replace(settings, image_size=(pictures.image_width, pictures.image_height))
    settings = Settings(image_size=options.image_size).over(settings)
    if options.rope_theta is not None:
        if not 1 < options.rope_theta < 1e15:
            raise QnnRunnerError(f"--rope-theta is {options.rope_theta}. Give a number from 1 to 1e15, such as 10000.")
        settings = replace(settings, rope=replace(settings.rope or Rope(), rope_theta=options.rope_theta))
    return settings


def _listed(folder: Path, manifest: Manifest) -> list[tuple[int, Signature]]:
    signatures = []
    for entry in manifest.graphs:
        path = inside(folder, entry.file, folder / MANIFEST)
        if built := manifest.compiled:
            names = [other.name for other in manifest.graphs if other.file == entry.file]
            place = names.index(entry.name), len(names), built.shares_weights and len(names) > 1
            binary = Binary(path, entry.name or "", *place, built.soc_model, built.compiler)
            signatures.append(
                (
                    entry.shard,
                    Signature(path, entry.inputs, entry.outputs, binary=binary, aliases=built.rename | entry.aliases),
                )
            )
        else:
            signatures.append((entry.shard, open_onnx(path)[0]))
    return signatures


def _pipelines(folder: Path, found: Found, graphs: list[Graph], settings: Settings) -> tuple[Pipeline, ...]:
    for a, b in combinations(graphs, 2):
        if chain.has_context(a) and (a.shard, a.width, a.context) == (b.shard, b.width, b.context):
            raise QnnRunnerError(
                f"{_file_of(a)} and {_file_of(b)} both read as {a.label}. Move one, or number them _1_of_N."
            )
    pipelines = chain.link(graphs, settings.shared_layers or 0)
    if not pipelines:
        message = f"No graph in {folder} takes an attention mask. Give the folder with every part."
        raise CannotRun(message, found.signatures)
    groups = (graph for each in graphs for graph in each.by_group.values())
    if not any(
        graph.positions or (graph.cos and graph.sin) or graph.states for graph in groups
    ):  # these tell order too
        message = f"No graph in {folder} takes position_ids, or position_ids_cos and position_ids_sin. Export it so."
        raise CannotRun(message, found.signatures)
    return pipelines


def _chosen(folder: Path, pipelines: Sequence[Pipeline], options: Options) -> tuple[Pipeline, ...]:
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


def _shapes_of(bundle: Bundle) -> Options:
    return replace(bundle.options, chunk=max(pipeline.width for pipeline in bundle.pipelines), context=bundle.context)


def _with_remembered_source(bundle: Bundle, manifest: Manifest, compiled: Compiled) -> Bundle:
    with suppress(QnnRunnerError):
        if folder := source_folder(bundle, manifest, compiled):
            source = _compiled_from(folder, compiled)
            encoder = bundle.encoder
            encoder = replace(encoder, source=source.encoder.source) if encoder and source.encoder else encoder
            return _with_sources(replace(bundle, encoder=encoder), source.graphs)
    message = f"The ONNX source, {compiled.source}, is gone or has changed since it was compiled, so it is not used."
    return replace(bundle, notes=(*bundle.notes, Finding(message)))


def _compiled_from(folder: Path, compiled: Compiled) -> Bundle:
    return read_every_shape(folder, Options(None, compiled.chunk, compiled.context, None, compiled.rename, "nothing"))


def _with_sources(bundle: Bundle, graphs: Sequence[Graph]) -> Bundle:
    """Give each binary's graph the ONNX source that has the same shard and tensors."""
    sources = {(graph.shard, frozenset(graph.inputs), frozenset(graph.outputs)): graph.source for graph in graphs}

    def attached(graph: Graph) -> Graph:
        return replace(graph, source=sources.get((graph.shard, frozenset(graph.inputs), frozenset(graph.outputs))))

    return replace(bundle, pipelines=tuple(Pipeline(tuple(map(attached, each.graphs))) for each in bundle.pipelines))
