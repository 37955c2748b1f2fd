"""What format 1 wrote must open in every later release. The fixture is never made again; its binaries are empty."""

import json
import zipfile
from pathlib import Path

import pytest

from context_bins import open_bundle


@pytest.fixture(autouse=True)
def unpacked(cli, tmp_path):
    zipfile.ZipFile(Path(__file__).parent / "fixtures/format_1.zip").extractall(tmp_path)


def test_the_bundle_and_its_dump(cli, tmp_path):
    old = json.loads((tmp_path / "report/report.json").read_text())
    new = cli("parity", "bundle", "--dump", "dump", "--json").json
    assert new.keys() >= old.keys()
    assert new["shards"][0].keys() >= old["shards"][0].keys()
    assert new["notes"][0].keys() >= old["notes"][0].keys()
    assert (new["verdict"], new["prompt_ids"], new["ids"]) == ("match", old["prompt_ids"], old["ids"])
    assert cli("run", "bundle", "--ids", old["prompt_ids"], "-n", 2, "--json").json["ids"] == old["ids"]


def test_the_same_dump_in_one_file(cli):
    file = Path(__file__).parent / "fixtures/format_1.qnndump"
    from_folder, from_file = (cli("parity", "bundle", "--dump", dump, "--json").json for dump in ("dump", file))
    assert from_file["verdict"] == "match"
    assert [from_file[key] for key in ("prompt_ids", "ids")] == [from_folder[key] for key in ("prompt_ids", "ids")]


def test_the_compiled_manifest(cli):
    graphs = cli("inspect", "compiled", "--no-verify", "--json").json["graphs"]
    assert [(graph["shard"], graph["binary"]["soc"], bool(graph["source"])) for graph in graphs] == [
        (shard, "sm8650", True) for shard in (1, 1, 2, 2)
    ]


def test_a_bundles_released_names_for_its_groups(exported):
    plain, sliding = open_bundle(exported()), open_bundle(exported("gemma3"))
    assert (plain.slides, plain.rope_of(slides=False), plain.window_of(False)) == (False, plain.rope, None)
    assert (sliding.slides, sliding.window_of(slides=True)) == (True, 6)
    assert sliding.rope_of(True) == sliding.settings.sliding_rope != sliding.rope
