import io
import itertools
import json
import shutil
import subprocess

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from context_bins.contract.tensors import TensorSpec
from context_bins.findings import QnnRunnerError
from parity import check_dump, diff_dumps
from qnn_runner import open_bundle
from qnn_runner.dump_files import read_native
from tests.support.graph_faults import change_weight, edited_copy, noise
from tests.support.host import App
from tests.support.models import some_ids

LAYOUTS = ["current", "legacy", "current-quantized", "legacy-quantized", "current-half"]
CONVENTIONS = st.fixed_dictionaries(
    {
        **{name: st.booleans() for name in ("pad_left", "cache_right", "junk", "truncate", "pads_count")},
        "blocked": st.sampled_from([-100.0, -1000.0]),
        "offset": st.sampled_from([0, 0, 1, 17]),
        "pad_id": st.sampled_from([0, 1, 2, 77]),
        "sample_seed": st.sampled_from([None, 3]),
    }
)


@pytest.mark.slow
@settings(max_examples=60)
@given(name=st.sampled_from(LAYOUTS), length=st.integers(1, 24), habits=CONVENTIONS)
def test_every_valid_convention_matches(dumped, name, length, habits):
    report = check_dump(*dumped(name, length, **habits))
    notes = [note for note in report.notes if note.origin != "prompt" and "temperature" not in note.values]
    assert (report.findings, notes) == ([], [])
    assert (report.verdict, report.prompt_ids) == ("match", some_ids(length))


def spoil(tensor, step, shard=2):
    def hook(call):
        if call.step >= step and call.shard == shard:
            name = call.part.entry if tensor == "hidden" else next(n for n in call.native if n.startswith(tensor))
            call.native[name] = (
                np.random.default_rng(0).permutation(call.native[name].ravel()).reshape(call.native[name].shape)
            )
            call.app.spoiled = name

    return hook


@pytest.mark.parametrize("name", ["current", "legacy-quantized"])
@pytest.mark.parametrize("tensor", ["hidden", "attention_mask", "position_ids_sin", "past_value"])
@pytest.mark.parametrize("step", [2, 11])
def test_a_wrong_input_is_placed(layout, checkpoint, tmp_path, name, tensor, step):
    app = App(layout(name), checkpoint(), on_native=spoil(tensor, step))
    app.generate(some_ids(5), 13)
    [found] = check_dump(open_bundle(layout(name), model=checkpoint()), app.write(tmp_path)).findings
    assert (found.origin, found.step, found.shard, found.tensor) == ("host", step, 2, app.spoiled)


@pytest.mark.parametrize("style", ["native", "float", "npy"])
def test_file_styles(dumped, style):
    report = check_dump(*dumped("legacy-quantized", write={"style": style, "digits": 1}))
    assert (report.verdict, report.prompt_ids) == ("match", some_ids(11))


PARTIAL = {
    "some steps": (lambda call, side, name: call.step in (0, 1, 4, 5), "step(s) 2-3 are not in the dump"),
    "late steps": (lambda call, side, name: call.step > 2, "step(s) 0-2 are not in the dump"),
    "outputs only": (lambda call, side, name: side == "out", "lacks inputs"),
    "no cache inputs": (lambda call, side, name: side == "out" or "past" not in name, "lacks inputs (cache)"),
    "one shard": (lambda call, side, name: call.shard == 2, "shard(s) 1 are missing"),
}


@pytest.mark.parametrize("name", ["current", "legacy-quantized"])
@pytest.mark.parametrize("part", PARTIAL)
def test_a_partial_dump_says_what_it_left_and_still_finds_a_fault(dumped, layout, tmp_path, name, part):
    keep, words = PARTIAL[part]
    report = check_dump(*dumped(name, count=6, write={"keep": keep}, truncate=True, cache_right=True))
    assert report.verdict == "match"
    assert any(words in note.message for note in report.notes)

    def spoil_last_matrix(model):
        matrix = [t for t in model.graph.initializer if list(t.dims) == [96, 64]][-1]
        return change_weight(matrix.name, noise(0.5))(model)

    faulty = edited_copy(layout(name), tmp_path / "b", spoil_last_matrix, "*r_2_*.onnx")
    [found] = check_dump(*dumped(count=6, write={"keep": keep}, bundle=faulty)).findings
    assert (found.origin, found.shard, found.layer) == ("graph", 2, 3)


