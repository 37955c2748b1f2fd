#!/usr/bin/python3
"""A stand-in for the worker that runs nothing, since the emulator crashes on shared weights. It notes, for each call,
the graph that its wrapper names and whether that shares its context."""

import re
import struct
import sys
from pathlib import Path

requests, replies, graphs = sys.stdin.buffer, sys.stdout.buffer, {}
while header := requests.read(16):
    operation, size = struct.unpack("<QQ", header)
    payload = requests.read(size)
    numbers = [*(number for [number] in struct.iter_unpack("<Q", payload[: min(size // 8, 5) * 8])), *[0] * 5]
    if operation == 6:
        graphs[numbers[0]] = re.search(rb"(prompt|token)_ar\w+", payload)[0].decode(), payload[-8]
    if operation == 7:
        with Path("/data/local/tmp/calls").open("a") as log:
            print(*graphs[numbers[0]], file=log)
    reply = {1: struct.pack("<Q", 2), 6: b"", 7: bytes(8)}.get(operation)
    reply = bytes(numbers[2] * numbers[3]) if operation == 5 else reply
    if reply is not None:
        replies.write(struct.pack("<QQ", 0, len(reply)) + reply)
        replies.flush()
