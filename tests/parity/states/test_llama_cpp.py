"""Sessions and logits that the real llama.cpp has written. `make test-llama` installs it."""

import numpy as np
import pytest

from context_bins import open_bundle
from parity import check_dump, check_llama_cpp
from tests.support.llama_cpp import BUILD, SIZES, save_results, save_session, write_gguf

pytestmark = pytest.mark.llama

QUESTION = "Why Is The Sky So Blue, And The Grass So Green? Tell Me."
ASKED = f"<|im_start|>u {QUESTION}<|im_end|><|im_start|>a "
CACHES = {
    "f16": [],
    "transposed": ["-fa", "off"],
    "q8_0": ["-ctk", "q8_0", "-ctv", "q8_0"],
    "q8_0 keys": ["-ctk", "q8_0", "-fa", "off"],
    "q4_0": ["-ctk", "q4_0", "-ctv", "q4_0"],
}


@pytest.fixture
def model(checkpoint):
    return checkpoint(**SIZES)


def checked(model, folder, *flags, save=save_session, **how):
    path = write_gguf(model, folder / "model.gguf", **how)
    return check_dump(open_bundle(path, model=model), save(path, folder / "saved", ASKED, *flags), max_kl=10)


def with_noise_in(tensor, rows=slice(None)):
    def damage(name, values):
        if name == tensor:
            values = values.copy()
            values[rows] = np.random.default_rng(0).normal(0, values.std(), values[rows].shape)
        return values

    return damage


@pytest.mark.parametrize("kind", ["F16", "Q4_0"])
@pytest.mark.parametrize("cache", CACHES)
def test_a_healthy_session_matches(model, tmp_path, kind, cache):
    report = checked(model, tmp_path, *CACHES[cache], kind=kind)
    assert (report.verdict, report.findings) == ("inconclusive" if cache == "q4_0" else "match", [])


def test_a_quantized_cache_that_is_not_rotated(model, tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMA_ATTN_ROT_DISABLE", "1")
    assert checked(model, tmp_path, *CACHES["q8_0"]).verdict == "match"


@pytest.mark.parametrize("kind", ["qwen2", "llama-biased"])
def test_other_architectures(checkpoint, tmp_path, kind):
    unusual = {"use_sliding_window": False} if kind == "qwen2" else {"head_dim": 64, "rms_norm_eps": 1e-5}
    assert checked(checkpoint(kind, **SIZES, **unusual), tmp_path, kind="Q8_0").verdict == "match"


@pytest.mark.parametrize("kind", ["F16", "Q4_0"])
@pytest.mark.parametrize("cache", ["f16", "q8_0"])
def test_healthy_logits_match(model, tmp_path, kind, cache):
    report = checked(model, tmp_path, *CACHES[cache], kind=kind, save=save_results)
    assert (report.verdict, report.findings) == ("match", [])


@pytest.mark.parametrize("save", [save_session, save_results])
def test_a_wrong_base_is_of_the_flags_or_of_the_file(model, tmp_path, save):
    (flag := tmp_path / "flag").mkdir()
    [found] = checked(model, flag, "--rope-freq-base", 10000, kind="Q4_0", save=save).findings
    assert (found.cause, found.confirmed, found.origin) == ("rope-theta", True, "host")
    assert "--rope-freq-base" in found.fix
    [found] = checked(model, tmp_path, kind="Q4_0", save=save, rope_freq_base=10000.0).findings
    assert (found.cause, found.confirmed, found.origin) == ("rope-theta", True, "graph")
    assert "llama.rope.freq_base=float:500000" in found.fix


@pytest.mark.parametrize("save", [save_session, save_results])
def test_the_other_pairing(model, tmp_path, save):
    [found] = checked(model, tmp_path, *CACHES["q8_0"], kind="Q4_0", save=save, reorders=False).findings
    assert (found.cause, found.confirmed, found.origin) == ("rope-pairing", True, "graph")


@pytest.mark.parametrize("tensor", ["blk.1.ffn_up.weight", "blk.3.ffn_down.weight", "output.weight"])
def test_a_few_damaged_rows_even_where_the_cache_cannot_show_them(model, tmp_path, tensor):
    [found] = checked(model, tmp_path, kind="Q4_0", damage=with_noise_in(tensor, slice(5, 7))).findings
    assert (found.cause, found.confirmed, found.node) == ("weights-differ", True, f"{tensor} (Q4_0)")


def test_a_runtime_that_ran_other_weights_is_not_the_files_fault(model, tmp_path):
    other = write_gguf(model, tmp_path / "other.gguf", "Q4_0", damage=with_noise_in("blk.1.ffn_down.weight"))
    bundle = open_bundle(write_gguf(model, tmp_path / "model.gguf", "Q4_0"), model=model)
    [found] = check_dump(bundle, save_session(other, tmp_path / "saved", ASKED)).findings
    assert (found.origin, found.cause, found.layers) == ("backend", None, (1, 2))


def test_rounding_alone_is_loss(model, tmp_path):
    path = write_gguf(model, tmp_path / "model.gguf", "Q4_0")
    report = check_dump(open_bundle(path, model=model), save_session(path, tmp_path / "saved", ASKED), max_kl=1e-3)
    assert (report.verdict, [each.origin for each in report.findings]) == ("degraded", ["quantization"])


def test_one_command_runs_it(cli, model, tmp_path):
    asked = ["parity", write_gguf(model, tmp_path / "it's.gguf", "Q8_0"), "--model", model, "--llama-cpp", BUILD]
    asked += ["-p", "Tell Me \\n Why.\n", "-n", 4, "--json"]
    report = cli(*asked, "--llama-flags=-ctk q8_0 --temp 5").json
    assert (report["verdict"], len(report["ids"])) == ("match", 4)
    assert cli(*asked, "--llama-flags=--no-such-flag").refused("saved no session", "--no-such-flag")
    assert cli(*asked, "--llama-flags=--logit-bias 77+100").json["verdict"] == "diverged"


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"chat_template": None}, "template-missing"),
        ({"chat_template": "{{ messages[0].content }}:"}, "template-mismatch"),
    ],
)
def test_a_wrong_template(model, tmp_path, keys, cause):
    bundle = open_bundle(write_gguf(model, tmp_path / "model.gguf", **keys), model=model)
    [found] = check_llama_cpp(bundle, BUILD, QUESTION, 2).findings
    assert (found.cause, found.confirmed) == (cause, True)
    assert "tokenizer.chat_template" in found.fix
