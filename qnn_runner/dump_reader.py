"""Reading a dump: step_0000/shard_1/in/<tensor>.raw and .../out/<tensor>.raw."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from context_bins.bundles.bundle import Bundle
from context_bins.contract.graphs import Graph, Pipeline
from context_bins.contract.tensors import Array, TensorSpec, plain_name
from context_bins.findings import Finding, QnnRunnerError
from context_bins.system.files import read_json
from context_bins.system.output import UNFINISHED
from context_bins.system.progress import track
from qnn_runner.trace import TracedCall

DUMP_FORMAT = 1
DUMP_INFO, CONTRACT_PAGE = "dump.json", "HOST_CONTRACT.md"

_SUFFIXES = ("_native.raw", ".raw", ".npy")  # where a tensor has several files, the first is read

Files = dict[str, tuple[TensorSpec, str]]  # by tensor: its spec and file name


class _Info(BaseModel):
    format: int = DUMP_FORMAT


@dataclass(frozen=True)
class Dump:
    trace: list[TracedCall]
    notes: list[Finding]


class _Folder(Mapping[str, Array]):
    def __init__(self, path: Path, files: Files) -> None:
        self._path, self._files = str(path), files

    def __getitem__(self, name: str) -> Array:
        spec, file = self._files[name]
        return _native(_stored(f"{self._path}/{file}", spec), spec)

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def holds_floats(self, name: str) -> bool:
        spec, file = self._files[name]
        return _stored(f"{self._path}/{file}", spec).dtype.kind == "f"


def read_dump(folder: Path, bundle: Bundle) -> Dump:
    """Every file's size is checked now; its values are read when they are asked for."""
    if not folder.is_dir() or (folder / UNFINISHED).exists():
        raise QnnRunnerError(f"{folder} is not a dump. Give the folder that holds step_0000, step_0001, ...")
    if (folder / DUMP_INFO).exists() and (version := read_json(folder / DUMP_INFO, _Info).format) > DUMP_FORMAT:
        raise QnnRunnerError(f"{folder} has format {version}, from a later release. Upgrade qnn-runner.")
    scan = _Scan(bundle)
    steps = scan.numbered(folder, "step")
    trace = [call for index in track(sorted(steps), "Listing the dump") for call in scan.step(index, steps[index])]
    if not trace:
        stray = f" {scan.strays[0]} is none of them." if scan.strays else ""
        raise QnnRunnerError(
            f"{folder} holds no tensors of this bundle.{stray} Write step_0000/shard_1/in/<tensor>.raw."
        )
    message = f"{scan.stray_count} file(s) of the dump belong to no tensor and were ignored: {', '.join(scan.strays)}."
    return Dump(trace, [Finding(message)] if scan.strays else [])


