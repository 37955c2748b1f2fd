"""States that the real Genie saves, on the emulator."""

import json
import shutil
from functools import cache

import numpy as np
import pytest

from context_bins import compile_bundle, open_bundle
from graph_split import export
from parity import check_dump
from tests.support import recipes
from tests.support.exporters import with_shuffled_matrix
from tests.support.genie import CONFIG_FAULTS, ask_genie, other_theta, rope_of
from tests.support.graph_faults import change_weight, edited_copy

PROMPT = "<s><|im_start|>u Why is the sky so blue?<|im_end|><|im_start|>a "
SIZES, PRECISIONS = {"shards": 3, "chunk": 8, "context": 96}, ["float", "w8a16"]
CACHE = "kv-slot-0.primary.qnn-htp"


def compiled(source, **options):
    return compile_bundle(open_bundle(source, verify=False, **options), source.with_name(f"{source.name}-bins"))


@pytest.fixture(scope="module")
def model(htp, checkpoint):
    return checkpoint("llama3", ascii_only=True)


@pytest.fixture(scope="module")
def bins(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("genie")
    return cache(lambda precision="float": compiled(export(model, folder / precision, precision=precision, **SIZES)))


@pytest.fixture(scope="module")
def healthy(bins, tmp_path_factory):
    ask_genie(bins(), [PROMPT], 6, state := tmp_path_factory.mktemp("saved") / "state")
    return state


@pytest.fixture
def judge(tmp_path):
    def ask(bundle, prompts=(PROMPT,), **how):
        ask_genie(bundle, prompts, 6, tmp_path / "state", **how)
        return check_dump(open_bundle(bundle), tmp_path / "state")

    return ask


def with_config(bundle, out, change):
    path = shutil.copytree(bundle, out) / "genie_config.json"
    config = json.loads(path.read_text())
    change(config["dialog"])
    path.write_text(json.dumps(config))
    return out


def hot(dialog):
    dialog["sampler"] |= {"greedy": False, "temp": 1.0, "top-k": 40}


@pytest.mark.slow
@pytest.mark.parametrize("precision", PRECISIONS)
def test_three_healthy_turns_match_and_say_what_is_unseen(bins, judge, precision):
    report = judge(bins(precision), [PROMPT, "Oo, look...", "<|im_start|>u No<|im_end|><|im_start|>a "])
    assert (report.verdict, report.findings) == ("match", [])
    assert "the last layer and the logits were not checked directly" in report.coverage.scope


@pytest.mark.parametrize("cause", CONFIG_FAULTS)
@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_wrong_config_is_named_in_its_own_words(bins, judge, precision, cause):
    [found] = judge(bins(precision), change=CONFIG_FAULTS[cause]).findings
    key, shard = {"tokenizer-mismatch": ("bos-token", 1), "shard-order": ("ctx-bins", 2)}.get(cause, (cause, 1))
    assert (found.cause, found.confirmed, found.shard) == (cause, True, shard)
    assert found.fix.startswith("In genie_config.json") and f".{key}`" in found.fix


@pytest.mark.slow
@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_damaged_matrix_is_placed(bins, judge, tmp_path, precision):
    source = bins(precision).with_name(precision)
    [found] = judge(compiled(with_shuffled_matrix(source, tmp_path / "damaged", "layers.2.mlp.up_proj"))).findings
    assert found.layers in ((2, 2), (2, 3))
    assert (found.shard, found.confirmed, found.values["first_wrong_layer"]) == (2, False, 3)


@pytest.mark.slow
def test_inspect_and_genie_agree_on_a_second_stop_id(cli, bins, model, healthy, tmp_path):
    other = shutil.copytree(model, tmp_path / "model")
    (other / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 3]}))
    listed = with_config(bins(), tmp_path / "listed", lambda dialog: dialog["context"].update({"eos-token": [2, 3, 4]}))
    for bundle, causes in ((bins(), ["stop-token"]), (listed, [])):
        for command in (["inspect"], ["parity", "--genie", "-p", "Hi", "-n", 2], ["parity", "--dump", healthy]):
            result = cli(*command, bundle, "--model", other, "--no-verify", "--json")
            assert (result.status, [each["cause"] for each in result.json["findings"]]) == (len(causes), causes)
    assert cli("parity", bins(), "--dump", healthy, "--max-kl", 1).refused("--max-kl")


@pytest.mark.slow
def test_damage_to_a_state_above_the_sensitivity_costs_the_match(bins, judge, healthy, tmp_path):
    source = bins().with_name("float")
    sensitivity = check_dump(open_bundle(bins()), healthy).coverage.sensitivity
    for layer, files in ((1, "*Token*.onnx"), (3, "*Prompt*.onnx")):
        scaled = change_weight(f"model.layers.{layer}.self_attn.v_proj.weight", lambda old: old * (1 + 2 * sensitivity))
        damaged = edited_copy(source, tmp_path / str(layer), scaled, files)
        assert (
            judge(compile_bundle(open_bundle(damaged, verify=False), tmp_path / f"bins{layer}")).verdict == "diverged"
        )
        shutil.rmtree(tmp_path / "state")


