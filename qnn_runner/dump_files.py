"""The file of one tensor in a dump: headerless in its own type or in float32, or .npy."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from context_bins.contract.tensors import Array, TensorSpec
from context_bins.findings import QnnRunnerError

_READING = os.O_RDONLY | getattr(os, "O_BINARY", 0)
_BITS_OF_ONE = 0x3F800000  # float32's 1.0, read as int32


class CutFile(QnnRunnerError):
    """One that is shorter than it should be, as when the app that wrote it crashed."""


class TensorFiles(Mapping[str, Array]):
    """A folder's tensors by name, native, and read when they are asked for."""

    def __init__(self, folder: str, files: Mapping[str, tuple[TensorSpec, str]]) -> None:
        self._folder, self._files = folder, files

    def __getitem__(self, name: str) -> Array:
        spec, file = self._files[name]
        return read_native(f"{self._folder}/{file}", spec)

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def holds_floats(self, name: str) -> bool:
        spec, file = self._files[name]
        return _stored(f"{self._folder}/{file}", spec).dtype.kind == "f"


def file_stem(spec: TensorSpec) -> str:
    return re.sub(r"[/\\:]", "_", spec.name)


def fits_natively(path: Path, size: int, spec: TensorSpec) -> bool:
    return _load_npy(str(path)).size == spec.size if is_npy(path.name) else size == spec.nbytes


def require_size(folder: Path, name: str, size: int, spec: TensorSpec) -> None:
    if is_npy(name):
        _load_npy(str(folder / name))
    elif size == spec.size != spec.nbytes:
        raise QnnRunnerError(
            f"{folder / name} has {size} bytes, which is how many elements `{spec.name}` has. It is "
            f"{spec.describe()}, so write {spec.nbytes} bytes: give the size in bytes, not in elements."
        )
    elif size not in (spec.nbytes, 4 * spec.size):
        problem = _wrong_size(folder / name, f"{size} bytes", spec)
        raise CutFile(str(problem)) if size < 4 * spec.size else problem


def read_native(path: str, spec: TensorSpec) -> Array:
    return as_native(_stored(path, spec), spec)


def as_native(values: Array, spec: TensorSpec) -> Array:
    if values.dtype != spec.dtype:
        values = spec.encode(values) if values.dtype.kind == "f" else values.astype(spec.dtype)
    elif values.dtype == np.float16:
        values = spec.encode(values)
    return values.reshape(spec.shape)


def is_npy(name: str) -> bool:
    return name[-4:].lower() == ".npy"


def _wrong_size(path: Path | str, has: str, spec: TensorSpec) -> QnnRunnerError:
    as_float = f", or {4 * spec.size} as float32" if spec.nbytes != 4 * spec.size else ""
    return QnnRunnerError(
        f"{path} has {has}, but `{spec.name}` is {spec.dtype}{list(spec.shape)}: {spec.nbytes} bytes{as_float}. "
        "Write the whole tensor with no header, and check --chunk and --context."
    )


def _load_npy(path: str) -> Array:
    """Not by `np.load`, which goes by the content and would open an archive."""
    try:
        return np.asarray(np.lib.format.open_memmap(path, mode="r"))
    except OSError as error:
        raise QnnRunnerError(f"{path} cannot be read ({error.strerror}). Check it, or copy it again.") from error
    except Exception as error:  # the header is Python source, so a garbled one raises whatever its parsers do.
        raise CutFile(f"{path} is cut, or not a plain numeric .npy file. Write it with numpy.save.") from error


def _stored(path: str, spec: TensorSpec) -> Array:
    """The file's values, in the type that they were written in."""
    if is_npy(path):
        values = _load_npy(path)
        if values.size != spec.size or values.dtype.kind not in "fiu":
            raise _wrong_size(path, f"{values.dtype}{list(values.shape)}", spec)
        return values
    file = os.open(path, _READING)  # A dump can have 400,000 files, and `open` takes twice the system calls.
    try:
        data = os.read(file, max(spec.nbytes, 4 * spec.size))
    finally:
        os.close(file)
    return as_stored(data, spec)


def as_stored(data: bytes, spec: TensorSpec) -> Array:
    values = np.frombuffer(data, spec.dtype if len(data) == spec.nbytes else np.float32)
    # Ids written as float32 have the right size, but no id is as large as the bits of 1.0.
    if values.dtype == np.int32 and values.max() >= _BITS_OF_ONE and _are_whole(values.view(np.float32)):
        return values.view(np.float32)
    return values


def _are_whole(values: Array) -> bool:
    return bool(np.all((np.rint(values) == values) & (np.abs(values) < 2**24)))
