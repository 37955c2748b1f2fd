"""Binaries with nothing beside them."""

import shutil

import pytest

from context_bins import compile_bundle, open_bundle
from context_bins.runtimes.adaptor import INSTALL
from tests.support.models import some_ids


def alone(folder, out):
    out.mkdir()
    for path in folder.glob("*.bin"):
        shutil.copy(path, out)
    return out


def contract(bundle):
    return [(each.binary.graph_name, set(each.inputs), set(each.outputs)) for each in bundle.graphs]


@pytest.fixture(scope="module")
def compiled(adaptor, exported, tmp_path_factory):
    return compile_bundle(open_bundle(exported(precision="w8a16")), tmp_path_factory.mktemp("bins") / "bins")


def test_they_describe_themselves_and_match(cli, compiled, checkpoint, tmp_path):
    bare = alone(compiled, tmp_path / "bare")
    assert contract(open_bundle(bare)) == contract(open_bundle(compiled))
    report = cli("parity", bare, "--model", checkpoint(), "--ids", some_ids(11), "-n", 3, "--json").json
    assert report["verdict"] == "match"


def test_shared_weights_give_every_graph(cli, adaptor, download, tmp_path):
    bare = alone(download.linked.folder, tmp_path / "bare")
    assert contract(open_bundle(bare)) == contract(download.linked)
    assert "share weights" in cli("inspect", bare).out


@pytest.mark.parametrize("kept", [0, 3, 300, -300])
def test_a_cut_one_is_refused_by_name(cli, compiled, checkpoint, tmp_path, kept):
    path = alone(compiled, tmp_path / "bare") / "TokenGenerator_2_of_2.bin"
    path.write_bytes(path.read_bytes()[:kept])
    assert cli("inspect", path.parent).refused(path.name, "whole context binary")


def test_without_the_module_the_error_gives_the_line(cli, compiled, no_adaptor, tmp_path):
    assert cli("inspect", alone(compiled, tmp_path / "bare")).refused(INSTALL, "--sdk")
