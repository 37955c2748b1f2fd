"""Reading a dump: step_0000/shard_1/in/<tensor>.raw and .../out/<tensor>.raw, or the same tensors in one file."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel

from context_bins.bundles.bundle import Bundle
from context_bins.contract.graphs import Graph, Pipeline
from context_bins.contract.tensors import TensorSpec, plain_name
from context_bins.findings import Finding, QnnRunnerError
from context_bins.system import progress
from context_bins.system.files import only_folder_below, read_json
from context_bins.system.output import is_unfinished
from qnn_runner.dump_files import CutFile, TensorFiles, file_stem, fits_natively, is_npy, read_native, require_size
from qnn_runner.dump_stream import Stream, StreamTensors, Track, Versions, is_a_stream, read_stream
from qnn_runner.logits_dump import FILE_NAME, id_types, notes_on_types, numbered_files, read_call
from qnn_runner.trace import TracedCall

DUMP_FORMAT = 1
DUMP_INFO, CONTRACT_PAGE = "dump.json", "HOST_CONTRACT.md"

Side = Literal["in", "out"]

_SUFFIXES = ("_native.raw", ".raw", "_native.bin", ".bin", ".npy")
_SIDES: dict[str, Side] = {"in": "in", "input": "in", "inputs": "in", "out": "out", "output": "out", "outputs": "out"}
_DOCUMENTS = (".txt", ".md", ".log", ".json", ".yaml", ".html", ".py", ".sh")
_LITTER = ("thumbs.db", "desktop.ini", DUMP_INFO, CONTRACT_PAGE.lower())
_SAMPLED_FILES = 3  # from each end of a folder, which is enough to tell its graph


class _Info(BaseModel):
    format: int = DUMP_FORMAT


@dataclass(frozen=True)
class Dump:
    trace: list[TracedCall]
    notes: list[Finding]
    unread: list[str]  # files that may hold tensors, and are not in the trace


@dataclass(frozen=True)
class _Listing:
    """The folder of one call's inputs or outputs."""

    path: Path
    sizes: Mapping[str, int]  # by file name


def is_a_dump(folder: Path) -> bool:
    names = (path.name.lower() for path in folder.iterdir())
    return any(_numbered("step", name) or FILE_NAME.fullmatch(name) for name in names)


def _numbered(word: str, name: str) -> re.Match[str] | None:
    return re.fullmatch(rf"{word}[_-]?(\d{{1,9}})", name)


def read_encoder_calls(folder: Path, bundle: Bundle) -> Dump:
    """From step_N/shard_0, or encoder_1, encoder_2, ... for several images. The rest of the dump is read after them."""
    scan, calls = _Scan(bundle), []
    if is_a_stream(folder):
        return _FileScan(folder, bundle).encoder_calls(read_stream(folder)) if bundle.encoder else Dump([], [], [])
    for index, step in sorted(_Scan(bundle).numbered(folder, "step").items()):
        for path in sorted(
            filter(scan.is_of_the_encoder, step.iterdir()), key=lambda path: (len(path.name), path.name)
        ):
            if bundle.encoder is None:
                raise QnnRunnerError(
                    f"{path} is an image encoder's, and the bundle has none. Put it beside the shards."
                )
            calls.append(scan.call(index, bundle.encoder, scan.listings(path)))
    return Dump(calls, [], scan.unread)


