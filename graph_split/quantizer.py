"""Float shards to QDQ shards with native integer edges: 16-bit activations, an 8-bit cache, weights to nearest."""

import fnmatch
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from context_bins.bundles.bundle import Bundle
from context_bins.contract.graphs import Graph
from context_bins.contract.tensors import Array
from context_bins.findings import QnnRunnerError
from context_bins.graph_files.nodes import new_node
from context_bins.graph_files.onnx_files import constants, load_model
from context_bins.graph_files.qdq import DEQUANTIZE, QUANTIZE, make_edges_native
from context_bins.graph_files.topology import producers
from context_bins.system.progress import track
from graph_split.calibration import Ranges
from graph_split.writer import WeightsFile

_HEADROOM = 1.1  # for text that goes a little further than the calibration's
_MASK_MARGIN = 30  # how far below the lowest score a blocked one ends up


@dataclass(frozen=True)
class Weights:
    """How the matrices are quantized."""

    weight_bits: int
    keep_8bit: Collection[str] = ()
    steps: Mapping[str, Array] = field(default_factory=dict)  # by module and output, for those on a grid already

    def bits(self, module: str) -> int:
        return (
            8
            if module == "lm_head" or any(names_module(pattern, module) for pattern in self.keep_8bit)
            else self.weight_bits
        )

    def check(self, modules: Sequence[str]) -> None:
        for pattern in self.keep_8bit:
            if not any(names_module(pattern, module) for module in modules):
                raise QnnRunnerError(f"--keep-8bit {pattern} names no linear module. Give a name such as {modules[0]}.")


def names_module(pattern: str, module: str) -> bool:
    """A whole name, or whole parts of one (`down_proj`, `model.layers.3`), with `*` as a wildcard."""
    return fnmatch.fnmatchcase(f".{module}.", f"*.{pattern}.*")


def linear_modules(bundle: Bundle) -> list[str]:
    models = [load_model(graph.source).graph for graph in bundle.pipelines[0].graphs if graph.source]
    return [name.removesuffix(".weight") for graph in models for name in _matrices(graph)]


def quantize(bundle: Bundle, ranges: Ranges, weights: Weights, out: Path) -> None:
    """Write each graph under its own name into `out`, again with one weights file for each shard."""
    ranges = _with_mask_and_tables(bundle, ranges)
    files = {
        shard: WeightsFile(out / f"weights_{shard}_of_{bundle.shards}.data") for shard in range(1, bundle.shards + 1)
    }
    for graph in track(bundle.graphs, "Quantizing graphs"):
        if graph.source:
            with _quietly():
                model = _quantized(onnx.load(graph.source.path), graph, ranges, weights)
            for tensor in model.graph.initializer:
                tensor.CopyFrom(files[graph.shard].adopt(tensor, out))
            onnx.save(model, out / graph.source.path.name)


@contextmanager
def _quietly() -> Iterator[None]:
    """The quantizer warns on the root logger about each choice that we made for it."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def _matrices(graph: onnx.GraphProto) -> list[str]:
    known = constants(graph)
    return [node.input[1] for node in graph.node if node.op_type == "MatMul" and node.input[1] in known]


def _with_mask_and_tables(bundle: Bundle, measured: Ranges) -> Ranges:
    """The mask is as deep as the widest spread of scores, and the tables hold every position's values."""
    ranges = {name: (low * _HEADROOM, high * _HEADROOM) for name, (low, high) in measured.items()}
    nodes = [
        node for graph in bundle.pipelines[0].graphs if graph.source for node in load_model(graph.source).graph.node
    ]
    groups = [group for graph in bundle.graphs for group in graph.groups]
    masks = {group.mask.name for group in groups}
    masked = {
        node.output[0]: ranges[node.input[0]] for node in nodes if node.op_type == "Add" and node.input[1] in masks
    }
    depth = float(np.ceil(max(100, *(high - low + _MASK_MARGIN for low, high in masked.values()))))
    ranges |= {name: (low - depth, high) for name, (low, high) in masked.items()}
    for group in groups:
        amplitude = bundle.group_rope(group.name).amplitude
        ranges |= {table.name: (-amplitude, amplitude) for table in (group.cos, group.sin) if table}
    cache = {port.new.name: measured[port.new.name] for graph in bundle.graphs for port in graph.cache}
    return ranges | cache | dict.fromkeys(masks, (-depth, 0.0))


def _quantized(model: onnx.ModelProto, graph: Graph, ranges: Ranges, weights: Weights) -> onnx.ModelProto:
    from onnxruntime.quantization import CalibrationMethod, QDQQuantizer, QuantType
    from onnxruntime.quantization.calibrate import TensorData, TensorsData
    from onnxruntime.quantization.execution_providers.qnn import get_qnn_qdq_config

    cache_scales = {port: np.float32(max(*map(abs, ranges[port.new.name]), 1e-6) / 127) for port in graph.cache}
    overrides: dict[str, list[dict[str, Any]]] = {
        name: [{"quant_type": QuantType.QUInt16}]
        for name, tensor in constants(model.graph).items()
        if tensor.data_type == tensor.FLOAT
    }
    for name in _matrices(model.graph):
        module = name.removesuffix(".weight")
        by_output = {"quant_type": QuantType.QInt4 if weights.bits(module) == 4 else QuantType.QInt8, "axis": 1}
        overrides[name] = [by_output | {"symmetric": True, "reduce_range": False}]
        if module in weights.steps:
            overrides[name] = [by_output | {"scale": np.array(step), "zero_point": 0} for step in weights.steps[module]]
    for port, scale in cache_scales.items():
        if port.past:
            overrides[port.past.name] = [
                {"quant_type": QuantType.QUInt8, "scale": np.array(scale), "zero_point": np.array(128, np.uint8)}
            ]
    config = get_qnn_qdq_config(
        model, None, activation_type=QuantType.QUInt16, init_overrides=overrides, add_qtype_converts=False
    )
    as_arrays = {
        name: TensorData(lowest=np.array(low, np.float32), highest=np.array(high, np.float32))
        for name, (low, high) in ranges.items()
    }
    quantizer = QDQQuantizer(
        model=model,
        per_channel=False,
        reduce_range=False,
        weight_qType=config.weight_type,
        activation_qType=config.activation_type,
        tensors_range=TensorsData(CalibrationMethod.MinMax, as_arrays),
        nodes_to_quantize=[],
        nodes_to_exclude=[],
        op_types_to_quantize=config.op_types_to_quantize,
        extra_options=config.extra_options,
    )
    quantizer.quantize_model()
    quantizer.model.topological_sort()
    result: onnx.ModelProto = quantizer.model.model
    for port, scale in cache_scales.items():
        _narrow_to_8_bits(result.graph, port.new.name, scale)
    make_edges_native(result)
    return result


def _narrow_to_8_bits(graph: onnx.GraphProto, name: str, scale: np.float32) -> None:
    """The quantizer ignores a scale that is imposed on a Transpose's output, so the conversion is added after."""
    index = list(graph.node).index(producers(graph)[name])
    graph.node[index].output[0] = f"{name}/16"
    values = {f"{name}/scale": np.array(scale), f"{name}/zero_point": np.array(128, np.uint8)}
    graph.initializer.extend(numpy_helper.from_array(np.asarray(value), key) for key, value in values.items())
    graph.node.insert(index + 1, new_node(QUANTIZE, [f"{name}/16", *values], [f"{name}/8"], f"{name}/to8"))
    graph.node.insert(index + 2, new_node(DEQUANTIZE, [f"{name}/8", *values], [name], f"{name}/from8"))
