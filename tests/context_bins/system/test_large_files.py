"""What is too large to hold twice: arrays that are kept in files, and weights within an ONNX file."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from context_bins.contract.graphs import Source
from context_bins.graph_files.onnx_files import load_to_read, open_onnx, tensor_value
from context_bins.system import spilling
from parity import check_run
from qnn_runner import OrtBackend, open_bundle
from qnn_runner.backends.ort import cpu_session
from tests.support.models import some_ids


@pytest.fixture
def everything_spills(monkeypatch):
    monkeypatch.setattr(spilling, "_NEVER_SPILLED", 0)
    monkeypatch.setattr(spilling, "_ALWAYS_SPILLED", 0)


def test_a_shelf_gives_back_what_it_got(everything_spills):
    shelf, arrays = spilling.Shelf(), [np.arange(6, dtype=np.uint16).reshape(2, 3).T, np.float32([1.5, np.inf])]
    getters = [shelf.keep(array) for array in arrays]
    for get, array in zip(reversed(getters), reversed(arrays), strict=True):
        np.testing.assert_array_equal(get(), array, strict=True)


def test_a_check_whose_logits_lie_in_files_gives_the_same_figures(exported, request):
    def checked():
        with OrtBackend(1) as backend:
            return check_run(open_bundle(exported()), backend, some_ids(21), 3).to_json()

    in_memory = checked()
    request.getfixturevalue("everything_spills")
    in_files = checked()
    assert (in_files["verdict"], in_files["ids"], in_files["shards"]) == (
        "match",
        in_memory["ids"],
        in_memory["shards"],
    )


def two_products(path, first, second):
    """The weights are in the file itself."""
    nodes = [helper.make_node("MatMul", ["x", "first"], ["y"]), helper.make_node("MatMul", ["y", "second"], ["z"])]
    x, z = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, len(first)]) for name in "xz")
    weights = [numpy_helper.from_array(first, "first"), numpy_helper.from_array(second, "second")]
    graph = helper.make_graph(nodes, "two", [x], [z], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10), path)


def test_weights_within_a_large_file_stay_on_disk_and_are_read_anew_when_it_changes(tmp_path):
    path, random = tmp_path / "model.onnx", np.random.default_rng(0)
    first, second = random.normal(size=(2, 1500, 1500)).astype(np.float32)
    x = random.normal(size=(1, 1500)).astype(np.float32)
    for weights in ((first, second), (second, second)):
        two_products(path, *weights)
        model = load_to_read(Source(path))
        assert model.ByteSize() < 1000
        for tensor, values in zip(model.graph.initializer, weights, strict=True):
            np.testing.assert_array_equal(tensor_value(tensor, tmp_path), values)
        result = cpu_session(Source(path)).run(None, {"x": x})[0]
        np.testing.assert_allclose(result, x @ weights[0] @ weights[1], atol=0.05)
    assert open_onnx(path)[0].source.weight_files == ()