def read_dump(folder: Path, bundle: Bundle) -> Dump:
    """Every file's size is checked now; its values are read when they are asked for."""
    if is_a_stream(folder):
        bundle.require_tables()
        return _FileScan(folder, bundle).dump(read_stream(folder))
    folder = only_folder_below(folder, is_a_dump)
    if not folder.is_dir() or is_unfinished(folder):
        raise QnnRunnerError(f"{folder} is not a dump. Give the folder that holds step_0000, step_0001, ...")
    bundle.require_tables()
    version = read_json(folder / DUMP_INFO, _Info).format if (folder / DUMP_INFO).exists() else DUMP_FORMAT
    if version > DUMP_FORMAT:
        raise QnnRunnerError(f"{folder} has format {version}, from a later release. Upgrade qnn-runner.")
    scan, trace, notes = _Scan(bundle), list[TracedCall](), list[Finding]()
    calls = numbered_files(folder)
    steps = scan.numbered(folder, "step")
    if steps and calls:
        raise QnnRunnerError(f"{folder} holds both step folders and numbered .ids or .logits files. Keep one kind.")
    if list(calls) != list(range(len(calls))):
        raise QnnRunnerError(f"The files of {folder} are not numbered 0, 1, 2, ... Write the ids of every call.")
    indices, types = sorted(steps or calls), id_types(bundle, calls)
    notes += notes_on_types(types)
    for index in progress.track(indices, "Listing the dump"):
        try:
            trace += scan.step(index, steps[index]) if steps else read_call(bundle, calls[index], types, trace)
        except CutFile as error:
            if index != indices[-1] or not trace:
                raise
            notes.append(Finding(f"Not checked: the last step, {index}, was not written to its end. {error}"))
    if not trace:
        stray = f" {scan.unread[0]} is none of them." if scan.unread else ""
        raise QnnRunnerError(
            f"{folder} holds no tensors of this bundle.{stray} Write step_0000/shard_1/in/<tensor>.raw."
        )
    ignored = Finding(f"{len(scan.documents)} file(s) of the dump are no tensors: {', '.join(scan.documents[:3])}.")
    return Dump(trace, [*notes, ignored] if scan.documents else notes, scan.unread)


