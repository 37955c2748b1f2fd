"""The dump in one file: both writers against the reader, the folder form, and files that a crash has cut."""

import ctypes
import subprocess
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from context_bins import QnnRunnerError
from parity import check_dump, diff_dumps
from qnn_runner import open_bundle
from qnn_runner.dump_reader import read_dump
from qnn_runner.dump_stream import read_stream
from qnn_runner.host_code.header import dump_header
from qnn_runner.host_code.qnn_dump import HEADER, MARK, DumpFile
from tests.support.c_host import COMPILERS, STRICT
from tests.support.host import App
from tests.support.models import some_ids

_GLUE = """
#include "qnn_dump.h"
static qnn_dump_file dump;
#ifdef __cplusplus
extern "C" {
#endif
int start(const char *path) { return qnn_dump_open(&dump, path); }
int append(int step, int shard, int is_out, const char *name, const char *data, size_t bytes) {
    return qnn_dump_append(&dump, step, shard, is_out ? QNN_DUMP_OUT : QNN_DUMP_IN, name, data, bytes);
}
int finish(void) { return qnn_dump_close(&dump); }
#ifdef __cplusplus
}
#endif
"""


def in_python(path, tensors):
    with path.open("wb") as file:
        dump = DumpFile(file)
        for each in tensors:
            dump.append(*each)
    return path


@pytest.fixture(scope="module", params=["Python", *COMPILERS])
def write(request, tmp_path_factory):
    """It takes a path, and tuples of a step, a shard, a side, a name and an array."""
    if request.param == "Python":
        return in_python
    folder = tmp_path_factory.mktemp("writer")
    (folder / "qnn_dump.h").write_text(dump_header())
    (folder / "glue.c").write_text(_GLUE)
    subprocess.run(
        [*COMPILERS[request.param], *STRICT, "-shared", "-fPIC", "glue.c", "-o", "glue.so"], check=True, cwd=folder
    )
    library = ctypes.CDLL(folder / "glue.so")

    def in_c(path, tensors):
        assert library.start(bytes(path)) == 0
        for step, shard, side, name, array in tensors:
            assert (
                library.append(
                    step, shard, side == "out", name.encode(), array.tobytes(), ctypes.c_size_t(array.nbytes)
                )
                == 0
            )
        assert library.finish() == 0
        return path

    return in_c


def tensors_of(trace):
    for call in trace:
        for side, tensors in (("in", call.inputs), ("out", call.outputs)):
            yield from ((call.step, call.graph.shard, side, name, tensors[name]) for name in tensors)


def as_bytes(trace):
    return {(*key,): array.tobytes() for *key, array in tensors_of(trace)}


@pytest.fixture
def recorded(exported, checkpoint, tmp_path):
    """The bundle, and the folder of an app that rolls its cache."""
    app = App(exported(), checkpoint(), cache_right=True)
    app.generate(some_ids(13), 5)
    return open_bundle(exported()), app.write(tmp_path / "folder")


_CHANGES = {
    "roll": lambda random, values: np.roll(values, random.integers(-40, 40)),
    "roll each row": lambda random, values: np.roll(values, 1, axis=1),
    "a column": lambda random, values: np.where(np.arange(values.shape[1]) == random.integers(9), 7, values),
    "shuffle": lambda random, values: random.permutation(values),
    "a bit": lambda random, values: values ^ (random.random(values.shape) < 0.01),
    "nothing": lambda random, values: values,
    "all": lambda random, values: random.integers(256, size=values.shape),
    "zeros": lambda random, values: 0 * values,
    "another size": lambda random, values: values[:, 1:],
}


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.sampled_from(list(_CHANGES)), max_size=8), st.integers(0, 40), st.integers(1, 70), st.integers(0, 99)
)
def test_it_is_lossless_wherever_rows_move_and_in_any_order_of_reading(
    write, tmp_path_factory, changes, rows, columns, seed
):
    random = np.random.default_rng(seed)
    versions = [random.integers(256, size=(rows, columns)).astype(np.uint8)]
    for change in changes:
        versions.append(_CHANGES[change](random, versions[-1]).astype(np.uint8))
    path = tmp_path_factory.mktemp("dump") / "run.qnndump"
    steps = read_stream(write(path, [(step, 1, "in", "a/b é", each) for step, each in enumerate(versions)])).steps
    for step in random.integers(len(versions), size=12).tolist():
        [(track, version)] = steps[step].items()
        assert (track.name, track.read(version)) == ("a/b é", versions[step].tobytes())


