import json
import shutil

import pytest

from context_bins import open_bundle
from tests.support.foreign import with_quantized_edges
from tests.support.models import some_ids


def genie_config(context=None, htp=None):
    context = {"size": 32, "n-vocab": 384, "eos-token": 2} | (context or {})
    htp = {"kv-dim": 16, "pos-id-dim": 8, "rope-theta": 500000} | (htp or {})
    return json.dumps({"dialog": {"context": context, "engine": {"backend": {"QnnHtp": htp}}}})


@pytest.fixture
def bundle(exported, tmp_path):
    return shutil.copytree(exported(), tmp_path / "b", ignore=shutil.ignore_patterns("bundle.json"))


@pytest.mark.parametrize(
    ("changes", "cause", "words"),
    [
        ({"htp": {"rope-theta": 10000}}, "rope-theta", "10000, and the model's is 500000"),
        ({"htp": {"kv-dim": 64}}, None, "kv-dim 64"),
        ({"htp": {"pos-id-dim": 16}}, None, "graphs have 8"),
        ({"context": {"n-vocab": 300}}, None, "n-vocab 300"),
        ({"context": {"size": 4096}}, None, "size 4096"),
        ({"context": {"eos-token": [7, 8]}}, "stop-token", "[2]"),
    ],
)
def test_genies_config_against_graphs_and_model(cli, bundle, changes, cause, words):
    (bundle / "genie_config.json").write_text(genie_config())
    assert cli("inspect", bundle).status == 0
    (bundle / "genie_config.json").write_text(genie_config(**changes))
    [found] = cli("inspect", bundle, "--json").json["findings"]
    assert found["cause"] == cause
    assert words in found["message"]


def test_a_shipped_value_outranks_the_model_and_a_flag_outranks_both(bundle):
    (bundle / "genie_config.json").write_text(genie_config(htp={"rope-theta": 777}))
    assert open_bundle(bundle).rope.rope_theta == 777
    assert open_bundle(bundle, rope_theta=5).rope.rope_theta == 5


@pytest.mark.parametrize(("factor", "causes"), [(32, ["rope-scaling"]), (8, [])])
def test_the_published_llama_3_2_factor(cli, samples, tmp_path, factor, causes):
    scaling = {"rope_type": "llama3", "factor": factor, "original_max_position_embeddings": 8192}
    (tmp_path / "config.json").write_text(json.dumps({"rope_theta": 5e5, "rope_scaling": scaling, "head_dim": 64}))
    report = cli("inspect", samples / "genie-configs/genie_llama_v3_2_1b_instruct.json", "--model", tmp_path, "--json")
    assert [found["cause"] for found in report.json["findings"]] == causes


def test_differing_encodings_are_notes(cli, layout):
    report = cli("inspect", layout("legacy-quantized"), "--json").json
    assert report["verdict"] == "match"
    assert {note["tensor"] for note in report["notes"]} == {"input_ids", "past_key_0_h0"}


def test_a_mask_that_cannot_block(cli, exported, checkpoint, tmp_path):
    bundle = with_quantized_edges(exported(), checkpoint(), tmp_path / "b", some_ids(9), mask_depth=4)
    [found] = cli("inspect", bundle, "--json").json["findings"]
    assert (found["cause"], found["tensor"]) == ("mask-weak", "attention_mask")


def test_a_wrong_theta_is_told_with_its_key(cli, bundle):
    (bundle / "genie_config.json").write_text(genie_config(htp={"rope-theta": 777}))
    [found] = cli("inspect", bundle, "--json").json["findings"]
    assert "set `dialog.engine.backend.QnnHtp.rope-theta` to" in found["fix"]
    assert ["input_ids" in cli("inspect", bundle, *flags).out for flags in ((), ["--tensors"])] == [False, True]
