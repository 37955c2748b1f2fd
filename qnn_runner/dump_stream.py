"""Reading a dump in one file. docs/formats.md has its layout, and `host_code` its writers."""

import mmap
import re
import struct
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from context_bins.contract.tensors import Array, TensorSpec
from context_bins.findings import QnnRunnerError
from context_bins.system.binary_file import first_bytes
from qnn_runner.dump_files import as_native, as_stored
from qnn_runner.host_code.qnn_dump import HEADER, MARK

SUFFIX = ".qnndump"

_LABEL = re.compile(rb"(\d{1,3}) (in|out) (\d{1,11}) (.+)", re.DOTALL)
_CHECKSUM = struct.Struct("<I")
_FEW_RUNS = 24  # are copied one by one, which is quicker than indexing


@dataclass(eq=False)
class Track:
    """All versions of one tensor. The one that was last asked for is kept, and later ones are made of it."""

    shard: int
    side: str
    size: int  # in bytes
    name: str
    file: mmap.mmap
    versions: list[int] = field(default_factory=list)  # where each one's record starts
    _latest: tuple[int, bytes] = (-1, b"")

    def read(self, version: int) -> bytes:
        done, data = self._latest
        if done != version:
            done, content = (done, bytearray(data)) if 0 <= done < version else (-1, bytearray(self.size))
            for start in self.versions[done + 1 : version + 1]:
                content = self._after(start, content)
            self._latest = _, data = version, bytes(content)
        return data

    def _after(self, start: int, content: bytearray) -> bytearray:
        file = self.file
        _, _, shift, count, size, label = HEADER.unpack_from(file, start)
        if shift := shift % (self.size or 1):
            content = content[shift:] + content[:shift]
        at = start + HEADER.size + label
        runs, at = file[at : at + 8 * count], at + 8 * count
        if count <= _FEW_RUNS:
            for first, length in struct.iter_unpack("<II", runs):
                content[first : first + length] = file[at : at + length]
                at += length
        else:
            firsts, lengths = np.frombuffer(runs, "<u4").reshape(-1, 2).T.astype(np.int64)
            places = np.repeat(firsts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())
            if len(places) == size and places.max() < self.size:
                np.frombuffer(content, np.uint8)[places] = np.frombuffer(file, np.uint8, size, at)
                at += size
        if len(content) != self.size or at != start + HEADER.size + label + 8 * count + size:
            raise QnnRunnerError(f"A record of `{self.name}` does not fit that tensor. Write the dump with qnn_dump.h.")
        return content


Versions = dict[Track, int]


@dataclass(frozen=True)
class Stream:
    steps: Mapping[int, Versions]
    encoder_calls: list[tuple[int, Versions]]  # each with its step. They are shard 0, and a step may have several
    cut_step: int | None  # that was not written to its end, and is left out


class StreamTensors(Mapping[str, Array]):
    """One side of a call, by name, native, and read when they are asked for."""

    def __init__(self, tracks: Mapping[str, tuple[TensorSpec, Track]], versions: Versions) -> None:
        self._tracks, self._versions = tracks, versions

    def __getitem__(self, name: str) -> Array:
        spec, track = self._tracks[name]
        return as_native(as_stored(track.read(self._versions[track]), spec), spec)

    def __contains__(self, name: object) -> bool:
        return name in self._tracks

    def __iter__(self) -> Iterator[str]:
        return iter(self._tracks)

    def __len__(self) -> int:
        return len(self._tracks)

    def holds_floats(self, name: str) -> bool:
        spec, track = self._tracks[name]
        return as_stored(track.read(self._versions[track]), spec).dtype.kind == "f"


def is_a_stream(path: Path) -> bool:
    return path.is_file() and (path.suffix.lower() == SUFFIX or first_bytes(path, len(MARK))[:-1] == MARK[:-1])


def read_stream(path: Path) -> Stream:
    """Every record's checksum is tested now; its values are made when they are asked for."""
    mark = first_bytes(path, len(MARK))
    if mark != MARK:
        is_later = mark[:-1] == MARK[:-1] and mark > MARK
        problem = f"has format {mark[-1]}, from a later release. Upgrade qnn-runner" if is_later else ""
        raise QnnRunnerError(f"{path} {problem or 'is cut at its start, or is no dump. Copy it again'}.")
    with path.open("rb") as opened:
        file = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
    tracks, steps, encoded = list[Track](), dict[int, Versions](), list[tuple[int, Versions]]()
    at, step, length = len(MARK), 0, len(file)
    while at + HEADER.size <= length:
        number, own_step, _, runs, size, label = HEADER.unpack_from(file, at)
        end = at + HEADER.size + label + 8 * runs + size
        if end + _CHECKSUM.size > length or _CHECKSUM.unpack_from(file, end)[0] != zlib.adler32(file[at:end]):
            _require_the_end(path, file, at, end + _CHECKSUM.size)
            step = max(step, own_step)
            break
        if label and number == len(tracks):
            tracks.append(_track(path, file[at + HEADER.size : at + HEADER.size + label], file))
        elif label or number >= len(tracks):
            raise QnnRunnerError(f"{path} has records of two runs, or lacks some. Write one file for each run.")
        track, step = tracks[number], own_step
        if not track.shard and (not encoded or track in encoded[-1][1]):
            encoded.append((step, {}))
        versions = steps.setdefault(step, {}) if track.shard else encoded[-1][1]
        if track in versions:
            raise QnnRunnerError(f"{path} has `{track.name}` twice in step {step}. Count the steps on through a run.")
        versions[track] = len(track.versions)
        track.versions.append(at)
        at = end + _CHECKSUM.size
    if at < length:
        steps.pop(step, None)
    return Stream(steps, encoded, step if at < length else None)


def _require_the_end(path: Path, file: mmap.mmap, start: int, end: int) -> None:
    """A crash leaves a part of the last record, and a loss of power may leave zeros after it."""
    if np.frombuffer(file, np.uint8)[end:].any():
        raise QnnRunnerError(f"{path} is damaged at byte {start}. Copy it again, in binary mode.")


def _track(path: Path, label: bytes, file: mmap.mmap) -> Track:
    if not (found := _LABEL.fullmatch(label)):
        raise QnnRunnerError(f"{path} names a tensor as {label[:60]!r}. Write it with qnn_dump.h.")
    return Track(int(found[1]), found[2].decode(), int(found[3]), found[4].decode(errors="replace"), file)
