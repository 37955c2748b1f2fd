"""Folders from onnxruntime-genai's real builder."""

from functools import cache

import pytest

from tests.support.exporters import by_genai, with_shuffled_matrix
from tests.support.models import some_ids, true_greedy

pytestmark = pytest.mark.slow

IDS = some_ids(11)


@pytest.fixture(scope="module")
def built(checkpoint, tmp_path_factory):
    return cache(lambda precision: by_genai(checkpoint(), tmp_path_factory.mktemp("genai") / "out", precision))


@pytest.fixture
def check(cli, checkpoint):
    return lambda folder: (
        cli(
            "parity", folder, "--model", checkpoint(), "--ids", IDS, "-n", 4, "--chunk", 8, "--context", 32, "--json"
        ).json
    )


@pytest.mark.parametrize("precision", ["fp32", "int4"])
def test_healthy(built, check, checkpoint, precision):
    report = check(built(precision))
    assert report["verdict"] == "match"
    assert precision == "int4" or report["ids"] == true_greedy(checkpoint(), IDS, 4)


@pytest.mark.parametrize("precision", ["fp32", "int4"])
def test_a_damaged_matrix_is_placed(built, check, tmp_path, precision):
    [found] = check(with_shuffled_matrix(built(precision), tmp_path / "b", "layers.2.", "up_proj"))["findings"]
    assert (found["origin"], found["module"]) == ("graph", "model.layers.2.mlp.up_proj")


def test_a_tied_table_is_read_from_the_heads_packed_codes(checkpoint, cli, tmp_path):
    def check(folder):
        return cli("parity", folder, "--model", tied, "--ids", IDS, "-n", 4, "--context", 32, "--max-kl", 9, "--json")

    tied = checkpoint("llama3")
    folder = by_genai(tied, tmp_path / "out", "int4")
    assert b"GatherBlockQuantized" in (folder / "model.onnx").read_bytes()
    assert check(folder).json["verdict"] == "match"
    assert cli("split", folder / "model.onnx", "-o", "parts", "--shards", 2, "--chunk", 8).status == 0
    assert check("parts").json["verdict"] == "match"
    broken = check(with_shuffled_matrix(folder, tmp_path / "b", "lm_head")).json
    assert (broken["verdict"], broken["findings"][0]["module"]) == ("diverged", "model.embed_tokens")


def test_it_is_inspected_as_it_is(built, cli):
    assert cli("inspect", built("fp32"), "--json").json["verdict"] == "match"


def test_it_is_split(built, cli, check, checkpoint):
    assert cli("split", built("fp32") / "model.onnx", "-o", "parts", "--shards", 3, "--model", checkpoint()).status == 0
    report = check("parts")
    assert (report["verdict"], len(report["shards"])) == ("match", 3)
