"""Reading a binary file whose every size is checked against its length, before anything is allocated."""

import mmap
import struct
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from context_bins.findings import QnnRunnerError
from context_bins.system.files import require_file


class BinaryFile:
    """Little-endian. `kind` names the format, with its article. Each read goes on from `position`, and moves it."""

    def __init__(self, path: Path, kind: str, fix: str = "Copy it again.") -> None:
        self.path, self._kind, self._fix, self.position = path, kind, fix, 0
        self.size = require_file(path).stat().st_size
        with path.open("rb") as file:
            self._data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if self.size else b""

    @property
    def left(self) -> int:
        return self.size - self.position

    def at(self, position: int) -> "BinaryFile":
        self.position = position
        return self

    def skip(self, size: int) -> int:
        """Gives where that started."""
        if self.position < 0 or not 0 <= size <= self.left:
            raise self.damaged(f"it has {self.size} bytes, and needs {size} from byte {self.position} on")
        self.position += size
        return self.position - size

    def numbers(self, form: str) -> tuple[Any, ...]:
        """As `struct` spells them."""
        return struct.unpack_from(f"<{form}", self._data, self.skip(struct.calcsize(f"<{form}")))

    def number(self, form: str) -> int:
        return int(self.numbers(form)[0])

    def array(self, dtype: DTypeLike, count: int) -> NDArray[Any]:
        """A view of the file."""
        return np.frombuffer(self._data, dtype, count, self.skip(count * np.dtype(dtype).itemsize))

    def text(self, length_form: str) -> str:
        """After its length."""
        start = self.skip(self.number(length_form))
        return self._data[start : self.position].decode(errors="replace")

    def damaged(self, sign: str) -> QnnRunnerError:
        return QnnRunnerError(f"{self.path} is cut or damaged, as {self._kind}: {sign}. {self._fix}")


def first_bytes(path: Path, count: int) -> bytes:
    with require_file(path).open("rb") as file:
        return file.read(count)
