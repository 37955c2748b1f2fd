import os
import random
import shutil
import subprocess

import pytest

from context_bins import open_bundle
from context_bins.compiling import qnn
from qnn_runner.backends.wire import Op, pack
from tests.support.phone import compile_worker

REGION = (0, 2, 4, 3, 8)
SESSION = [
    (Op.HELLO, [1]),
    (Op.ALLOCATE, [0, 32, b"\7\0"]),
    (Op.WRITE, [*REGION, bytes(range(12))]),
    (Op.COPY, [*REGION, 0, 4, 4, 3, 8]),
    (Op.READ, [0, 0, 1, 8, 32]),
    (Op.UNLOAD, []),
]


@pytest.fixture(scope="module")
def sanitized(rig, tmp_path_factory):
    return compile_worker(
        tmp_path_factory.mktemp("asan") / "worker", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"
    )


def encoded(requests):
    return b"".join(pack(operation, pack(*fields)) for operation, fields in requests)


def serve(program, data, libraries="/nowhere", options=""):
    env = os.environ | {
        "ASAN_OPTIONS": f"exitcode=99:{options}",
        "UBSAN_OPTIONS": "exitcode=99",
        "LD_LIBRARY_PATH": str(libraries),
    }
    result = subprocess.run([program, libraries], input=data, capture_output=True, timeout=60, env=env)
    assert result.returncode in (0, 2), result.stderr.decode(errors="replace")
    assert b"Sanitizer" not in result.stderr and b"runtime error" not in result.stderr
    return result


def mutated(requests, chance):
    requests = [(operation, list(fields)) for operation, fields in requests]
    fields = chance.choice([fields for _, fields in requests if fields])
    edges = [0, 1, 7, 9, 31, 33, 4096, 2**31, 2**32 + 1, 2**63, 2**64 - 1, b"", b"abc"]
    fields[chance.randrange(len(fields))] = chance.choice(edges)
    return requests


def test_it_compiles_for_aarch64(rig, tmp_path):
    if not shutil.which("aarch64-linux-gnu-gcc"):
        pytest.skip("aarch64-linux-gnu-gcc is not installed")
    assert compile_worker(tmp_path / "worker", compiler="aarch64-linux-gnu-gcc").read_bytes()[18] == 183  # EM_AARCH64


def test_cut_and_random_requests(sanitized):
    whole, chance = encoded(SESSION), random.Random(0)
    assert serve(sanitized, whole).stdout.endswith(bytes([7, 0, 0, 1, 0, 1, 2, 0]))
    ends = {len(encoded(SESSION[:count])) for count in range(len(SESSION))}
    for length in range(0, len(whole), 3):
        assert serve(sanitized, whole[:length]).returncode == (0 if length in ends else 2)
    for _ in range(150):
        serve(sanitized, encoded(mutated(SESSION, chance)))
        serve(sanitized, encoded(SESSION[:2]) + pack(chance.randrange(10), chance.randbytes(chance.randrange(90))))


def test_damaged_calls_to_a_real_graph(sanitized, worker, compiled):
    graph, chance = open_bundle(compiled).graphs[0], random.Random(0)
    specs = [*graph.inputs, *graph.outputs]
    load = (Op.LOAD, [0, qnn.wrapper(graph, graph.binary).SerializeToString(), bytes(compiled / "wrapper.onnx"), 0])
    buffers = [(Op.ALLOCATE, [number, spec.nbytes, b"\0"]) for number, spec in enumerate(specs)]
    tensors = [
        f
        for n, s in enumerate(specs)
        for f in (s.name.encode(), n, 6 if s.dtype == "int32" else 1, len(s.shape), *s.shape)
    ]
    call = (Op.RUN, [0, len(graph.inputs), len(graph.outputs), *tensors])
    foreign = "detect_leaks=0:alloc_dealloc_mismatch=0"  # Qualcomm's libraries are not ours to keep clean
    assert serve(sanitized, encoded([load, *buffers, call]), worker, foreign).stdout[:32] == pack(0, 0, 0, 8)
    for _ in range(12):
        serve(sanitized, encoded([load, *buffers, *mutated([call], chance)]), worker, foreign)
