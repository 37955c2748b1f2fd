"""The encodings here were written by aimet-onnx itself: see tests/fixtures/make_aimet.py."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from context_bins import open_bundle
from parity.compare.outputs.quantized_weights import own_weights
from parity.reference.model import BundleTraits
from parity.reference.opening import load_reference
from qnn_runner import OrtBackend
from qnn_runner.backends.protocol import run_alone

VERSIONS = ["0.6.1", "1.0.0", "2.0.0"]
IDS = [1, 9, 33, 60, 5, 17, 41, 8, 22, 50, 7]
WEIGHT = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture
def aimet(tmp_path):
    def make(version, change=None):
        zipfile.ZipFile(Path(__file__).parents[2] / "fixtures/aimet.zip").extractall(tmp_path)
        shutil.copytree(tmp_path / version, tmp_path / "model", dirs_exist_ok=True)
        for path in (tmp_path / "model").glob("*.encodings") if change else ():
            data = json.loads(path.read_text())
            change(data)
            path.write_text(json.dumps(data))
        return [tmp_path / "model", "--model", tmp_path / "checkpoint"]

    return make


@pytest.mark.parametrize("version", VERSIONS)
def test_the_graph_computes_what_aimet_simulates(aimet, tmp_path, version):
    bundle = open_bundle(aimet(version)[0])
    assert bundle.precision == "w8a16"
    for graph in bundle.graphs:
        simulated = np.load(tmp_path / f"{graph.kind}_by_aimet.npz")
        with OrtBackend() as backend:
            outputs = run_alone(backend, graph, {spec.name: spec.encode(simulated[spec.name]) for spec in graph.inputs})
        assert graph.exit.dtype == "uint16"
        np.testing.assert_allclose(graph.exit.decode(outputs["logits"]), simulated["logits"], atol=2e-3)


@pytest.mark.parametrize(("version", "backend"), [*((version, "ort") for version in VERSIONS), ("1.0.0", "htp")])
def test_it_matches(cli, aimet, request, version, backend):
    if backend == "htp":
        request.getfixturevalue("htp")
    report = cli("parity", *aimet(version), "--ids", IDS, "-n", 3, "--backend", backend, "--json").json
    assert (report["findings"], report["precision"]) == ([], "w8a16")


def test_a_missing_number_is_named(cli, aimet):
    def change(data):
        data["activation_encodings"][1]["bw"] = None

    assert cli("inspect", *aimet("1.0.0", change)).refused("activation_encodings.1.bw", "integer")


def test_an_infinite_offset_is_refused(cli, aimet):
    def change(data):
        data["activation_encodings"][0]["offset"] = [float("inf")]

    assert cli("inspect", *aimet("1.0.0", change)).refused("malformed")


@pytest.mark.parametrize(
    "content", ["", "{}", '{"version": "1.0.0", "activation_encodings": [], "param_encodings": []}']
)
def test_an_empty_file_means_float(aimet, content):
    folder = aimet("1.0.0")[0]
    for path in folder.glob("*.encodings"):
        path.write_text(content)
    assert open_bundle(folder).graphs[0].exit.dtype == "float32"


def record(data, name):
    return next(each for each in data["param_encodings"] if each["name"] == name)


def test_a_name_that_is_no_tensor(cli, aimet):
    bundle = aimet("1.0.0", lambda data: record(data, WEIGHT).update(name="elsewhere.weight"))
    assert cli("inspect", *bundle).refused("`elsewhere.weight`", ".encodings")
    assert WEIGHT in cli("run", *bundle, "--ids", "1", "-n", 1, "--no-verify").err


def test_a_tensor_that_is_missed(cli, aimet):
    bundle = aimet("0.6.1", lambda data: data["param_encodings"].pop(WEIGHT))
    assert WEIGHT in [note["tensor"] for note in cli("inspect", *bundle, "--json").json["notes"]]


@pytest.mark.parametrize("scale", [0, float("nan"), -1])
def test_a_scale_that_is_none(cli, aimet, scale):
    bundle = aimet("1.0.0", lambda data: record(data, WEIGHT)["scale"].__setitem__(0, scale))
    assert cli("inspect", *bundle).refused(WEIGHT, "scale")


@pytest.mark.parametrize("kind", ["PER_BLOCK", "LPBQ"])
def test_four_bit_blocks(aimet, tmp_path, kind):
    def in_blocks(data):
        weight = next(
            numpy_helper.to_array(t)
            for t in onnx.load(next(tmp_path.glob("model/*.onnx"))).graph.initializer
            if t.name == WEIGHT
        )
        scales = np.abs(weight.T.reshape(32, 2, 16)).max(axis=-1) / 7
        fields = {"bw": 4, "scale": scales.ravel().tolist(), "offset": [-8] * 64}
        if kind == "LPBQ":
            channel = scales.max(axis=1) / 16
            whole = np.ceil(scales / channel[:, None] - 1e-4).ravel().tolist()
            fields = {
                "bw": 8,
                "compressed_bw": 4,
                "scale": channel.tolist(),
                "offset": [-128] * 32,
                "per_block_int_scale": whole,
            }
        record(data, WEIGHT).update(fields, enc_type=kind, block_size=16)

    bundle = open_bundle(aimet("1.0.0", in_blocks)[0], model=tmp_path / "checkpoint")
    reference, graph = load_reference(bundle.checkpoint(), BundleTraits(32)), bundle.graphs[0]
    held, right = own_weights(reference, graph).weights[WEIGHT], reference.weight(WEIGHT)
    assert bundle.precision == "w4a16"
    assert (
        np.abs(held - right).reshape(32, 2, 16).max(axis=-1) <= np.abs(right).reshape(32, 2, 16).max(axis=-1) / 12
    ).all()


def test_split_keeps_the_encodings(cli, aimet):
    folder, *model = aimet("2.0.0")
    assert cli("split", folder / "PromptProcessor_1_of_1.onnx", "-o", "parts", "--shards", 2, *model).status == 0
    report = cli("parity", "parts", "--ids", IDS, "-n", 2, "--json").json
    assert (report["findings"], report["precision"], len(report["shards"])) == ([], "w8a16", 2)