@pytest.mark.parametrize("name", ["current-quantized", "legacy"])
def test_further_turns_and_fresh_conversations(layout, checkpoint, tmp_path, name):
    app = App(layout(name), checkpoint())
    app.generate(some_ids(5), 3)
    app.generate(some_ids(6, seed=1), 3, resume=name != "legacy")
    app.generate(some_ids(3, seed=2), 3)
    assert check_dump(open_bundle(layout(name), model=checkpoint()), app.write(tmp_path)).findings == []


def test_our_own_record_is_a_dump_that_states_the_contract(cli, layout, checkpoint, tmp_path):
    bundle = [layout("current-quantized"), "--model", checkpoint()]
    assert cli("run", *bundle, "--ids", some_ids(11), "-n", 4, "--record", "all").status == 0
    assert "Not checked" not in cli("parity", *bundle, "--dump", "all").out
    page = (tmp_path / "all/HOST_CONTRACT.md").read_text()
    assert all(words in page for words in ("Padding", "theta 500000", "Mask", "Cache update", "scale/zero point"))
    assert "/128" in page
    cli(
        "run",
        *bundle,
        "--ids",
        some_ids(11),
        "-n",
        4,
        "--record",
        "few",
        "--record-steps",
        "0-1,3",
        "--no-cache-inputs",
    )
    assert sorted(path.name for path in (tmp_path / "few").glob("step*")) == ["step_0000", "step_0001", "step_0003"]
    assert not list((tmp_path / "few").glob("*/*/in/past*"))
    assert cli("parity", *bundle, "--dump", "few").status == 0


def test_wrong_sizes_and_strays(cli, dumped, checkpoint):
    bundle, dump = dumped()
    (dump / "step_0001/shard_1/in/notes.txt").write_text("mine")
    (dump / ".DS_Store").touch()
    note = cli("parity", bundle.folder, "--dump", dump, "--json").json["notes"][0]
    assert "notes.txt" in note["message"]
    (dump / "step_0002/shard_2/in/attention_mask.raw").write_bytes(bytes(100))
    assert cli("parity", bundle.folder, "--dump", dump).refused("step_0002/shard_2/in/attention_mask.raw", "100", "128")
    assert cli("parity", bundle.folder, "--dump", checkpoint()).refused("no tensors")


@pytest.mark.parametrize("style", ["raw", "npy"])
@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_crash_costs_the_last_step_only(dumped, style, kept):
    bundle, dump = dumped(write={"style": style})
    shutil.rmtree(dump / "step_0004/shard_2/out")
    last = dump / f"step_0004/shard_2/in/past_value_3_in.{style}"
    last.write_bytes(last.read_bytes()[: int(kept * last.stat().st_size)])
    report = check_dump(bundle, dump)
    assert (report.verdict, report.coverage.steps) == ("match", 4)
    assert "the last step, 4, was not written to its end" in report.notes[0].message


def test_sizes_in_elements_are_called_that(cli, dumped):
    bundle, dump = dumped()
    for path in dump.rglob("*.raw"):
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 4])
    assert cli("parity", bundle.folder, "--dump", dump).refused("step_0000", "not in elements", "[1, 1, 8, 32]")


def test_the_fix_asks_only_for_what_is_missing(dumped, exported, tmp_path):
    faulty = edited_copy(exported(), tmp_path / "b", change_weight("model.layers.1.mlp.up_proj.weight", noise(0.1)))
    _, dump = dumped(bundle=faulty, write={"keep": lambda call, side, name: "mask" not in name})
    [found] = check_dump(open_bundle(exported()), dump).findings
    assert found.fix == "To go further, supply a dump with all inputs."


def as_archive(data):
    file = io.BytesIO()
    np.savez(file, np.load(io.BytesIO(data)))
    return file.getvalue()


