"""Reading ONNX files without their weights, and the edits that are made to them at load time."""

import math
import mmap
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper
from onnx.external_data_helper import ExternalDataInfo, set_external_data, uses_external_data

from context_bins.contract.graphs import Edit, Graph, Signature, Source
from context_bins.contract.tensors import DYNAMIC, Array, Encoding, TensorSpec, checked_encoding
from context_bins.findings import QnnRunnerError
from context_bins.graph_files.arithmetic import read_arithmetic
from context_bins.graph_files.topology import attention_depth, upstream
from context_bins.system.files import inside, require_file

_LARGE_FILE, _LARGE_TENSOR = 1 << 24, 1 << 14  # bytes


def load_model(source: Source) -> onnx.ModelProto:
    """The edited model. External weights stay on disk, beside `source.path`."""
    try:
        model = onnx.load(require_file(source.path), format="protobuf", load_external_data=False)
    except DecodeError as error:
        raise QnnRunnerError(f"{source.path} is cut, damaged or not ONNX. Copy it again.") from error
    if not model.graph.output:
        raise QnnRunnerError(f"{source.path} is empty or cut. Copy it again.")
    for edit in source.edits:
        edit(model)
    return model


def load_to_read(source: Source) -> onnx.ModelProto:
    """As `load_model`, but not to be saved or sent: the large weights within the file stay on disk as well."""
    stat = require_file(source.path).stat()
    if stat.st_size < _LARGE_FILE:
        return load_model(source)
    model = onnx.ModelProto.FromString(_without_weights(source.path, stat.st_size, stat.st_ctime_ns))
    for edit in source.edits:
        edit(model)
    return model


@lru_cache(maxsize=8)
def _without_weights(path: Path, *_version: int) -> bytes:
    """They lie in the file byte for byte, and in their order. So the file can be named as its own external data."""
    model, offset = load_model(Source(path)), 0
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as stored:
        for tensor in model.graph.initializer:
            if len(values := tensor.raw_data) >= _LARGE_TENSOR:
                offset = stored.find(values, offset)
                set_external_data(tensor, path.name, offset, len(values))
                tensor.ClearField("raw_data")
                offset += len(values)
    return bytes(model.SerializeToString())


def weight_files(model: onnx.ModelProto, path: Path) -> list[Path]:
    """The external files that the model reads, each checked to be there and long enough."""
    ends: dict[str, int] = {}
    for tensor in filter(uses_external_data, model.graph.initializer):
        info = ExternalDataInfo(tensor)
        ends[info.location] = max(ends.get(info.location, 0), (info.offset or 0) + (info.length or 0))
    files = [require_file(inside(path.parent, name, path)) for name in ends]
    for file, end in zip(files, ends.values(), strict=True):
        if (size := file.stat().st_size) < end:
            raise QnnRunnerError(f"{file} is cut: {path.name} needs {end} bytes and it has {size}. Copy it again.")
    return files


def follow_links(model: onnx.ModelProto, path: Path) -> Path:
    """Name the weights' files as they really lie, and give their folder. In Hugging Face's cache they are links that
    lead out of the model's folder, which ONNX Runtime refuses."""
    tensors = [*filter(uses_external_data, model.graph.initializer)]
    places = [entry for tensor in tensors for entry in tensor.external_data if entry.key == "location"]
    real = {name: inside(path.parent, name, path).resolve() for name in {entry.value for entry in places}}
    folder = Path(os.path.commonpath([file.parent for file in real.values()] or [path.parent.resolve()]))
    for entry in places:
        entry.value = real[entry.value].relative_to(folder).as_posix()
    return folder


def raw_bytes(tensor: onnx.TensorProto, folder: Path) -> bytes:
    """Empty for a tensor that keeps its values in a typed field."""
    if not uses_external_data(tensor):
        return tensor.raw_data
    info = ExternalDataInfo(tensor)
    with inside(folder, info.location, folder).open("rb") as file:
        file.seek(info.offset or 0)
        return file.read(info.length or -1)


