"""Output folders: written whole or not at all, and never over what we did not write or what has changed since."""

import glob
import hashlib
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NoReturn

from filelock import FileLock, Timeout
from pydantic import BaseModel

from context_bins.findings import QnnRunnerError
from context_bins.system.files import is_a_failed_write, read_json, sha256, write_json
from context_bins.system.progress import track

MARKER = ".qnn-runner"
UNFINISHED = ".qnn-runner-unfinished"
_LITTER = re.compile(r"\.DS_Store|\._.*|Thumbs\.db|desktop\.ini|\.directory", re.IGNORECASE)  # of file managers
_LARGEST_MARKER = 1 << 30  # a dump can have 400,000 files
_LARGEST_SEALED = 1 << 24
_SEAL = "<!-- Written by qnn-runner: {} -->\n"
_OWN_STAGES: set[Path] = set()


class RefusedOutput(QnnRunnerError):
    """It lies in an input, or holds one."""

    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(f"{path} {problem}. Choose another place for it.")
        self.path = path


class _Marker(BaseModel):
    command: str
    entries: list[str]
    files: dict[str, str] | None = None  # their hashes. The first release kept only the entries' names


def is_a_marker(path: Path) -> bool:
    return path.name == MARKER


def is_unfinished(folder: Path) -> bool:
    """The process that is writing it may read it."""
    return (folder / UNFINISHED).exists() and folder.resolve() not in _OWN_STAGES


def default_output(name: str, inputs: Sequence[Path]) -> Path:
    """In the current folder. If that lies in an input, which is never written to, beside that input."""
    holding = [folder.resolve() for folder in inputs if Path.cwd().resolve().is_relative_to(folder.resolve())]
    outermost = min(holding, key=lambda folder: len(folder.parts), default=None)
    return Path(os.path.relpath(outermost.parent / f"{outermost.name}-{name}")) if outermost else Path(name)


def check_output(out: Path, command: str, inputs: Sequence[Path] = ()) -> None:
    """Refuse `out` unless it is new, empty, or holds only what `command` wrote there earlier, as it wrote it."""
    _refuse_an_input(out, inputs)
    if not out.exists():
        return
    if not out.is_dir() or Path.cwd().is_relative_to(out.resolve()):
        raise QnnRunnerError(f"{out} is a file, or holds the current folder. Choose a new folder.")
    marker = read_json(out / MARKER, _Marker, _LARGEST_MARKER) if (out / MARKER).exists() else None
    for path in _files_in(out):
        name = path.relative_to(out).as_posix()
        if is_our_file(path):  # --junit may lie in there
            continue
        if not (marker and marker.command == command and _was_written(name, path, marker)):
            _refuse(f"{out} holds {name}, which is not from an earlier `{command}`")
        if not _is_unchanged(path, marker.files[name] if marker.files else None, out / MARKER):
            _refuse(f"{out} holds {name}, which has changed since `{command}` wrote it")


def new_file(out: Path, inputs: Sequence[Path]) -> BinaryIO:
    """For output that is appended to, and so is of use even if the command is stopped."""
    _refuse_an_input(out, inputs)
    if out.exists() or out.is_symlink():
        _refuse(f"{out} is there already")
    out.parent.mkdir(parents=True, exist_ok=True)
    return out.open("xb")


def _refuse(problem: str) -> NoReturn:
    raise QnnRunnerError(f"{problem}, and would be lost. Move it away, or choose another name for the output.")


def _refuse_an_input(out: Path, inputs: Sequence[Path]) -> None:
    for folder in inputs:
        if out.resolve().is_relative_to(folder.resolve()):
            raise RefusedOutput(out, f"is inside the input {folder}, which is never written to")
        if folder.resolve().is_relative_to(out.resolve()):
            raise RefusedOutput(out, f"holds the input {folder}, which would be lost")


def _files_in(folder: Path) -> Iterator[Path]:
    """A link counts as a file, wherever it leads."""
    for path in sorted(folder.iterdir()):
        if path.is_dir() and not path.is_symlink():
            yield from _files_in(path)
        elif not (_LITTER.fullmatch(path.name) or is_a_marker(path)):
            yield path


