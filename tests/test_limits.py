"""The limits that docs/formats.md states."""

import json
import shutil

import pytest


@pytest.fixture
def model(checkpoint, tmp_path):
    return shutil.copytree(checkpoint(), tmp_path / "model")


@pytest.mark.parametrize(("depth", "status"), [(100, 0), (101, 2), (100_000, 2)])
def test_json_depth(cli, model, depth, status):
    config = json.dumps(json.loads((model / "config.json").read_text()) | {"extra": "HERE"})
    (model / "config.json").write_text(config.replace('"HERE"', "[" * (depth - 1) + "]" * (depth - 1)))
    result = cli("export", model, "-o", "out", "--context", 16)
    assert result.refused("config.json", "100 levels") if status else result.status == 0


def test_json_size(cli, model):
    with (model / "config.json").open("r+b") as file:
        file.truncate((64 << 20) + 1)
    assert cli("export", model, "-o", "out").refused("config.json", "64 MiB")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--context", 131073], "131072"),
        (["--shards", 257], "257 shards"),
        (["--smaller-contexts", "200," * 8], "up to 7"),
    ],
)
def test_export_sizes(cli, checkpoint, flags, words):
    assert cli("export", checkpoint(), "-o", "out", *flags).refused(words)
