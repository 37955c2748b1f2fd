"""The cache on disk. An entry is the files that share one hash as their stem; the least recently used go first."""

import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, get_args
from uuid import uuid4

import psutil
from filelock import FileLock
from platformdirs import user_cache_path

from context_bins.system.limits import gigabytes_from

Kind = Literal["binaries", "reference", "hashes", "hub", "calibration"]

DEFAULT_LIMIT = 20_000_000_000
_OURS = re.compile(r"(?P<key>[0-9a-f]{64})(?:\.(?P<pid>\d+)\.\w+\.held|\.\w+)?")


@dataclass(frozen=True)
class Usage:
    """In bytes."""

    folder: str
    limit: int
    sizes: dict[str, int]


@dataclass(frozen=True)
class _Entry:
    kind: Kind
    files: list[Path]
    size: int
    used: float
    holders: set[int]  # living processes that rely on it


def entry_path(kind: Kind, key: str) -> Path:
    """`key` is a SHA-256 in hex. An entry of several files adds suffixes."""
    folder = cache_root() / kind
    folder.mkdir(parents=True, exist_ok=True)
    return folder / key


def hold(entry: Path) -> None:
    """Keep an entry from being evicted while this process lives, and count it as just used."""
    with _lock():
        entry.with_suffix(f".{os.getpid()}.use.held").touch()


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """A scratch file that becomes `path` in one step, so that no other process reads half of it."""
    scratch = path.with_suffix(f".{os.getpid()}.{uuid4().hex}.held")
    try:
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
    trim()


def scratch_folder(beside: Path) -> TemporaryDirectory[str]:
    """Named so that it goes with its entry if the process is killed."""
    return TemporaryDirectory(".held", f"{beside.stem}.{os.getpid()}.", beside.parent)


def usage() -> Usage:
    entries = _entries()
    sizes = {kind: sum(entry.size for entry in entries if entry.kind == kind) for kind in get_args(Kind)}
    return Usage(str(cache_root()), _limit(), sizes)


def trim() -> None:
    limit = _limit()
    with _lock():
        entries = sorted(_entries(), key=lambda entry: entry.used)
        excess = sum(entry.size for entry in entries) - limit
        for entry in entries:
            if excess > 0 and not entry.holders:
                _remove(entry)
                excess -= entry.size


def clear() -> None:
    """Remove every entry that no other process is using."""
    with _lock():
        for entry in _entries():
            if entry.holders <= {os.getpid()}:
                _remove(entry)


def cache_root() -> Path:
    return Path(os.environ.get("QNN_RUNNER_CACHE") or user_cache_path("qnn-runner"))


def _limit() -> int:
    given = gigabytes_from("QNN_RUNNER_CACHE_GB")
    return DEFAULT_LIMIT if given is None else given


def _lock() -> FileLock:
    cache_root().mkdir(parents=True, exist_ok=True)
    return FileLock(cache_root() / "eviction.lock")


def _entries() -> list[_Entry]:
    """Only files that are named as ours, since the folder is the user's choice."""
    groups: dict[tuple[Kind, str], list[tuple[Path, os.stat_result, int]]] = defaultdict(list)
    for kind in get_args(Kind):
        for path in (cache_root() / kind).glob("*"):
            if found := _OURS.fullmatch(path.name):
                with suppress(FileNotFoundError):  # a scratch file that has just been renamed
                    groups[kind, found["key"]].append((path, path.stat(), int(found["pid"] or 0)))
    return [
        _Entry(
            kind,
            [path for path, _, _ in files],
            sum(stat.st_size for _, stat, _ in files),
            max(stat.st_mtime for _, stat, _ in files),
            {pid for _, _, pid in files if pid and psutil.pid_exists(pid)},
        )
        for (kind, _), files in groups.items()
    ]


def _remove(entry: _Entry) -> None:
    for path in entry.files:
        with suppress(FileNotFoundError, PermissionError):  # Windows keeps a file that is open
            shutil.rmtree(path) if path.is_dir() else path.unlink()