class _Scan:
    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle
        self._spellings: dict[tuple[Graph, Side], dict[str, TensorSpec]] = {}
        self._files: dict[object, dict[str, tuple[TensorSpec, str]]] = {}
        self._tensor_stems = {
            stem.lower()
            for graph in bundle.all_graphs
            for spec in (*graph.inputs, *graph.outputs)
            for stem in _stems(spec)
        }
        self.unread: list[str] = []
        self.documents: list[str] = []

    def numbered(self, folder: Path, word: str) -> dict[int, Path]:
        found: dict[int, Path] = {}
        for path in sorted(folder.iterdir()):
            match = _numbered(word, path.name.lower())
            if FILE_NAME.fullmatch(path.name.lower()) if word == "step" else self.is_of_the_encoder(path):
                continue
            if not (match and path.is_dir()):
                self._pass_over(path)
            elif found.setdefault(int(match[1]), path) != path:
                raise QnnRunnerError(f"{found[int(match[1])]} and {path} are the same {word}. Remove one.")
        return found

    def is_of_the_encoder(self, path: Path) -> bool:
        names = r"encoder([_-]?\d{1,9})?" + ("|shard[_-]?0+" if self._bundle.encoder else "")
        return bool(re.fullmatch(names, path.name.lower())) and path.is_dir()

    def step(self, index: int, folder: Path) -> list[TracedCall]:
        shards, count = self.numbered(folder, "shard"), self._bundle.shards
        for shard in shards.keys() - range(1, count + 1):
            raise QnnRunnerError(f"{shards[shard]} is no shard of this bundle. Number them from 1 to {count}.")
        listings = {shard: self.listings(path) for shard, path in sorted(shards.items())}
        pipeline = self._pipeline(listings)
        if pipeline is None:
            for path in shards.values():
                self._pass_over(path)
            return []
        calls = [self.call(index, pipeline.graphs[shard - 1], sides) for shard, sides in listings.items()]
        return [call for call in calls if call.inputs or call.outputs]

    def listings(self, shard: Path) -> dict[Side, _Listing]:
        listings: dict[Side, _Listing] = {}
        for path in sorted(shard.iterdir()):
            side = _SIDES.get(path.name.lower()) if path.is_dir() else None
            if side is None or side in listings:
                self._pass_over(path)
            else:
                listings[side] = _Listing(path, {entry.name: entry.stat().st_size for entry in os.scandir(path)})
        return listings

    def _pipeline(self, listings: Mapping[int, Mapping[Side, _Listing]]) -> Pipeline | None:
        """The one that the files' sizes suit best."""
        scores = dict.fromkeys(reversed(self._bundle.pipelines), 0)
        for pipeline in scores:
            for shard, sides in listings.items():
                scores[pipeline] += sum(self._fit(pipeline.graphs[shard - 1], *each) for each in sides.items())
        return _best_pipeline(scores)

    def _fit(self, graph: Graph, side: Side, listing: _Listing) -> int:
        def first_tensors(names: Iterable[str]) -> dict[str, TensorSpec]:
            known = ((name, spec) for name in names if (spec := self._spec(graph, side, name)))
            return dict(islice(known, _SAMPLED_FILES))

        names, score = sorted(listing.sizes), 0
        for name, spec in (first_tensors(names) | first_tensors(reversed(names))).items():
            size = listing.sizes[name]
            score += 2 if fits_natively(listing.path / name, size, spec) else _size_fit(size, spec)
        return score

    def _spec(self, graph: Graph, side: Side, file: str) -> TensorSpec | None:
        if (graph, side) not in self._spellings:
            specs = graph.inputs if side == "in" else graph.outputs
            exact = {stem + suffix: spec for spec in specs for stem in _stems(spec) for suffix in _SUFFIXES}
            self._spellings[graph, side] = {name.lower(): spec for name, spec in exact.items()} | exact
        spellings = self._spellings[graph, side]
        return spellings.get(file) or spellings.get(file.lower())

    def call(self, index: int, graph: Graph, sides: Mapping[Side, _Listing]) -> TracedCall:
        inputs, outputs = self._tensors(graph, "in", sides.get("in")), self._tensors(graph, "out", sides.get("out"))
        float_ids = graph.ids == graph.entry and graph.entry.name in inputs and inputs.holds_floats(graph.entry.name)
        return TracedCall(index, graph, inputs, outputs, float_ids=float_ids)

    def _tensors(self, graph: Graph, side: Side, listing: _Listing | None) -> TensorFiles:
        if listing is None:
            return TensorFiles("", {})
        # Steps repeat their files' names and sizes. Sharing the result saves time, and keeps memory flat.
        kind = graph, side, frozenset(listing.sizes.items())
        is_settled = len(self._files.get(kind, ())) == len(listing.sizes) > 0 and not any(map(is_npy, listing.sizes))
        if is_settled:
            return TensorFiles(str(listing.path), self._files[kind])
        files: dict[str, tuple[TensorSpec, str]] = {}
        for name in sorted(listing.sizes, key=lambda name: ("_native." not in name, name)):
            spec = self._spec(graph, side, name)
            if spec is None:
                self._pass_over(listing.path / name)
                continue
            require_size(listing.path, name, listing.sizes[name], spec)
            _, first = files.setdefault(spec.name, (spec, name))
            if first != name and not _hold_the_same(listing.path / first, listing.path / name, spec):
                self.unread.append(str(listing.path / name))
        return TensorFiles(str(listing.path), self._files.setdefault(kind, files))

    def _pass_over(self, path: Path) -> None:
        name = path.name.lower()
        if name.startswith(".") or name in _LITTER:
            return
        if path.is_dir() and not path.is_symlink():
            for child in sorted(path.iterdir()):
                self._pass_over(child)
        elif name.endswith(_DOCUMENTS) and path.stem.lower() not in self._tensor_stems:
            self.documents.append(str(path))
        else:
            self.unread.append(str(path))


