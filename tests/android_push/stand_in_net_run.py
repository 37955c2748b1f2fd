#!/usr/bin/python3
"""A stand-in for the SDK's qnn-net-run, with its flags, file layout and float32 default. It executes the real
binary through the worker in /stand-in, where the test also leaves each binary's graphs as JSON."""

import argparse
import json
import struct
import subprocess
import sys
from pathlib import Path

CODES = {1: "f", 2: "B", 4: "H", 6: "i"}  # by ONNX type


def pack(*fields):
    return b"".join(struct.pack("<Q", len(f)) + f if isinstance(f, bytes) else struct.pack("<Q", f) for f in fields)


class Worker:
    def __init__(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(
            ["/stand-in/qnn_worker", "/stand-in"], env={"LD_LIBRARY_PATH": "/stand-in"}, **pipes
        )

    def tell(self, operation, payload):
        self.process.stdin.write(pack(operation, payload))
        self.process.stdin.flush()

    def ask(self, operation, payload):
        self.tell(operation, payload)
        status, size = struct.unpack("<QQ", self.process.stdout.read(16))
        reply = self.process.stdout.read(size)
        if status:
            sys.exit(reply.decode())
        return reply


def from_float32(data, tensor):
    values = struct.unpack(f"<{len(data) // 4}f", data)
    return struct.pack(f"<{len(values)}{CODES[tensor['type']]}", *(values if tensor["type"] == 1 else map(int, values)))


def run_line(worker, graph, line, out, flags):
    files, tensors = dict(entry.split(":=") for entry in line.split()), [*graph["inputs"], *graph["outputs"]]
    request = pack(0, len(graph["inputs"]), len(graph["outputs"]))
    for number, tensor in enumerate(tensors):
        worker.tell(2, pack(number, tensor["size"], b"\0"))
        request += pack(tensor["name"].encode(), number, tensor["type"], len(tensor["shape"]), *tensor["shape"])
        if tensor in graph["inputs"]:
            data = Path(files[tensor["name"]]).read_bytes()
            data = data if flags.use_native_input_files else from_float32(data, tensor)
            worker.tell(3, pack(number, 0, 1, tensor["size"], tensor["size"], data))
    worker.ask(7, request)
    out.mkdir(parents=True)
    for number, tensor in list(enumerate(tensors))[len(graph["inputs"]) :]:
        assert flags.use_native_output_files or tensor["type"] == 1, "the stand-in does not dequantize"
        name = tensor["name"] + ("_native.raw" if flags.use_native_output_files else ".raw")
        (out / name).write_bytes(worker.ask(5, pack(number, 0, 1, tensor["size"], tensor["size"])))


def main():
    parser = argparse.ArgumentParser()
    for flag in ("backend", "retrieve_context", "input_list", "output_dir"):
        parser.add_argument(f"--{flag}", required=True)
    for flag in ("use_native_input_files", "use_native_output_files"):
        parser.add_argument(f"--{flag}", action="store_true")
    flags = parser.parse_args()
    binary, lists = Path(flags.retrieve_context), flags.input_list.split(",")
    graphs = json.loads(Path(f"/stand-in/{binary.name}.json").read_text())
    assert Path(flags.backend).exists() and len(lists) == len(graphs)
    with Path("/data/local/tmp/invocations").open("a") as log:
        log.write(flags.input_list + "\n")
    for graph, name in zip(graphs, lists, strict=True):
        if name != "__":
            worker = Worker()
            worker.ask(
                6,
                pack(
                    0,
                    bytes.fromhex(graph["wrapper"]),
                    graph.get("place", str(binary.with_name("wrapper.onnx"))).encode(),
                    0,
                ),
            )
            out = Path(flags.output_dir, graph["name"] if len(graphs) > 1 else "")
            for index, line in enumerate(Path(name).read_text().splitlines()):
                run_line(worker, graph, line, out / f"Result_{index}", flags)


main()