def _was_written(name: str, path: Path, marker: _Marker) -> bool:
    is_listed = name.partition("/")[0] in marker.entries if marker.files is None else name in marker.files
    return is_listed and (marker.files is not None or not path.is_symlink())


def _is_unchanged(path: Path, digest: str | None, marker: Path) -> bool:
    """With no hash, it must be no newer than the marker, which was written last."""
    return _digest(path) == digest if digest else path.stat().st_mtime_ns <= marker.stat().st_mtime_ns


def _digest(path: Path) -> str:
    return f"link to {path.readlink()}" if path.is_symlink() else sha256(path)


@contextmanager
def staged(out: Path, command: str, inputs: Sequence[Path] = ()) -> Iterator[Path]:
    """A scratch folder that becomes `out` when the block ends without an error."""
    check_output(out, command, inputs)
    with _alone(out):
        out = out.resolve()
        _clear_up_beside(out)
        stage = out.with_name(f".{out.name}.unfinished-{os.getpid()}")
        _OWN_STAGES.add(stage)
        try:
            with _naming(out):
                stage.mkdir(parents=True)
                (stage / UNFINISHED).touch()
                yield stage
                _write_marker(stage, command)
            check_output(out, command)
            if out.exists():
                out.rename(out.with_name(f".{out.name}.replaced-{os.getpid()}"))
            stage.rename(out)
        finally:
            _OWN_STAGES.remove(stage)
            _clear_up_whatever_happens(out)


@contextmanager
def _alone(out: Path) -> Iterator[None]:
    """The system takes the lock from a process that dies."""
    path = out.resolve().with_name(f".{out.resolve().name}.lock")
    lock = FileLock(path, blocking=False)
    try:
        lock.acquire()
    except Timeout as error:
        raise QnnRunnerError(f"Another run is writing {out}. Wait for it, or choose another folder.") from error
    try:
        yield
    finally:
        with suppress(OSError):  # Windows keeps a file that is open, and removes this one on release
            path.unlink()
        lock.release()


@contextmanager
def _naming(out: Path) -> Iterator[None]:
    """The system names no file when a write fails."""
    try:
        yield
    except OSError as error:
        if error.filename or not is_a_failed_write(error):
            raise
        raise QnnRunnerError(f"{out} could not be written: {error}. Check the free space and any quota.") from error


def _write_marker(stage: Path, command: str) -> None:
    (stage / UNFINISHED).unlink()
    files = {path.relative_to(stage).as_posix(): _digest(path) for path in track([*_files_in(stage)], "Hashing files")}
    entries = sorted(path.name for path in stage.iterdir())
    write_json(stage / MARKER, _Marker(command=command, entries=entries, files=files).model_dump())


def _clear_up_whatever_happens(out: Path) -> None:
    try:
        _clear_up_beside(out)
    except (KeyboardInterrupt, SystemExit):
        _clear_up_beside(out)
        raise


def _clear_up_beside(out: Path) -> None:
    """What this run or a dead one has left. An earlier output whose successor never came is put back."""
    for path in out.parent.glob(f".{glob.escape(out.name)}.*-*"):
        found = re.fullmatch(rf"\.{re.escape(out.name)}\.(unfinished|replaced)-\d+", path.name)
        if found and found[1] == "replaced" and not out.exists():
            path.rename(out)
        elif found:
            shutil.rmtree(path, ignore_errors=True)


def check_output_file(path: Path, inputs: Sequence[Path] = ()) -> None:
    """For a single XML file, which carries its own hash in a last comment."""
    _refuse_an_input(path, inputs)
    if path.exists() and not is_our_file(path):
        _refuse(f"{path} is not as an earlier run wrote it")


def is_our_file(path: Path) -> bool:
    """Whether `write_output_file` wrote it, and it is unchanged."""
    if not path.is_file() or path.stat().st_size > _LARGEST_SEALED:
        return False
    body, _, seal = path.read_bytes().rpartition(b"<!--")
    return bool(body) and b"<!--" + seal == _seal_of(body)


def write_output_file(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with _naming(path):
        path.write_bytes(text.encode() + _seal_of(text.encode()))


def _seal_of(body: bytes) -> bytes:
    return _SEAL.format(hashlib.sha256(body).hexdigest()).encode()
