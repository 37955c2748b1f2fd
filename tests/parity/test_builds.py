"""`compare`, and the gates for a team's CI."""

from importlib.metadata import version
from xml.etree import ElementTree

import pytest

from graph_split import export
from qnn_runner.tokenizer import sample_prose
from tests.support.graph_faults import change_weight, edited_copy, noise
from tests.support.models import altered_checkpoint, some_ids

IDS = ["--ids", some_ids(13), "-n", 6]


@pytest.mark.parametrize("other", [{"shards": 3, "chunk": 4}, {"shards": 1, "context": 48}])
def test_builds_that_are_cut_differently_agree(cli, exported, other):
    result = cli("compare", exported(), exported(**other), *IDS, "--json")
    assert (result.status, result.json["findings"]) == (0, [])
    assert result.json["logits"]["kl"] < 1e-8


def test_another_layout_agrees(cli, exported, layout, checkpoint):
    result = cli("compare", exported(), layout("legacy"), *IDS, "--model", checkpoint())
    assert (result.status, "Neither is clearly nearer" in result.out) == (0, True)


@pytest.mark.parametrize("module", ["self_attn.v_proj", "self_attn.o_proj", "mlp.down_proj"])
@pytest.mark.parametrize("layer", [0, 2, 3])
def test_a_change_in_one_layer_is_placed(cli, exported, checkpoint, tmp_path, layer, module):
    damage = change_weight(f"model.layers.{layer}.{module}.weight", noise(0.05))
    changed = edited_copy(exported(shards=3), tmp_path / "b", damage)
    result = cli("compare", exported(), changed, *IDS, "--no-verify", "--model", checkpoint(), "--json")
    [finding] = result.json["findings"]
    assert (result.status, finding["layers"][0], result.json["nearer"]) == (1, layer, "first")


@pytest.mark.slow
def test_a_change_in_one_layer_of_a_quantized_build_is_placed(cli, exported, checkpoint, tmp_path):
    def damage(name, old):
        return old.flip(0) if name.endswith("layers.2.mlp.up_proj.weight") else old

    other = altered_checkpoint(checkpoint(), tmp_path / "other", weights=damage)
    changed = export(other, tmp_path / "b", shards=3, chunk=8, context=32, precision="w8a16")
    assert cli("compare", exported(precision="w8a16"), changed, *IDS, "--json").json["findings"][0]["layers"][0] == 2


def test_more_bits_are_nearer(cli, exported, checkpoint):
    builds = exported(precision="w4a16"), exported(precision="w8a16")
    assert cli("compare", *builds, *IDS, "--model", checkpoint(), "--json").json["nearer"] == "second"


def test_other_models_are_refused(cli, exported):
    assert cli("compare", exported(), exported("llama-biased"), *IDS).refused("two builds of one model")


@pytest.mark.parametrize(
    ("precision", "gate", "status"),
    [
        ("float", ["--max-kl", 1e-6, "--min-top1", 1], 0),
        ("w4a16", [], 0),
        ("w4a16", ["--max-kl", 1e-6], 1),
        ("w4a16", ["--min-top1", 1], 1),
    ],
)
def test_the_gates_of_eval(cli, exported, tmp_path, precision, gate, status):
    (tmp_path / "text").write_text(sample_prose())
    bundle = exported() if precision == "float" else exported(precision=precision)
    result = cli("eval", bundle, "--text", "text", "-n", 60, *gate, "--json")
    assert (result.status, len(result.json["missed"])) == (status, status)


def test_junit(cli, exported, tmp_path):
    def failing():
        suite = ElementTree.parse(tmp_path / "ci/result.xml").find("testsuite")
        return [case.get("name") for case in suite if case.find("failure") is not None], suite.get("failures")

    assert cli("parity", exported(), *IDS, "--junit", "ci/result.xml").status == 0
    assert failing() == ([], "0")
    damaged = edited_copy(exported(), tmp_path / "b", change_weight("model.layers.2.mlp.up_proj.weight", noise(2)))
    assert cli("parity", damaged, *IDS, "--no-verify", "--junit", "ci/result.xml").status == 1
    assert failing() == (["shard 2"], "1")
    (tmp_path / "mine.xml").write_text("<mine/>")
    assert cli("parity", exported(), *IDS, "--junit", "mine.xml").refused("mine.xml", "would be lost")


def test_version(cli):
    assert cli("--version").out == f"qnn-runner {version('qnn-runner')}\n"
