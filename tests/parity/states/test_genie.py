"""States that the real Genie saves, on the emulator."""

import json
import shutil
from functools import cache

import numpy as np
import pytest

from context_bins import compile_bundle, open_bundle
from graph_split import export
from parity import check_dump, check_genie
from tests.support import recipes
from tests.support.exporters import with_shuffled_matrix
from tests.support.genie import CONFIG_FAULTS, added_bos, ask_genie, other_theta, rope_of, with_a_forecast
from tests.support.graph_faults import change_weight, edited_copy
from tests.support.layouts import stand_in_bundle, with_a_tensor_for_each_head, with_forecast_embeddings

pytestmark = pytest.mark.slow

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
    dialog["sampler"] |= {"greedy": True, "temp": 1.0, "top-k": 40}  # Genie ignores the first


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


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_damaged_matrix_is_placed(bins, judge, tmp_path, precision):
    source = bins(precision).with_name(precision)
    [found] = judge(compiled(with_shuffled_matrix(source, tmp_path / "damaged", "layers.2.mlp.up_proj"))).findings
    assert found.layers in ((2, 2), (2, 3))
    assert (found.shard, found.confirmed, found.values["first_wrong_layer"]) == (2, False, 3)


def test_inspect_and_genie_agree_on_a_second_stop_id(cli, bins, model, healthy, tmp_path):
    other = shutil.copytree(model, tmp_path / "model")
    (other / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 3]}))
    listed = with_config(bins(), tmp_path / "listed", lambda dialog: dialog["context"].update({"eos-token": [2, 3, 4]}))
    for bundle, causes in ((bins(), ["stop-token"]), (listed, [])):
        for command in (["inspect"], ["parity", "--genie", "-p", "Hi", "-n", 2], ["parity", "--dump", healthy]):
            result = cli(*command, bundle, "--model", other, "--no-verify", "--json")
            assert (result.status, [each["cause"] for each in result.json["findings"]]) == (len(causes), causes)
    assert cli("parity", bins(), "--dump", healthy, "--max-kl", 1).refused("--max-kl")


def test_a_wrong_stop_id_is_told_beside_a_fault_in_the_rows(bins, judge, tmp_path):
    never_stops = with_config(bins(), tmp_path / "b", lambda dialog: dialog["context"].update({"eos-token": [7]}))
    findings = judge(never_stops, change=CONFIG_FAULTS["shard-order"]).findings
    assert sorted(found.cause for found in findings) == ["shard-order", "stop-token"]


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
        (CACHE, lambda data: data[:4] + b"\1\2" + data[6:], "QAIRT 2.48 to 2.51"),
        (CACHE, None, "without its file"),
        ("token-history-slot-0", lambda data: data[:-1], "is cut"),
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


def causes(report):
    return report.verdict, [found.cause for found in report.findings]


HEALTHY, WRONG_THETA = ("match", []), ("diverged", ["rope-theta"])
TWINS = [pytest.param(lambda _: None, HEALTHY, id="healthy"), pytest.param(other_theta, WRONG_THETA, id="wrong theta")]


def test_greedy_does_not_make_genie_greedy(bins, tmp_path):
    report = check_genie(open_bundle(with_config(bins(), tmp_path / "hot", hot)), "Why?", 6)
    assert report.generated.ids != report.reference.ids
    assert causes(report) == HEALTHY
    assert any("which Genie ignores" in note.message for note in report.notes)


def test_only_a_bos_that_the_user_doubles_is_a_fault(bins, tmp_path):
    bundle = open_bundle(with_config(bins(), tmp_path / "b", added_bos))
    report = check_genie(bundle, "Why?", 2)
    assert (causes(report), report.prompt_ids[:2]) == (HEALTHY, [1, 3])
    assert any("own was left out" in note.message for note in report.notes)
    report = check_genie(bundle, PROMPT, 2, raw=True)
    assert ["BOS twice" in each.message for each in (*report.findings, *report.notes)].count(True) == 1
    assert causes(report) == ("diverged", ["tokenizer-mismatch"])


def test_a_wrong_template_shows_behind_the_configs_bos(bins, tmp_path):
    template = with_config(bins(), tmp_path / "b", added_bos) / "chat_template.jinja"
    template.write_text(template.read_text().replace("<|im_end|>", ""))
    assert causes(check_genie(open_bundle(template.parent, verify=False), "Why?", 2))[1] == ["template-mismatch"]


@pytest.mark.parametrize(("change", "expected"), TWINS)
@pytest.mark.parametrize("name", ["config.json", "text-generator.json"])
def test_a_config_of_any_name_is_run(bins, tmp_path, name, change, expected):
    config = with_config(bins(), tmp_path / "b", change) / "genie_config.json"
    root = "text-generator" if name == "text-generator.json" else "dialog"
    config.with_name(name).write_text(config.read_text().replace('"dialog"', f'"{root}"'))
    config.unlink()
    report = check_genie(open_bundle(config.parent, verify=False), "Why?", 2)
    assert causes(report) == expected
    assert all(found.fix.startswith(f"In {name}, set `{root}.") for found in report.findings)


