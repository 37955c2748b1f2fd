"""Float shards to QDQ shards with native integer edges. Tensors are named as ONNX Runtime's quantizer names them."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from context_bins.bundles.bundle import Bundle
from context_bins.contract.graphs import Graph
from context_bins.contract.tensors import Array, TensorSpec
from context_bins.graph_files.nodes import new_node
from context_bins.graph_files.onnx_files import constants, load_model
from context_bins.graph_files.qdq import DEQUANTIZE, MOVES, QUANTIZE, leave_in_float, make_edges_native
from context_bins.system.progress import track
from graph_split.quantizing.calibration import Ranges
from graph_split.quantizing.choices import FP16, Choices
from graph_split.quantizing.encodings import activation_encodings, covering
from graph_split.quantizing.matrices import TunedMatrices, mapped, nearest
from graph_split.quantizing.recurrent import recurrent_tensors
from graph_split.writer import WeightsFile

_TABLE_ROWS = 4096  # that are encoded together


def write_quantized(bundle: Bundle, ranges: Ranges, choices: Choices, tuned: TunedMatrices, out: Path) -> None:
    """Write each graph under its own name into `out`, again with one weights file for each shard."""
    encodings = activation_encodings(bundle, ranges, choices.headroom)
    for shard in track(range(1, bundle.shards + 1), "Quantizing shards"):
        path = out / f"weights_{shard}_of_{bundle.shards}.data"
        path.unlink(missing_ok=True)
        weights = _ShardWeights(bundle.folder, WeightsFile(path), choices, tuned)
        for graph in bundle.graphs:
            if graph.source and graph.shard == shard:
                model = load_model(graph.source)
                of_the_cache = _of_the_cache(model.graph, graph) if choices.cache_bits == 16 else ()
                _Rewriting(model.graph, graph, encodings, weights).apply()
                make_edges_native(model)
                leave_in_float(model, choices.in_fp16.union(of_the_cache))
                onnx.save(model, out / graph.source.path.name)


def _of_the_cache(graph: onnx.GraphProto, roles: Graph) -> set[str]:
    """Its edges, and the products with them: one that gave codes would be run on codes."""
    edges = {spec.name for port in roles.cache for spec in (port.past, port.new) if spec}
    return edges.union(*(node.output for node in graph.node if not edges.isdisjoint(node.input)))


class _ShardWeights:
    """Each constant is rounded once, for all of a shard's graphs."""

    def __init__(self, folder: Path, file: WeightsFile, choices: Choices, tuned: TunedMatrices) -> None:
        self._folder, self._file, self._choices, self._tuned = folder, file, choices, tuned
        self._stored: dict[str, tuple[list[onnx.TensorProto], onnx.NodeProto]] = {}
        self.encodings: dict[str, TensorSpec] = {}  # of those that have one step

    def as_it_is(self, tensor: onnx.TensorProto) -> onnx.TensorProto:
        return self._file.adopt(tensor, self._folder)

    def stays_float(self, name: str) -> bool:
        return self._choices.grids.get(name) == FP16

    def quantized(self, tensor: onnx.TensorProto, is_table: bool) -> tuple[list[onnx.TensorProto], onnx.NodeProto]:
        """Its codes, steps and zero points, and the node that reads them."""
        name = tensor.name
        if name not in self._stored:
            values, bits = mapped(tensor, self._folder), self._choices.embedding_bits if is_table else 16
            is_a_matrix = name in self._choices.grids
            arrays, axes = self._matrix(name, values) if is_a_matrix else self._other(name, values, bits)
            names = [f"{name}_quantized", f"{name}_scale", f"{name}_zero_point"]
            tensors = [self._file.keep(*each) for each in zip(names, arrays, strict=True)]
            self._stored[name] = tensors, _dequantize(name, names, _real(name), **axes)
        return self._stored[name]

    def _matrix(self, name: str, values: Array) -> tuple[list[Array], dict[str, int]]:
        grid = self._choices.grids[name]
        rounded = self._tuned.find(name, grid) or nearest(values, grid)
        dtype = helper.tensor_dtype_to_np_dtype(onnx.TensorProto.INT4 if grid.bits == 4 else onnx.TensorProto.INT8)
        steps = rounded.steps if grid.block else rounded.steps[0]
        axes = {"axis": 0, "block_size": grid.block} if grid.block else {"axis": 1}
        return [rounded.codes.astype(dtype, copy=False), steps, np.zeros(steps.shape, dtype)], axes

    def _other(self, name: str, values: Array, bits: int) -> tuple[list[Array], dict[str, int]]:
        spec = self.encodings[name] = covering(values.min(), values.max(), bits)
        rows = np.atleast_1d(values)
        codes = [spec.encode(rows[start : start + _TABLE_ROWS]) for start in range(0, len(rows), _TABLE_ROWS)]
        return [np.concatenate(codes).reshape(values.shape), *_parameters(spec)], {}


