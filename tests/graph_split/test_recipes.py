"""Quantized exports: what they measure, the recipes, and a model with an outlier like a real one's."""

import logging

import numpy as np
import onnx
import pytest
import torch

from context_bins import compile_bundle
from context_bins.compiling.binaries import compile_graphs
from graph_split import export, quantizer
from graph_split.quantizing import texts
from graph_split.quantizing.choices import Grid
from graph_split.recipe.gptq import _Moments, _rounded
from parity import check_run, evaluate, fix_bundle
from qnn_runner import HtpBackend, OrtBackend, open_bundle
from qnn_runner.programs import program_of
from qnn_runner.scheduler import Scheduler
from tests.support.foreign import bare_binaries
from tests.support.genie import genie_text
from tests.support.models import KINDS, make_checkpoint, some_ids, true_logits, with_massive_first_token

pytestmark = pytest.mark.slow

SHAPE = {"shards": 2, "chunk": 8, "context": 32}
FLAGS = [word for name, value in SHAPE.items() for word in (f"--{name}", value)]
TEXT = "Ab initio, the quick brown fox jumps over 12 lazy dogs; then it sleeps until Tuesday morning. " * 3


@pytest.fixture(autouse=True)
def short_recipe_text(monkeypatch):
    monkeypatch.setattr(texts, "_RECIPE_TOKENS", 1024)


@pytest.fixture(scope="module")
def massive(tmp_path_factory):
    return with_massive_first_token(make_checkpoint(tmp_path_factory.mktemp("massive"), ascii_only=True))


@pytest.fixture(scope="module")
def ruined(massive, tmp_path_factory):
    return export(massive, tmp_path_factory.mktemp("ruined"), precision="w8a16", **SHAPE)


def measured(model, out, precision, **options):
    figures = []
    export(model, out, precision=precision, on_measured=figures.append, **SHAPE | options)
    return figures[0]


def check(folder, backend=OrtBackend, max_kl=0.2, **options):
    with backend() as running:
        return check_run(open_bundle(folder, **options), running, some_ids(11), 4, max_kl=max_kl, repairs=False)


def kl_of(folder):
    with OrtBackend() as backend:
        return evaluate(open_bundle(folder), backend, TEXT).kl


def test_the_printed_kl_is_near_that_of_eval_against_transformers(checkpoint, tmp_path):
    made = measured(checkpoint(), tmp_path / "b", "w4a16")
    assert made.kl == pytest.approx(kl_of(tmp_path / "b"), rel=0.3)
    assert made.size == sum(path.stat().st_size for path in (tmp_path / "b").glob("*.data"))


def test_the_text_that_is_measured_is_not_calibrated_on(exported):
    bundle = open_bundle(exported())
    seen = [*texts.calibration_windows(bundle, None), *texts.recipe_windows(bundle, None, 31)]
    runs = {tuple(window[at : at + 24]) for window in seen for at in range(len(window) - 23)}
    held_out = [tuple(window[:24]) for window in texts.held_out_windows(bundle)]
    assert (len(held_out) > 5, runs.isdisjoint(held_out)) == (True, True)


@pytest.mark.parametrize(("limit", "status"), [(0.01, 1), (0.2, 0)])
def test_a_limit_sets_the_exit_status_and_the_bundle_stays(cli, checkpoint, tmp_path, limit, status):
    result = cli("export", checkpoint(), "-o", "b", "--precision", "w4a16", "--max-kl", limit, *FLAGS)
    said = " ".join(result.out.split())
    assert (result.status, "Mean KL" in said, (tmp_path / "b/bundle.json").exists()) == (status, True, True)
    assert ("Warning" in said, "--recipe auto" in said) == (bool(status), bool(status))


def test_a_retry_with_other_bits_reuses_the_calibration(tmp_path, caplog):
    def reuses(model, precision, **options):
        caplog.clear()
        with caplog.at_level(logging.DEBUG, "qnn_runner"):
            export(model, tmp_path / "b", precision=precision, **SHAPE, **options)
        return "Calibrating" not in caplog.text

    model = make_checkpoint(tmp_path / "m", seed=41)
    assert [reuses(model, "w4a16"), reuses(model, "w8a16")] == [False, True]
    assert not reuses(model, "w8a16", calibration=TEXT)
    assert not reuses(make_checkpoint(tmp_path / "m", seed=42), "w8a16")


