"""Compiling graphs to context binaries, and the cache of them."""

import hashlib
import json
import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock

from context_bins.compiling import qnn
from context_bins.contract.graphs import Binary, Graph, Source
from context_bins.findings import QnnRunnerError
from context_bins.graph_files.onnx_files import follow_links, load_model, weight_files
from context_bins.system import cache
from context_bins.system.child import Child, python_module
from context_bins.system.files import read_json, sha256, write_json
from context_bins.system.limits import check_space
from context_bins.system.progress import log


@dataclass(frozen=True)
class Built:
    """What the compiler made of a graph: it lengthens the name, and drops and reorders tensors."""

    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    def apply(self, graph: Graph) -> Graph:
        specs = {spec.name: spec for spec in (*graph.inputs, *graph.outputs)}
        inputs, outputs = (tuple(specs[name] for name in names) for names in (self.inputs, self.outputs))
        return replace(graph, inputs=inputs, outputs=outputs)


@dataclass(frozen=True)
class _CacheEntry:
    built: Built
    sha256: str


def compile_graphs(graphs: Sequence[Graph], shards: int, out: Path, soc_model: int, timeout: float) -> list[Built]:
    """Compile the graphs into the one file `out`, with shared weights if there are several."""
    qnn.require_qnn()
    child = Child(python_module("context_bins.compiling.compile_child"), "The HTP compiler", timeout)
    with closing(child), cache.scratch_folder(out) as scratch:
        built = []
        for graph in graphs:
            name = graph_name(graph, shards)
            wrapper = Path(scratch).resolve() / f"{name}.onnx"
            entries = {"ep.context_enable": "1", "ep.context_file_path": str(wrapper)}
            if len(graphs) > 1:
                entries |= {"ep.share_ep_contexts": "1", "ep.stop_share_ep_contexts": str(int(graph is graphs[-1]))}
            built.append(_compile(child, graph, wrapper, soc_model, entries))
        next(Path(scratch).glob("*.bin")).replace(out)
    return built


def graph_name(graph: Graph, shards: int) -> str:
    """AI Hub's name. Genie sorts graphs by name, so the shard's number is padded to one length."""
    return f"{graph.kind}_ar{graph.width}_cl{graph.context}_{graph.shard:0{len(str(shards))}}_of_{shards}"


def _compile(child: Child, graph: Graph, wrapper: Path, soc_model: int, entries: dict[str, str]) -> Built:
    source, model = _source(graph), wrapper.with_suffix(".source")
    loaded = load_model(source)
    entries = entries | {qnn.DATA_FOLDER: str(follow_links(loaded, source.path))}
    model.write_bytes(loaded.SerializeToString())
    job = {"model": str(model), "entries": entries, "soc": soc_model, "name": wrapper.stem}
    log.debug("Compiling %s for HTP", graph.label)
    with child.exchange(f"compiling {source.path}"):
        child.send(json.dumps(job).encode() + b"\n")
        problem = child.receive(int.from_bytes(child.receive(4), "little")).decode()
    _require_room(wrapper.parent)
    nodes = [] if problem else load_model(Source(wrapper)).graph.node
    if len(nodes) != 1:
        raise QnnRunnerError(
            f"{source.path} does not compile wholly to HTP for soc_model {soc_model}, and nothing is left to the "
            f"CPU: {qnn.first_complaint(child.log()) or problem[-300:]} Replace the operator that HTP refuses, "
            "choose another --soc, or use more shards if the graph is over 2 GiB."
        )
    return Built(nodes[0].name, tuple(nodes[0].input), tuple(nodes[0].output))


def _require_room(folder: Path) -> None:
    """The compiler does not report a failed write as one. If there was one, its files cannot grow now either."""
    for path in folder.iterdir():
        size = path.stat().st_size
        with path.open("ab") as file:
            file.write(bytes(1 << 16))
        os.truncate(path, size)


def _source(graph: Graph) -> Source:
    if graph.source is None:
        raise QnnRunnerError(f"There is no ONNX source to compile for {graph.label}. Give an ONNX bundle.")
    return graph.source


def compiled_graph(graph: Graph, soc_model: int, timeout: float) -> tuple[Graph, Binary]:
    """The graph with a binary: its own, a whole one for the same content from the cache, or a new one."""
    if graph.binary:
        return graph, graph.binary
    qnn.require_qnn()
    source = _source(graph)
    model = load_model(source)
    facts = [soc_model, qnn.qairt_version(), *map(sha256, weight_files(model, source.path))]
    key = hashlib.sha256(model.SerializeToString() + json.dumps(facts).encode()).hexdigest()
    cache.hold(path := cache.entry_path("binaries", key).with_suffix(".bin"))
    with FileLock(path.with_suffix(".lock")):
        if not (built := _still_cached(path)):
            check_space(path, 2 * source.weights)
            [built] = compile_graphs([graph], graph.shard, path, soc_model, timeout)
            with cache.writing(path.with_suffix(".json")) as scratch:
                write_json(scratch, {"built": vars(built), "sha256": sha256(path)})
    binary = Binary(path, built.name, soc_model=soc_model, compiler=qnn.qairt_version())
    return replace(built.apply(graph), binary=binary), binary


def _still_cached(path: Path) -> Built | None:
    if not (path.exists() and path.with_suffix(".json").exists()):
        return None
    entry = read_json(path.with_suffix(".json"), _CacheEntry)
    return entry.built if entry.sha256 == sha256(path) else None