def test_it_reads_back_the_same_as_the_folder(write, recorded, tmp_path):
    bundle, folder = recorded
    trace = read_dump(folder, bundle).trace
    file = write(tmp_path / "run.qnndump", tensors_of(trace))
    again = read_dump(file, bundle).trace
    assert ([call.graph for call in again], as_bytes(again)) == ([call.graph for call in trace], as_bytes(trace))
    assert check_dump(bundle, file).verdict == diff_dumps(bundle, folder, file).verdict == "match"


@pytest.mark.parametrize("rolls", [False, True])
def test_a_row_is_not_stored_again(write, rolls, tmp_path):
    random, keys, tensors = np.random.default_rng(0), np.zeros((64, 500), np.float32), []
    for step in range(100):
        keys = np.roll(keys, -1, axis=1) if rolls else keys.copy()
        keys[:, -1 if rolls else step] = random.normal(size=64)
        tensors.append((step, 1, "in", "keys", keys))
    assert write(tmp_path / "run.qnndump", tensors).stat().st_size < 100 * keys.nbytes / 80


def boundaries(content):
    """Of each record: where its header, label, runs, data and checksum start, and its step."""
    at = len(MARK)
    while at < len(content):
        _, step, _, runs, size, label = HEADER.unpack_from(content, at)
        *starts, end = np.cumsum([at, HEADER.size, label, 8 * runs, size, 4]).tolist()
        yield starts, step
        at = end


def test_a_cut_at_any_kind_of_boundary_costs_no_earlier_step(recorded, tmp_path):
    bundle, folder = recorded
    whole = as_bytes(trace := read_dump(folder, bundle).trace)
    content = in_python(tmp_path / "run.qnndump", tensors_of(trace)).read_bytes()
    records = list(boundaries(content))
    firsts = [index for index, (a, b) in enumerate(pairwise(records), 1) if a[1] != b[1]]
    for index in (firsts[1] - 1, firsts[1], firsts[1] + 3, firsts[-1], len(records) - 1):  # some with a label, some not
        starts, step = records[index]
        for cut, tail in ((start + more, tail) for start in starts for more in (0, 1) for tail in (b"", bytes(4096))):
            (tmp_path / "cut.qnndump").write_bytes(content[:cut] + tail)
            dump = read_dump(tmp_path / "cut.qnndump", bundle)
            read = as_bytes(dump.trace)
            assert read.items() <= whole.items()
            assert {key for key in whole if key[0] < step - (index in firsts)} <= read.keys()
            assert bool(dump.notes) == (cut > starts[0] or bool(tail))


def test_bad_files_are_refused(recorded, cli, tmp_path):
    bundle, folder = recorded
    tensors = list(tensors_of(read_dump(folder, bundle).trace))
    content = in_python(tmp_path / "run.qnndump", tensors).read_bytes()
    middle = list(boundaries(content))[40][0][-1]
    spoiled = {
        "cut at its start": content[:5],
        "no whole step": content[:200],
        "damaged": content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :],
        "Upgrade": content[:7] + b"\x02" + content[8:],
        "two runs": content + content[8:],
        "twice": in_python(tmp_path / "twice", [*tensors, tensors[-1]]).read_bytes(),
        "Number them": in_python(tmp_path / "shard", [(0, 9, *tensors[0][2:])]).read_bytes(),
    }
    for words, data in spoiled.items():
        (tmp_path / "bad.qnndump").write_bytes(data)
        with pytest.raises(QnnRunnerError, match=words):
            read_dump(tmp_path / "bad.qnndump", bundle)
    stray = in_python(tmp_path / "stray.qnndump", [*tensors, (tensors[-1][0], 1, "in", "what", np.zeros(3))])
    assert check_dump(bundle, stray).verdict == "inconclusive"
    assert cli("run", bundle.folder, "--ids", "1,2", "--record", stray).refused("is there already")


def test_run_records_the_same_in_both_forms(exported, cli, tmp_path):
    for place in ("folder", "run.qnndump"):
        assert cli("run", exported(), "--ids", "5,6,7", "-n", 4, "--record", place).status == 0
    folder, file = (read_dump(tmp_path / place, open_bundle(exported())).trace for place in ("folder", "run.qnndump"))
    assert as_bytes(file) == as_bytes(folder)
    assert cli("parity", exported(), "--dump", "run.qnndump").status == 0


def test_the_printed_python_writer_stands_alone(cli):
    printed = cli("header", "--python").out
    assert "class DumpFile" in printed
    assert "qnn_runner" not in printed