ROTATABLE = {"llama-biased": True, "neox": False}
MORE = {"llama3": True, "granite": True, "phi3": True, "qwen3": True, "qwen2": True, "gemma2": False, "phi2": False}


@pytest.mark.parametrize("kind", [*ROTATABLE, *MORE])
def test_rotation_and_smoothing_leave_transformers_logits(checkpoint, tmp_path, monkeypatch, kind):
    calibrate, logits, ids = quantizer.calibrate, [], some_ids(20)

    def on_the_rewritten_floats(bundle, windows):
        with OrtBackend() as backend:
            logits.extend(Scheduler(bundle, backend).replay(ids[:17], ids[17:]))
        return calibrate(bundle, windows)

    monkeypatch.setattr(quantizer, "calibrate", on_the_rewritten_floats)
    context = 16 if kind == "phi3" else 32  # beyond that, its RoPE changes with the length
    ids = ids[:context]
    made = measured(checkpoint(kind), tmp_path / "b", "w8a16", recipe="auto", context=context, chunk=4)
    assert ("rotated" in made.steps) == (ROTATABLE | MORE)[kind]
    np.testing.assert_allclose(np.concatenate(logits), true_logits(checkpoint(kind), ids), atol=1e-3)
    assert made.kl < 0.03
    assert check(tmp_path / "b").findings == []


@pytest.mark.parametrize(("kind", "recipe"), [("neox", "gptq"), ("gemma3", "smoothed-gptq"), ("phi3", "rotated-gptq")])
def test_gptq_loses_less_in_any_family_and_is_no_fault(checkpoint, exported, tmp_path, kind, recipe):
    export(checkpoint(kind), tmp_path / "b", precision="w4a16", recipe=recipe, **SHAPE)
    assert kl_of(tmp_path / "b") < 0.75 * kl_of(exported(kind, precision="w4a16"))
    assert check(tmp_path / "b", max_kl=10).findings == []


def test_a_rotated_model_whose_gains_are_kept_less_one_is_no_fault(tmp_path, monkeypatch):
    monkeypatch.setitem(KINDS, "gemma", ("gemma", {"num_key_value_heads": 2, "head_dim": 16}))
    export(make_checkpoint(tmp_path / "m", "gemma"), tmp_path / "b", precision="w4a16", recipe="rotated", **SHAPE)
    assert check(tmp_path / "b", max_kl=10).verdict == "match"


def test_auto_spends_more_bits_for_a_tighter_limit(checkpoint, tmp_path):
    loose, tight = (measured(checkpoint(), tmp_path / "b", "w4a16", recipe="auto", max_kl=kl) for kl in (0.5, 0.015))
    assert (loose.in_4_bits, loose.in_blocks) == (1, 0)
    assert (tight.kl <= 0.015, 0 < tight.in_4_bits < 1, tight.size > loose.size) == (True, True, True)


@pytest.mark.parametrize("choice", [{"block": 32}, {"embedding_bits": 8}, {"cache_bits": 16}])
def test_each_choice_is_right_on_htp(htp, checkpoint, exported, tmp_path, choice):
    source = export(checkpoint(), tmp_path / "b", precision="w4a16", **SHAPE, **choice)
    compiled = compile_bundle(open_bundle(source), tmp_path / "bins")
    assert check(compiled, HtpBackend).verdict == "match"
    graph = open_bundle(source).graphs[0]
    stored = {tensor.name: tensor for tensor in onnx.load(graph.source.path).graph.initializer}
    assert {
        "block": len(stored["model.layers.0.mlp.up_proj.weight_scale"].dims) == 2,
        "embedding_bits": stored["model.embed_tokens.weight_quantized"].data_type == onnx.TensorProto.UINT8,
        "cache_bits": graph.cache[0].past.encoding is None,
    } == {name: name in choice for name in ("block", "embedding_bits", "cache_bits")}


