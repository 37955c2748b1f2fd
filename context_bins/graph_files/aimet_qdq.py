"""An AIMET checkpoint as a QDQ graph, made at load time. ONNX Runtime folds the weights' Q nodes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from context_bins.contract.graphs import Signature, Source
from context_bins.contract.tensors import Array
from context_bins.findings import Finding, QnnRunnerError
from context_bins.graph_files.aimet import AimetEncoding, encodings_beside, read_encodings
from context_bins.graph_files.nodes import new_node
from context_bins.graph_files.onnx_files import constants, open_onnx, tensor_value
from context_bins.graph_files.qdq import DEQUANTIZE, MOVES, PRODUCTS, QUANTIZE, make_edges_native
from context_bins.graph_files.topology import producers

_QDQ_OPSET = 21  # the first with 4-bit and 16-bit codes, and blocks
_CODE_BITS = (4, 8, 16)


def open_with_encodings(path: Path, strict: bool = True) -> tuple[Signature, onnx.ModelProto]:
    """The model, quantized if AIMET's encodings lie beside it. An empty encodings file means float."""
    signature, model = open_onnx(path)
    if (file := encodings_beside(path)) is None or not (encodings := read_encodings(file)):
        return signature, model
    tensors = {*constants(model.graph), *producers(model.graph), *(value.name for value in model.graph.input)}
    strays = [each.name for each in encodings if each.name not in tensors]
    if strays and (strict or len(strays) == len(encodings)):
        raise QnnRunnerError(
            f"{file} has encodings for {_some(strays)}, which {path.name} does not have. Use the encodings that were "
            "exported with this file, or pass --no-verify to ignore those."
        )
    notes = []
    if missing := _unencoded(model.graph, encodings):
        notes.append(Finding(f"{file} has no encoding for {_some(missing)}. Those stay float.", tensor=missing[0]))
    signature, model = open_onnx(path, Source(path, (partial(_quantize, encodings, file),), encodings=file))
    source = signature.source and _with_true_bits(signature.source, model.graph, encodings)
    return replace(signature, source=source, notes=tuple(notes)), model


def _with_true_bits(source: Source, graph: onnx.GraphProto, encodings: Sequence[AimetEncoding]) -> Source:
    """A matrix's codes may be stored in a wider type."""
    matrices = {node.input[1] for node in graph.node if node.op_type in PRODUCTS}
    bits = [each.bits for each in encodings if f"{each.name}/dequantized" in matrices]
    fewest = source.weight_bits and min([source.weight_bits, *bits])
    return replace(source, arithmetic=replace(source.arithmetic, weight_bits=fewest))


def _some(names: Sequence[str]) -> str:
    return ", ".join(f"`{name}`" for name in names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def _unencoded(graph: onnx.GraphProto, encodings: Sequence[AimetEncoding]) -> list[str]:
    """Weights, and where activations are quantized the results of products and the float inputs."""
    named, weights = {each.name for each in encodings}, constants(graph)
    products = [node for node in graph.node if node.op_type in PRODUCTS]
    wanted = [node.input[1] for node in products if node.input[1] in weights]
    if any(each.scale is not None and each.name not in weights for each in encodings):
        additions = [node for node in graph.node if node.op_type == "Add" and weights.keys() & {*node.input}]
        biased = {name for node in additions for name in node.input}
        wanted += [node.output[0] for node in products if node.output[0] not in biased]
        wanted += [value.name for value in graph.input if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT]
    return [name for name in wanted if name not in named]


def _quantize(encodings: Sequence[AimetEncoding], file: Path, model: onnx.ModelProto) -> None:
    _raise_opset(model)
    graph, weights = model.graph, constants(model.graph)
    by_name = {each.name: each for each in encodings if each.scale is not None and each.bits <= 16}
    readers = {name: node for node in graph.node for name in node.input}
    for node in graph.node:  # AIMET gives no encoding to a tensor that only moves values, but HTP wants one
        inherited = by_name.get(node.input[0]) if node.op_type in (*MOVES, "Gather") else None
        if inherited and np.asarray(inherited.scale).size == 1:
            by_name |= {name: replace(inherited, name=name) for name in node.output if name not in by_name}
    sources = [value.name for value in graph.input] + [tensor.name for tensor in graph.initializer]
    given = [name for name in sources if name in by_name]
    nodes = []
    for name in dict.fromkeys(given):
        encoding = by_name[name]
        if name in weights:
            encoding = shaped_for_weight(encoding, weights[name].dims, readers.get(name), file)
        if name in weights and encoding.bits < 16 and not _is_native(encoding):
            nodes.append(_in_wider_codes(graph, encoding, weights[name], file.parent))
        else:
            nodes += _pair(graph, encoding, name, f"{name}/dequantized", name in weights)
    for node in graph.node:
        node.input[:] = [f"{name}/dequantized" if name in given else name for name in node.input]
        encoded = [name for name in node.output if name in by_name]
        node.output[:] = [f"{name}/float" if name in encoded else name for name in node.output]
        nodes.append(node)
        for name in encoded:
            nodes += _pair(graph, by_name[name], f"{name}/float", name, False)
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer))
    make_edges_native(model)


