"""The protocol between a remote backend and its worker.

A request is an operation, a length and a payload. Every number is a little-endian u64, and a string is its
length and its bytes. Only HELLO, READ, LOAD and RUN are answered, with a status, a length and a payload.
A region is (buffer, offset, rows, bytes per row, stride), so that a worker needs no notion of shape.
A graph is loaded as `shared` if its file holds several. They then share one context, and so the weights.
"""

import struct
from enum import IntEnum

VERSION = 2
OLDEST_VERSION = 1  # which loads a file again for each of its graphs
HEADER = struct.Struct("<QQ")
OK, FAILED = 0, 1


class Op(IntEnum):
    HELLO = 1  # version -> version
    ALLOCATE = 2  # buffer, size, string: one element to fill it with
    WRITE = 3  # region, string: the data
    COPY = 4  # region, region
    READ = 5  # region -> the data
    LOAD = 6  # graph, string: its wrapper model, string: a path beside the binary, where no file need be, shared
    RUN = 7  # graph, inputs, outputs, then for each: name, buffer, ONNX type, rank, sizes -> microseconds
    UNLOAD = 8


def pack(*fields: int | bytes) -> bytes:
    return b"".join(
        len(field).to_bytes(8, "little") + field if isinstance(field, bytes) else field.to_bytes(8, "little")
        for field in fields
    )


class Fields:
    def __init__(self, payload: bytes) -> None:
        self._payload, self._at = memoryview(payload), 0

    def number(self) -> int:
        self._at += 8
        return int.from_bytes(self._payload[self._at - 8 : self._at], "little")

    def string(self) -> bytes:
        size = self.number()
        self._at += size
        return bytes(self._payload[self._at - size : self._at])
