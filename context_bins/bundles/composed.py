"""ONNX files that call context binaries and run the rest on the CPU by design, as Olive's last pass writes them."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import onnx

from context_bins.contract.graphs import Binary, Graph, Signature
from context_bins.contract.tensors import TensorSpec
from context_bins.graph_files.nodes import attributes_of
from context_bins.system.files import inside, require_file


def calls_binaries(holder: Signature | Graph) -> bool:
    return holder.source is not None and "EPContext" in holder.source.operators


def run_as_they_are(opened: Mapping[Path, tuple[Signature, onnx.ModelProto]]) -> dict[Path, Signature]:
    """No file of the folder is compiled again. A binary's edges have their encodings in the file on the other side."""
    edges = [spec for signature, _ in opened.values() for spec in (*signature.inputs, *signature.outputs)]
    encodings = {spec.name: spec.encoding for spec in edges if spec.encoding}
    called = {entry: _called_files(*each) for entry, each in opened.items()}
    callers = Counter(file for files in called.values() for file in files)

    def encoded(specs: tuple[TensorSpec, ...]) -> tuple[TensorSpec, ...]:
        return tuple(replace(spec, encoding=spec.encoding or encodings.get(spec.name)) for spec in specs)

    signatures = {}
    for entry, (signature, _) in opened.items():
        count = max((callers[file] for file in called[entry]), default=1)
        binary = Binary(signature.path, "", graph_count=count, shares_weights=count > 1, wrapper=signature.source)
        inputs, outputs = encoded(signature.inputs), encoded(signature.outputs)
        signatures[entry] = replace(signature, inputs=inputs, outputs=outputs, binary=binary)
    return signatures


def _called_files(signature: Signature, model: onnx.ModelProto) -> set[Path]:
    calls = [attributes_of(node) for node in model.graph.node if node.op_type == "EPContext"]
    names = {each.get("ep_cache_context", b"").decode() for each in calls if not each.get("embed_mode", 1)}
    return {require_file(inside(signature.path.parent, name, signature.path)) for name in names if name}


def with_its_wrapper(graph: Graph, binary: Binary) -> Graph:
    """`graph` has been given its shapes. What calls binaries is no source: nothing can be read in it, or run of it."""
    source = None if calls_binaries(graph) else graph.source
    return replace(graph, binary=replace(binary, wrapper=graph.source), source=source)
