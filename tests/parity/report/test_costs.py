"""What each finding costs, against the same app or bundle run without that fault."""

import numpy as np
import pytest

from context_bins.model.logits import kl_divergence
from graph_split import export
from parity import check_dump, check_run
from parity.repair import costs
from parity.report.page import render_page
from qnn_cli.render import show_report
from qnn_runner import OrtBackend, open_bundle
from tests.support.graph_faults import change_weight, edited_copy, noise
from tests.support.host import App
from tests.support.models import altered_checkpoint, some_ids, true_logits

PROMPT, ANSWER = some_ids(7), some_ids(9, seed=1)[1:]
HARMLESS, NOT_ACCOUNTED = "too little to explain garbage", "do not account for the damage"


def damage(layer, share):
    return {"edits": [change_weight(f"model.layers.{layer}.mlp.up_proj.weight", noise(share))]}


def theta(value):
    return {"on_positions": lambda call: setattr(call, "frequencies", value ** -(np.arange(8) / 8))}


def exchange_keys_and_values(call):
    call.past = {(kind, *at): call.past["value" if kind == "key" else "key", *at] for kind, *at in call.past}


def blind_to_the_past(call):
    call.mask[:, : call.slots] = -100


SWAPPED, BLIND = {"on_real": exchange_keys_and_values}, {"on_real": blind_to_the_past}


@pytest.fixture(scope="module")
def sure(checkpoint, tmp_path_factory):
    """A model whose logits are as far apart as a trained one's."""
    folder = tmp_path_factory.mktemp("sure")
    model = altered_checkpoint(checkpoint(), folder / "m", lambda name, old: old * 5 if "lm_head" in name else old)
    return export(model, folder / "b", shards=2, chunk=8, context=32), model


@pytest.fixture
def play(sure, tmp_path_factory):
    def with_faults(*faults, bundle=sure[0]):
        habits = {name: each for fault in faults for name, each in fault.items() if name != "edits"}
        for edit in (edit for fault in faults for edit in fault.get("edits", ())):
            bundle = edited_copy(bundle, tmp_path_factory.mktemp("edited") / "b", edit)
        app = App(bundle, sure[1], **habits)
        app.generate(PROMPT, len(ANSWER), forced=ANSWER)
        return app

    return with_faults


def kl_of(app):
    last = [call for call in app.calls if "logits" in call.outputs]
    logits = np.concatenate([call.part.decode("logits", call.outputs["logits"])[0, call.rows] for call in last])
    return kl_divergence(true_logits(app.checkpoint, PROMPT + ANSWER[:-1]), logits).mean()


def judged(app, folder):
    return check_dump(open_bundle(app.bundle, verify=False), app.write(folder), forced_tokens=True)


def printed(report, capsys):
    show_report(report)
    return " ".join(capsys.readouterr().out.split()), render_page(report)


@pytest.mark.parametrize(
    ("faint", "gross", "causes"),
    [
        (damage(0, 0.01), damage(3, 3), ["weights-differ", "weights-differ"]),
        (damage(0, 0.01), SWAPPED, ["kv-swapped", "weights-differ"]),
        (theta(480000), BLIND, ["mask-alignment", "rope-theta"]),
        (theta(480000), damage(2, 3), ["weights-differ", "rope-theta"]),
    ],
)
def test_a_harmless_fault_that_comes_first_is_told_last(play, tmp_path, capsys, faint, gross, causes):
    report = judged(app := play(faint, gross), tmp_path)
    first, second = report.findings
    assert [first.cause, second.cause] == causes
    assert first.values["cost_kl"] == pytest.approx(kl_of(app) - kl_of(play(faint)), rel=1e-3)
    assert second.values["cost_kl"] == pytest.approx(max(kl_of(app) - kl_of(play(gross)), 0), abs=0.02)
    assert second.values["alone_kl"] == pytest.approx(kl_of(play(faint)), rel=1e-2)
    for shown in printed(report, capsys):
        assert (shown.count("Cost:"), shown.count(HARMLESS), NOT_ACCOUNTED in shown) == (2, 1, False)


def test_two_gross_faults_do_not_make_each_other_harmless(play, tmp_path, capsys):
    report = judged(play(damage(0, 30), damage(3, 30)), tmp_path)
    assert [found.layer for found in report.findings] == [0, 3]
    assert HARMLESS not in printed(report, capsys)[0]


def test_two_faults_that_cannot_be_parted_have_no_cost(play, tmp_path):
    report = judged(play(SWAPPED, {"blocked": -1.0}), tmp_path)
    assert [found.values.get("cost_kl") for found in report.findings] == [None, None]


def test_a_fault_in_the_token_graphs_alone(play, sure, tmp_path):
    [edit] = damage(1, 1)["edits"]
    app = play(bundle=edited_copy(sure[0], tmp_path / "b", edit, "Token*.onnx"))
    [found] = judged(app, tmp_path / "dump").findings
    assert found.values["cost_kl"] == pytest.approx(kl_of(app), rel=1e-3)


def test_trials_follow_their_findings(play):
    bundle = open_bundle(play(damage(3, 3)).bundle, rope_theta=480000, verify=False)
    report = check_run(bundle, OrtBackend(), PROMPT, 4)
    assert [found.cause for found in report.findings] == ["weights-differ", "rope-theta"]
    assert [(each.findings, "RoPE" in each.action) for each in report.repairs] == [([1], True), ([0], False)]


def test_loss_that_a_harmless_fault_does_not_account_for(play, sure, tmp_path, capsys):
    coarse = export(sure[1], tmp_path / "b", shards=2, chunk=8, context=32, precision="w4a16")
    for name, fault in (("faint", theta(400000)), ("gross", SWAPPED)):
        report = judged(app := play(fault, bundle=coarse), tmp_path / name)
        cost = kl_of(app) - kl_of(play(bundle=coarse))
        assert report.findings[0].values["cost_kl"] == pytest.approx(cost, rel=0.1, abs=0.05)
        assert [NOT_ACCOUNTED in shown for shown in printed(report, capsys)] == [name == "faint"] * 2


def test_a_healthy_run_is_not_run_again(play, tmp_path, monkeypatch):
    monkeypatch.delattr(costs, "ShardByShard")
    assert judged(play(), tmp_path).verdict == "match"