def _raise_opset(model: onnx.ModelProto) -> None:
    def standard() -> onnx.OperatorSetIdProto:
        return next(each for each in model.opset_import if each.domain in ("", "ai.onnx"))

    if standard().version < 18:  # from 18 to 21, no operator of a language model changed
        model.CopyFrom(onnx.version_converter.convert_version(model, 18))
    standard().version, model.ir_version = max(standard().version, _QDQ_OPSET), max(model.ir_version, 10)


def shaped_for_weight(
    encoding: AimetEncoding, shape: Sequence[int], reader: onnx.NodeProto | None, file: Path
) -> AimetEncoding:
    """Before 2.0.0, scales are a flat list: by output channel, and within that by block."""
    scale, zero_point = np.asarray(encoding.scale), np.asarray(encoding.zero_point)
    if scale.size == 1 or encoding.axis is not None:
        return encoding
    transposed = reader is not None and any(each.name == "transB" and each.i for each in reader.attribute)
    channels = len(shape) - 1 if reader and reader.op_type in ("MatMul", "Gemm") and not transposed else 0
    blocks = -(-shape[1 - channels] // encoding.block_size) if encoding.block_size else 1
    if scale.size != shape[channels] * blocks:
        raise QnnRunnerError(
            f"{file}: `{encoding.name}` has {scale.size} scales for a weight of {list(shape)}. Export both again."
        )
    if not encoding.block_size:
        return replace(encoding, axis=channels)

    def arranged(flat: Array) -> Array:
        by_channel = flat.reshape(shape[channels], blocks)
        return by_channel.T if channels else by_channel.reshape(*by_channel.shape, *shape[2:])

    return replace(encoding, scale=arranged(scale), zero_point=arranged(zero_point), axis=1 - channels)


def _is_native(encoding: AimetEncoding) -> bool:
    return encoding.bits in _CODE_BITS and not encoding.is_shifted


def _in_wider_codes(
    graph: onnx.GraphProto, encoding: AimetEncoding, weight: onnx.TensorProto, folder: Path
) -> onnx.NodeProto:
    """Rounded here, since QuantizeLinear has no such grid. A shifted grid is the odd codes of one twice as fine."""
    values = tensor_value(weight, folder).astype(np.float32)
    own = encoding.quant_params
    finer = 2 if encoding.is_shifted else 1
    steps = (own.codes(values) - own.spread(own.zero_point, values.shape)) * finer
    bits = next((each for each in _CODE_BITS if each > encoding.bits and np.abs(steps).max() < 2 ** (each - 1)), 32)
    zeros = np.zeros(own.scale.shape, np.int64)
    wide = replace(encoding, bits=bits, signed=True, scale=own.scale / finer, zero_point=zeros)
    _, dequantize = _pair(graph, wide, weight.name, f"{weight.name}/dequantized", True)
    zero_point = numpy_helper.to_array(graph.initializer[-1])
    weight.CopyFrom(numpy_helper.from_array((steps + int(zero_point.flat[0])).astype(zero_point.dtype), weight.name))
    dequantize.input[0] = weight.name
    return dequantize


def _pair(
    graph: onnx.GraphProto, encoding: AimetEncoding, source: str, target: str, is_weight: bool
) -> list[onnx.NodeProto]:
    """HTP takes unsigned activations, and signed weights where they are symmetric."""
    middle, name = 2 ** (encoding.bits - 1), encoding.name
    unsigned = encoding.unsigned_zero_point
    signed = is_weight and bool((unsigned == middle).all()) and encoding.bits < 16
    if not _is_native(encoding):
        what = "a `zero_point_shift`" if encoding.is_shifted else f"{encoding.bits} bits"
        raise QnnRunnerError(
            f"The encoding of `{name}` has {what}, which is supported only for weights below 16 bits. Give it 8 or 16 "
            "bits, with no shift."
        )
    type_name = f"{'' if signed else 'U'}INT{encoding.bits}"
    scale, zero_point = np.asarray(encoding.scale), unsigned - middle * signed
    layout: dict[str, Any] = {"axis": encoding.axis, "block_size": encoding.block_size or None}
    if scale.size == 1:
        scale, zero_point, layout = scale.reshape(()), zero_point.reshape(()), {}
    dtype = helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, type_name))
    values = {f"{name}/scale": scale, f"{name}/zero_point": zero_point.astype(dtype)}
    graph.initializer.extend(numpy_helper.from_array(np.array(value, order="C"), key) for key, value in values.items())
    steps = ((QUANTIZE, source, f"{name}/codes"), (DEQUANTIZE, f"{name}/codes", target))
    return [new_node(op, [before, *values], [after], f"{name}/{op}", **layout) for op, before, after in steps]