def tensor_value(tensor: onnx.TensorProto, folder: Path) -> Array:
    if not uses_external_data(tensor):
        return numpy_helper.to_array(tensor)
    dtype, info = helper.tensor_dtype_to_np_dtype(tensor.data_type), ExternalDataInfo(tensor)
    if dtype.kind == "f" and dtype.itemsize > 1:  # by way of a message, a large matrix would be copied three times
        values = np.fromfile(
            inside(folder, info.location, folder), dtype, math.prod(tensor.dims), offset=info.offset or 0
        )
        return values.reshape(tensor.dims)
    raw = raw_bytes(tensor, folder)
    return numpy_helper.to_array(onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=raw))


def constants(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    from_nodes = {n.output[0]: n.attribute[0].t for n in graph.node if n.op_type == "Constant"}
    found = {name: tensor for name, tensor in from_nodes.items() if tensor.data_type}
    return found | {tensor.name: tensor for tensor in graph.initializer}


def open_onnx(path: Path, source: Source | None = None) -> tuple[Signature, onnx.ModelProto]:
    model = load_to_read(source := source or Source(path))
    source = replace(source, weight_files=tuple(file for file in weight_files(model, path) if file != path))
    graph, known = model.graph, constants(model.graph)
    encodings = dict(_edge_encodings(graph, known, path))

    def specs(values: Sequence[onnx.ValueInfoProto]) -> tuple[TensorSpec, ...]:
        once = {value.name: value for value in values if value.name not in known}  # exporters repeat outputs
        return tuple(_spec(value, encodings.get(name)) for name, value in once.items())

    weights = sum(math.prod(tensor.dims) for tensor in known.values())
    operators = frozenset(node.op_type for node in graph.node)
    arithmetic, depth = read_arithmetic(graph, known), attention_depth(graph)
    source = replace(source, arithmetic=arithmetic, weights=weights, operators=operators, depth=depth)
    return Signature(path, specs(graph.input), specs(graph.output), source), model


def _spec(value: onnx.ValueInfoProto, encoding: Encoding | None) -> TensorSpec:
    tensor = value.type.tensor_type
    shape = tuple(dim.dim_value if dim.dim_value > 0 else DYNAMIC for dim in tensor.shape.dim)
    return TensorSpec(value.name, shape, helper.tensor_dtype_to_np_dtype(tensor.elem_type).name, encoding)


def _edge_encodings(
    graph: onnx.GraphProto, known: dict[str, onnx.TensorProto], path: Path
) -> Iterator[tuple[str, Encoding]]:
    edges = {value.name for value in (*graph.input, *graph.output)}
    for node in graph.node:
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            codes = node.output[0] if node.op_type == "QuantizeLinear" else node.input[0]
            if codes in edges and codes not in known and node.input[1] in known:
                scale, *zero = (tensor_value(known[name], path.parent).item(0) for name in node.input[1:] if name)
                yield codes, checked_encoding(scale, int(zero[0]) if zero else 0, codes, path)


def value_info(spec: TensorSpec) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(spec.name, helper.np_dtype_to_tensor_dtype(np.dtype(spec.dtype)), spec.shape)


def set_edges(inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], model: onnx.ModelProto) -> None:
    """Give the model exactly these edges. Recorded inner shapes may be symbolic, so they go."""
    for field, specs in ((model.graph.input, inputs), (model.graph.output, outputs)):
        del field[:]
        field.extend(map(value_info, specs))
    del model.graph.value_info[:]


def edited(graph: Graph, edit: Edit) -> Graph:
    """The graph with one more edit to its source. A binary built without that edit no longer stands for it."""
    if graph.source is None:
        raise QnnRunnerError(f"There is no ONNX source for {graph.label}. Give the bundle it was compiled from.")
    return replace(graph, source=graph.source.edited(edit), binary=None)


def keep_only(inputs: Sequence[TensorSpec], outputs: Sequence[str], model: onnx.ModelProto) -> None:
    """Cut the model down to what computes `outputs` from `inputs`."""
    graph, given = model.graph, [spec.name for spec in inputs]
    nodes = upstream(graph, outputs, given)
    used = {*outputs, *(name for node in nodes for name in node.input)}
    tensors = [tensor for tensor in graph.initializer if tensor.name in used]
    ends = [onnx.ValueInfoProto(name=name) for name in outputs]
    graph.CopyFrom(helper.make_graph(nodes, graph.name, [*map(value_info, inputs)], ends, tensors))
