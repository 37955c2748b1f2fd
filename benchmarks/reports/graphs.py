"""A bundle's ONNX files on ONNX Runtime, with real values in and out."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

Tensors = dict[str, np.ndarray]


@dataclass(frozen=True)
class Call:
    """One shard's tensors, in their stored types."""

    inputs: Tensors
    outputs: Tensors


@dataclass(frozen=True)
class QuantParams:
    scale: np.ndarray
    zero_point: np.ndarray

    def encode(self, values: np.ndarray) -> np.ndarray:
        limits = np.iinfo(self.zero_point.dtype)
        codes = np.rint(values / self.scale) + self.zero_point
        return codes.clip(limits.min, limits.max).astype(self.zero_point.dtype)

    def decode(self, codes: np.ndarray) -> np.ndarray:
        return (codes.astype(np.float32) - self.zero_point) * self.scale


class Graph:
    def __init__(self, path: Path):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 3
        # Fused integer kernels would round differently from the graph as written.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self.session = onnxruntime.InferenceSession(path, options)
        self.shapes = {tensor.name: tensor.shape for tensor in self.session.get_inputs()}
        self.output_names = [tensor.name for tensor in self.session.get_outputs()]
        self.encodings = _read_encodings(path, {*self.shapes, *self.output_names})

    def run(self, values: Tensors) -> tuple[Tensors, Call]:
        """Take the inputs from `values`, and return the real outputs with a record of the call."""
        inputs = {name: self._encode(name, values[name]) for name in self.shapes}
        outputs = dict(zip(self.output_names, self.session.run(None, inputs), strict=True))
        return {name: self._decode(name, codes) for name, codes in outputs.items()}, Call(inputs, outputs)

    def _encode(self, name: str, values: np.ndarray) -> np.ndarray:
        return self.encodings[name].encode(values) if name in self.encodings else values.copy()

    def _decode(self, name: str, codes: np.ndarray) -> np.ndarray:
        return self.encodings[name].decode(codes) if name in self.encodings else codes


class Shards:
    def __init__(self, bundle: Path):
        self.prompt = [Graph(path) for path in sorted(bundle.glob("PromptProcessor*.onnx"))]
        self.token = [Graph(path) for path in sorted(bundle.glob("TokenGenerator*.onnx"))]


def input_shapes(graphs: list[Graph]) -> dict[str, list[int]]:
    return {name: shape for graph in graphs for name, shape in graph.shapes.items()}


def _read_encodings(path: Path, names: set[str]) -> dict[str, QuantParams]:
    graph = onnx.load(path).graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    encodings = {}
    for node in graph.node:
        codes = {"DequantizeLinear": node.input, "QuantizeLinear": node.output}.get(node.op_type)
        if codes and codes[0] in names:
            encodings[codes[0]] = QuantParams(*(numpy_helper.to_array(constants[name]) for name in node.input[1:]))
    return encodings
