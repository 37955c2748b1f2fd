"""Writes the dump that `qnn-runner parity --dump` reads, into one file. It needs numpy alone.

    with open("run.qnndump", "wb") as file:
        dump = DumpFile(file)
        dump.append(step, shard, "in", name, array)     # before each call, for each input
        dump.append(step, shard, "out", name, array)    # after it, for each output

A step is one pass through the shards and counts from 0. Shards count from 1, and an image encoder is shard 0.
"""

import struct
import zlib
from typing import Any, BinaryIO

import numpy as np

MARK = b"QNNDUMP\x01"  # the last byte is the format's version
HEADER = struct.Struct("<IIiIII")  # track, step, shift, runs, bytes in them, bytes of the label


class DumpFile:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._tracks = file, dict[str, tuple[int, bytes]]()
        file.write(MARK)

    def append(self, step: int, shard: int, side: str, name: str, array: Any) -> None:
        """Only what differs from the tensor's last version is stored, once that has been moved to fit."""
        new = np.ascontiguousarray(array).tobytes()
        label = f"{shard} {side} {len(new)} {name}"
        track, old = self._tracks.get(label) or (len(self._tracks), bytes(len(new)))
        named = b"" if label in self._tracks else label.encode()
        self._tracks[label] = track, new

        before, now = np.frombuffer(old, np.uint8), np.frombuffer(new, np.uint8)
        shift, changed = 0, np.flatnonzero(before != now)
        for at in changed[:: len(changed) // 4 + 1].tolist() if len(changed) > len(new) // 64 + 16 else ():
            moved = old.find(new[at : at + 16], max(at - 65536, 0), at + 65536) - at
            if len(left := np.flatnonzero(np.roll(before, -moved) != now)) < len(changed):
                shift, changed = moved, left
        gaps = np.flatnonzero(np.diff(changed) > 8)
        starts, stops = np.append(changed[:1], changed[gaps + 1]), np.append(changed[gaps], changed[-1:]) + 1
        runs = np.stack((starts, stops - starts), axis=1).astype("<u4")
        data = b"".join(new[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True))

        record = HEADER.pack(track, step, shift, len(runs), len(data), len(named)) + named + runs.tobytes() + data
        self._file.write(record + struct.pack("<I", zlib.adler32(record)))
        self._file.flush()
