"""PEFT adapters, made and applied by the real peft; and checkpoints that are not read."""

import shutil

import pytest

from tests.support.adapters import fresh_model, loaded_by_peft, save_adapter
from tests.support.every_type import greedy_of
from tests.support.models import altered_checkpoint, some_ids

IDS, SIZES = some_ids(11), ("--shards", 2, "--chunk", 8, "--context", 32)
CONFIGS = {
    "lora": {"target_modules": ["q_proj", "v_proj", "down_proj"]},
    "dora": {"target_modules": "all-linear", "use_dora": True, "use_rslora": True},
    "whole modules": {"target_modules": ["o_proj", "embed_tokens"], "modules_to_save": ["lm_head"]},
    "pissa, tokens": {
        "target_modules": "all-linear",
        "init_lora_weights": "pissa",
        "trainable_token_indices": IDS,
    },
    "table": {"target_modules": ["embed_tokens"]},
    "biases": {"target_modules": ["dense"], "lora_bias": True, "bias": "all", "modules_to_save": ["lm_head"]},
}
QUICK = [("llama", "lora"), ("llama", "dora"), ("llama", "whole modules"), ("granite", "lora")]
SLOW = [("llama3", "pissa, tokens"), ("granite", "pissa, tokens"), ("llama3", "table"), ("neox", "biases")]


def make_adapter(base, out, name="lora"):
    """The tokens that the adapted model gives."""
    save_adapter(fresh_model(base), out, r=4, **CONFIGS[name])
    return greedy_of(loaded_by_peft(base, out), IDS, 4)


def parity(cli, *arguments):
    return cli("parity", *arguments, "--ids", IDS, "-n", 4, "--json").json


@pytest.mark.parametrize(("kind", "name"), QUICK + [pytest.param(*each, marks=pytest.mark.slow) for each in SLOW])
def test_an_adapter_is_merged(cli, checkpoint, tmp_path, kind, name):
    tokens = make_adapter(checkpoint(kind), tmp_path / "adapter", name)
    assert cli("export", checkpoint(kind), "--adapter", "adapter", "-o", "out", *SIZES).status == 0
    report = parity(cli, "out")
    assert (report["verdict"], report["ids"]) == ("match", tokens)
    assert parity(cli, "out", "--model", checkpoint(kind), "--shard", 1)["verdict"] == "diverged"


@pytest.mark.parametrize("place", ["beside its base", "alone"])
def test_an_adapter_as_the_model(cli, checkpoint, exported, tmp_path, place):
    if place != "alone":
        shutil.copytree(checkpoint(), tmp_path / "model")
    tokens = make_adapter(checkpoint(), tmp_path / "model")
    assert cli("export", "model", "-o", "out", *SIZES).status == 0
    report = parity(cli, "out")
    assert (report["verdict"], report["ids"]) == ("match", tokens)
    assert parity(cli, exported(), "--model", "model")["verdict"] == "diverged"


def test_another_models_adapter_is_refused(cli, checkpoint, tmp_path):
    make_adapter(checkpoint(num_hidden_layers=5), tmp_path / "adapter")
    assert cli("export", checkpoint(), "--adapter", "adapter", "-o", "out").refused("does not fit", "layers.4")


def test_gguf_and_fp8_say_what_to_give(cli, checkpoint, exported, tmp_path):
    (tmp_path / "gguf").mkdir()
    (tmp_path / "gguf/model.gguf").write_bytes(b"GGUF")
    altered_checkpoint(checkpoint(), tmp_path / "fp8", quantization_config={"quant_method": "fp8"})
    for model, word in (("gguf", "GGUF"), ("gguf/model.gguf", "GGUF"), ("fp8", "fp8")):
        assert cli("export", model, "-o", "out").refused(word, "float checkpoint")
        assert cli("parity", exported(), "--model", model).refused(word, "float checkpoint")