def test_configs_that_are_not_run_are_checked_and_fixed(bins, cli, tmp_path):
    bundle = shutil.copytree(bins(), tmp_path / "b")
    text = (bundle / "genie_config.json").read_text()
    (bundle / "other.json").write_text(text)
    report = check_genie(open_bundle(bundle), "Why?", 2)
    assert causes(report) == HEALTHY
    assert any("not with other.json" in note.message for note in report.notes)

    (bundle / "other.json").write_text(text.replace("50000.0", "10000"))
    (bundle / "third.json").write_text(text.replace("384", "300"))
    [found] = check_genie(open_bundle(bundle), "Why?", 2).findings
    assert "third.json has n-vocab 300" in found.message
    assert cli("fix", bundle, "-o", "fixed", "--ids", "1,5,9", "-n", 1).status == 0
    for name in ("genie_config.json", "other.json", "third.json"):
        assert json.loads((tmp_path / "fixed" / name).read_text()) == json.loads(text)


@pytest.mark.parametrize(("change", "expected"), TWINS)
def test_a_state_in_the_layout_of_2_48(bins, tmp_path, change, expected):
    """`make interop-genie` has that release write one."""
    ask_genie(bins(), [PROMPT], 3, state := tmp_path / "state", change)
    (state / CACHE).rename(state / "kv-cache.primary.qnn-htp")
    ids = (state / "token-history-slot-0").rename(state / "token-history")
    ids.write_bytes(ids.read_bytes()[:-4])
    report = check_dump(open_bundle(bins()), state)
    assert causes(report) == expected
    assert report.generated.ids[-1] == json.loads((state / "dialog.json").read_text())["last-tok"]


def stopped(bundle, state, tokens, change=lambda _: None, later=()):
    """By a stop sequence, which is that slice of the answer. Each of these tokens has two letters."""
    sequence = ask_genie(bundle, [PROMPT], 6, change=change)[2 * tokens.start : 2 * tokens.stop]
    ask_genie(bundle, [PROMPT, *later], 6, state, lambda d: (change(d), d.update({"stop-sequence": [sequence]})))
    rows = int(np.fromfile(state / CACHE, "<u2", 8)[-1])
    assert rows - json.loads((state / "dialog.json").read_text())["n-past"] == len(tokens)
    return state


@pytest.mark.parametrize(("change", "expected"), TWINS)
@pytest.mark.parametrize("tokens", [range(1), range(2, 4)], ids=str)
def test_a_state_after_a_stop_sequence(bins, tmp_path, tokens, change, expected):
    report = check_dump(open_bundle(bins()), stopped(bins(), tmp_path / "state", tokens, change))
    assert causes(report) == expected


def test_a_stop_sequence_in_one_of_two_turns(bins, cli, tmp_path):
    state = stopped(bins(), tmp_path / "first", range(3, 4), later=["Oo"])
    assert cli("parity", bins(), "--dump", state).refused("stop-sequence", "after the first turn")
    last_turns_token = ask_genie(bins(), [PROMPT, "Oo"], 2)[4:6]
    ask_genie(bins(), [PROMPT, "Oo"], 2, tmp_path / "last", lambda d: d.update({"stop-sequence": [last_turns_token]}))
    assert json.loads((tmp_path / "last/dialog.json").read_text())["n-generated"] == 1
    assert check_dump(open_bundle(bins()), tmp_path / "last").verdict == "match"


@pytest.fixture(scope="module")
def per_head(htp, checkpoint, tmp_path_factory):
    """With so many heads that the names' order is not the numbers'."""
    sizes = {"num_attention_heads": 12, "num_key_value_heads": 12, "hidden_size": 96, "num_hidden_layers": 2}
    model, folder = checkpoint(ascii_only=True, **sizes), tmp_path_factory.mktemp("heads")
    whole = stand_in_bundle(model, folder / "whole")
    return compiled(edited_copy(whole, folder / "apart", with_a_tensor_for_each_head), model=model)


@pytest.mark.parametrize(("change", "expected"), TWINS)
def test_a_tensor_for_each_head(per_head, tmp_path, change, expected):
    assert causes(check_genie(open_bundle(with_config(per_head, tmp_path / "b", change)), "Why?", 3)) == expected


@pytest.fixture(scope="module")
def speculative(model, tmp_path_factory):
    """Its forecast prefix is the cache of three tokens."""
    folder = tmp_path_factory.mktemp("speculative")
    source = edited_copy(stand_in_bundle(model, folder / "plain"), folder / "onnx", with_forecast_embeddings)
    bundle = compiled(source, model=model)
    ask_genie(bundle, ["abc"], 1, folder / "state")
    (bundle / "forecast-prefix").mkdir()
    shutil.copy(folder / "state" / CACHE, bundle / "forecast-prefix/kv-cache.primary.qnn-htp")
    return with_config(bundle, folder / "bins", with_a_forecast)


@pytest.mark.parametrize(("change", "expected"), TWINS)
def test_the_prompt_after_a_forecast_prefix(speculative, tmp_path, change, expected):
    report = check_genie(open_bundle(with_config(speculative, tmp_path / "b", change)), "Why?", 8)
    assert causes(report) == expected
    assert "no speculative decoding" in report.coverage.scope


def test_a_sliding_cache_is_refused_before_genie_runs(bins, cli, exported, healthy, tmp_path):
    bundle = compile_bundle(open_bundle(exported("gemma3", shards=1)), tmp_path / "b")
    assert cli("parity", bundle, "--genie").refused("a sliding cache", "without --genie")
    assert cli("parity", bundle, "--dump", healthy).refused("a sliding cache")
    assert cli("parity", bundle, "--ids", "1,5,9", "-n", 1).status == 0
