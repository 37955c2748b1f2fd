"""AIMET's .encodings files, versions 0.6.1, 1.0.0 and 2.0.0, read into one form."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, Field

from context_bins.contract.tensors import Array
from context_bins.findings import QnnRunnerError
from context_bins.system.files import read_json, read_text, require_file, validate

MAX_ENCODINGS_BYTES = 1 << 30  # a 7B model's per-channel scales in 0.6.1 take hundreds of MB


@dataclass(frozen=True, eq=False)
class AimetEncoding:
    """real = (code - zero_point) * scale, with codes of `bits` that are signed or not. No scale means float."""

    name: str
    bits: int = 0
    signed: bool = False
    scale: Array | None = None
    zero_point: Array | None = None
    axis: int | None = None  # None where the operator decides
    block_size: int = 0


class _Channel(BaseModel):
    bitwidth: int
    dtype: str = "int"
    scale: float | None = None
    offset: float = 0


class _Version1(BaseModel):
    name: str
    bw: int
    dtype: str = "INT"
    scale: list[float] = []
    offset: list[float] = []
    block_size: int = 0
    compressed_bw: int | None = None
    per_block_int_scale: list[float] = []


class _Version2(BaseModel):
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
    if not re.match(r"0\.[4-6]|1\.0|2\.0", version := str(data.get("version", "0.6.1"))):
        raise QnnRunnerError(f"{path} has encodings version {version}. Export version 0.6.1, 1.0.0 or 2.0.0.")
    file, found = validate(data, _File, path), []
    for group in (file.activation_encodings, file.param_encodings):
        records = (
            [_as_version_1(name, channels) for name, channels in group.items() if channels]
            if isinstance(group, dict)
            else group
        )
        found += [_checked(path, each.name, _from_version_1, each) for each in records]
    return found + [_checked(path, each.name, _from_version_2, each) for each in file.encodings]


def _checked(path: Path, name: str, convert: Callable[[Any], AimetEncoding], record: BaseModel) -> AimetEncoding:
    try:
        encoding = convert(record)
    except (TypeError, ValueError, OverflowError) as error:
        raise QnnRunnerError(f"{path}: the encoding of `{name}` is malformed ({error}). Export it again.") from error
    if (
        encoding.scale is not None
        and (bad := encoding.scale[~(np.isfinite(encoding.scale) & (encoding.scale > 0))]).size
    ):
        raise QnnRunnerError(f"{path}: `{name}` has the scale {bad[0]}. A scale must be above 0: calibrate again.")
    return encoding


def _as_version_1(name: str, channels: list[_Channel]) -> _Version1:
    scales, offsets = [each.scale or 0 for each in channels], [each.offset for each in channels]
    return _Version1(name=name, bw=channels[0].bitwidth, dtype=channels[0].dtype, scale=scales, offset=offsets)


def _from_version_1(record: _Version1) -> AimetEncoding:
    if record.dtype.upper() == "FLOAT":
        return AimetEncoding(record.name)
    scale = np.array(record.scale or [0], np.float32)
    zero_point = -np.broadcast_to(np.array(record.offset or [0], np.int64), scale.shape)
    if record.compressed_bw:  # LPBQ: a block's scale is a small whole number times its channel's
        scale = (np.reshape(record.per_block_int_scale, (len(scale), -1)) * scale[:, None]).astype(np.float32).ravel()
        zero_point = np.full(scale.shape, 2 ** (record.compressed_bw - 1))
    return AimetEncoding(
        record.name, record.compressed_bw or record.bw, False, scale, zero_point, None, record.block_size
    )


def _from_version_2(record: _Version2) -> AimetEncoding:
    if not (kind := re.fullmatch(r"(u?)int(\d+)", record.output_dtype)):
        return AimetEncoding(record.name)
    scale = np.array(record.y_scale, np.float32)
    if record.per_block_int_scale is not None:
        scale = np.array(record.per_block_int_scale, np.float32) * np.array(record.per_channel_float_scale, np.float32)
    zero_point = np.broadcast_to(np.array(record.y_zero_point or 0, np.int64), scale.shape)
    return AimetEncoding(record.name, int(kind[2]), not kind[1], scale, zero_point, record.axis, record.block_size or 0)
