"""Dumps of ids and logits alone."""

import numpy as np
import pytest

from parity import check_dump
from qnn_runner import open_bundle
from tests.support import faults, host_faults
from tests.support.graph_faults import change_weight, edited_copy, noise
from tests.support.host import App
from tests.support.models import some_ids, true_logits

IDS_AND_LOGITS = {"keep": lambda call, side, name: name in ("input_ids", "logits")}
GRAPH_FAULTS = ["norm-epsilon", "activation", "attention-scale", "head-grouping", "rope-pairing in the graph"]
# The same logits come of a cache with no rows, and of a mask that opens only empty slots.
LOOK_ALIKE = {"kv-stale", "kv-shifted", "mask-alignment", "mask-encoding"}


@pytest.mark.slow
@pytest.mark.parametrize("name", [*(name for name in host_faults.FAULTS if name != "encoding-mismatch"), *GRAPH_FAULTS])
def test_a_cause_is_found_behind_the_logits(exported, checkpoint, tmp_path, name):
    subject = faults.Subject(exported(shards=4 if name == "shard-order" else 2), checkpoint(), ())
    planted = faults.FAULTS[name](np.random.default_rng(5), subject)
    if name == "mask-weak":
        planted.habits["blocked"] = -5.0
    bundle = faults.faulty_bundle(subject, [planted], tmp_path)
    app = App(bundle, checkpoint(), **planted.habits)
    app.generate(some_ids(11), 5)
    report = check_dump(subject.open(bundle), app.write(tmp_path / "dump", **IDS_AND_LOGITS))
    [found] = report.findings
    assert (found.cause, found.origin) == (planted.cause, planted.origin) or (
        name in LOOK_ALIKE and name in found.evidence[-1]
    )
    assert found.confirmed or name in LOOK_ALIKE
    assert not found.confirmed or found.shard in (planted.shard, None)


@pytest.mark.parametrize("top", [None, 8])
def test_logits_are_held_to_their_floor(exported, checkpoint, tmp_path, top):
    faint = edited_copy(exported(), tmp_path / "b", change_weight("model.layers.1.mlp.up_proj.weight", noise(0.01)))
    reports = []
    for bundle in (exported(), faint):
        app = App(bundle, checkpoint())
        app.generate(some_ids(11), 4)
        reports.append(check_dump(open_bundle(exported()), app.write_logits(tmp_path / str(len(reports)), top)))
    assert [report.verdict for report in reports] == ["match", "diverged"]
    assert (reports[1].logits.kl < 1e-3, reports[1].findings[0].cause) == (True, None)
    assert ("best logits only" in reports[0].coverage.scope) == bool(top)


@pytest.mark.parametrize(("theta", "words"), [(10000, "Set RoPE theta"), (1, "integer division")])
@pytest.mark.parametrize("write", [App.write, lambda app, folder: app.write_logits(folder, top=8)])
def test_theta_and_what_it_usually_means(exported, checkpoint, tmp_path, theta, words, write):
    app = App(
        exported(), checkpoint(), on_positions=lambda call: setattr(call, "frequencies", theta ** -(np.arange(8) / 8))
    )
    app.generate(some_ids(11), 4)
    [found] = check_dump(open_bundle(exported()), write(app, tmp_path / "dump")).findings
    assert (found.cause, found.confirmed, found.values["theta"]) == ("rope-theta", True, pytest.approx(theta, rel=1e-3))
    assert words in found.fix
    assert "Genie" not in found.fix


def test_a_whole_prompt_in_one_call(cli, exported, checkpoint, tmp_path):
    ids, dump = some_ids(20), tmp_path / "dump"
    dump.mkdir()
    np.array(ids, np.int32).tofile(dump / "0.ids")
    true_logits(checkpoint(), ids)[-1].tofile(dump / "0.logits")
    np.array([7], np.int32).tofile(dump / "1.ids")
    (dump / "1.logits").write_bytes(bytes(1000))
    assert "Not checked: the last step, 1" in cli("parity", exported(), "--dump", dump).out
    assert cli("parity", exported(), "--dump", dump).status == 0
    (dump / "1.ids").rename(dump / "3.ids")
    assert cli("parity", exported(), "--dump", dump).refused("not numbered")