GARBLINGS = {
    "no closing brace": lambda data: data.replace(b"}", b" ", 1),
    "a key that is no text": lambda data: data.replace(b"'descr'", b"['des']", 1),
    "a type that is none": lambda data: data.replace(b"<i4", b",i4", 1),
    "too large a shape": lambda data: data.replace(b"(1, 8), }" + b" " * 20, b"(1, 8" + b"0" * 20 + b"), }", 1),
    "an archive": as_archive,
    "a cut archive": lambda data: as_archive(data)[:100],
}


@pytest.mark.parametrize("garbling", GARBLINGS)
def test_a_garbled_npy_is_named(cli, dumped, garbling):
    bundle, dump = dumped(write={"style": "npy"})
    path = dump / "step_0000/shard_1/in/input_ids.npy"
    path.write_bytes(GARBLINGS[garbling](path.read_bytes()))
    assert cli("parity", bundle.folder, "--dump", dump).refused(str(path), "numpy.save")


@pytest.mark.filterwarnings("ignore")
def test_no_byte_of_an_npy_header_gives_a_raw_error(tmp_path):
    path, spec, refusals = tmp_path / "ids.npy", TensorSpec("ids", (1, 8), "int32"), []
    np.save(path, np.arange(8, dtype=np.int32)[None])
    sound = path.read_bytes()
    for at, byte in itertools.product(range(sound.index(b"}") + 2), b" \0\n\\'(),-09:[{OSV\xff"):
        path.write_bytes(sound[:at] + bytes([byte]) + sound[at + 1 :])
        try:
            read_native(str(path), spec)
        except QnnRunnerError as error:
            refusals.append(str(error))
    assert len(refusals) > 1000
    assert all(str(path) in each for each in refusals)


def test_no_pickle_is_loaded(cli, dumped):
    bundle, dump = dumped(write={"style": "npy"})
    np.save(dump / "step_0000/shard_1/in/input_ids.npy", np.array([{}] * 8))
    assert cli("parity", bundle.folder, "--dump", dump).refused("input_ids.npy")


C_APP = """
#include <stdlib.h>
#include "qnn_dump.h"
int main(int argc, char **argv) {
    static char data[1 << 20];
    qnn_dump dump = {argv[1], 0, 2, 0};
    for (int i = 2; i < argc; i += 5) {
        FILE *file = fopen(argv[i + 4], "rb");
        size_t size = fread(data, 1, sizeof data, file);
        fclose(file);
        qnn_dump_side side = strcmp(argv[i + 2], "in") ? QNN_DUMP_OUT : QNN_DUMP_IN;
        if (qnn_dump_tensor(&dump, atoi(argv[i]), atoi(argv[i + 1]), side, argv[i + 3], data, size)) return 1;
    }
    return qnn_dump_tensor(&dump, 0, 1, QNN_DUMP_OUT, "/model/Add_output_0", data, 1);
}
"""


@pytest.mark.parametrize("compiler", [["cc", "-std=c99"], ["c++", "-x", "c++"]])
def test_the_c_header_writes_a_dump(cli, dumped, tmp_path, compiler):
    if not shutil.which(compiler[0]):
        pytest.skip(f"{compiler[0]} is not installed")
    bundle, dump = dumped()
    (tmp_path / "qnn_dump.h").write_text(cli("header").out)
    (tmp_path / "app.c").write_text(C_APP)
    subprocess.run([*compiler, "-Wall", "-Wextra", "-Werror", "-pedantic", "app.c", "-o", "app"], check=True)
    tensors = [(f.parts[-4][5:], f.parts[-3][6:], f.parts[-2], f.stem, f) for f in dump.rglob("*.raw")]
    subprocess.run(["./app", "deep/dump", *itertools.chain(*tensors)], check=True)
    (tmp_path / "deep/dump/step_0000/shard_1/out/_model_Add_output_0.raw").unlink()
    report = check_dump(bundle, tmp_path / "deep/dump")
    assert (report.verdict, len(report.generated.ids)) == ("match", 1)
    assert "lacks inputs (cache) in step(s) 0-2" in report.notes[0].message


