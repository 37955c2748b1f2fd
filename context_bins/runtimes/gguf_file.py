"""GGUF: keys with values, and tensors in GGML's types. The `gguf` package's own reader trusts a header's sizes."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize

from context_bins.contract.tensors import Array
from context_bins.findings import QnnRunnerError
from context_bins.system.binary_file import BinaryFile, first_bytes
from context_bins.system.files import file_identity

MARK = b"GGUF"
_VERSIONS = (2, 3)
_SCALARS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}  # by the number of a value's type
_TEXT, _LIST = 8, 9
_MOST_ENTRIES, _MOST_TEXTS, _MOST_AXES = 1 << 16, 1 << 24, 4
_USUAL_ALIGNMENT = 32
# llama.cpp pairs neighbouring channels in these, so its converter moves channel j + half of each head next to j.
_REORDERED = re.compile(
    r"llama(-embed)?|granite(moe|hybrid)?|smollm3|mistral3|arcee|olmo|minicpm|internlm2|baichuan|deci|xverse|deepseek|"
    r"arctic|chameleon"
)


@dataclass(frozen=True)
class GgmlType:
    kind: GGMLQuantizationType

    @classmethod
    def numbered(cls, number: int, path: Path) -> "GgmlType":
        if number not in GGML_QUANT_SIZES:
            raise QnnRunnerError(f"{path} has GGML's type {number}: it is damaged, or `pip install -U gguf` is due.")
        return cls(GGMLQuantizationType(number))

    @property
    def block(self) -> int:
        """How many values are stored together. 1 for floats."""
        return GGML_QUANT_SIZES[self.kind][0]

    @property
    def bits(self) -> int:
        """Of a code, without the scales."""
        return int(re.findall(r"\d+", self.kind.name)[0])

    def bytes_for(self, count: int) -> int:
        return count // self.block * GGML_QUANT_SIZES[self.kind][1]

    def decode(self, stored: Array, path: Path) -> Array:
        """[rows, bytes] -> [rows, values]"""
        if self.kind == GGMLQuantizationType.I32:
            return stored.view(np.int32)
        try:
            with np.errstate(all="ignore"):
                return np.asarray(dequantize(stored, self.kind), np.float32)
        except NotImplementedError as error:
            raise QnnRunnerError(f"{path} has values in {self.kind.name}, which is not read. Use another.") from error


@dataclass(frozen=True, eq=False)
class GgufTensor:
    name: str
    shape: tuple[int, ...]  # as numpy has it, which is the file's backwards
    type: GgmlType
    stored: Array  # [rows, bytes], a view of the file
    path: Path

    def read(self) -> Array:
        return self.type.decode(self.stored, self.path).reshape(self.shape)


@dataclass(frozen=True, eq=False)
class GgufFile:
    path: Path
    keys: Mapping[str, Any]
    tensors: Mapping[str, GgufTensor]

    @property
    def architecture(self) -> str:
        return str(self.keys.get("general.architecture", ""))

    @property
    def reorders_pairs(self) -> bool:
        return bool(_REORDERED.fullmatch(self.architecture))

    def key(self, name: str) -> str:
        """In full, for one that stands under the architecture's name."""
        return f"{self.architecture}.{name}"

    def number(self, name: str) -> float | None:
        """A list with one value for all layers counts as that value."""
        value = self.keys.get(self.key(name))
        if isinstance(value, np.ndarray) and value.size and (value == value[0]).all():
            value = value[0].item()
        if not isinstance(value, int | float | None):
            raise QnnRunnerError(f"{self.path}: `{self.key(name)[:80]}` is not one number. Such models are not read.")
        return value


def in_halves(neighbours: Array, axis: int, head_size: int) -> Array:
    """Undoes the converter's order along an axis of whole heads."""
    order = np.arange(neighbours.shape[axis]).reshape(-1, head_size // 2, 2).swapaxes(1, 2)
    return neighbours.take(order.ravel(), axis)


def read_gguf(path: Path) -> GgufFile:
    if first_bytes(path, len(MARK)) != MARK:
        raise QnnRunnerError(f"{path} is not a GGUF file. Give one that llama.cpp loads.")
    return _read(path, file_identity(path))


@lru_cache(maxsize=2)
def _read(path: Path, _: str) -> GgufFile:
    file = BinaryFile(path, "a GGUF file")
    version, tensor_count, key_count = file.numbers("4xIQQ")
    if version not in _VERSIONS:
        raise QnnRunnerError(f"{path} has GGUF version {version}, and 2 and 3 are read. Convert the model again.")
    if max(tensor_count, key_count) > _MOST_ENTRIES:
        raise file.damaged(f"it states {tensor_count} tensors and {key_count} keys")
    keys = {file.text("Q"): _value(file, file.number("I")) for _ in range(key_count)}
    alignment = keys.get("general.alignment", _USUAL_ALIGNMENT)
    if not isinstance(alignment, int) or alignment < 1:
        raise file.damaged("its alignment is no positive number")
    return GgufFile(path, keys, {tensor.name: tensor for tensor in _tensors(file, tensor_count, alignment)})


def _value(file: BinaryFile, kind: int) -> Any:
    if kind in _SCALARS:
        return file.numbers(_SCALARS[kind])[0]
    if kind == _TEXT:
        return file.text("Q")
    of_items, count = file.numbers("IQ") if kind == _LIST else (None, 0)
    if of_items in _SCALARS:
        return file.array(_SCALARS[of_items], count)
    if of_items == _TEXT and count <= min(_MOST_TEXTS, file.left // 8):
        return tuple(file.text("Q") for _ in range(count))
    raise file.damaged(f"the value before byte {file.position} has no known type, or is longer than the file")


def _tensors(file: BinaryFile, count: int, alignment: int) -> Iterator[GgufTensor]:
    listed: list[tuple[Any, ...]] = []
    for _ in range(count):
        name, axes = file.text("Q"), file.number("I")
        if not 0 < axes <= _MOST_AXES:
            raise file.damaged(f"a tensor has {axes} axes")
        listed.append((name, file.numbers(f"{axes}Q")[::-1], *file.numbers("IQ")))
    start = file.position + -file.position % alignment
    for name, shape, number, offset in listed:
        type_, rows = GgmlType.numbered(number, file.path), math.prod(shape[:-1])
        if not all(shape) or shape[-1] % type_.block:
            raise file.damaged(f"{name[:80]!r} has the shape {list(shape)}")
        stored = file.at(start + offset).array(np.uint8, rows * type_.bytes_for(shape[-1]))
        yield GgufTensor(name, shape, type_, stored.reshape(rows, -1), file.path)