class _Rewriting:
    """Of one graph: its float tensors pass a QuantizeLinear and a DequantizeLinear."""

    def __init__(
        self, graph: onnx.GraphProto, roles: Graph, encodings: Mapping[str, TensorSpec], weights: _ShardWeights
    ) -> None:
        self._graph, self._encodings, self._weights = graph, encodings, weights
        self._outputs, self._cache = {value.name for value in graph.output}, {port.new.name for port in roles.cache}
        self._known, self._in_float = constants(graph), recurrent_tensors(graph, roles)
        self._nodes: list[onnx.NodeProto] = []
        self._initializers: dict[str, onnx.TensorProto] = {}
        self._read_as: dict[str, str] = {}
        self._owner: dict[str, str] = {}  # the tensor whose scale and zero point it has

    def apply(self) -> None:
        for value in self._graph.input:
            if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT and value.name not in self._in_float:
                self._own(value.name, self._encodings[value.name])
                self._pair(value.name, value.name, _real(value.name))
        for node in self._graph.node:
            self._rewrite(node)
        rewritten = helper.make_graph(self._nodes, self._graph.name, self._graph.input, self._graph.output)
        rewritten.initializer.extend(self._initializers.values())
        self._graph.CopyFrom(rewritten)

    def _rewrite(self, old: onnx.NodeProto) -> None:
        node = onnx.NodeProto.FromString(old.SerializeToString())
        is_float = old.output[0] in self._in_float
        for at, name in enumerate(old.input):
            if name in self._known and is_float:
                self._initializers[name] = self._weights.as_it_is(self._known[name])
                continue
            if name in self._known:
                self._constant(self._known[name], old, at)
            node.input[at] = self._read_as.get(name, name)
        self._nodes.append(node)
        for at, name in enumerate(() if is_float else old.output):
            if old.op_type in (*MOVES, "Gather") and old.input[0] in self._owner:
                node.output[at] = self._moved(name, old.input[0])
            elif name in self._encodings:
                self._own(name, self._encodings[name])
                node.output[at] = self._result(name)

    def _constant(self, tensor: onnx.TensorProto, reader: onnx.NodeProto, at: int) -> None:
        is_a_limit = reader.op_type == "Clip" and at > 0
        if tensor.data_type != tensor.FLOAT or is_a_limit or self._weights.stays_float(tensor.name):
            self._initializers[tensor.name] = self._weights.as_it_is(tensor)
        elif tensor.name not in self._read_as:
            stored, dequantize = self._weights.quantized(tensor, is_table=reader.op_type == "Gather")
            self._initializers |= {each.name: each for each in stored}
            self._nodes.append(dequantize)
            self._read_as[tensor.name], self._owner[tensor.name] = dequantize.output[0], tensor.name

    def _moved(self, name: str, source: str) -> str:
        """HTP moves codes as they are. Rows of the cache, and of an 8-bit table, are then converted."""
        table = self._weights.encodings.get(source)
        if table and table.dtype == "uint8":
            converted = covering(*table.limits)
        elif name in self._cache:
            converted = self._encodings[name]
        else:
            self._owner[name] = self._owner[source]
            return self._result(name)
        moved = f"{name}/moved"
        self._owner[moved] = self._owner[source]
        self._pair(moved, moved, _real(moved))
        self._own(name, converted)
        self._pair(name, _real(moved), name if name in self._outputs else _real(name))
        return moved

    def _result(self, name: str) -> str:
        """What its node must call it."""
        made, real = (f"{name}_QuantizeLinear_Input", name) if name in self._outputs else (name, _real(name))
        self._pair(name, made, real)
        return made

    def _own(self, name: str, spec: TensorSpec) -> None:
        self._owner[name] = name
        for key, value in zip((f"{name}_scale", f"{name}_zero_point"), _parameters(spec), strict=True):
            self._initializers[key] = numpy_helper.from_array(value, key)

    def _pair(self, name: str, made: str, real: str) -> None:
        owner, codes = self._owner[name], f"{name}_QuantizeLinear_Output"
        parameters = [f"{owner}_scale", f"{owner}_zero_point"]
        self._nodes.append(new_node(QUANTIZE, [made, *parameters], [codes], f"{name}_QuantizeLinear"))
        self._nodes.append(_dequantize(name, [codes, *parameters], real))
        self._read_as[name] = real


def _real(name: str) -> str:
    return f"{name}_DequantizeLinear_Output"


def _dequantize(name: str, inputs: Sequence[str], real: str, **axes: int) -> onnx.NodeProto:
    return new_node(DEQUANTIZE, inputs, [real], f"{name}_DequantizeLinear", "", **axes)


def _parameters(spec: TensorSpec) -> list[Array]:
    scale, zero_point = (spec.encoding.scale, spec.encoding.zero_point) if spec.encoding else (1, 0)
    return [np.array(scale, np.float32), np.array(zero_point, spec.dtype)]
