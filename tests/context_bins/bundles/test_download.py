import json
import shutil

from context_bins import open_bundle
from tests.support.foreign import bare_binaries


def described(graph):
    return graph.shard, graph.width, graph.context, graph.binary.graph_name, graph.binary.graph_index, set(graph.inputs)


def test_every_graph_of_every_context_is_known_by_its_name(download):
    assert [*map(described, download.open().graphs)] == [*map(described, download.linked.graphs)]
    assert len(download.linked.graphs) == 8


def test_an_empty_entry_does_not_hide_the_utility_that_sdk_names(download, no_adaptor, cli, tmp_path):
    folder = shutil.copytree(download.folder, tmp_path / "b")
    metadata = json.loads((folder / "metadata.json").read_text())
    metadata["model_files"]["part_2_of_2.bin"] = {"inputs": {}, "outputs": {}}
    (folder / "metadata.json").write_text(json.dumps(metadata))
    assert cli("inspect", folder).refused("part_2_of_2.bin", "--sdk")
    answers = bare_binaries(download.linked.folder, tmp_path / "answers")
    (utility := tmp_path / "sdk/bin/x86_64-linux-clang/qnn-context-binary-utility").parent.mkdir(parents=True)
    utility.write_text(f'#!/bin/sh\ncp "{answers}/$(basename "$2" .bin).json" "$4"\n')
    utility.chmod(0o755)
    graphs = open_bundle(folder, model=download.checkpoint, sdk=tmp_path / "sdk").graphs
    assert [*map(described, graphs)] == [*map(described, download.linked.graphs)]
