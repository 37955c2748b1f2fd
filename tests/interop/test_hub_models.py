"""Graphs from qai-hub-models' own code for Qwen3.5 and for image encoders. Run with `make interop-exporters`."""

import shutil

import pytest

from graph_split import export
from parity import check_run
from qnn_runner import HtpBackend, OrtBackend, open_bundle
from tests.support.exporters import ROOT, run_python
from tests.support.hybrids import make_hybrid
from tests.support.vision import WIDE, make_vision_model, some_picture, true_answer

pytestmark = pytest.mark.exporters


def test_qwen3_5_fails_on_htp_in_its_exp_and_is_mended(htp, cli, tmp_path):
    make_hybrid("qwen3_5_text", tmp_path / "model", slow_decay=False, linear_key_head_dim=32)
    run_python(ROOT / "tests/interop/qwen3_5_with_qai_hub_models.py", "model", "bundle", packages="hub")
    flags = ("--model", "model", "-p", "Why is the sky blue, and the grass green?", "-n", 3, "--json")
    assert cli("parity", "bundle", *flags).json["verdict"] == "match"
    finding = cli("parity", "bundle", *flags, "--backend", "htp").json["findings"][0]
    assert (finding["origin"], finding["values"]["operator"], finding["confirmed"]) == ("backend", "Exp", True)
    assert -90 < finding["values"]["right_from"] < -80
    assert cli("fix", "bundle", "-o", "mended", *flags, "--backend", "htp").json["verdict"] == "match"


def with_their_encoder(model, folder):
    model.save_pretrained(folder / "model")
    some_picture().save(folder / "picture.png")
    ours = export(folder / "model", folder / "ours", shards=2, chunk=16, context=64, image_size=WIDE)
    bundle = shutil.copytree(ours, folder / "bundle", ignore=shutil.ignore_patterns("vision_*", "bundle.json"))
    script = ROOT / "tests/interop/encoders_with_qai_hub_models.py"
    run_python(script, folder / "model", bundle / "vision_encoder.onnx", *WIDE, packages="hub")
    return open_bundle(bundle, model=folder / "model", image_size=WIDE)


@pytest.mark.parametrize(("model_type", "backend"), [("qwen3_vl", HtpBackend), ("qwen2_5_vl", OrtBackend)])
def test_its_image_encoders_open_as_they_are(htp, model_type, backend, tmp_path):
    """The compiler here fails on the arithmetic norms of the second."""
    model = make_vision_model(model_type, tmp_path / "model")
    if (bias := model.model.visual.patch_embed.proj.bias) is not None:
        bias.data.zero_()
    with backend() as running:
        report = check_run(with_their_encoder(model, tmp_path), running, "What?", 3, images=[tmp_path / "picture.png"])
    assert report.verdict == "match", (report.findings, report.coverage.gaps)
    assert report.generated.ids == true_answer(model, some_picture(), report.prompt_ids, 3)


def test_its_qwen3_vl_encoder_drops_the_bias_of_the_patch_embedding(tmp_path):
    bundle = with_their_encoder(make_vision_model("qwen3_vl", tmp_path / "model"), tmp_path)
    with OrtBackend() as backend:
        [finding] = check_run(bundle, backend, "What?", 3, images=[tmp_path / "picture.png"]).findings
    assert (finding.origin, finding.message.endswith("in its embedding of the patches.")) == ("graph", True)
