"""The variants that stand in a Hugging Face repository's `onnx` folder, by ONNX Runtime's own converters.

The settings are those with which the transformers.js project publishes them.
"""

import shutil

import onnx
from onnxruntime.quantization import QuantType, quantize_dynamic
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel


def _halved(model):
    converted = OnnxModel(convert_float_to_float16(model, keep_io_types=True, disable_shape_infer=True))
    converted.topological_sort()
    return converted.model


def _processed(quantizer):
    quantizer.process()
    quantizer.model.topological_sort()
    return quantizer.model.model


def _in_blocks(model):
    return _processed(MatMulNBitsQuantizer(model, block_size=32, is_symmetric=True))


def _as_nf4(model):
    return _processed(MatMulBnb4Quantizer(model, MatMulBnb4Quantizer.NF4, 64))


def _converting(convert):
    return lambda source, target: onnx.save(convert(onnx.load(source)), target)


def _dynamic(kind):
    return lambda source, target: quantize_dynamic(
        source, target, weight_type=kind, extra_options={"MatMulConstBOnly": True}
    )


VARIANTS = {
    "fp32": _converting(lambda model: model),
    "fp16": _converting(_halved),
    "int8": _dynamic(QuantType.QInt8),
    "uint8": _dynamic(QuantType.QUInt8),
    "q4": _converting(_in_blocks),
    "q4f16": _converting(lambda model: _halved(_in_blocks(model))),
    "bnb4": _converting(_as_nf4),
}


def as_a_repository(exported, out, variants=VARIANTS):
    """The configs at the top, and the graphs below."""
    shutil.copytree(exported, out, ignore=shutil.ignore_patterns("model.onnx*"))
    (out / "onnx").mkdir()
    for name in variants:
        VARIANTS[name](exported / "model.onnx", out / "onnx" / f"model_{name}.onnx".replace("_fp32", ""))
    return out
