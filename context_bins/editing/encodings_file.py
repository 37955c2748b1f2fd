"""Changing the records of one of AIMET's .encodings files, in the version that it has."""

import math
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from context_bins.contract.tensors import Array
from context_bins.editing.json_files import rewrite_json
from context_bins.editing.workspace import Workspace
from context_bins.graph_files.aimet import MAX_ENCODINGS_BYTES, read_encodings
from context_bins.system.files import read_json

_SECTIONS = ("activation_encodings", "param_encodings", "encodings")
_OF_BLOCKS = ("block_size", "compressed_bw", "per_block_int_scale", "per_channel_float_scale")


class EncodingsFile:
    def __init__(self, path: Path) -> None:
        self._path, self._is_changed = path, False
        self._data = read_json(path, dict[str, Any], MAX_ENCODINGS_BYTES)
        self.as_read = {each.name: each for each in read_encodings(path) if each.scale is not None}

    def set(self, name: str, bits: int, scale: Array, zero_point: Array, axis: int | None = None) -> None:
        """With unsigned codes: one scale, or one for each channel along `axis`."""
        self._is_changed = True
        is_symmetric = bool((np.ceil(zero_point) == 2 ** (bits - 1)).all())
        scales = np.ravel(scale).tolist()
        zeros = [zero if zero % 1 else int(zero) for zero in np.ravel(zero_point).tolist()]
        if self._data.get("version", "").startswith("2"):
            self._update(self._data["encodings"], name, _version_2(bits, scales, zeros, axis, is_symmetric))
            return
        has_it = [key for key in _SECTIONS if name in _names(self._data.get(key, ()))]
        section = self._data[has_it[0] if has_it else _SECTIONS[0]]
        if isinstance(section, dict):
            section[name] = [_channel(bits, *each, is_symmetric) for each in zip(scales, zeros, strict=True)]
        else:
            self._update(section, name, _version_1(bits, scales, zeros, is_symmetric))

    def keep_only(self, tensors: Collection[str]) -> None:
        for key in (key for key in _SECTIONS if set(_names(self._data.get(key, ()))).difference(tensors)):
            section, self._is_changed = self._data[key], True
            if isinstance(section, dict):
                self._data[key] = {name: each for name, each in section.items() if name in tensors}
            else:
                self._data[key] = [each for each in section if each["name"] in tensors]

    def drop(self, tensors: Collection[str]) -> None:
        self.keep_only({name for key in _SECTIONS for name in _names(self._data.get(key, ())) if name not in tensors})

    def save(self, workspace: Workspace) -> None:
        if self._is_changed:
            rewrite_json(workspace, self._path, self._data)

    def _update(self, records: list[dict[str, Any]], name: str, fields: dict[str, Any]) -> None:
        if name not in _names(records):
            records.append({"name": name})
        record = records[_names(records).index(name)]
        for key in (*_OF_BLOCKS, "axis", "y_zero_point", "zero_point_shift"):
            record.pop(key, None)
        record.update(fields)


def _names(section: Any) -> list[str]:
    return list(section) if isinstance(section, dict) else [record["name"] for record in section]


def _channel(bits: int, scale: float, zero_point: float, is_symmetric: bool) -> dict[str, Any]:
    limits = {"min": -zero_point * scale, "max": (2**bits - 1 - zero_point) * scale}
    kind = {"bitwidth": bits, "dtype": "int", "is_symmetric": str(is_symmetric)}
    return kind | limits | {"offset": -zero_point, "scale": scale}


def _version_1(bits: int, scales: list[float], zeros: list[float], is_symmetric: bool) -> dict[str, Any]:
    kind = {"bw": bits, "dtype": "INT", "enc_type": "PER_CHANNEL" if len(scales) > 1 else "PER_TENSOR"}
    shifts = [-zero % 1 for zero in zeros]
    grid = {"is_sym": is_symmetric, "offset": [math.floor(-zero) for zero in zeros], "scale": scales}
    return kind | grid | ({"zero_point_shift": shifts} if any(shifts) else {})


def _version_2(
    bits: int, scales: list[float], zeros: list[float], axis: int | None, is_symmetric: bool
) -> dict[str, Any]:
    if len(scales) == 1:
        return {"output_dtype": f"uint{bits}", "y_scale": scales[0], "y_zero_point": zeros[0]}
    if is_symmetric:
        zeros = [zero - 2 ** (bits - 1) for zero in zeros]
    grid = {"output_dtype": f"{'' if is_symmetric else 'u'}int{bits}", "y_scale": scales, "axis": axis}
    return grid | ({"y_zero_point": zeros} if any(zeros) else {})
