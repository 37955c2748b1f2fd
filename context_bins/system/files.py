"""Reading input files with errors that name them, and remembering their hashes."""

import errno
import hashlib
import io
import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any, BinaryIO, TypeVar

from pydantic import TypeAdapter, ValidationError

from context_bins.findings import QnnRunnerError
from context_bins.system.cache import entry_path
from context_bins.system.words import some_of

T = TypeVar("T")

MAX_JSON_BYTES = 64 << 20
MAX_JSON_DEPTH = 100
TEXT_SUFFIXES = (".json", ".jinja", ".txt", ".yaml", ".encodings")
_MOST_LEVELS, _MOST_FOLDERS = 4, 100  # that are searched; the latter at each level
_LFS_POINTER = b"version https://git-lfs"


def require_file(path: Path, limit: int | None = None) -> Path:
    if not path.is_file():
        raise QnnRunnerError(f"{path} is missing. Check the path, or copy the file again.")
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise QnnRunnerError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    if limit is not None and path.stat().st_size > limit:
        raise QnnRunnerError(f"{path} is over the limit of {limit >> 20} MiB. Check that it is the right file.")
    return path


def inside(folder: Path, name: str, named_by: Path) -> Path:
    """The file `name` of `folder`, refusing a name that leads out of it."""
    either_platform = PureWindowsPath(name)
    if either_platform.anchor or ".." in either_platform.parts:
        raise QnnRunnerError(f"{named_by} names {name!r}, which is outside its folder. Use a path inside it.")
    return folder / name


def only_folder_below(folder: Path, is_wanted: Callable[[Path], bool]) -> Path:
    """Unzipping and `adb pull` leave a folder inside another. This is `folder` itself if none below it is wanted."""
    level = [folder] if folder.is_dir() else []
    for _ in range(_MOST_LEVELS):
        wanted = [*filter(is_wanted, level)]
        if len(wanted) > 1:
            names = [path.relative_to(folder).as_posix() for path in wanted]
            raise QnnRunnerError(f"{folder} holds several that could be meant: {some_of(names)}. Give one of them.")
        if wanted:
            return wanted[0]
        level = [path for parent in level for path in sorted(parent.iterdir()) if _may_be_meant(path)][:_MOST_FOLDERS]
    return folder


def _may_be_meant(path: Path) -> bool:
    return path.is_dir() and os.access(path, os.R_OK | os.X_OK) and not path.name.startswith((".", "__MACOSX"))


def read_text(path: Path, errors: str = "strict") -> str:
    """It may be a pipe."""
    is_a_pipe = path.exists() and not (path.is_file() or path.is_dir())
    with (path if is_a_pipe else require_file(path, MAX_JSON_BYTES)).open("rb") as file:
        return text_from(file, path, errors)


def text_from(file: BinaryIO, name: object, errors: str = "strict") -> str:
    """UTF-8, -16 or -32, with any line ends."""
    data = file.read(MAX_JSON_BYTES + 1)
    if len(data) > MAX_JSON_BYTES:
        raise QnnRunnerError(f"{name} is over the limit of {MAX_JSON_BYTES >> 20} MiB. Give less text.")
    try:
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors).read()
    except UnicodeDecodeError as error:
        raise QnnRunnerError(f"{name} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error
    if "\0" in text and errors == "strict":
        raise QnnRunnerError(f"{name} holds NUL characters, so it is not UTF-8 text. Save it as UTF-8.")
    return text


def read_json(path: Path, shape: type[T], limit: int = MAX_JSON_BYTES) -> T:
    try:
        data = json.loads(require_file(path, limit).read_bytes())
        _limit_depth(data)
    except RecursionError as error:
        raise QnnRunnerError(
            f"{path} is nested too deeply: the limit is {MAX_JSON_DEPTH} levels. Check that it is the right file."
        ) from error
    except ValueError as error:
        raise QnnRunnerError(f"{path} is not valid JSON ({error}). Correct it or copy it again.") from error
    return validate(data, shape, path)


def _limit_depth(data: Any) -> None:
    level = [data] if isinstance(data, dict | list) else []
    for _ in range(MAX_JSON_DEPTH):
        members = (each.values() if isinstance(each, dict) else each for each in level)
        level = [member for each in members for member in each if isinstance(member, (dict, list))]
    if level:
        raise RecursionError


def validate(data: Any, shape: type[T], path: Path) -> T:
    try:
        return TypeAdapter(shape).validate_python(data)
    except ValidationError as error:
        # Where a key may have several shapes, each reports an error. The one that was meant gets furthest.
        deepest = max(error.errors(), key=lambda each: len(each["loc"]))
        keys = (str(key) for key in deepest["loc"] if not str(key).startswith(("dict[", "list[")))
        where = ".".join(keys) or "the top level"
        raise QnnRunnerError(f"{path}: {where}: {deepest['msg']}. Correct it or copy the file again.") from error


def json_text(data: Any, ascii_only: bool = False) -> str:
    """JSON has no NaN or infinity, so they become null."""
    plain = json.loads(json.dumps(data), parse_constant=lambda _: None)
    return json.dumps(plain, indent=2, ensure_ascii=ascii_only) + "\n"


def is_a_failed_write(error: OSError) -> bool:
    """numpy reports one with no error number."""
    return error.errno in (None, errno.ENOSPC, errno.EFBIG, errno.EDQUOT, errno.EIO)


def write_json(path: Path, data: Any) -> None:
    path.write_text(json_text(data), encoding="utf-8", errors="backslashreplace")


def file_identity(path: Path) -> str:
    """It changes whenever the file is written to or replaced."""
    stat = path.stat()
    return f"{stat.st_dev} {stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"


def sha256(path: Path) -> str:
    """The file's hash, remembered for as long as the file system says that it is unchanged."""
    memo = entry_path("hashes", hashlib.sha256(file_identity(path).encode()).hexdigest())
    with suppress(FileNotFoundError):
        if len(digest := memo.read_text()) == 64:
            return digest
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if path.stat().st_size > 1 << 20:
        memo.write_text(digest)
    return digest
