"""A GGUF by itself, and with sessions that transformers has filled. test_llama_cpp.py has the real llama.cpp."""

import struct

import numpy as np
import pytest

from context_bins import QnnRunnerError, open_bundle
from context_bins.runtimes.gguf_file import read_gguf
from parity import check_dump
from qnn_runner.states.reading import read_saved
from tests.support.llama_cpp import SIZES, stand_in_session, write_gguf
from tests.support.models import LLAMA3, altered_checkpoint, some_ids, true_logits

IDS = some_ids(40)


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint(**SIZES)


@pytest.fixture(scope="module")
def healthy(model, tmp_path_factory):
    return write_gguf(model, tmp_path_factory.mktemp("gguf") / "model.gguf")


def inspected(cli, model, path, against=None, **how):
    return cli("inspect", write_gguf(model, path / "model.gguf", **how), "--model", against or model, "--json").json


@pytest.mark.parametrize("kind", ["F32", "BF16", "Q8_0", "Q5_1", "Q4_0", "Q4_1"])
def test_rounding_is_no_fault(cli, model, tmp_path, kind):
    assert inspected(cli, model, tmp_path, kind=kind)["verdict"] == "match"


def test_a_tied_head_and_an_unscaled_rope_that_is_spelled_out(cli, checkpoint, tmp_path):
    tied = checkpoint(**SIZES, tie_word_embeddings=True)
    assert inspected(cli, tied, tmp_path, kind="Q4_0", rope_scaling_factor=1.0)["verdict"] == "match"


@pytest.mark.parametrize(
    ("how", "cause", "words"),
    [
        ({"rope_freq_base": None}, "rope-theta", "llama.rope.freq_base=float:500000"),
        ({"rope_scaling_factor": 4.0}, "rope-scaling", "Convert"),
        ({"layer_norm_rms_eps": 1e-3}, "norm-epsilon", "llama.attention.layer_norm_rms_epsilon=float:1e-06"),
        ({"eos_token_id": 9}, "stop-token", "tokenizer.ggml.eos_token_id=int:2"),
        ({"chat_template": None}, "template-missing", "tokenizer.chat_template"),
        ({"reorders": False, "kind": "Q4_0"}, "rope-pairing", "convert_hf_to_gguf.py"),
        ({"damage": lambda name, old: old + ("2.ffn_norm" in name)}, "weights-differ", "hash"),
        ({"damage": lambda name, old: old * (np.nan if "2.ffn_up" in name else 1)}, "weights-differ", "hash"),
    ],
)
def test_inspect_names_each_fault_in_llama_cpps_words(cli, model, tmp_path, how, cause, words):
    [found] = inspected(cli, model, tmp_path, **how)["findings"]
    assert (found["cause"], words in found["fix"]) == (cause, True)


def test_a_scaling_that_was_lost(cli, model, tmp_path):
    scaled = altered_checkpoint(model, tmp_path / "scaled", rope_parameters=LLAMA3 | {"rope_theta": 500000.0})
    [found] = inspected(cli, model, tmp_path, against=scaled)["findings"]
    assert (found["cause"], "rope_freqs" in found["message"]) == ("rope-scaling", True)


def test_another_checkpoint_is_one_unconfirmed_finding(cli, model, checkpoint, tmp_path):
    [found] = inspected(cli, model, tmp_path, against=checkpoint(seed=1, **SIZES))["findings"]
    assert (found["values"]["damage"], found["confirmed"]) == ("another checkpoint", False)


@pytest.mark.parametrize("how", [{}, {"version": 11}, {"has_ids": False}])
def test_sessions_of_each_form(model, healthy, tmp_path, how):
    report = check_dump(open_bundle(healthy, model=model), stand_in_session(model, tmp_path / "saved", IDS, **how))
    assert (report.verdict, [*report.prompt_ids, *report.generated.ids]) == ("match", IDS)
    assert "template-missing" in [note.cause for note in report.notes]


