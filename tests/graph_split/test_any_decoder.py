"""Types that we have no entry for. `python -m benchmarks.every_type` tries them all."""

import json

import numpy as np
import pytest
import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from context_bins import compile_bundle
from context_bins.model.checkpoint import find_checkpoint
from context_bins.model.rope import ROPE_TYPES
from context_bins.model.settings import model_settings
from graph_split import export
from parity import check_run
from parity.reference.forward import FreeRun
from parity.reference.model import BundleTraits
from parity.reference.opening import load_reference
from qnn_runner import HtpBackend, OrtBackend, open_bundle
from tests.support.every_type import greedy_of, logits_of, make_tiny, tiny_keys, try_type
from tests.support.models import LLAMA3, LONGROPE, YARN, some_ids

ROPES = [
    {"rope_type": "linear", "factor": 3.0},
    {"rope_type": "dynamic", "factor": 2.0},
    {"rope_type": "proportional", "partial_rotary_factor": 0.5},
    LLAMA3,
    LONGROPE | {"original_max_position_embeddings": 16},
    YARN,
    YARN | {"mscale": 0.7, "mscale_all_dim": 1.3, "beta_fast": 2.0, "beta_slow": 0.1, "truncate": False},
]


@pytest.mark.parametrize("model_type", ["gemma4_text", "smollm3", "olmo2", "cohere"])
def test_it_exports_and_matches_and_a_fault_is_placed(model_type, tmp_path):
    outcome = try_type(model_type, tmp_path)
    assert (outcome.as_reference, outcome.for_export) == (None, None)


@pytest.mark.parametrize("model_type", ["mixtral", "deepseek_v3", "gpt_oss"])
def test_a_mixture_of_experts_is_a_reference(model_type, tmp_path):
    outcome = try_type(model_type, tmp_path)
    assert outcome.as_reference is None
    assert outcome.for_export


@pytest.mark.parametrize(("model_type", "reason"), [("mamba", "none of its layers attends"), ("bloom", "RoPE")])
def test_others_are_refused_by_name(model_type, reason, tmp_path):
    outcome = try_type(model_type, tmp_path)
    assert reason in outcome.as_reference
    assert reason in outcome.for_export


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["gemma3_text", "granite", "olmo2", "qwen3"])
def test_it_compiles_and_matches_on_htp(htp, model_type, tmp_path):
    model = make_tiny(model_type, tmp_path / "model")
    source = export(tmp_path / "model", tmp_path / "onnx", shards=2, chunk=16, context=32)
    with HtpBackend() as backend:
        report = check_run(
            open_bundle(compile_bundle(open_bundle(source), tmp_path / "bins")), backend, some_ids(11), 3
        )
    assert (report.verdict, report.generated.ids) == ("match", greedy_of(model, some_ids(11), 3))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gemma3", "granite"])
def test_a_traced_type_is_quantized(exported, kind):
    report = check_run(open_bundle(exported(kind, precision="w8a16")), OrtBackend(), some_ids(11), 3)
    assert (report.verdict, report.precision) == ("match", "w8a16")


MROPE = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
VISION_MODELS = {
    "qwen3_vl": ("qwen3_vl_text", {"rope_parameters": MROPE}, {"depth": 1, "num_heads": 2, "out_hidden_size": 64}),
    "idefics3": ("llama", {"model_type": "llama"}, {"num_hidden_layers": 1, "num_attention_heads": 2}),
}


@pytest.mark.parametrize("model_type", VISION_MODELS)
def test_the_language_part_of_a_vision_model(tmp_path, model_type):
    text_type, text, vision = VISION_MODELS[model_type]
    text = tiny_keys(transformers.AutoConfig.for_model(text_type)) | text
    vision = vision | {"hidden_size": 32, "intermediate_size": 32}
    auto, ids = transformers.AutoModelForImageTextToText, some_ids(11)
    model = make_tiny(model_type, tmp_path / "model", auto=auto, text_config=text, vision_config=vision)
    reference = load_reference(find_checkpoint(tmp_path / "model"), BundleTraits(32))
    np.testing.assert_allclose(FreeRun(reference).logits(ids), logits_of(model, ids), atol=1e-4)
    bundle = open_bundle(export(tmp_path / "model", tmp_path / "onnx", shards=2, chunk=8, context=32))
    report = check_run(bundle, OrtBackend(), ids, 3)
    assert (report.verdict, report.generated.ids) == ("match", greedy_of(model, ids, 3))


def test_every_rope_type_of_transformers_is_known_and_tried():
    assert {"default", *ROPE_INIT_FUNCTIONS} == set(ROPE_TYPES) == {"default", *(rope["rope_type"] for rope in ROPES)}


@pytest.mark.parametrize("context", [12, 200])
@pytest.mark.parametrize("rope", ROPES, ids=lambda rope: rope["rope_type"])
def test_the_schedulers_rope_is_that_of_transformers(tmp_path, rope, context):
    keys = {"model_type": "llama", "head_dim": 16, "max_position_embeddings": 64}
    keys["rope_parameters"] = {"rope_theta": 700.0} | rope
    (tmp_path / "config.json").write_text(json.dumps(keys))
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    frequencies, amplitude = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, seq_len=torch.tensor(context))
    ours = model_settings(tmp_path).rope
    np.testing.assert_allclose(ours.frequencies(len(frequencies), context), frequencies, rtol=1e-5)
    assert ours.amplitude == pytest.approx(amplitude)
