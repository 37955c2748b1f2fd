"""A faithful copy of somebody's folder: its links, empty folders, modes and lists of checksums."""

import hashlib
import os
import re
import shutil
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from context_bins.findings import Finding
from context_bins.system.limits import check_space
from context_bins.system.output import is_a_marker
from context_bins.system.progress import track
from context_bins.system.words import some_of

_CHECKSUM_LIST = re.compile(r".*(sums?|\.md5|\.sha\d+)(\.txt)?", re.IGNORECASE)
_SIGNATURES = (".sig", ".asc", ".gpg", ".minisig", ".sigstore")
_ALGORITHMS = ("md5", "sha1", "sha224", "sha256", "sha384", "sha512", "blake2b")
_LARGEST_LIST = 1 << 24


def copy_folder(folder: Path, out: Path) -> None:
    """Every file can be written to until `restore_modes`. What a link leads to outside the folder is copied in."""
    root = folder.resolve()
    entries = list(_entries(root, Path(), [root]))
    files = [name for name, link in entries if link is None and (root / name).is_file()]
    check_space(out, sum((root / name).stat().st_size for name in files))
    out.mkdir(exist_ok=True)
    for name, link in entries:
        if link:
            (out / name).symlink_to(link)
        elif (root / name).is_dir():
            (out / name).mkdir()
    for name in track(files, "Copying the bundle"):
        shutil.copyfile(root / name, out / name)


def _entries(root: Path, within: Path, above: list[Path]) -> Iterator[tuple[Path, Path | None]]:
    """Each with its target, if it is to stay a link. `above` are the real folders on the way here."""
    for path in sorted((root / within).iterdir()):
        name, real = within / path.name, Path(os.path.realpath(path))
        if is_a_marker(path):
            continue
        if path.is_symlink() and real.is_relative_to(root):
            yield name, Path(os.path.relpath(real, root / within))
        elif path.is_symlink() and (not real.exists() or any(each.is_relative_to(real) for each in above)):
            yield name, real  # there is nothing to copy, or no end to it
        else:
            yield name, None
            if path.is_dir():
                yield from _entries(root, name, [*above, real])


def restore_modes(folder: Path, out: Path) -> None:
    """Folders stay open to their owner, so that the copy can be replaced."""
    for copy in out.rglob("*"):
        original = folder / copy.relative_to(out)
        if original.exists() and not copy.is_symlink():
            copy.chmod(stat.S_IMODE(original.stat().st_mode) | (stat.S_IRWXU if copy.is_dir() else 0))


def update_checksums(folder: Path, out: Path, changed: Iterable[Path]) -> list[Finding]:
    """In files such as SHA256SUMS, the old digest of each changed file gives way to its new one. Gives notes."""
    pairs = [(folder / copy.relative_to(out), copy) for copy in changed if copy.is_file()]
    pairs = [(old, new) for old, new in pairs if old.is_file()]
    files = [path for path in sorted(out.rglob("*")) if path.is_file() and not path.is_symlink()] if pairs else []
    lists = [path for path in files if _CHECKSUM_LIST.fullmatch(path.name) and path.stat().st_size < _LARGEST_LIST]
    updated = [path.relative_to(out).as_posix() for path in lists if _update(path, pairs)]
    signatures = [path.relative_to(out).as_posix() for path in files if path.suffix.lower() in _SIGNATURES]
    notes = [Finding(f"The checksums in {some_of(updated)} are now those of the copy.")] if updated else []
    if signatures:
        notes.append(Finding(f"{some_of(signatures)} may sign files that have changed.", fix="Sign the copy again."))
    return notes


def _update(checksums: Path, pairs: list[tuple[Path, Path]]) -> bool:
    text = before = checksums.read_bytes()
    lengths = {len(digest) for digest in re.findall(rb"\b[0-9a-fA-F]{32,}\b", text)}
    for algorithm in (each for each in _ALGORITHMS if 2 * hashlib.new(each).digest_size in lengths):
        for old, new in pairs:
            old_digest, new_digest = _digest(old, algorithm), _digest(new, algorithm)
            text = text.replace(old_digest, new_digest).replace(old_digest.upper(), new_digest.upper())
    checksums.write_bytes(text)
    return text != before


def _digest(path: Path, algorithm: str) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest().encode()
