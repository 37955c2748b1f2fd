"""A Genie config is known by its root key, and a folder may hold several."""

import json
import shutil

import pytest

from context_bins import open_bundle
from context_bins.bundles.descriptions import description_file
from context_bins.bundles.genie import find_genie_configs
from context_bins.model.checkpoint import copy_text_files

RIGHT, WRONG = 500000, 10000


def write(path, theta=RIGHT, root="dialog", files=(), **sections):
    engine = {"backend": {"QnnHtp": {"rope-theta": theta}}, "model": {"binary": {"ctx-bins": files}}}
    path.write_text(json.dumps({root: {"context": {"eos-token": 2}, "engine": engine} | sections}))
    return path


@pytest.fixture
def bundle(exported, tmp_path):
    return shutil.copytree(exported(), tmp_path / "b", ignore=shutil.ignore_patterns("bundle.json"))


@pytest.fixture
def inspect(cli, bundle, checkpoint):
    return lambda: cli("inspect", bundle, "--model", checkpoint(), "--json")


@pytest.mark.parametrize("root", ["dialog", "text-generator"])
@pytest.mark.parametrize("name", ["llama_v3.json", "config.json", "Genie_Config.JSON"])
def test_any_name(inspect, bundle, checkpoint, name, root):
    write(bundle / name, RIGHT, root)
    assert (inspect().json["verdict"], inspect().json["findings"]) == ("match", [])
    write(bundle / name, WRONG, root)
    [found] = inspect().json["findings"]
    assert (found["cause"], name in found["message"]) == ("rope-theta", True)
    assert open_bundle(bundle, model=checkpoint()).rope.rope_theta == WRONG


@pytest.mark.parametrize("wrong", [None, "genie_config.json", "genie_4k.json", "text-generator.json"])
def test_each_of_several_is_checked(inspect, bundle, wrong):
    for name, root in {"genie_config": "dialog", "genie_4k": "dialog", "text-generator": "text-generator"}.items():
        write(bundle / f"{name}.json", WRONG if f"{name}.json" == wrong else RIGHT, root)
    assert [found["values"]["config_file"] for found in inspect().json["findings"]] == ([wrong] if wrong else [])


def test_those_for_other_binaries_or_engines_are_named_and_not_accused(inspect, bundle):
    (bundle / "ours").mkdir()
    (bundle / "ours/llama.ctx").touch()
    write(bundle / "llama.json", RIGHT, files=["ours/llama.ctx"])
    write(bundle / "genie_config.json", WRONG, files=["qwen.ctx"])
    write(bundle / "draft.json", engine=[{"role": "draft"}, {"role": "target"}])
    write(bundle / "cpu.json", engine={"backend": {"type": "QnnGenAiTransformer"}})
    report = inspect().json
    assert report["findings"] == []
    unchecked = {note["message"].split()[0] for note in report["notes"] if "was not checked" in note["message"]}
    assert unchecked == {"genie_config.json", "draft.json", "cpu.json"}


def test_a_broken_config_is_named_and_other_files_are_not(inspect, bundle):
    (bundle / "genie_profile.json").write_text(json.dumps({"components": [{"dialog": {}}]}))
    (bundle / "chat.json").write_text(json.dumps({"dialog": ["Hello"]}))
    (bundle / "notes.json").write_text("{")
    assert inspect().status == 0
    assert find_genie_configs(bundle).own == ()
    config = write(bundle / "llama.json")
    config.write_text(config.read_text()[:-3])
    assert inspect().refused("llama.json", "not valid JSON")


def test_it_is_taken_for_no_other_file(checkpoint, tmp_path):
    write(tmp_path / "config.json")
    assert description_file(tmp_path / "config.bin") is None
    (tmp_path / "out").mkdir()
    copy_text_files([tmp_path, checkpoint()], tmp_path / "out")
    assert (tmp_path / "out/config.json").read_text() == (checkpoint() / "config.json").read_text()


@pytest.mark.parametrize(("top_k", "is_noted"), [(40, True), (1, False)])
def test_greedy_without_effect_is_a_note(inspect, bundle, top_k, is_noted):
    write(bundle / "llama.json", sampler={"greedy": True, "temp": 0.8, "top-k": top_k})
    report = inspect().json
    assert report["verdict"] == "match"
    assert any("which Genie ignores" in note["message"] for note in report["notes"]) == is_noted
