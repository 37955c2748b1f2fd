"""qnn_host.h: one bundle's contract as C tables, with the functions that follow it."""

from collections.abc import Iterable, Iterator
from importlib.resources import files
from pathlib import Path

from context_bins.bundles.bundle import Bundle
from context_bins.contract.graphs import GLOBAL, GROUP_NAMES, Graph, Pipeline, input_roles, output_roles
from context_bins.contract.tensors import Array, TensorSpec
from context_bins.findings import QnnRunnerError
from context_bins.graph_files import growing_cache
from qnn_runner.chat import stop_ids
from qnn_runner.dump_reader import CONTRACT_PAGE
from qnn_runner.host_code.contract_page import contract_page
from qnn_runner.tokenizer import load_tokenizer

_TABLES_GO_HERE = "/* TABLES */\n"
_LOOKUPS = ("embedding", "per-layer embedding")
_MOST_AXES = 6


def dump_header(name: str = "qnn_dump.h") -> str:
    return _text_of(name)


def write_host_code(bundle: Bundle, folder: Path) -> None:
    if growing_cache.NOTE in bundle.notes:
        raise QnnRunnerError(
            f"The graphs of {bundle.folder} take a cache that grows, and the header is for static ones. "
            "Run them with the runtime that they were exported for."
        )
    bundle.require_graphs()
    bundle.require_tables()
    header = _text_of("qnn_host.h").replace(_TABLES_GO_HERE, "\n".join(_tables(bundle)) + "\n")
    writers = {name: _text_of(name) for name in ("qnn_dump.h", "qnn_dump.py")}
    for name, text in {"qnn_host.h": header, **writers, CONTRACT_PAGE: contract_page(bundle)}.items():
        (folder / name).write_text(text, encoding="utf-8")


def _text_of(name: str) -> str:
    return (files("qnn_runner.host_code") / name).read_text(encoding="utf-8")


def _tables(bundle: Bundle) -> Iterator[str]:
    stops, pad = sorted(stop_ids(bundle, load_tokenizer(bundle))), bundle.settings.pad_id or 0
    sizes = {
        "SHARDS": bundle.shards,
        "PIPELINES": len(bundle.pipelines),
        "CONTEXT": bundle.context,
        "VOCABULARY": bundle.vocabulary,
        "PAD_ID": pad if 0 < pad < bundle.vocabulary else 0,
        "HAS_STATES": int(bundle.has_states),
        "MOST_TENSORS": max(len(graph.inputs) + len(graph.outputs) for graph in bundle.graphs),
    }
    yield from (f"#define QNN_{name} {size}" for name, size in sizes.items())
    yield f"\nstatic const int32_t qnn_stop_ids[] = {_braced([*stops, -1])}; /* ends with -1 */"
    yield from _groups(bundle)
    yield _array("qnn_table", "qnn_tables[2]", (_table(bundle, role) for role in _LOOKUPS))
    for number, pipeline in enumerate(bundle.pipelines):
        for graph in pipeline.graphs:
            yield _array("qnn_tensor", f"qnn_tensors_{number}_{graph.shard}[]", _tensors(graph, pipeline))
    pipelines = (_pipeline(bundle, number) for number in range(len(bundle.pipelines)))
    yield _array("qnn_graph", "qnn_graphs[QNN_PIPELINES][QNN_SHARDS]", pipelines)


def _groups(bundle: Bundle) -> Iterator[str]:
    """That of the global layers, and that of the sliding ones."""
    entries = []
    for number, name in enumerate(GROUP_NAMES):
        groups = [group for graph in bundle.graphs for group in graph.groups if group.name == name]
        pairs = next((group.cos.shape[-1] for group in groups if group.cos), 0)
        frequencies, amplitude = "NULL", 1.0
        if pairs:
            rope, frequencies = bundle.group_rope(name), f"qnn_frequencies_{number}"
            yield f"static const float {frequencies}[] = {_floats(rope.frequencies(pairs, bundle.context))};"
            amplitude = rope.amplitude
        window = bundle.group_window(name) if groups else None
        entries.append(_braced([frequencies, _float(amplitude), window or 0]))
    yield _array("qnn_group", "qnn_groups[2]", entries)