class _FileScan:
    """Steps repeat their tracks, so what those are is worked out once for each set of them."""

    def __init__(self, path: Path, bundle: Bundle) -> None:
        self._path, self._bundle, self._unread = path, bundle, dict[str, None]()
        self._pipeline, self._sides = cache(self._find_pipeline), cache(self._find_sides)

    def dump(self, stream: Stream) -> Dump:
        trace = []
        for index, versions in sorted(stream.steps.items()):
            pipeline = self._pipeline(tracks := frozenset(versions))
            trace += [self._call(index, graph, tracks, versions) for graph in (pipeline.graphs if pipeline else ())]
        if not any(call.inputs or call.outputs for call in trace):
            cut = "" if stream.cut_step is None else " It is cut inside its first step."
            raise QnnRunnerError(
                f"{self._path} holds no whole step of this bundle.{cut} Check its names, or dump more."
            )
        if stream.encoder_calls and not self._bundle.encoder:
            raise QnnRunnerError(f"{self._path} has a shard 0, and the bundle no image encoder. Count shards from 1.")
        note = Finding(f"Not checked: the last step, {stream.cut_step}, was not written to its end.")
        trace = [call for call in trace if call.inputs or call.outputs]
        return Dump(trace, [] if stream.cut_step is None else [note], list(self._unread))

    def encoder_calls(self, stream: Stream) -> Dump:
        encoder = self._bundle.all_graphs[0]
        calls = [self._call(step, encoder, frozenset(each), each) for step, each in stream.encoder_calls]
        return Dump(calls, [], list(self._unread))

    def _call(self, index: int, graph: Graph, tracks: frozenset[Track], versions: Versions) -> TracedCall:
        inputs, outputs = (StreamTensors(side, versions) for side in self._sides(graph, tracks))
        float_ids = graph.ids == graph.entry and graph.entry.name in inputs and inputs.holds_floats(graph.entry.name)
        return TracedCall(index, graph, inputs, outputs, float_ids=float_ids)

    def _find_pipeline(self, tracks: frozenset[Track]) -> Pipeline | None:
        for shard in {track.shard for track in tracks if track.shard > self._bundle.shards}:
            raise QnnRunnerError(f"{self._path} has a shard {shard}. Number them from 1 to {self._bundle.shards}.")
        scores = {}
        for pipeline in reversed(self._bundle.pipelines):
            named = (each for graph in pipeline.graphs for each in _with_specs(graph, tracks))
            scores[pipeline] = sum(_size_fit(track.size, spec) for track, spec in named if spec)
        best = _best_pipeline(scores)
        self._unread |= {self._place(track): None for track in tracks if best is None}
        return best

    def _find_sides(self, graph: Graph, tracks: frozenset[Track]) -> list[dict[str, tuple[TensorSpec, Track]]]:
        sides: list[dict[str, tuple[TensorSpec, Track]]] = [{}, {}]
        for track, spec in _with_specs(graph, tracks):
            side = sides[track.side == "out"]
            if spec is None or spec.name in side:
                self._unread[self._place(track)] = None
            else:
                require_size(self._path, f"shard_{track.shard}/{track.side}/{file_stem(spec)}", track.size, spec)
                side[spec.name] = spec, track
        return sides

    def _place(self, track: Track) -> str:
        return f"{track.name} (shard {track.shard}, {track.side})"


def _with_specs(graph: Graph, tracks: Iterable[Track]) -> Iterator[tuple[Track, TensorSpec | None]]:
    sides = {"in": graph.inputs, "out": graph.outputs}
    specs = {(side, plain_name(spec.name)): spec for side, own in sides.items() for spec in own}
    return ((track, specs.get((track.side, plain_name(track.name)))) for track in tracks if track.shard == graph.shard)


def _size_fit(size: int, spec: TensorSpec) -> int:
    return 2 if size == spec.nbytes else size in (4 * spec.size, spec.size)


def _best_pipeline(scores: Mapping[Pipeline, int]) -> Pipeline | None:
    """None if the sizes suit a prompt and a token alike."""
    best = [pipeline for pipeline in scores if scores[pipeline] == max(scores.values())]
    is_open = scores[best[0]] > 0 and len({pipeline.width for pipeline in best}) > 1
    return None if is_open else best[0]


def _stems(spec: TensorSpec) -> tuple[str, str]:
    return plain_name(spec.name), file_stem(spec)


def _hold_the_same(first: Path, second: Path, spec: TensorSpec) -> bool:
    return np.array_equal(read_native(str(first), spec), read_native(str(second), spec), equal_nan=True)
