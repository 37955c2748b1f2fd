"""A bundle's config.json against the model's."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.test_layout import RUN_AND_LIST_MODULES


@pytest.fixture
def with_config(exported, tmp_path):
    def make(kind="llama", without=(), **fields):
        bundle = shutil.copytree(exported(kind), tmp_path / "b")
        config = json.loads((bundle / "config.json").read_text()) | fields
        (bundle / "config.json").write_text(json.dumps({key: config[key] for key in config if key not in without}))
        return bundle

    return make


@pytest.fixture
def inspected(cli, with_config, checkpoint):
    def inspect(kind="llama", **changes):
        return cli("inspect", with_config(kind, **changes), "--model", checkpoint(kind), "--no-verify", "--json").json

    return inspect


@pytest.mark.parametrize(
    ("kind", "changes", "told"),
    [
        ("llama", {"rms_norm_eps": 1e-5}, ["rms_norm_eps", 1e-5, 1e-6]),
        ("llama", {"hidden_act": "gelu"}, ["hidden_act", "gelu", "silu"]),
        ("mistral", {"sliding_window": None}, ["sliding_window", None, 6]),
        ("granite", {"without": ["logits_scaling"]}, ["logits_scaling", 1, 4]),
    ],
)
def test_a_field_that_changes_the_result(inspected, kind, changes, told):
    report = inspected(kind, **changes)
    [found] = report["findings"]
    assert (report["verdict"], found["cause"], found["confirmed"]) == ("diverged", "config-field", False)
    assert list(found["values"].values()) == told


@pytest.mark.parametrize(
    "changes",
    [
        {"dtype": "float16", "transformers_version": "4.40.0", "use_cache": False, "attention_dropout": 0.1},
        {"without": ["head_dim", "mlp_bias", "rope_parameters"], "rope_theta": 500000, "rope_scaling": None},
        {"max_position_embeddings": 32, "tie_word_embeddings": True, "pad_token_id": 0, "exported_by": "someone"},
        {"sliding_window": 4},  # which a Llama does not read
    ],
)
def test_fields_and_spellings_that_do_not(inspected, changes):
    assert inspected(**changes)["verdict"] == "match"


def test_another_type_is_a_note_since_a_conversion_may_be_sound(inspected):
    report = inspected("granite", model_type="llama")
    assert report["findings"] == []
    assert ["not compared" in note["message"] for note in report["notes"]] == [True]


def test_comparing_them_loads_no_pytorch(with_config, checkpoint):
    command = ["inspect", with_config(rms_norm_eps=0.1), "--model", checkpoint(), "--no-verify"]
    printed = subprocess.run([sys.executable, "-c", RUN_AND_LIST_MODULES, *command], capture_output=True, text=True)
    assert printed.stdout.splitlines()[-1] == "1 []"
