"""bundle.json: what our own bundles hold, where they came from, and how to tell that they are whole."""

import hashlib
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, NonNegativeInt, field_validator

from context_bins.contract.tensors import TensorSpec
from context_bins.findings import QnnRunnerError
from context_bins.model.checkpoint import ModelRef
from context_bins.model.settings import Settings
from context_bins.system.files import TEXT_SUFFIXES, inside, read_json, read_text, require_file, sha256, write_json
from context_bins.system.progress import track

MANIFEST = "bundle.json"
BUNDLE_FORMAT = 1
MAX_SHARDS = 256
MAX_CONTEXT = 131072

Verify = Literal["hashes", "sizes", "nothing"]

_HASHING_THREADS = 4
_MAX_ELEMENTS = 1 << 36  # of one tensor: far more than any phone's memory


class FileEntry(BaseModel):
    size: NonNegativeInt
    sha256: str


class GraphEntry(BaseModel):
    """An ONNX file describes itself; a binary's graph is described here."""

    shard: int = Field(ge=0, le=MAX_SHARDS)  # 0 is the image encoder
    file: str
    name: str | None = None
    inputs: tuple[TensorSpec, ...] = ()
    outputs: tuple[TensorSpec, ...] = ()
    aliases: dict[str, str] = {}  # for outputs that the compiler renamed

    @field_validator("inputs", "outputs")
    @classmethod
    def _have_sizes(cls, specs: tuple[TensorSpec, ...]) -> tuple[TensorSpec, ...]:
        for spec in specs:
            if min(spec.shape, default=0) < 0 or spec.size > _MAX_ELEMENTS:
                raise ValueError(f"`{spec.name}` cannot have the shape {list(spec.shape)}")
        return specs


class Compiled(BaseModel):
    soc_model: int | None
    compiler: str | None
    shares_weights: bool
    source: str  # the folder of the ONNX bundle. It may be relative to this one
    source_files: dict[str, FileEntry]
    chunk: int | None = None  # these three say how the source was opened
    context: int | None = None
    rename: dict[str, str] = {}


class Manifest(BaseModel):
    format: int = BUNDLE_FORMAT
    model: ModelRef | None
    precision: str | None = None
    settings: Settings
    graphs: list[GraphEntry] = Field(min_length=1)
    compiled: Compiled | None = None
    files: dict[str, FileEntry] = {}
    relative_paths: dict[str, str] = {}  # of the folders named above, for a project that has been moved

    def places_of(self, named: str, folder: Path) -> list[Path]:
        """Where a folder that it names may be now: as far from the bundle as it was, or where it was."""
        from_the_bundle = [folder / each for each in (self.relative_paths.get(named), named) if each]
        return list(dict.fromkeys(place.resolve() for place in (*from_the_bundle, Path(named))))

    def model_from(self, folder: Path) -> ModelRef | None:
        """No hash says which checkpoint it was, so the old place counts for as long as it is there."""

        def moved(ref: ModelRef) -> ModelRef:
            places = self.places_of(ref.name, folder)[::-1] if ref.name in self.relative_paths else []
            name = next((str(place) for place in places if place.is_dir()), ref.name)
            return replace(ref, name=name, adapter=ref.adapter and moved(ref.adapter))

        return self.model and moved(self.model)


class _Version(BaseModel):
    format: int


def read_manifest(folder: Path, verify: Verify) -> Manifest:
    path = folder / MANIFEST
    if (version := read_json(path, _Version).format) > BUNDLE_FORMAT:
        raise QnnRunnerError(f"{path} has format {version}, from a later release. Upgrade qnn-runner.")
    manifest = read_json(path, Manifest)
    verify_files(folder, manifest.files, verify)
    return manifest


def verify_files(folder: Path, files: Mapping[str, FileEntry], verify: Verify) -> None:
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _HASHING_THREADS))
    try:
        checks = [pool.submit(_verify_file, folder, name, expected, verify) for name, expected in files.items()]
        for check in track(checks, "Verifying files"):
            check.result()
    finally:
        pool.shutdown(cancel_futures=True)


def _verify_file(folder: Path, name: str, expected: FileEntry, verify: Verify) -> None:
    path = require_file(inside(folder, name, folder / MANIFEST))
    if verify != "nothing" and (size := path.stat().st_size) != expected.size:
        problem = f"is cut or altered: it has {size} bytes, not {expected.size}"
    elif verify == "hashes" and sha256(path) != expected.sha256:
        problem = f"is altered: its hash is not the one in {MANIFEST}"
    else:
        return
    if not _is_the_same_text(path, expected):
        raise QnnRunnerError(f"{path} {problem}. Copy it again, or pass --no-verify if you edited it on purpose.")


def _is_the_same_text(path: Path, expected: FileEntry) -> bool:
    """git and editors change line ends and encodings. It may have been hashed before that, or after."""
    if path.suffix not in TEXT_SUFFIXES:
        return False
    text = read_text(path, "replace").rstrip("\n")
    forms = (
        f"{text}{last}".replace("\n", line_end).encode(encoding)
        for encoding, line_end, last in product(("utf-8", "utf-8-sig", "utf-16"), ("\n", "\r\n"), ("\n", ""))
    )
    return any(hashlib.sha256(form).hexdigest() == expected.sha256 for form in forms if len(form) == expected.size)


def file_entries(folder: Path, paths: list[Path]) -> dict[str, FileEntry]:
    return {
        path.relative_to(folder).as_posix(): FileEntry(size=path.stat().st_size, sha256=sha256(path))
        for path in track(sorted(set(paths)), "Hashing files")
    }


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """Write the manifest, with the size and hash of every file that is in the folder by now."""
    files = file_entries(folder, [path for path in folder.iterdir() if not path.name.startswith(".")])
    further = {"files": files, "relative_paths": relative_paths(manifest, folder)}
    write_json(folder / MANIFEST, manifest.model_copy(update=further).model_dump(mode="json"))


def relative_paths(manifest: Manifest, folder: Path) -> dict[str, str]:
    refs = manifest.model, manifest.model and manifest.model.adapter
    named = [*(ref.name for ref in refs if ref), *([manifest.compiled.source] if manifest.compiled else [])]
    found = {}
    for name in (name for name in named if Path(name).is_absolute()):
        with suppress(ValueError):  # on another of Windows' drives
            found[name] = Path(os.path.relpath(name, folder.resolve())).as_posix()
    return found


def check_lengths(chunk: int, context: int) -> None:
    if context > MAX_CONTEXT:
        raise QnnRunnerError(f"A context of {context} is over the limit of {MAX_CONTEXT}. Lower --context.")
    if not 1 <= chunk < context:
        raise QnnRunnerError(f"--chunk is {chunk}, but must be at least 1 and less than the context, {context}.")
