import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from context_bins import compile_bundle
from graph_split import export, quantizer
from parity import check_dump, check_run, evaluate, write_report
from qnn_runner import HtpBackend, OrtBackend, open_bundle
from qnn_runner.tokenizer import load_tokenizer
from tests.support import host_faults
from tests.support.faults import Subject
from tests.support.foreign import bare_binaries
from tests.support.genie import genie_text
from tests.support.graph_faults import BrokenKernel, change_weight, edited_copy
from tests.support.host import App
from tests.support.models import altered_checkpoint, some_ids, whole_model

SHAPE = {"shards": 2, "chunk": 8, "context": 32}
MAX_KL = {"w8a16": 0.001, "w4a16": 0.14}  # about twice what these tiny models lose
TEXT = "Ab initio, the quick brown fox jumps over 12 lazy dogs; then it sleeps until Tuesday morning."


def check(bundle, backend=OrtBackend, max_kl=0.2, **options):
    with backend() as running:
        return check_run(open_bundle(bundle, verify=False, **options), running, some_ids(11), 4, max_kl=max_kl)


def test_edges_are_native_and_tied(cli, exported):
    report = cli("inspect", exported(precision="w8a16"), "--json").json
    types = {
        tensor["role"]: tensor["dtype"] for graph in report["graphs"] for tensor in graph["inputs"] + graph["outputs"]
    }
    assert types == {"ids": "int32", "key": "uint8", "value": "uint8"} | dict.fromkeys(
        ["hidden", "mask", "cos", "sin", "logits"], "uint16"
    )
    assert (report["precision"], report["findings"], report["notes"]) == ("w8a16", [], [])


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "precision"), [("llama", "w8a16"), ("llama", "w4a16"), ("neox", "w8a16")])
def test_healthy_builds_have_no_fault_anywhere(htp, exported, checkpoint, tmp_path, kind, precision):
    source = exported(kind, precision=precision)
    compiled = compile_bundle(open_bundle(source), tmp_path / "bins")
    bound = MAX_KL[precision]
    bare = check(bare_binaries(compiled, tmp_path / "bare"), HtpBackend, bound, model=checkpoint(kind))
    reports = [check(source, max_kl=bound), check(compiled, HtpBackend, bound), bare]
    assert [report.verdict for report in reports] == ["match"] * 3
    assert bare.precision == precision  # measured, since nothing states it


@pytest.mark.slow
def test_loss_is_ranked_and_the_advice_helps(cli, exported, checkpoint, tmp_path):
    report = check(exported(precision="w4a16"), max_kl=0.01)
    [found] = report.findings
    assert (report.verdict, found.origin, found.cause) == ("degraded", "quantization", "resolution")
    assert {row.kind for row in report.ranking} == {"class", "shard", "module"}
    assert report.ranking[0].name == "weights"
    write_report(report, Path())
    advice = found.fix[found.fix.index("--keep-8bit") :].removesuffix(".").split()
    assert (
        cli(
            "export",
            checkpoint(),
            "--precision",
            "w4a16",
            *advice,
            "-o",
            "mixed",
            "--shards",
            2,
            "--chunk",
            8,
            "--context",
            32,
        ).status
        == 0
    )
    with OrtBackend() as backend:
        before, after = (
            evaluate(open_bundle(each), backend, TEXT).kl for each in (exported(precision="w4a16"), tmp_path / "mixed")
        )
    assert after < 0.8 * before
    assert check(tmp_path / "mixed", max_kl=MAX_KL["w4a16"]).findings == []


@pytest.mark.parametrize("precision", MAX_KL)
@pytest.mark.parametrize("shard", [1, 2])
def test_one_healthy_shard_alone_matches(cli, exported, precision, shard):
    result = cli("parity", exported(precision=precision), "--ids", some_ids(11), "-n", 3, "--shard", shard)
    assert (result.status, result.out.startswith(f"Verdict: match (shard {shard} of 2")) == (0, True)


@pytest.mark.slow
def test_thorough_keeps_a_finding_of_loss(cli, exported):
    flags = ["--ids", some_ids(11), "-n", 3, "--max-kl", 0.01, "--thorough", "--json"]
    report = cli("parity", exported(precision="w4a16"), *flags).json
    assert (report["verdict"], report["findings"][0]["cause"]) == ("degraded", "resolution")