def _table(bundle: Bundle, role: str) -> str:
    table = next((table for table in bundle.tables if table.role == role), None)
    return _braced([_string(table.spec.name), _storage(table.spec)] if table else ["NULL", "{QNN_FLOAT32, 0, 0}"])


def _pipeline(bundle: Bundle, number: int) -> str:
    pipeline, entries = bundle.pipelines[number], []
    for graph in pipeline.graphs:
        holder = graph.binary or graph.source
        file = holder.path.relative_to(bundle.folder).as_posix() if holder else ""
        names = _string(file), _string(graph.binary.graph_name if graph.binary else "")
        sizes = (
            graph.shard,
            graph.width,
            pipeline.context,
            int(pipeline.pads_left),
            len(graph.inputs),
            len(graph.outputs),
        )
        entries.append(_braced([*names, *sizes, f"qnn_tensors_{number}_{graph.shard}"]))
    return "{" + ",\n     ".join(entries) + "}"


def _tensors(graph: Graph, pipeline: Pipeline) -> Iterator[str]:
    roles = {spec: role for role, spec in (*input_roles(graph), *output_roles(graph))}
    ports = {spec: port for port in graph.cache for spec in (port.past, port.new)}
    layers = {spec: port.layer for port in graph.states for spec in (port.past, port.new)}
    groups = {each: group.name for group in graph.groups for each in (group.mask, group.cos, group.sin, group.index)}
    for spec in (*graph.inputs, *graph.outputs):
        if len(spec.shape) > _MOST_AXES:
            raise QnnRunnerError(f"`{spec.name}` has more than {_MOST_AXES} axes. Export it with fewer.")
        role, port = roles[spec].removeprefix("sliding ").upper().replace(" ", "_").replace("-", "_"), ports.get(spec)
        group = GROUP_NAMES.index(port.group if port else groups.get(spec, GLOBAL))
        cache = (port.layer, port.heads.start, port.time_axis) if port else (layers.get(spec, -1), 0, 0)
        shape = len(spec.shape), _braced(spec.shape or [1]), spec.size, spec.nbytes
        yield _braced(
            [_string(spec.name), f"QNN_{role}", _storage(spec), *shape, group, *cache, *_fed_by(spec, graph, pipeline)]
        )


def _fed_by(spec: TensorSpec, graph: Graph, pipeline: Pipeline) -> tuple[int, int]:
    """The shard, and the place among its tensors."""
    given = pipeline.giver(graph, spec) if spec in graph.carried_in else None
    if spec == graph.entry and not graph.embeds:
        given = (before := pipeline.graphs[graph.shard - 2]), before.exit
    given = next(((graph, port.new) for port in graph.cache if port.past == spec), given)
    given = next(((graph, port.new) for port in graph.states if port.past == spec), given)
    return (given[0].shard, (*given[0].inputs, *given[0].outputs).index(given[1])) if given else (0, -1)


def _storage(spec: TensorSpec) -> str:
    scale, zero_point = (spec.encoding.scale, spec.encoding.zero_point) if spec.encoding else (0, 0)
    return _braced([f"QNN_{spec.dtype.upper()}", _float(scale), zero_point])


def _array(kind: str, name: str, entries: Iterable[str]) -> str:
    return f"\nstatic const {kind} {name} = {{\n" + "".join(f"    {entry},\n" for entry in entries) + "};"


def _braced(values: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, values)) + "}"


def _float(value: float) -> str:
    return f"{value:.8e}f" if value else "0"


def _floats(values: Array) -> str:
    return _braced(map(_float, values.tolist()))


def _string(text: str) -> str:
    """Octal escapes end after three digits, and `?` could start a trigraph."""
    data = text.encode(errors="surrogateescape")
    return '"' + "".join(chr(b) if 32 <= b < 127 and b not in b'"\\?' else f"\\{b:03o}" for b in data) + '"'
