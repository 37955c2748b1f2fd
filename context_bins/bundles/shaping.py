"""From the signatures of a bundle's files to graphs of fixed shapes, each with its tables."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from context_bins.bundles.bundle import Options
from context_bins.bundles.composed import with_its_wrapper
from context_bins.bundles.manifest import MAX_CONTEXT, check_lengths
from context_bins.contract import chain, names, roles
from context_bins.contract.graphs import Graph, Signature
from context_bins.contract.tables import Lookup, Table, TableFile
from context_bins.contract.tensors import DYNAMIC, TensorSpec, plain_name
from context_bins.findings import Finding, QnnRunnerError, distinct
from context_bins.graph_files import growing_cache
from context_bins.graph_files.onnx_files import edited, set_edges
from context_bins.graph_files.residual_cuts import with_addends_joined
from context_bins.model.settings import Settings
from context_bins.system.files import inside, require_file

Numbered = Sequence[tuple[int, Signature]]  # each with its shard
USUAL_TABLE = TableFile("embedding", "embedding_weights.raw")
USUAL_SIZES = Settings(chunk=32, context=1024)  # for a cache that grows, which has no size of its own


class CannotRun(QnnRunnerError):
    """The files were read, and their tensors make no pipeline that is known."""

    def __init__(self, message: str, signatures: Numbered) -> None:
        super().__init__(message)
        self.signatures = signatures


@dataclass(frozen=True)
class Shaped:
    graphs: list[Graph]
    notes: list[Finding]


def shaped_graphs(found: Numbered, options: Options, settings: Settings, folder: Path) -> Shaped:
    signatures = [replace(each, aliases={**each.aliases, **options.rename}) for _, each in found]
    settings = settings.over(Settings(chunk=_fixed_chunk(signatures)))
    if any(map(growing_cache.length_inputs, signatures)):
        context = options.context or settings.context or USUAL_SIZES.context or 0
        settings = settings.over(replace(USUAL_SIZES, chunk=min(USUAL_SIZES.chunk or 1, context // 2)))
    signatures = [growing_cache.with_fixed_cache(each, settings.head_size) for each in with_addends_joined(signatures)]
    given, taken = (
        {plain_name(spec.name) for each in signatures for spec in getattr(each, side)} for side in ("outputs", "inputs")
    )
    graphs = []
    for (shard, _), signature in zip(found, signatures, strict=True):
        signature = replace(signature, handed=frozenset(given & taken))
        for fixed in _with_each_width(signature, shard, options, settings, found):
            graphs.append(_graph(fixed, shard, found, is_resized=fixed.inputs != signature.inputs))
    notes = distinct(note for each in signatures for note in each.notes)
    with_tables = [_with_tables(graph, settings, folder) for graph in graphs]
    return Shaped(with_tables, [*notes, *_assumed_shapes(signatures, options, settings)])


def _graph(signature: Signature, shard: int, found: Numbered, is_resized: bool = False) -> Graph:
    try:
        roles.refuse_unsupported(signature)
        graph = roles.infer_graph(signature, shard)
    except QnnRunnerError as error:
        raise CannotRun(str(error), found) from error
    if not graph.groups:  # a file may hold one such graph for each context, and only their names differ
        graph = replace(graph, context=names.graph_sizes(_graph_name(signature))[1] or graph.context)
    if is_resized and graph.source:
        graph = edited(graph, partial(set_edges, graph.inputs, graph.outputs))
    return with_its_wrapper(graph, signature.binary) if signature.binary and signature.binary.wrapper else graph


def _with_each_width(
    signature: Signature, shard: int, options: Options, settings: Settings, found: Numbered
) -> list[Signature]:
    """A static signature as it is; from a dynamic one, that of a prompt graph and of a token graph."""
    if signature.stands_for_many:
        one = _graph(signature, shard, found)
        signature = roles.as_dynamic(signature, one)
        context = one.context if chain.has_context(one) else None if one.groups else MAX_CONTEXT
        settings = Settings(chunk=one.width if one.width > 1 else None, context=context).over(settings)
        if _graph_name(signature):
            return [_as_its_name_says(signature, options, settings)]
    dynamic = _dynamic_input(signature)
    if dynamic is None:
        return [signature]
    own_width, (chunk, context) = _own_width(signature), _lengths(options, settings)
    chunk = own_width or chunk
    if chunk is None or context is None:
        _graph(roles.with_shapes(signature, chunk or 2, 2 * (chunk or 2) + 1), shard, found)  # no flag may help
        flags = " and ".join(flag for flag, value in (("--chunk", chunk), ("--context", context)) if value is None)
        raise QnnRunnerError(f"{signature.path}: the shape of `{dynamic}` is not fixed. Fix it with {flags}.")
    check_lengths(chunk, context)
    widths = {chunk} if own_width else {chunk, 1}
    return [roles.with_shapes(signature, width, context, settings.sliding_window) for width in widths]


def _graph_name(signature: Signature) -> str:
    return signature.binary.graph_name if signature.binary else ""


def _as_its_name_says(signature: Signature, options: Options, settings: Settings) -> Signature:
    named, usual = names.graph_sizes(_graph_name(signature)), _lengths(options, settings)
    width, context = named[0] or usual[0], named[1] or usual[1]
    if width is None or context is None:
        raise QnnRunnerError(
            f"Nothing says what sizes the graph {_graph_name(signature)} of {signature.path} has. Give --chunk and "
            "--context, or your QAIRT SDK with --sdk."
        )
    check_lengths(width, context)
    return roles.with_shapes(signature, width, context, settings.sliding_window)


def _own_width(signature: Signature) -> int | None:
    stream = roles.stream_tensors(signature, signature.inputs)
    return next((spec.shape[1] for spec in stream if len(spec.shape) > 1 and spec.shape[1] != DYNAMIC), None)


def _fixed_chunk(signatures: Sequence[Signature]) -> int | None:
    """Where only some files have a width of their own, the others take it too."""
    widest = max((_own_width(each) or 1 for each in signatures if not each.stands_for_many), default=1)
    return widest if widest > 1 else None


def _dynamic_input(signature: Signature) -> str | None:
    return next((spec.name for spec in signature.inputs if DYNAMIC in spec.shape), None)


def _lengths(options: Options, settings: Settings) -> tuple[int | None, int | None]:
    chunk, context = options.chunk or settings.chunk, options.context or settings.context
    if options.assume_shapes:
        context = context or 4096
        chunk = chunk or min(128, context // 2)
    return chunk, context


def _assumed_shapes(signatures: Sequence[Signature], options: Options, settings: Settings) -> list[Finding]:
    given = _lengths(replace(options, assume_shapes=False), settings)
    if None in given and any(map(_dynamic_input, signatures)):
        message = "Shapes are dynamic, and are shown for chunk {} and context {}.".format(*_lengths(options, settings))
        return [Finding(message, fix="Running needs --chunk and --context.")]
    return []


def _with_tables(graph: Graph, settings: Settings, folder: Path) -> Graph:
    if not graph.lookups:
        return graph
    files = {each.role: each for each in (USUAL_TABLE, *(settings.tables or ()))}
    return replace(graph, lookups=tuple(_with_table(each, files.get(each.role), folder) for each in graph.lookups))


def _with_table(lookup: Lookup, file: TableFile | None, folder: Path) -> Lookup:
    path = inside(folder, file.file, folder) if file else None
    if file is None or path is None or not path.exists():
        return lookup
    size, row = require_file(path).stat().st_size, lookup.channels * np.dtype(file.dtype).itemsize
    if size % row or not size:
        raise QnnRunnerError(
            f"{path} has {size} bytes, which is no whole number of rows of {lookup.channels} {file.dtype} values, as "
            f"`{lookup.spec.name}` takes them. Copy it again, and check its datatype in the Genie config."
        )
    spec = TensorSpec(file.file, (size // row, lookup.channels), file.dtype, file.encoding)
    return replace(lookup, table=Table(lookup.role, path, spec))