def test_options_are_checked(cli, checkpoint):
    assert cli("export", checkpoint(), "-o", "x", "--precision", "w4a16", "--keep-8bit", "dwon_proj").refused(
        "dwon_proj"
    )
    assert cli("export", checkpoint(), "-o", "x", "--keep-8bit", "down_proj").refused("w4a16")
    assert cli("export", checkpoint(), "-o", "x", "--recipe", "rotated-gptq").refused("--precision")
    assert cli("export", checkpoint("neox"), "-o", "x", "--recipe", "rotated-gptq", "--precision", "w4a16").refused(
        "--recipe auto"
    )


@pytest.mark.slow
def test_calibration_that_leaves_out_the_first_token(checkpoint, tmp_path, monkeypatch):
    model = shutil.copytree(checkpoint(), tmp_path / "model")
    weights = safetensors.torch.load_file(model / "model.safetensors")
    weights["model.embed_tokens.weight"][1] = 0
    weights["model.embed_tokens.weight"][1, 0] = 1  # BOS alone drives one MLP unit, far
    weights["model.layers.0.mlp.up_proj.weight"][0, 0] = weights["model.layers.0.mlp.gate_proj.weight"][0, 0] = 3
    safetensors.torch.save_file(weights, model / "model.safetensors", {"format": "pt"})
    assert check(export(model, tmp_path / "whole", **SHAPE, precision="w8a16")).verdict == "match"
    windows = quantizer.calibration_windows
    monkeypatch.setattr(
        quantizer, "calibration_windows", lambda *given: [[i for i in each if i != 1] for each in windows(*given)]
    )
    [found] = check(export(model, tmp_path / "b", **SHAPE, precision="w8a16")).findings
    assert (found.cause, found.confirmed, found.step, found.shard) == ("clipping", True, 0, 1)
    assert found.tensor.startswith("model.layers.0.")
    with OrtBackend() as backend:
        thorough = check_run(open_bundle(tmp_path / "b"), backend, some_ids(11), 4, thorough=True)
    assert thorough.findings[0] == found


def test_calibration_that_leaves_out_the_cache(checkpoint, tmp_path, monkeypatch):
    calibrate, on_past = quantizer.calibrate, "model.layers.2.self_attn/MatMul_2"
    monkeypatch.setattr(quantizer, "calibrate", lambda *given: calibrate(*given) | {on_past: (-1e-3, 1e-3)})
    [found] = check(export(checkpoint(), tmp_path / "b", **SHAPE, precision="w8a16")).findings
    assert (found.cause, found.step, found.shard, found.tensor) == ("clipping", 1, 2, on_past)