@pytest.mark.parametrize("name", ["current", "legacy-quantized"])
def test_diff_sees_through_conventions(dumped, layout, name):
    _, first = dumped(name)
    _, second = dumped(
        name, pad_left=True, cache_right=True, junk=True, offset=5 * (name == "current"), blocked=-1000.0
    )
    difference = diff_dumps(open_bundle(layout(name)), first, second)
    assert (difference.findings, difference.tokens) == ([], 14)


@pytest.mark.parametrize("tensor", ["position_ids_sin", "past_value", "attention_mask", "hidden"])
def test_diff_places_a_wrong_input(cli, dumped, layout, tensor):
    (_, first), (_, second) = dumped("legacy"), dumped("legacy", on_native=spoil(tensor, 2))
    result = cli("diff", layout("legacy"), first, second, "--json")
    [found] = json.loads(result.out)["findings"]
    assert (result.status, found["origin"], found["step"], found["shard"]) == (1, "host", 2, 2)
    assert found["tensor"].startswith("input_ids" if tensor == "hidden" else tensor)


def test_diff_places_a_wrong_output_and_excuses_sampling(dumped, exported, tmp_path):
    faulty = edited_copy(exported(), tmp_path / "b", change_weight("model.layers.2.mlp.up_proj.weight", noise(0.02)))
    bundle, first = dumped()
    [found] = diff_dumps(bundle, first, dumped(bundle=faulty)[1]).findings
    assert (found.step, found.shard, found.layers, found.tensor) == (0, 2, (2, 3), "past_key_3_out")
    sampled = diff_dumps(bundle, first, dumped(sample_seed=1)[1])
    assert (sampled.verdict, sampled.tokens, len(sampled.notes)) == ("match", 11, 1)


def poison_a_masked_slot(call):
    for rows in call.past.values():
        rows[:, -1] = np.nan


def poison_a_table(call):
    call.cos[0, 3] = np.nan if call.step == 2 else call.cos[0, 3]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("habits", "tensor"),
    [
        ({"on_real": poison_a_masked_slot}, "past_key_0_in"),
        ({"blocked": -np.inf}, "attention_mask"),
        ({"on_real": poison_a_table}, "position_ids_cos"),
    ],
)
def test_nan_from_the_host_is_the_hosts(cli, dumped, habits, tensor):
    bundle, dump = dumped(**habits)
    report = json.loads(cli("parity", bundle.folder, "--dump", dump, "--json").out, parse_constant=pytest.fail)
    assert (report["findings"][0]["tensor"], {found["origin"] for found in report["findings"]}) == (tensor, {"host"})


@pytest.mark.parametrize("name", ["current", "legacy"])
def test_an_offset_is_seen_in_the_keys_where_there_are_no_tables(dumped, name):
    assert (
        check_dump(*dumped(name, offset=7, write={"keep": lambda call, side, name: "position" not in name})).findings
        == []
    )


@pytest.mark.parametrize("pad_left", [False, True])
def test_a_sliding_window_without_ids(exported, checkpoint, tmp_path, pad_left):
    def slide(call):
        call.mask[np.cumsum(call.mask[:, ::-1] == 0, axis=1)[:, ::-1] > 6] = -100

    app = App(exported("mistral"), checkpoint("mistral"), on_real=slide, pad_left=pad_left)
    app.generate(some_ids(11), 4)
    assert (
        check_dump(open_bundle(exported("mistral")), app.write(tmp_path, lambda call, *_: call.shard == 2)).findings
        == []
    )


def test_logits_alone(cli, dumped):
    bundle, dump = dumped(write={"keep": lambda call, side, name: name == "logits"})
    assert cli("parity", bundle.folder, "--dump", dump, "--json").json["verdict"] == "inconclusive"
    assert diff_dumps(bundle, dumped()[1], dump).findings == []
    bundle, dump = dumped(write={"keep": lambda call, side, name: name in ("logits", "input_ids")})
    for path in dump.rglob("logits.raw"):
        np.fromfile(path, np.float32)[::-1].tofile(path)
    assert [found.origin for found in check_dump(bundle, dump).findings] == ["unknown"]
