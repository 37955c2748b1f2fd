"""A graph's weights are read once for all graphs that hold the same ones, and never for one that holds others."""

import shutil

import numpy as np
import pytest

from parity.compare.outputs.quantized_weights import own_weights
from parity.compare.weights.differences import map_of
from parity.compare.weights.weight_map import all_alike
from parity.measure import lengths
from parity.reference.opening import open_reference
from qnn_runner import open_bundle
from qnn_runner.programs import weights_of
from tests.support.graph_faults import change_weight, edited_copy

MATRIX = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture
def quantized(exported):
    return exported(precision="w8a16")


def first_shard(folder):
    bundle = open_bundle(folder, verify=False)
    return open_reference(bundle), [graph for graph in bundle.graphs if graph.shard == 1]


def test_a_shards_graphs_share_what_was_read(quantized):
    reference, (prompt, token) = first_shard(quantized)
    assert own_weights(reference, prompt) is own_weights(reference, token)


@pytest.mark.parametrize("part", ["codes", "scales"])
def test_one_graphs_damage_is_not_hidden_by_the_other(quantized, tmp_path, part):
    _, (graph, _) = first_shard(quantized)
    [storage] = [each.storage for each in weights_of(graph) if "layers.0.mlp.up_proj" in each.node]
    name, change = (storage.name, np.flipud) if part == "codes" else (storage._node.input[1], lambda scale: 3 * scale)
    damaged = edited_copy(quantized, tmp_path / "copy", change_weight(name, change), files="TokenGenerator_1*.onnx")

    reference, graphs = first_shard(damaged)
    is_its_own = {graph.kind: MATRIX in own_weights(reference, graph).weights for graph in graphs}
    assert is_its_own == {"prompt": True, "token": False}


def test_a_weights_file_that_was_overwritten_is_read_again(quantized, tmp_path):
    copy = shutil.copytree(quantized, tmp_path / "copy")
    reference, (graph, _) = first_shard(copy)
    assert MATRIX in own_weights(reference, graph).weights

    [file] = graph.source.weight_files
    file.write_bytes(np.roll(np.fromfile(file, np.uint8), 4).tobytes())
    assert MATRIX not in own_weights(reference, graph).weights


@pytest.mark.parametrize("size", [1e-10, 1, 1e30])
@pytest.mark.parametrize("order", "CF")
def test_lengths_hold_where_their_squares_leave_float32(size, order):
    rows = np.array(size * np.random.default_rng(0).normal(size=(5, 3000)), np.float32, order=order)
    assert lengths(rows) == pytest.approx(np.linalg.norm(rows.astype(np.float64), axis=1), rel=1e-5, abs=0)


def test_a_constant_that_is_rightly_one_gain_is_no_suspect_for_another(exported):
    reference, (graph, _) = first_shard(exported())
    gain, weight_map = "model.layers.1.input_layernorm.weight", map_of(reference, graph)
    own, *others = all_alike(reference, gain, weights_of(graph))
    assert not weight_map.is_another_parameters(own)
    assert others and all(map(weight_map.is_another_parameters, others))