@pytest.fixture(scope="module")
def transposed(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("transposed")
    weights = safetensors.torch.load_file(checkpoint() / "model.safetensors")
    name = "model.layers.2.self_attn.o_proj.weight"
    safetensors.torch.save_file(
        weights | {name: weights[name].T.contiguous()},
        shutil.copytree(checkpoint(), folder / "m") / "model.safetensors",
    )
    return export(folder / "m", folder / "b", **SHAPE, precision="w4a16")


@pytest.mark.parametrize("has_source", [True, False])
@pytest.mark.slow
def test_faults_are_still_found_at_four_bits(htp, exported, checkpoint, transposed, tmp_path, has_source):
    def opened(source, name):
        return (
            source
            if has_source
            else bare_binaries(compile_bundle(open_bundle(source), tmp_path / name), tmp_path / f"bare-{name}")
        )

    healthy, backend = opened(exported(precision="w4a16"), "a"), OrtBackend if has_source else HtpBackend
    [found] = check(healthy, backend, model=checkpoint(), rope_theta=10000).findings
    assert (found.cause, found.confirmed) == ("rope-theta", True)
    [found] = check(opened(transposed, "b"), backend, model=checkpoint()).findings
    assert (found.cause, found.confirmed, found.module) == ("weights-differ", True, "model.layers.2.self_attn.o_proj")
    fault = host_faults.kv_swapped(np.random.default_rng(0), Subject(exported(), checkpoint(), ()))
    app = App(
        exported(precision="w4a16"), checkpoint(), **{key: value for key, value in fault.items() if key != "shard"}
    )
    app.generate(some_ids(11), 4)
    [found] = check_dump(open_bundle(healthy, model=checkpoint()), app.write(tmp_path / "dump")).findings
    assert (found.cause, found.confirmed, found.shard) == ("kv-swapped", True, fault["shard"])


@pytest.mark.parametrize("factor", [0.5, 2])
@pytest.mark.slow
def test_softer_or_sharper_attention_is_found_at_four_bits(htp, checkpoint, tmp_path, factor):
    def scaled(name, old):
        return old * factor if name == "model.layers.2.self_attn.q_proj.weight" else old

    model = altered_checkpoint(checkpoint(), tmp_path / "model", scaled)
    source = export(model, tmp_path / "source", **SHAPE, precision="w4a16")
    bare = bare_binaries(compile_bundle(open_bundle(source), tmp_path / "bins"), tmp_path / "bare")
    [found] = check(bare, HtpBackend, model=checkpoint()).findings
    assert (found.cause, found.module) == ("attention-scale", "model.layers.2.self_attn")


def test_a_backend_is_judged_against_the_quantized_graph(exported, checkpoint, tmp_path):
    source = exported(precision="w8a16")
    other = edited_copy(
        source, tmp_path / "b", change_weight("model.layers.3.mlp.up_proj.weight_scale", lambda scale: scale * 1.5)
    )
    app = App(other, checkpoint())
    app.generate(some_ids(11), 3)
    [found] = check_dump(open_bundle(source), app.write(tmp_path / "dump")).findings
    assert (found.origin, found.shard, found.layers[1]) == ("backend", 2, 3)
    assert [(each.cause, each.layer) for each in check(other).findings] == [("weights-differ", 3)]


@pytest.mark.parametrize("module", ["model.layers.1.self_attn.o_proj", "model.layers.2.mlp.up_proj"])
def test_a_backend_fault_gets_its_module_and_node(exported, module):
    [found] = check(exported(precision="w8a16"), lambda: BrokenKernel(module, 3.0)).findings
    assert (found.origin, found.module) == ("backend", module)
    assert found.node == f"{module}/MatMul_0 (MatMul)"


@pytest.mark.slow
def test_the_recipe_loses_less_and_is_no_fault(htp, exported, checkpoint, tmp_path):
    source = exported(precision="w4a16", recipe="rotated-gptq")
    with OrtBackend() as backend:
        nearest, by_recipe = (
            evaluate(open_bundle(each), backend, TEXT).kl for each in (exported(precision="w4a16"), source)
        )
    assert by_recipe < nearest / 2
    compiled = compile_bundle(open_bundle(source), tmp_path / "bins")
    bare = check(bare_binaries(compiled, tmp_path / "bare"), HtpBackend, nearest, model=checkpoint())
    for report in (check(source, max_kl=nearest), check(compiled, HtpBackend, nearest), bare):
        assert report.verdict == "match"
        assert any("hidden state by a Hadamard rotation" in note.message for note in report.notes)


def test_a_fine_tuned_sibling_is_another_checkpoint(exported, checkpoint, tmp_path):
    def tuned(_, old):
        return old + 0.03 * old.std() * torch.randn(old.shape, generator=torch.Generator().manual_seed(0))

    sibling = altered_checkpoint(checkpoint(), tmp_path / "m", tuned)
    [found] = check(exported(precision="w4a16"), model=sibling).findings
    assert ("another checkpoint" in found.message, found.confirmed) == (True, False)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"precision": "w8a16"}, {"precision": "w4a16", "recipe": "rotated-gptq"}])
def test_genie_loads_a_quantized_bundle(htp, cli, checkpoint, tmp_path, options):
    source = export(checkpoint(ascii_only=True), tmp_path / "onnx", shards=2, chunk=8, context=64, **options)
    compiled = compile_bundle(open_bundle(source), tmp_path / "bins")
    assert (
        genie_text(compiled, "Hello there", 3)
        == cli("run", compiled, "-p", "Hello there", "--raw", "-n", 3, "--json").json["text"]
    )


@pytest.mark.parametrize("name", ["current", "legacy"])
def test_eval_gives_transformers_perplexity(cli, layout, checkpoint, tmp_path, name):
    (tmp_path / "text.txt").write_text(TEXT + "\n", encoding="utf-8-sig", newline="\r\n")
    result = cli("eval", layout(name), "--model", checkpoint(), "--text", "text.txt", "--json").json
    ids = load_tokenizer(open_bundle(layout("current"))).encode(TEXT)
    windows = [torch.tensor([ids[start : start + 32]]) for start in range(0, len(ids), 32)]
    losses = [whole_model(checkpoint())(each, labels=each).loss.item() for each in windows]
    expected = np.exp(np.average(losses, weights=[each.numel() - 1 for each in windows]))
    assert (result["tokens"], result["top1"]) == (len(ids) - len(windows), 1)
    assert result["kl"] < 1e-8 < result["perplexity_stderr"]
    assert [result["perplexity"], result["reference_perplexity"]] == pytest.approx([expected] * 2, rel=1e-4)
