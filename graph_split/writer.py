"""Writing ONNX nodes, and the weights file that a shard's graphs share."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from context_bins.contract.tensors import Array, TensorSpec
from context_bins.graph_files.nodes import new_node
from context_bins.graph_files.onnx_files import raw_bytes, value_info
from context_bins.graph_files.topology import rename, upstream

OPSET = 23  # the first with RMSNormalization
_PAGE = 4096  # ONNX Runtime maps aligned weights in place of copying them


def transposed(matrix: Array) -> Array:
    """As float32. A few rows at a time stay in the processor's cache, which is twice as quick for a large one."""
    result = np.empty(matrix.shape[::-1], np.float32)
    for start in range(0, len(matrix), 32):
        result[:, start : start + 32] = matrix[start : start + 32].astype(np.float32).T
    return result


class WeightsFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._stored: dict[str, onnx.TensorProto] = {}

    def store(self, name: str, load: Callable[[], Array]) -> onnx.TensorProto:
        """A reference to the tensor, which is loaded and written only the first time that it is asked for."""
        if name not in self._stored:
            array = np.ascontiguousarray(load())
            dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
            bare = onnx.TensorProto(name=name, dims=array.shape, data_type=dtype)
            self._stored[name] = self._append(bare, array.data)
        return self._stored[name]

    def keep(self, name: str, values: Array) -> onnx.TensorProto:
        """Of any type, 4-bit ones too."""
        return self.adopt(numpy_helper.from_array(values, name), self._path.parent)

    def adopt(self, tensor: onnx.TensorProto, folder: Path) -> onnx.TensorProto:
        """Another model's tensor, moved into this file. Small ones stay inline, where shape inference reads them."""
        if tensor.name in self._stored:
            return self._stored[tensor.name]
        data = raw_bytes(tensor, folder)
        bare = onnx.TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)
        if len(data) >= 1024:
            return self._stored.setdefault(tensor.name, self._append(bare, memoryview(data)))
        bare.raw_data = data
        return bare if data else tensor

    def _append(self, tensor: onnx.TensorProto, data: memoryview) -> onnx.TensorProto:
        with self._path.open("ab") as file:
            file.write(bytes(-file.tell() % _PAGE))
            place = {"location": self._path.name, "offset": file.tell(), "length": data.nbytes}
            file.write(data)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.extend(
            onnx.StringStringEntryProto(key=key, value=str(value)) for key, value in place.items()
        )
        return tensor


class GraphWriter:
    """A module's output carries the module's name; tensors inside it are named `module/Op_n`."""

    def __init__(self) -> None:
        self._inputs: dict[str, TensorSpec] = {}
        self._outputs: dict[str, TensorSpec] = {}
        self._nodes: list[onnx.NodeProto] = []
        self._initializers: dict[str, onnx.TensorProto] = {}
        self._counts: Counter[str] = Counter()

    def input(self, name: str, shape: Sequence[int], dtype: str = "float32") -> str:
        self._inputs[name] = TensorSpec(name, tuple(shape), dtype)
        return name

    def output(self, name: str, shape: Sequence[int]) -> str:
        self._outputs[name] = TensorSpec(name, tuple(shape), "float32")
        return name

    def initializer(self, tensor: onnx.TensorProto) -> str:
        self._initializers[tensor.name] = tensor
        return tensor.name

    def ints(self, *values: int) -> str:
        return self.initializer(numpy_helper.from_array(np.array(values, np.int64), f"ints{list(values)}"))

    def scalar(self, value: float) -> str:
        return self.initializer(numpy_helper.from_array(np.array(value, np.float32), f"scalar({value:.9g})"))

    def node(self, module: str, op: str, *inputs: str, out: str | None = None, **attributes: Any) -> str:
        name = self._name(module, op)
        self._nodes.append(new_node(op, inputs, [out or name], name, **attributes))
        return out or name

    def reshape(self, module: str, tensor: str, *shape: int, out: str | None = None) -> str:
        return self.node(module, "Reshape", tensor, self.ints(*shape), out=out)

    def split(self, module: str, tensor: str, *sizes: int, axis: int = -1) -> list[str]:
        name = self._name(module, "Split")
        parts = [f"{name}_{index}" for index in range(len(sizes))]
        self._nodes.append(new_node("Split", [tensor, self.ints(*sizes)], parts, name, axis=axis))
        return parts

    def rename(self, old: str, new: str) -> None:
        rename(self._nodes, {old: new})

    def model(self, name: str) -> onnx.ModelProto:
        """Without whatever no output needs."""
        nodes = upstream(onnx.GraphProto(node=self._nodes), self._outputs)
        used = {name for node in nodes for name in node.input}
        inputs = [value_info(spec) for spec in self._inputs.values() if spec.name in used]
        constants = [tensor for tensor in self._initializers.values() if tensor.name in used]
        graph = helper.make_graph(nodes, name, inputs, [*map(value_info, self._outputs.values())], constants)
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=11, producer_name="qnn-runner")

    def _name(self, module: str, op: str) -> str:
        self._counts[f"{module}/{op}"] += 1
        return f"{module}/{op}_{self._counts[f'{module}/{op}'] - 1}"
