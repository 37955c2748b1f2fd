"""The encoding of each activation, from its range."""

from collections.abc import Mapping

import numpy as np

from context_bins.bundles.bundle import Bundle
from context_bins.contract.tensors import Encoding, TensorSpec
from context_bins.graph_files.onnx_files import load_model
from graph_split.quantizing.calibration import Ranges

_MASK_MARGIN = 30  # how far below the lowest score a blocked one ends up
_LEAST_RANGE = 1e-4
_CODES = 2**16


def covering(low: float, high: float, bits: int = 16) -> TensorSpec:
    """Zero is one of its values. Only the type and the encoding of the result have a meaning."""
    low, highest_code = min(float(np.float32(low)), 0), 2**bits - 1
    scale = max(max(float(np.float32(high)), 0) - low, _LEAST_RANGE) / highest_code
    return _coded(bits, scale, round(-low / scale))


def of_the_cache(limits: tuple[float, float]) -> TensorSpec:
    """Symmetric, as Genie needs it. 8 bits have no room to spare."""
    return _coded(8, max(*map(abs, limits), 1e-6) / 127, 128)


def _coded(bits: int, scale: float, zero_point: int) -> TensorSpec:
    return TensorSpec("", (), f"uint{bits}", Encoding(float(np.float32(scale)), zero_point))


# HTP fixes these.
_BY_OPERATOR = {
    "Sigmoid": _coded(16, 1 / _CODES, 0),
    "Tanh": _coded(16, 2 / _CODES, _CODES // 2),
    "Softmax": covering(0, 1),
}


def activation_encodings(bundle: Bundle, measured: Ranges, headroom: float) -> Mapping[str, TensorSpec]:
    """The mask is as deep as the widest spread of scores, and the RoPE tables hold every position's values."""
    ranges = {name: (low * headroom, high * headroom) for name, (low, high) in measured.items()}
    sources = [graph.source for graph in bundle.pipelines[0].graphs if graph.source]
    nodes = [node for source in sources for node in load_model(source).graph.node]
    groups = [group for graph in bundle.graphs for group in graph.groups]
    masks = {group.mask.name for group in groups}
    additions = (node for node in nodes if node.op_type == "Add")
    masked = {node.output[0]: ranges[node.input[0]] for node in additions if node.input[1] in masks}
    depth = float(np.ceil(max(100, *(high - low + _MASK_MARGIN for low, high in masked.values()))))
    ranges |= {name: (low - depth, high) for name, (low, high) in masked.items()}
    ranges |= dict.fromkeys(masks, (-depth, 0.0))
    for group in groups:
        amplitude = bundle.group_rope(group.name).amplitude
        ranges |= {table.name: (-amplitude, amplitude) for table in (group.cos, group.sin) if table}

    encodings = {name: covering(*limits) for name, limits in ranges.items()}
    encodings |= {node.output[0]: _BY_OPERATOR[node.op_type] for node in nodes if node.op_type in _BY_OPERATOR}
    for port in (port for graph in bundle.graphs for port in graph.cache):
        shared = of_the_cache(measured[port.new.name])
        encodings |= {spec.name: shared for spec in (port.new, port.past) if spec}
    return encodings
