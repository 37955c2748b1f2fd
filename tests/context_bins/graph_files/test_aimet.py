"""The encodings here were written by aimet-onnx itself: see tests/fixtures/make_aimet.py and make_aimet_grids.py."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

from context_bins import open_bundle
from context_bins.editing.model_file import ModelFile, edit_files
from context_bins.editing.stored import weights_of
from context_bins.editing.workspace import Workspace
from context_bins.graph_files.aimet import read_encodings
from parity import policy
from parity.compare.outputs.quantized_weights import own_weights
from parity.compare.weights.differences import map_of
from parity.reference.model import BundleTraits
from parity.reference.opening import load_reference
from qnn_runner import OrtBackend
from qnn_runner.backends.protocol import run_alone
from tests.support.graph_faults import change_weight, edited_copy

VERSIONS = ["0.6.1", "1.0.0", "2.0.0"]
IDS = [1, 9, 33, 60, 5, 17, 41, 8, 22, 50, 7]
WEIGHT = "model.layers.0.mlp.up_proj.weight"
FIXTURES = Path(__file__).parents[2] / "fixtures"
GRIDS = [
    *(f"lpbq/{version}" for version in ("1.0.0", "2.0.0", "2.1.0")),
    *(f"shifted/{version}" for version in VERSIONS),
    *(f"shifted-blocks/{version}" for version in VERSIONS[1:]),
    "two-bit-blocks/1.0.0",
]
ONE_OF_EACH = [
    "shifted/1.0.0",
    *(pytest.param(grid, marks=pytest.mark.slow) for grid in ("lpbq/2.1.0", "shifted-blocks/2.0.0", GRIDS[-1])),
]


@pytest.fixture
def aimet(tmp_path):
    def make(version, change=None):
        for archive in ("aimet.zip", "aimet_grids.zip"):
            zipfile.ZipFile(FIXTURES / archive).extractall(tmp_path)
        shutil.copytree(tmp_path / version, tmp_path / "model", dirs_exist_ok=True)
        for path in (tmp_path / "model").glob("*.encodings") if change else ():
            data = json.loads(path.read_text())
            change(data)
            path.write_text(json.dumps(data))
        return [tmp_path / "model", "--model", tmp_path / "checkpoint"]

    return make


@pytest.mark.parametrize("version", VERSIONS + GRIDS)
def test_the_graph_computes_what_aimet_simulates(aimet, tmp_path, version):
    bundle = open_bundle(aimet(version)[0])
    assert bundle.precision == ("w8a16" if version in VERSIONS else "w4a16" if "lpbq" in version else "w2a16")
    for graph in bundle.graphs:
        simulated = np.load((tmp_path / version).parent / f"{graph.kind}_by_aimet.npz")
        with OrtBackend() as backend:
            outputs = run_alone(backend, graph, {spec.name: spec.encode(simulated[spec.name]) for spec in graph.inputs})
        assert graph.exit.dtype == "uint16"
        np.testing.assert_allclose(graph.exit.decode(outputs["logits"]), simulated["logits"], atol=3e-3)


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


@pytest.mark.parametrize("grid", ONE_OF_EACH)
def test_rarer_grids_have_no_fault(cli, aimet, grid):
    report = cli("parity", *aimet(grid), "--ids", IDS, "-n", 3, "--max-kl", 10, "--json").json
    assert (report["verdict"], report["findings"]) == ("match", [])


@pytest.mark.slow
@pytest.mark.parametrize("grid", ["lpbq/2.1.0", "shifted/2.0.0"])
def test_rarer_grids_on_htp(cli, aimet, htp, grid):
    report = cli("parity", *aimet(grid), "--ids", IDS, "-n", 3, "--max-kl", 10, "--backend", "htp", "--json").json
    assert (report["verdict"], report["findings"]) == ("match", [])


@pytest.mark.parametrize("grid", ONE_OF_EACH)
def test_a_transposed_matrix_is_placed_on_rarer_grids(cli, aimet, tmp_path, grid):
    folder, *model = aimet(grid)
    broken = edited_copy(folder, tmp_path / "broken", change_weight(WEIGHT, np.transpose))
    [found] = cli("parity", broken, *model, "--ids", IDS, "-n", 3, "--max-kl", 10, "--json").json["findings"]
    assert (found["origin"], found["module"]) == ("graph", WEIGHT.removesuffix(".weight"))


@pytest.mark.parametrize("grid", ["shifted/0.6.1", "shifted/1.0.0", "shifted/2.0.0"])
@pytest.mark.parametrize(("bits", "levels"), [(None, [-1.5, -0.5, 0.5, 1.5]), (8, range(-128, 128))])
def test_a_rewritten_weight_keeps_its_shift_or_drops_it_with_its_bits(aimet, tmp_path, grid, bits, levels):
    folder, right = aimet(grid)[0], np.random.default_rng(0).normal(0, 5, (32, 32))
    (tmp_path / "scratch").mkdir()
    workspace = Workspace(folder, tmp_path / "scratch")

    def weight_in(file):
        return next(each for each in weights_of(file) if each.storage.name == WEIGHT)

    edit_files(workspace, [open_bundle(folder).graphs[0].source], lambda file: weight_in(file).write(right, bits))
    held = weight_in(ModelFile.as_loaded(open_bundle(folder).graphs[0].source)).read()
    step = np.abs(right).max(axis=1, keepdims=True) / (2 ** ((bits or 2) - 1) - 0.5)
    assert set(np.round(held / step, 3).ravel().tolist()) <= set(levels)
    assert (np.abs(held - right) <= 0.501 * step).all()


@pytest.mark.parametrize("coarser", [1, 100])
def test_two_bits_may_be_as_far_off_as_another_matrix(aimet, tmp_path, coarser):
    """As in real models, each row has a value that is far larger than the rest."""
    spikes = 1 + 12 * np.eye(32, dtype=np.float32)
    path = aimet("2.0.0")[2] / "model.safetensors"
    weights = safetensors.numpy.load(path.read_bytes())
    weights[WEIGHT] = weights[WEIGHT] * spikes
    scale = (coarser * np.abs(weights[WEIGHT]).max(axis=1) / 1.5).tolist()
    folder = aimet("shifted/2.0.0", lambda data: in_version_2(data).update(y_scale=scale))[0]
    bundle = edited_copy(folder, tmp_path / "b", change_weight(WEIGHT, lambda old: old * spikes))
    safetensors.numpy.save_file(weights, path, {"format": "pt"})
    opened = open_bundle(bundle, model=path.parent)
    held = map_of(load_reference(opened.checkpoint(), BundleTraits(32)), opened.graphs[0]).held(WEIGHT)
    assert held.difference > policy.UNRELATED
    assert held.differs == (coarser > 1)


@pytest.mark.slow
def test_a_shifted_grid_is_split_and_fixed(cli, aimet, tmp_path):
    def with_one_shifted(data):
        at_8_bits = json.loads(next(tmp_path.glob("1.0.0/*.encodings")).read_text())
        data["param_encodings"] = [
            record(data if each["name"] == WEIGHT else at_8_bits, each["name"]) for each in data["param_encodings"]
        ]

    folder, *model = aimet("shifted/1.0.0", with_one_shifted)
    run = [*model, "--ids", IDS, "-n", 2, "--max-kl", 10]
    edited_copy(folder, tmp_path / "broken", change_weight(WEIGHT, np.transpose))
    assert cli("fix", "broken", *run, "-o", "fixed").status == 0
    assert cli("split", "fixed/PromptProcessor_1_of_1.onnx", "-o", "parts", "--shards", 2, *model).status == 0
    assert cli("parity", "parts", *run, "--json").json["findings"] == []


def in_version_2(data, name=WEIGHT):
    return next(each for each in data["encodings"] if each["name"] == name)


@pytest.mark.parametrize(
    "form",
    [
        {"x_scale": 0.01},
        {"x_scale": np.linspace(0.01, 0.02, 32).tolist(), "x_zero_point": [-1] * 32},
        {"x_scale": [0.01, 0.02, 0.03, 0.04], "axis": -2, "input_dtype": "uint8"},
        {"x_scale": np.linspace(0.01, 0.02, 8).reshape(4, 2).tolist(), "axis": 1, "block_size": 16},
    ],
)
def test_a_quantized_scale_is_read_as_onnx_reads_it(aimet, form):
    codes = np.random.default_rng(0).integers(1, 17, (4, 32), np.int8)
    folder = aimet("lpbq/2.1.0", lambda data: in_version_2(data).update(y_scale={"x": codes.tolist(), **form}))[0]
    [read] = [each for each in read_encodings(next(folder.glob("*.encodings"))) if each.name == WEIGHT]
    scale = np.array(form["x_scale"], np.float32)
    inputs = {"x": codes, "s": scale, "z": np.broadcast_to(np.int8(form.get("x_zero_point", 0)), scale.shape)}
    layout = {key: form[key] for key in ("axis", "block_size") if key in form}
    node = onnx.helper.make_node("DequantizeLinear", list(inputs), ["y"], **layout)
    np.testing.assert_allclose(read.scale, ReferenceEvaluator(node).run(None, inputs)[0], rtol=1e-6)


UNKNOWN = {
    "2.2.0": ("2.0.0", lambda data: data.update(version="2.2.0")),
    "2.10.0": ("2.0.0", lambda data: data.update(version="2.10.0")),
    "`cache_encodings`": ("2.0.0", lambda data: data.update(cache_encodings=[{}])),
    "`y_bias`": ("2.0.0", lambda data: in_version_2(data).update(y_bias=0.1)),
    "`x_power`": ("lpbq/2.1.0", lambda data: in_version_2(data)["y_scale"].update(x_power=2)),
    "type float4e2m1": ("lpbq/2.1.0", lambda data: in_version_2(data).update(output_dtype="float4e2m1")),
    "type float8": ("1.0.0", lambda data: record(data, WEIGHT).update(dtype="FLOAT", bw=8)),
    "enc_type VECTOR": ("1.0.0", lambda data: record(data, WEIGHT).update(enc_type="VECTOR")),
    "`codebook`": ("0.6.1", lambda data: data["param_encodings"][WEIGHT][3].update(codebook=[1])),
    "half a step": ("1.0.0", lambda data: record(data, WEIGHT).update(zero_point_shift=[0.25] * 32)),
    "in LPBQ": ("lpbq/1.0.0", lambda data: record(data, WEIGHT).update(zero_point_shift=[0.5] * 32)),
    "only for weights": ("2.0.0", lambda data: in_version_2(data, "logits").update(y_zero_point=32767.5)),
}


@pytest.mark.parametrize("word", UNKNOWN)
def test_arithmetic_that_is_not_known_is_refused_by_name(cli, aimet, word):
    assert cli("inspect", *aimet(*UNKNOWN[word])).refused(word)


def test_an_unknown_key_that_says_nothing_is_passed_over(cli, aimet):
    assert cli("inspect", *aimet("2.0.0", lambda data: in_version_2(data).update(y_bias=None))).status == 0