@pytest.mark.slow
def test_a_rotated_model(model, judge, tmp_path):
    changed = recipes.Model(model)
    for name in ("r1", "r2"):
        recipes.CHANGES[name](changed)
    bundle = compiled(recipes.export_changed(changed, tmp_path / "x", "w4a16", **SIZES), model=model)
    report = judge(bundle)
    assert report.verdict == "match"
    assert any("rotated basis" in note.message for note in report.notes)
    shutil.rmtree(tmp_path / "state")
    assert [found.cause for found in judge(bundle, change=other_theta).findings] == ["rope-theta"]


@pytest.mark.slow
def test_a_damaged_head_shows_in_the_chosen_tokens(bins, checkpoint, cli, judge, tmp_path):
    source = export(checkpoint(ascii_only=True), tmp_path / "source", **SIZES)
    bundle = compiled(with_shuffled_matrix(source, tmp_path / "damaged", "lm_head"))
    assert judge(bundle).verdict == "inconclusive"
    found = cli("parity", bundle, "-p", "Why?", "-n", 6, "--genie", "--json").json["findings"][-1]
    assert (found["shard"], found["cause"]) == (3, None)


def test_sampling_is_no_fault(bins, cli, judge, tmp_path):
    assert judge(with_config(bins(), tmp_path / "hot", hot)).verdict == "match"
    assert cli("parity", bins(), "--dump", "state", "--json").json["verdict"] == "inconclusive"
    assert cli("parity", bins(), "--dump", "state", "--forced-tokens").status == 0


def test_a_wrong_config_beside_a_right_state(bins, healthy, tmp_path):
    report = check_dump(open_bundle(with_config(bins(), tmp_path / "far", other_theta)), healthy)
    assert report.verdict == "match"
    assert any("another config" in note.message for note in report.notes)

    def too_faint_to_show(dialog):
        rope_of(dialog)["rope-theta"] = 50020

    report = check_dump(open_bundle(with_config(bins(), tmp_path / "near", too_faint_to_show)), healthy)
    assert [found.cause for found in report.findings] == ["rope-theta"]


@pytest.mark.slow
def test_genie_is_run_with_the_users_config(bins, cli, tmp_path):
    def with_a_phones_paths(dialog):
        binary = dialog["engine"]["model"]["binary"]
        binary["ctx-bins"] = [f"/data/local/tmp/app/{name}" for name in binary["ctx-bins"]]

    asked = ("-p", "Why is the sky so blue?", "-n", 4, "--genie", "--json")
    report = cli("parity", with_config(bins(), tmp_path / "a", with_a_phones_paths), *asked).json
    assert (report["verdict"], report["backend"], report["ids"]) == ("match", "Genie", report["reference"]["ids"])
    [found] = cli("parity", with_config(bins(), tmp_path / "b", other_theta), *asked).json["findings"]
    assert (found["cause"], found["values"]["theta"]) == ("rope-theta", pytest.approx(10000, rel=0.01))
    unknown_key = with_config(bins(), tmp_path / "c", lambda dialog: dialog.update(colour="red"))
    assert cli("parity", unknown_key, *asked).refused("Genie refuses the config", "colour")
    lacking = with_config(bins(), tmp_path / "d", lambda dialog: dialog["engine"]["model"]["binary"]["ctx-bins"].pop(2))
    assert cli("parity", lacking, *asked).refused("does not list", "Add PromptProcessor_2_of_")
    assert cli("parity", bins(), "--ids", "1,2", "--genie").refused("text")


@pytest.mark.parametrize(
    ("file", "change", "words"),
    [
        (CACHE, lambda data: data[:-100], "It is cut"),
        (CACHE, lambda data: data[:9], "is cut"),
        (CACHE, lambda data: data[:4] + b"\1\2" + data[6:], "QAIRT 2.51"),
        (CACHE, None, "without its file"),
        ("token-history-slot-0", lambda data: data[:-4], "not the ids"),
        ("token-history-slot-0", lambda data: np.int32(9999).tobytes() + data[4:], "vocabulary"),
        ("dialog.json", lambda data: data.replace(b"n-past", b"past"), "n-past"),
    ],
)
def test_a_cut_or_unknown_state_is_refused(bins, cli, healthy, tmp_path, file, change, words):
    path = shutil.copytree(healthy, tmp_path / "state") / file
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    assert cli("parity", bins(), "--dump", "state").refused(words)


def test_another_bundles_state_is_refused(bins, cli, healthy):
    assert cli("parity", bins("w8a16"), "--dump", healthy).refused("another bundle")
