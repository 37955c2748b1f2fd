"""Output folders: written whole or not at all, and never over somebody else's files."""

import glob
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import psutil
from pydantic import BaseModel

from context_bins.findings import QnnRunnerError
from context_bins.system.files import read_json, write_json

MARKER = ".qnn-runner"
UNFINISHED = ".qnn-runner-unfinished"


class _Marker(BaseModel):
    command: str
    entries: list[str]


def check_output(out: Path, command: str, inputs: Sequence[Path] = ()) -> None:
    """Refuse `out` unless it is new, empty, or holds only what `command` wrote there earlier."""
    for folder in inputs:
        if out.resolve().is_relative_to(folder.resolve()):
            raise QnnRunnerError(f"{out} is inside the input {folder}, which is never written to. Write elsewhere.")
    if not out.exists():
        return
    if not out.is_dir() or Path.cwd().is_relative_to(out.resolve()):
        raise QnnRunnerError(f"{out} is a file, or holds the current folder. Choose a new folder.")
    marker = read_json(out / MARKER, _Marker) if (out / MARKER).exists() else None
    ours = {MARKER, *marker.entries} if marker and marker.command == command else set()
    if others := sorted(set(_entries(out)) - ours):
        raise QnnRunnerError(
            f"{out} holds {others[0]}, which is not from an earlier `{command}`. "
            "Choose a new folder, or move what is in this one."
        )


@contextmanager
def staged(out: Path, command: str, inputs: Sequence[Path] = ()) -> Iterator[Path]:
    """A scratch folder that becomes `out` when the block ends without an error."""
    check_output(out, command, inputs)
    out = out.resolve()
    _remove_abandoned(out)
    stage = out.with_name(f".{out.name}.unfinished-{os.getpid()}")
    stage.mkdir(parents=True)
    try:
        (stage / UNFINISHED).touch()
        yield stage
        check_output(out, command)
        (stage / UNFINISHED).unlink()
        write_json(stage / MARKER, {"command": command, "entries": _entries(stage)})
        _swap(stage, out)
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def _entries(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.iterdir())


def _swap(stage: Path, out: Path) -> None:
    previous = out.with_name(f".{out.name}.replaced-{os.getpid()}")
    if out.exists():
        out.rename(previous)
    stage.rename(out)
    shutil.rmtree(previous, ignore_errors=True)


def _remove_abandoned(out: Path) -> None:
    for stage in out.parent.glob(f".{glob.escape(out.name)}.unfinished-*"):
        pid = stage.name.rpartition("-")[2]
        if (stage / UNFINISHED).exists() and pid.isdigit() and not psutil.pid_exists(int(pid)):
            shutil.rmtree(stage)
