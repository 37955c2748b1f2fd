"""Mistakes made in the ONNX files. Each function edits a bundle's folder in place."""

import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.external_data_helper import ExternalDataInfo, uses_external_data
from onnx.helper import get_node_attr_value, make_node

GraphEdit = Callable[[Path], None]


def skip_qk_norm_in_decode(bundle: Path) -> None:
    def skip(node: onnx.NodeProto) -> list[onnx.NodeProto]:
        if not node.output[0].endswith(("q_norm", "k_norm")):
            return [node]
        return [make_node("Identity", node.input[:1], node.output)]

    _replace_nodes(bundle, "RMSNormalization", skip, files="TokenGenerator*.onnx")


def rotate_twice(bundle: Path) -> None:
    def repeat(node: onnx.NodeProto) -> list[onnx.NodeProto]:
        once = f"{node.output[0]}/first"
        first = make_node(node.op_type, node.input, [once])
        second = make_node(node.op_type, [once, *node.input[1:]], node.output)
        first.attribute.extend(node.attribute)
        second.attribute.extend(node.attribute)
        return [first, second]

    _replace_nodes(bundle, "RotaryEmbedding", repeat)


def add_epsilon_after_root(bundle: Path) -> None:
    def decompose(node: onnx.NodeProto) -> list[onnx.NodeProto]:
        (hidden, gain), (out,) = node.input, node.output
        return [
            make_node("Constant", [], [f"{out}/axes"], value_ints=[-1]),
            make_node("Constant", [], [f"{out}/epsilon"], value_float=get_node_attr_value(node, "epsilon")),
            make_node("Mul", [hidden, hidden], [f"{out}/square"]),
            make_node("ReduceMean", [f"{out}/square", f"{out}/axes"], [f"{out}/mean"]),
            make_node("Sqrt", [f"{out}/mean"], [f"{out}/root"]),
            make_node("Add", [f"{out}/root", f"{out}/epsilon"], [f"{out}/divisor"]),
            make_node("Div", [hidden, f"{out}/divisor"], [f"{out}/unit"]),
            make_node("Mul", [f"{out}/unit", gain], [out]),
        ]

    _replace_nodes(bundle, "RMSNormalization", decompose)


def raise_zero_points(bundle: Path) -> None:
    _replace_weights(bundle, r"_proj\.weight_zero_point", lambda zero_points: zero_points.astype(np.int8) + 1)


def misread_nibble_order(bundle: Path) -> None:
    """A block of 32 inputs is packed with j and j + 16 in one byte, and read as if a byte held neighbours."""

    def misread(codes: np.ndarray) -> np.ndarray:  # [inputs, outputs]
        return codes.reshape(-1, 2, 16, codes.shape[1]).swapaxes(1, 2).reshape(codes.shape)

    _replace_weights(bundle, r"layers\.[34]\.mlp\.down_proj\.weight_quantized", misread)


def zero_end_of_matrix(bundle: Path) -> None:
    def truncate(codes: np.ndarray) -> np.ndarray:  # [inputs, outputs], where a checkpoint ends with the last outputs
        kept = np.arange(codes.shape[1]) < codes.shape[1] * 0.6
        return codes * kept

    _replace_weights(bundle, r"layers\.2\.mlp\.up_proj\.weight_quantized", truncate)


def _replace_nodes(
    bundle: Path, op_type: str, replace: Callable[[onnx.NodeProto], list[onnx.NodeProto]], files: str = "*.onnx"
) -> None:
    for path in bundle.glob(files):
        model = onnx.load(path, load_external_data=False)
        nodes = [new for node in model.graph.node for new in (replace(node) if node.op_type == op_type else [node])]
        model.graph.ClearField("node")
        model.graph.node.extend(nodes)
        onnx.save(model, path)


def _replace_weights(bundle: Path, pattern: str, replace: Callable[[np.ndarray], np.ndarray]) -> None:
    # Prompt and token graphs share a data file, so all are read before any is written.
    originals = {
        tensor.name: numpy_helper.to_array(tensor)
        for path in bundle.glob("*.onnx")
        for tensor in onnx.load(path).graph.initializer
        if re.search(pattern, tensor.name)
    }
    for path in bundle.glob("*.onnx"):
        model = onnx.load(path, load_external_data=False)
        for tensor in model.graph.initializer:
            if (original := originals.get(tensor.name)) is not None:
                _overwrite(bundle, tensor, replace(original).astype(original.dtype))
        onnx.save(model, path)


def _overwrite(bundle: Path, tensor: onnx.TensorProto, values: np.ndarray) -> None:
    new = numpy_helper.from_array(values, tensor.name)
    if not uses_external_data(tensor):
        tensor.CopyFrom(new)
        return
    place = ExternalDataInfo(tensor)
    with (bundle / place.location).open("r+b") as file:
        file.seek(place.offset or 0)
        file.write(new.raw_data)
