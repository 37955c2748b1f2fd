"""AIMET's .encodings files, versions 0.6.1, 1.0.0, 2.0.0 and 2.1.0, read into one form."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, Field

from context_bins.contract.tensors import Array
from context_bins.findings import QnnRunnerError
from context_bins.graph_files.quant_params import QuantParams
from context_bins.system.files import read_json, read_text, require_file, validate

MAX_ENCODINGS_BYTES = 1 << 30  # a 7B model's per-channel scales in 0.6.1 take hundreds of MB
_VERSIONS = re.compile(r"(0\.[4-6]|1\.0|2\.[01])(\.\d+)?")
_UNSCALED = ("float16", "bfloat16", "float32", "float64")
_KINDS = ("PER_TENSOR", "PER_CHANNEL", "PER_BLOCK", "LPBQ")
_RESTATING = ("min", "max", "is_symmetric", "is_sym", "input_dtype")  # keys that say what others have said
_EXPORT_PLAINLY = "Quantize to integers, by tensor, channel or block, or leave it in float; then export again."


@dataclass(frozen=True, eq=False)
class AimetEncoding:
    """real = (code - zero_point) * scale, with codes of `bits` that are signed or not. No scale means float."""

    name: str
    bits: int = 0
    signed: bool = False
    scale: Array | None = None
    zero_point: Array | None = None  # it lies between the two middle codes where AIMET has shifted it
    axis: int | None = None  # None where the operator decides
    block_size: int = 0

    @property
    def unsigned_zero_point(self) -> Array:
        return np.asarray(np.asarray(self.zero_point) + self.signed * 2 ** (self.bits - 1))

    @property
    def quant_params(self) -> QuantParams:
        return QuantParams(self.bits, np.asarray(self.scale), self.unsigned_zero_point, self.axis or 0, self.block_size)

    @property
    def is_shifted(self) -> bool:
        return bool((np.asarray(self.zero_point) % 1).any())


class _Unknown(Exception):
    """Something in a record whose arithmetic we do not have."""


class _Record(BaseModel, extra="allow"):
    def refuse_unknown_keys(self) -> None:
        for key, value in (self.model_extra or {}).items():
            if value and key not in _RESTATING:
                raise _Unknown(f"the key `{key}`")


class _Channel(_Record):
    bitwidth: int
    dtype: str = "int"
    scale: float | None = None
    offset: float = 0


class _Version1(_Record):
    name: str
    bw: int
    dtype: str = "INT"
    enc_type: str = "PER_CHANNEL"
    scale: list[float] = []
    offset: list[float] = []
    zero_point_shift: list[float] | float = 0
    block_size: int = 0
    compressed_bw: int | None = None
    per_block_int_scale: list[float] = []


class _QuantizedScale(_Record):
    """From 2.1.0 on, a scale may be given as the inputs of a DequantizeLinear."""

    x: Any
    x_scale: Any
    x_zero_point: Any = 0
    axis: int = 1
    block_size: int | None = None


class _Version2(_Record):
    name: str
    output_dtype: str
    y_scale: Any = None
    y_zero_point: Any = 0
    axis: int | None = None
    block_size: int | None = None
    per_block_int_scale: Any = None
    per_channel_float_scale: Any = None


class _File(BaseModel):
    version: str = "0.6.1"
    activation_encodings: dict[str, list[_Channel]] | list[_Version1] = Field(default_factory=list)
    param_encodings: dict[str, list[_Channel]] | list[_Version1] = Field(default_factory=list)
    encodings: list[_Version2] = []


def encodings_beside(model: Path) -> Path | None:
    """X.encodings for X.onnx; or the only such file, beside the only model."""
    if model.with_suffix(".encodings").exists():
        return model.with_suffix(".encodings")
    found, models = (list(model.parent.glob(f"[!.]*.{suffix}")) for suffix in ("encodings", "onnx"))
    return found[0] if len(found) == 1 and (len(models) == 1 or found[0].name == "model.encodings") else None


def read_encodings(path: Path) -> list[AimetEncoding]:
    if require_file(path).stat().st_size < 16 and not read_text(path).strip():
        return []
    data = read_json(path, dict[str, Any], MAX_ENCODINGS_BYTES)
    if not _VERSIONS.fullmatch(version := str(data.get("version", "0.6.1"))):
        raise QnnRunnerError(
            f"{path} has encodings version {version}, which is not known. Export them with encoding_version='2.0.0'."
        )
    file, found = validate(data, _File, path), []
    for key in (key for key in data if "encodings" in key and key not in _File.model_fields and data[key]):
        raise QnnRunnerError(f"{path} has the section `{key}`, which is not known. {_EXPORT_PLAINLY}")
    for group in (file.activation_encodings, file.param_encodings):
        if isinstance(group, dict):
            found += [_checked(path, name, partial(_from_channels, name), each) for name, each in group.items() if each]
        else:
            found += [_checked(path, each.name, _from_version_1, each) for each in group]
    return found + [_checked(path, each.name, _from_version_2, each) for each in file.encodings]


def _checked(path: Path, name: str, convert: Callable[[Any], AimetEncoding], record: Any) -> AimetEncoding:
    try:
        encoding = convert(record)
    except _Unknown as error:
        raise QnnRunnerError(
            f"{path}: the encoding of `{name}` has {error}, which is not supported. {_EXPORT_PLAINLY}"
        ) from error
    except (TypeError, ValueError, IndexError, OverflowError) as error:
        raise QnnRunnerError(f"{path}: the encoding of `{name}` is malformed ({error}). Export it again.") from error
    if (
        encoding.scale is not None
        and (bad := encoding.scale[~(np.isfinite(encoding.scale) & (encoding.scale > 0))]).size
    ):
        raise QnnRunnerError(f"{path}: `{name}` has the scale {bad[0]}. A scale must be above 0: calibrate again.")
    return encoding


def _from_channels(name: str, channels: list[_Channel]) -> AimetEncoding:
    for channel in channels:
        channel.refuse_unknown_keys()
    scales, offsets = [each.scale or 0 for each in channels], [each.offset for each in channels]
    record = _Version1(name=name, bw=channels[0].bitwidth, dtype=channels[0].dtype, scale=scales, offset=offsets)
    return _from_version_1(record)


def _from_version_1(record: _Version1) -> AimetEncoding:
    record.refuse_unknown_keys()
    if record.dtype.upper() == "FLOAT" and record.bw >= 16:
        return AimetEncoding(record.name)
    if record.dtype.upper() != "INT":
        raise _Unknown(f"the type {record.dtype.lower()}{record.bw}")
    if record.enc_type not in _KINDS:
        raise _Unknown(f"the enc_type {record.enc_type}")
    scale, bits = np.array(record.scale or [0], np.float32), record.compressed_bw or record.bw
    zero_point = -np.add(record.offset or [0], record.zero_point_shift or 0)
    if record.compressed_bw:  # LPBQ: a block's scale is a small whole number times its channel's
        if np.any(record.zero_point_shift):
            raise _Unknown("`zero_point_shift` in LPBQ")
        scale = (np.reshape(record.per_block_int_scale, (len(scale), -1)) * scale[:, None]).astype(np.float32).ravel()
        zero_point = np.array(2 ** (bits - 1))
    return _with_zero_point(AimetEncoding(record.name, bits, False, scale, None, None, record.block_size), zero_point)


def _from_version_2(record: _Version2) -> AimetEncoding:
    record.refuse_unknown_keys()
    if record.output_dtype in _UNSCALED:
        return AimetEncoding(record.name)
    if not (kind := re.fullmatch(r"(u?)int(\d+)", record.output_dtype)):
        raise _Unknown(f"the type {record.output_dtype}")
    if isinstance(record.y_scale, dict):
        scale = _dequantized(_QuantizedScale.model_validate(record.y_scale))
    elif record.per_block_int_scale is not None:
        scale = np.array(record.per_block_int_scale, np.float32) * np.array(record.per_channel_float_scale, np.float32)
    else:
        scale = np.array(record.y_scale, np.float32)
    encoding = AimetEncoding(record.name, int(kind[2]), not kind[1], scale, None, record.axis, record.block_size or 0)
    return _with_zero_point(encoding, record.y_zero_point or 0)


def _dequantized(scale: _QuantizedScale) -> Array:
    scale.refuse_unknown_keys()
    codes = np.array(scale.x, np.float32)

    def spread(given: Any) -> Array:
        values = np.array(given, np.float32)
        if scale.block_size and values.ndim:
            return np.repeat(values, scale.block_size, scale.axis).take(range(codes.shape[scale.axis]), scale.axis)
        if values.ndim == 1 and values.size > 1:
            return np.moveaxis(values.reshape(-1, *[1] * (codes.ndim - 1)), 0, scale.axis)
        return values

    return np.broadcast_to((codes - spread(scale.x_zero_point or 0)) * spread(scale.x_scale), codes.shape)


def _with_zero_point(encoding: AimetEncoding, given: Any) -> AimetEncoding:
    zero_point = np.broadcast_to(np.array(given, np.float64), np.shape(np.asarray(encoding.scale)))
    if not (np.isfinite(zero_point).all() and encoding.bits > 1):
        raise ValueError(f"a zero point of {np.abs(zero_point).max():g} in {encoding.bits} bits")
    encoding = replace(encoding, zero_point=zero_point)
    if not encoding.is_shifted:
        return replace(encoding, zero_point=zero_point.astype(np.int64))
    if (encoding.unsigned_zero_point != 2 ** (encoding.bits - 1) - 0.5).any():
        raise _Unknown("a `zero_point_shift` other than half a step on a symmetric grid")
    return encoding
