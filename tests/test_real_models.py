"""Real checkpoints from Hugging Face. `make test-models` runs these."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from context_bins import compile_bundle
from context_bins.model.checkpoint import find_checkpoint, model_ref
from graph_split import export
from parity import check_run, evaluate
from parity.reference.forward import FreeRun
from parity.reference.model import BundleTraits
from parity.reference.opening import load_reference
from qnn_runner import HtpBackend, OrtBackend, Scheduler, open_bundle
from tests.support.adapters import fresh_model, loaded_by_peft, save_adapter
from tests.support.exporters import by_genai, with_shuffled_matrix
from tests.support.genie import genie_text
from tests.support.models import true_logits, whole_model

pytestmark = pytest.mark.models

SMOL, PYTHIA = "HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-70m"
HELD_OUT = Path(__file__).parents[1] / "benchmarks/held_out.txt"
STORY = (
    "The lighthouse keeper climbed the stairs each evening to trim the wick and wind the clockwork that turned the "
    "lens. In winter the storms came from the north, and for weeks no boat could land. He kept a journal of the "
    "weather, the ships and the birds that struck the glass, and in the spring he sent it to his sister, who lived "
    "inland and had never seen the sea. One morning he found"
)


@pytest.mark.parametrize("model", [SMOL, PYTHIA])
def test_greedy_tokens_and_logits(model, tmp_path):
    bundle = open_bundle(export(model, tmp_path / "bundle", shards=4, chunk=32, context=256))
    story = transformers.AutoTokenizer.from_pretrained(model)(STORY)["input_ids"]
    for length in (9, 32, 75):
        prompt = story[:length]
        ids = (
            whole_model(model)
            .generate(torch.tensor([prompt]), max_new_tokens=64, do_sample=False, eos_token_id=None)[0]
            .tolist()
        )
        expected = true_logits(model, ids[:-1])
        # Pythia's logits are near 1000 and its attention is sharp: float32 itself is this far from float64.
        own_error = np.abs(expected - true_logits(model, ids[:-1], torch.float64)).max()
        with OrtBackend() as backend:
            assert list(Scheduler(bundle, backend).generate(prompt, 64)) == ids[length:]
            logits = np.concatenate(list(Scheduler(bundle, backend).replay(prompt, ids[length:-1])))
            print(model, length, "difference", np.abs(logits - expected).max(), "float64", own_error)
            assert np.abs(logits - expected).max() <= (1e-3 if model == SMOL else 3 * own_error)
            assert check_run(bundle, backend, prompt, 64).verdict == "match"


def test_smollm2_on_htp(htp, tmp_path):
    source = export(SMOL, tmp_path / "onnx", chunk=48, context=128)
    compiled = compile_bundle(open_bundle(source), tmp_path / "bins")
    with HtpBackend() as backend:
        report = check_run(open_bundle(compiled), backend, "What is gravity?", 8)
    assert len(list(compiled.glob("*.bin"))) == 8
    assert (report.verdict, report.generated.text) == ("match", "Gravity is a fundamental force of nature")
    assert genie_text(compiled, report.prompt, 8) == report.generated.text


def test_smollm2_at_8_bits(htp, tmp_path):
    source = open_bundle(export(SMOL, tmp_path / "onnx", chunk=48, context=128, precision="w8a16"))
    with OrtBackend() as backend:
        result = evaluate(source, backend, HELD_OUT.read_text(encoding="utf-8"), 1008)
        assert check_run(source, backend).verdict == "match"
    print(result)
    assert (result.tokens, result.kl <= 0.08, result.top1 >= 0.85) == (1000, True, True)
    compiled = compile_bundle(source, tmp_path / "bins")
    with HtpBackend() as backend:
        report = check_run(open_bundle(compiled), backend, "What is gravity?", 8)
    assert (report.verdict, report.generated.text[:10]) == ("match", "Gravity is")
    assert genie_text(compiled, report.prompt, 3) == "Gravity is"


def test_smollm2_at_4_bits_and_its_advice(tmp_path):
    shape = {"chunk": 48, "context": 128, "precision": "w4a16"}
    plain = open_bundle(export(SMOL, tmp_path / "plain", **shape))
    with OrtBackend() as backend:
        report = check_run(plain, backend)
        assert (report.verdict, report.findings[0].origin) == ("degraded", "quantization")
        mixed = open_bundle(export(SMOL, tmp_path / "mixed", **shape, keep_8bit=report.findings[0].values["keep_8bit"]))
        before, after = (evaluate(each, backend, HELD_OUT.read_text(encoding="utf-8"), 1008) for each in (plain, mixed))
    print(before, after)
    assert after.kl <= 2 / 3 * before.kl


@pytest.mark.parametrize("precision", ["fp32", "int4"])
def test_smollm2_from_genais_builder(tmp_path, precision):
    built = by_genai(find_checkpoint(SMOL).folder, tmp_path / "built", precision)
    damaged = with_shuffled_matrix(built, tmp_path / "damaged", "layers.17.", "down_proj")
    with OrtBackend() as backend:
        healthy, broken = (
            check_run(open_bundle(each, model=SMOL, context=128), backend, limit=4) for each in (built, damaged)
        )
    print(precision, healthy.verdict, healthy.logits, broken.findings)
    assert [each for each in healthy.findings if each.origin != "quantization"] == []
    assert healthy.verdict in ("match", "degraded")
    [found] = broken.findings
    assert found.module == {"fp32": "model.layers.17.mlp.down_proj", "int4": "model.layers.17.mlp"}[precision]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        (SMOL, {"target_modules": ["q_proj", "v_proj"], "init_lora_weights": "pissa"}),
        ("ibm-granite/granite-4.0-350m", {"target_modules": "all-linear", "use_dora": True}),
    ],
)
def test_an_adapter_equals_peft(tmp_path, name, options):
    ids = [504, 3575, 282, 4649, 314]
    save_adapter(fresh_model(name), tmp_path, size=0.01, trainable_token_indices=ids[1:3], **options)
    wanted = loaded_by_peft(name, tmp_path)(input_ids=torch.tensor([ids])).logits[0].numpy()
    reference = load_reference(find_checkpoint(model_ref(name, tmp_path)), BundleTraits(32))
    logits = FreeRun(reference).logits(ids)
    assert np.abs(true_logits(name, ids) - wanted).max() > 0.1
    assert np.abs(logits - wanted).max() < 1e-3