def test_a_norm_in_fp16_compiles_before_blocks(htp, checkpoint, tmp_path):
    """Narrower models and shorter chunks do not meet the compiler's fault."""
    model = checkpoint(hidden_size=256, num_hidden_layers=1)
    source = export(model, tmp_path / "b", precision="w4a16", block=32, shards=1, chunk=32, context=96)
    program = program_of(open_bundle(source).graphs[0])
    [stream] = [name for name in program.activations() if name == "model.layers.0/Add_0"]
    compile_graphs([program.with_floats_for([stream])], 1, tmp_path / "graph.bin", 57, 100)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--precision", "w4a16", "--block", 64], "96 inputs"),
        (["--precision", "w4a16", "--block", 7], "multiple of 16"),
        (["--precision", "w8a16", "--block", 32], "w4a16"),
        (["--precision", "w8a16", "--cache-bits", 4], "8 or 16"),
        (["--max-kl", 0.1], "--precision"),
    ],
)
def test_choices_are_checked(cli, checkpoint, tmp_path, flags, words):
    assert cli("export", checkpoint(), "-o", "x", *FLAGS, *flags).refused(words)
    assert not (tmp_path / "x").exists()


def test_inspect_warns_of_a_coarse_stream_alone(cli, ruined, exported):
    [note] = cli("inspect", ruined, "--json").json["notes"]
    assert (note["cause"], note["confirmed"]) == ("resolution", False)
    assert cli("inspect", exported(precision="w8a16"), "--json").json["notes"] == []


def test_a_coarse_stream_is_named_and_mended(htp, massive, ruined, tmp_path):
    [found] = check(ruined, max_kl=0.02).findings
    assert (found.cause, found.confirmed, "--recipe auto" in found.fix) == ("resolution", True, True)
    assert found.values["step"] > found.values["typical"] / 2
    assert found.values["kl_after"] < found.values["kl_before"] / 4

    def on_ort(bundle, prompt):
        with OrtBackend() as backend:
            return check_run(bundle, backend, prompt, 4, max_kl=0.02, repairs=False)

    fix_bundle(open_bundle(ruined), tmp_path / "fixed", some_ids(11), check=on_ort)
    assert check(tmp_path / "fixed").logits.kl < check(ruined).logits.kl / 2
    compile_bundle(open_bundle(tmp_path / "fixed"), tmp_path / "fixed-bins")


def test_a_coarse_cut_is_named_without_source(htp, massive, ruined, tmp_path):
    bare = bare_binaries(compile_bundle(open_bundle(ruined), tmp_path / "bins"), tmp_path / "bare")
    [found] = check(bare, HtpBackend, 0.02, model=massive).findings
    assert (found.cause, found.tensor) == ("resolution", "layers_1_add_out_0")


@pytest.mark.parametrize(("precision", "max_kl"), [("w8a16", 0.002), ("w4a16", 0.06)])
def test_auto_mends_an_outlier_for_htp_and_genie(htp, cli, massive, ruined, tmp_path, precision, max_kl):
    made = measured(massive, tmp_path / "b", precision, recipe="auto", max_kl=max_kl, context=64)
    assert (made.kl <= max_kl, check(ruined).logits.kl > 0.03) == (True, True)
    compiled = compile_bundle(open_bundle(tmp_path / "b"), tmp_path / "bins")
    on_htp, on_the_host = check(compiled, HtpBackend, max_kl=1), check(tmp_path / "b", max_kl=1)
    assert (on_htp.verdict, on_htp.logits.kl < 1.5 * on_the_host.logits.kl) == ("match", True)
    ours = cli("run", compiled, "-p", "Hello there", "--raw", "-n", 3, "--json").json["text"]
    assert genie_text(compiled, "Hello there", 3) == ours


def test_huge_first_tokens_do_not_spoil_a_matrix_for_the_others():
    """They are nearly parallel, and earlier rounding has left each of them a few percent off."""
    torch.manual_seed(0)
    exact, weight = torch.randn(1024, 64), torch.randn(64, 32)
    exact[::128] += 1000 * torch.randn(64)
    rows = exact * (1 + 0.05 * torch.randn(1024, 1))
    rows[::128] += 5 * torch.randn(8, 64)
    assert (_Moments(rows, exact).corrected(weight) - weight).norm() < 0.1 * weight.norm()


def test_the_large_weights_of_a_strong_input_are_not_clipped():
    torch.manual_seed(0)
    rows, weight = torch.randn(1024, 1024), torch.randn(1024, 32)
    rows[:, 7] *= 30
    weight[7] = 5
    rounded = _rounded(weight, _Moments(rows, rows), Grid(4))
    assert (np.abs(rounded.values[7] - 5) < rounded.steps[0]).all()