def test_the_logits_of_every_token(model, healthy, tmp_path):
    """As the docs have GenieX write them."""
    np.int32(IDS).tofile(tmp_path / "0.ids")
    (logits := true_logits(model, IDS).copy()).tofile(tmp_path / "0.logits")
    report = check_dump(open_bundle(healthy, model=model), tmp_path)
    assert (report.verdict, report.coverage.tokens) == ("match", len(IDS))
    logits[17] = logits[16]
    logits.tofile(tmp_path / "0.logits")
    assert check_dump(open_bundle(healthy, model=model), tmp_path).verdict == "diverged"


def test_a_report_may_lie_beside_the_file(cli, model, tmp_path):
    write_gguf(model, tmp_path / "model.gguf"), stand_in_session(model, tmp_path / "saved", IDS)
    assert cli("parity", "model.gguf", "--model", model, "--dump", "saved").status == 0
    assert (tmp_path / "parity-report/report.html").exists()


@pytest.mark.parametrize(
    "command", [["run", "--ids", "1"], ["parity"], ["compile", "-o", "x"], ["fix", "-o", "x"], ["header"]]
)
def test_only_llama_cpp_runs_it(cli, model, healthy, command):
    assert cli(*command, healthy, "--model", model).refused(healthy, "--llama-cpp")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda data: data[:-1], "cut or damaged"),
        (lambda data: data[:100], "cut or damaged"),
        (lambda data: b"<html>", "not a GGUF"),
        (lambda data: data[:4] + struct.pack("<I", 4) + data[8:], "version 4"),
        (lambda data: data[:8] + struct.pack("<Q", 1 << 60) + data[16:], "tensors"),
    ],
)
def test_other_files_are_refused_by_name(cli, healthy, tmp_path, change, words):
    (path := tmp_path / "bad.gguf").write_bytes(change(healthy.read_bytes()))
    assert cli("inspect", path).refused(path, words)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda data: data[:-1], "cut or damaged"),
        (lambda data: data + b"more", "4 bytes follow"),
        (lambda data: b"", "neither a session"),
        (lambda data: data[:4] + struct.pack("<I", 12) + data[8:], "version 12"),
        (lambda data: data[:8] + struct.pack("<I", 1 << 31) + data[12:], "cut or damaged"),
        (lambda data: data.replace(b"llama", b"qwen2"), "'qwen2'"),
    ],
)
def test_other_sessions_are_refused_by_name(cli, model, healthy, tmp_path, change, words):
    (path := tmp_path / "bad").write_bytes(change(stand_in_session(model, tmp_path / "saved", IDS).read_bytes()))
    assert cli("parity", healthy, "--model", model, "--dump", path).refused(path, words)


def refusals(original, places, path, read):
    """Of 150 copies with a few bytes changed. Any other error than ours fails the test."""
    data, random, count = np.fromfile(original, np.uint8), np.random.default_rng(0), 0
    for _ in range(150):
        damaged = data.copy()
        damaged[random.choice(places, 2)] = random.choice([0, 1, 2, 9, 127, 128, 255], 2)
        path.unlink(missing_ok=True)
        damaged.tofile(path)
        try:
            read(path)
        except QnnRunnerError:
            count += 1
    return count


def test_damage_to_a_header_is_never_a_bug(model, healthy, tmp_path):
    def read(path):
        return open_bundle(path), [tensor.read() for tensor in read_gguf(path).tensors.values()]

    tensors = healthy.read_bytes().index(b"output.weight")
    assert 15 < refusals(healthy, np.r_[:500, tensors : tensors + 2000], tmp_path / "bad.gguf", read) < 150
    session, bundle = stand_in_session(model, tmp_path / "saved", IDS[:3], version=11), open_bundle(healthy)
    assert (
        15 < refusals(session, np.arange(110), tmp_path / "bad", lambda path: read_saved(path, bundle, [], None)) < 150
    )


def test_recurrent_layers_are_known_by_their_tensors_and_not_by_keys(cli, model, tmp_path):
    path = write_gguf(model, tmp_path / "model.gguf", ssm_state_size=256)
    assert open_bundle(path).shards == 1
    (other := tmp_path / "other.gguf").write_bytes(path.read_bytes().replace(b"blk.1.attn_q.", b"blk.1.ssm_in."))
    assert cli("inspect", other).refused(other, "recurrent layers")