class _Scan:
    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle
        self._spellings: dict[tuple[Graph, str], dict[str, tuple[TensorSpec, int]]] = {}
        self._listings: dict[tuple[Graph, str, frozenset[str]], Files] = {}  # steps repeat these, so memory stays flat
        self.strays: list[str] = []
        self.stray_count = 0

    def numbered(self, folder: Path, word: str) -> dict[int, Path]:
        found: dict[int, Path] = {}
        for path in sorted(folder.iterdir()):
            if not (path.is_dir() and (match := re.fullmatch(rf"{word}[_-]?(\d{{1,9}})", path.name.lower()))):
                self._stray(path)
            elif found.setdefault(int(match[1]), path) != path:
                raise QnnRunnerError(f"{found[int(match[1])]} and {path} are the same {word}. Remove one.")
        return found

    def step(self, index: int, folder: Path) -> list[TracedCall]:
        shards = self.numbered(folder, "shard")
        for shard in shards.keys() - range(1, self._bundle.shards + 1):
            raise QnnRunnerError(
                f"{shards[shard]} is no shard of this bundle. Number them from 1 to {self._bundle.shards}."
            )
        sizes = {(shard, side): self._sizes(path, side) for shard, path in shards.items() for side in ("in", "out")}
        pipeline = max(reversed(self._bundle.pipelines), key=lambda each: self._fit(each, shards, sizes))
        calls = []
        for shard, path in sorted(shards.items()):
            graph = pipeline.graphs[shard - 1]
            inputs, outputs = (self._folder(graph, path, side, sizes[shard, side]) for side in ("in", "out"))
            if inputs or outputs:
                floats = graph.embeds and graph.entry.name in inputs and inputs.holds_floats(graph.entry.name)
                calls.append(TracedCall(index, graph, inputs, outputs, float_ids=floats))
        return calls

    def _sizes(self, shard: Path, side: str) -> dict[str, int]:
        for path in shard.iterdir() if side == "in" else ():
            if path.name not in ("in", "out") or not path.is_dir():
                self._stray(path)
        return (
            {entry.name: entry.stat().st_size for entry in os.scandir(shard / side)} if (shard / side).is_dir() else {}
        )

    def _fit(
        self, pipeline: Pipeline, shards: Mapping[int, Path], sizes: Mapping[tuple[int, str], dict[str, int]]
    ) -> int:
        """How well the files' sizes suit a pipeline. A few files of each kind are enough to tell."""
        score = 0
        for (shard, side), listing in sizes.items():
            spellings = self._spelled(pipeline.graphs[shard - 1], side)
            names = sorted(listing)
            for name in {*names[:3], *names[-3:]} & spellings.keys():
                spec = spellings[name][0]
                if name.endswith(".npy"):
                    score += 2 * (_load_npy(str(shards[shard] / side / name)).size == spec.size)
                else:
                    score += (listing[name] == spec.nbytes) + (listing[name] in (spec.nbytes, 4 * spec.size))
        return score

    def _spelled(self, graph: Graph, side: str) -> dict[str, tuple[TensorSpec, int]]:
        """Each file name that a tensor may have, with its rank."""
        if (graph, side) not in self._spellings:
            self._spellings[graph, side] = {
                stem + suffix: (spec, rank)
                for spec in (graph.inputs if side == "in" else graph.outputs)
                for stem in (plain_name(spec.name), file_stem(spec))
                for rank, suffix in enumerate(_SUFFIXES)
            }
        return self._spellings[graph, side]

    def _folder(self, graph: Graph, shard: Path, side: str, sizes: dict[str, int]) -> _Folder:
        spellings, key = self._spelled(graph, side), (graph, side, frozenset(sizes))
        for name, size in sizes.items():
            if name not in spellings:
                self._stray(shard / side / name)
            elif not name.endswith(".npy") and size not in ((spec := spellings[name][0]).nbytes, 4 * spec.size):
                raise _wrong_size(shard / side / name, f"{size} bytes", spec)
        if key not in self._listings:
            ranked = sorted(sizes.keys() & spellings.keys(), key=lambda name: -spellings[name][1])
            self._listings[key] = {spellings[name][0].name: (spellings[name][0], name) for name in ranked}
        return _Folder(shard / side, self._listings[key])

    def _stray(self, path: Path) -> None:
        if not path.name.startswith(".") and path.name not in (DUMP_INFO, CONTRACT_PAGE):
            self.stray_count += 1
            self.strays = [*self.strays, str(path)][:3]


def file_stem(spec: TensorSpec) -> str:
    return re.sub(r"[/\\:]", "_", spec.name)


def _wrong_size(path: Path | str, has: str, spec: TensorSpec) -> QnnRunnerError:
    as_float = f", or {4 * spec.size} as float32" if spec.nbytes != 4 * spec.size else ""
    return QnnRunnerError(
        f"{path} has {has}, but `{spec.name}` is {spec.dtype}{list(spec.shape)}: {spec.nbytes} bytes{as_float}. "
        "Write the whole tensor with no header, and check --chunk and --context."
    )


def _load_npy(path: str) -> Array:
    try:
        return np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))
    except (ValueError, EOFError) as error:
        raise QnnRunnerError(f"{path} is cut, or not a plain numeric .npy file. Write it with numpy.save.") from error


def _stored(path: str, spec: TensorSpec) -> Array:
    """The file's values, in the type that they were written in."""
    if path.endswith(".npy"):
        values = _load_npy(path)
        if values.size != spec.size or values.dtype.kind not in "fiu":
            raise _wrong_size(path, f"{values.dtype}{list(values.shape)}", spec)
        return values
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123  A dump can have 400,000 files, and Path is slow.
        data = file.read()
    values = np.frombuffer(data, spec.dtype if len(data) == spec.nbytes else np.float32)
    # Ids written as float32 have the right size, but no id is as large as the bits of 1.0.
    if values.dtype == np.int32 and values.max() >= 0x3F800000 and _are_whole(values.view(np.float32)):
        return values.view(np.float32)
    return values


def _are_whole(values: Array) -> bool:
    return bool(np.all((np.rint(values) == values) & (np.abs(values) < 2**24)))


def _native(values: Array, spec: TensorSpec) -> Array:
    native = spec.encode(values) if values.dtype.kind == "f" else values.astype(spec.dtype, copy=False)
    return native.reshape(spec.shape)
