"""A folder whose changes can be taken back."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from context_bins.findings import QnnRunnerError

_PAGE = 4096  # ONNX Runtime maps aligned weights in place of copying them


class CannotEdit(QnnRunnerError):
    """The files are not of a form that this change can be made to."""


@dataclass(frozen=True)
class _Step:
    path: Path
    undo: Callable[[], object]


class Workspace:
    """`scratch` is an empty folder on the same disk, for what is replaced."""

    def __init__(self, folder: Path, scratch: Path) -> None:
        self.folder, self.scratch = folder, scratch
        self._steps: list[_Step] = []

    def mark(self) -> int:
        return len(self._steps)

    def changed_since(self, mark: int) -> list[Path]:
        return list(dict.fromkeys(step.path for step in self._steps[mark:]))

    def go_back_to(self, mark: int) -> None:
        while len(self._steps) > mark:
            self._steps.pop().undo()

    def write(self, path: Path, data: bytes) -> None:
        if not path.exists() or path.read_bytes() != data:
            self.make_way(path).write_bytes(data)

    def make_way(self, path: Path) -> Path:
        """For a new file or folder of that name."""
        self._require_inside(path)
        if path.exists():
            kept = path.rename(self.scratch / str(len(self._steps)))
            self._note(path, partial(kept.rename, path))
        self._note(path, partial(_remove, path))
        return path

    def overwrite(self, path: Path, offset: int, data: bytes) -> None:
        with path.open("rb") as file:
            file.seek(offset)
            old = file.read(len(data))
        if old != data:
            kept = self.scratch / str(len(self._steps))
            kept.write_bytes(old)
            self._note(path, lambda: _write_at(path, offset, kept.read_bytes()))
            _write_at(path, offset, data)

    def append(self, path: Path, data: bytes) -> int:
        """The offset that it got."""
        size = path.stat().st_size
        offset = size + -size % _PAGE
        self._note(path, partial(_cut, path, size))
        _write_at(path, offset, data)
        return offset

    def _note(self, path: Path, undo: Callable[[], object]) -> None:
        self._require_inside(path)
        self._steps.append(_Step(path, undo))

    def _require_inside(self, path: Path) -> None:
        if not path.resolve().is_relative_to(self.folder.resolve()):
            raise CannotEdit(f"{path} is outside the copy, and is never written to.")


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _write_at(path: Path, offset: int, data: bytes) -> None:
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def _cut(path: Path, size: int) -> None:
    with path.open("r+b") as file:
        file.truncate(size)
