"""Files as they are published. `python -m benchmarks.published` makes every variant of real models."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import onnx
import pytest

from context_bins import QnnRunnerError
from context_bins.graph_files.arithmetic import read_arithmetic
from graph_split import split
from parity import check_dump, check_run, fix_bundle
from qnn_runner import OrtBackend, open_bundle
from tests.support.exporters import by_genai, edit_json
from tests.support.host import App
from tests.support.models import altered_checkpoint, some_ids
from tests.support.published import as_a_repository

pytestmark = pytest.mark.slow

MATRIX = "model.layers.1.self_attn.o_proj"
VARIANTS = ["fp16", "int8", "q4f16", "bnb4"]


@pytest.fixture(scope="module")
def repositories(checkpoint, tmp_path_factory):
    """A healthy one, and one with a transposed matrix."""
    folder, made = tmp_path_factory.mktemp("published"), []
    damaged = altered_checkpoint(checkpoint(), folder / "model", lambda name, old: old.T if MATRIX in name else old)
    for name, model in (("healthy", checkpoint()), ("broken", damaged)):
        made.append(as_a_repository(by_genai(model, folder / f"{name}-fp32", "fp32"), folder / name))
        shutil.copy(checkpoint() / "config.json", made[-1])
    return made


def check(bundle, prompt=None, max_kl=9):
    with OrtBackend(1) as backend:
        return check_run(bundle, backend, prompt or some_ids(19), 3, max_kl=max_kl, repairs=False)


@pytest.fixture
def opened(checkpoint):
    return lambda path, **options: open_bundle(path, **{"model": checkpoint(), "context": 48} | options)


def file_of(bundle):
    return bundle.graphs[0].source.path.name


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_is_judged_by_its_own_arithmetic(repositories, opened, variant):
    healthy, broken = (check(opened(each, variant=variant)) for each in repositories)
    names = {"fp16": "float16", "int8": "w8a8", "q4f16": "w4fp16", "bnb4": "w4fp32"}
    assert (healthy.verdict, healthy.precision) == ("match", names[variant])
    assert (broken.verdict, broken.findings[0].module) == ("diverged", MATRIX)
    assert any("MatMulBnb4" in note.message for note in healthy.notes) == (variant == "bnb4")


def test_casts_at_the_edges_leave_the_arithmetic_in_float32():
    def floats(kind):
        weight = onnx.helper.make_tensor("w", kind, [1], [1])
        nodes = [onnx.helper.make_node("Cast", ["x"], ["y"], to=kind), onnx.helper.make_node("Mul", ["y", "w"], ["z"])]
        nodes.append(onnx.helper.make_node("Cast", ["z"], ["out"], to=onnx.TensorProto.FLOAT16))
        return read_arithmetic(onnx.helper.make_graph(nodes, "", [], []), {"w": weight}).floats

    assert (floats(onnx.TensorProto.FLOAT), floats(onnx.TensorProto.FLOAT16)) == ("float32", "float16")


@pytest.mark.parametrize("variant", ["fp16", "int8", "q4f16"])
def test_a_variant_is_split(repositories, opened, checkpoint, tmp_path, variant):
    parts = split(repositories[0] / f"onnx/model_{variant}.onnx", tmp_path / "parts", 2, model=checkpoint())
    assert check(opened(parts)).verdict == "match"


def test_integer_weights_are_mended(repositories, opened, tmp_path):
    fixed = fix_bundle(opened(repositories[1], variant="int8"), tmp_path / "fixed", some_ids(19), check=check)
    assert (len(fixed.changes), fixed.verdict) == (1, "match")


def test_advice_is_in_the_terms_of_the_tool_that_made_the_file(repositories, opened, tmp_path):
    plain = shutil.copytree(repositories[0], tmp_path / "plain", ignore=shutil.ignore_patterns("genai_config.json"))
    for folder, words in ((repositories[0], "algo_config"), (plain, "MatMulNBitsQuantizer")):
        report = check(opened(folder, variant="q4"), max_kl=0.001)
        [found] = report.findings
        assert words in found.fix
        assert "--keep-8bit" not in found.fix
        assert {row.name for row in report.ranking if row.kind == "class"} == {"weights", "head"}


def test_variants_are_listed_and_chosen(repositories, opened):
    with pytest.raises(QnnRunnerError, match="--variant: bnb4, fp16, fp32, int8, q4, q4f16, uint8"):
        opened(repositories[0])
    with pytest.raises(QnnRunnerError, match="has no variant 'q8'"):
        opened(repositories[0], variant="q8")
    assert file_of(opened(repositories[0] / "onnx", variant="fp32")) == "model.onnx"
    by_file = opened(repositories[0] / "onnx/model_q4.onnx", model=None)
    assert (file_of(by_file), by_file.folder) == ("model_q4.onnx", repositories[0])


def test_a_snapshot_of_links_is_read(repositories, opened, tmp_path):
    blobs, snapshot = tmp_path / "models--a--b/blobs", tmp_path / "models--a--b/snapshots/0123"
    shutil.copytree(repositories[0], snapshot, ignore=shutil.ignore_patterns("*.onnx"))
    whole = onnx.load(repositories[0] / "onnx/model.onnx")
    onnx.save(whole, snapshot / "onnx/model.onnx", save_as_external_data=True, location="model.onnx_data")
    blobs.mkdir()
    for number, file in enumerate([path for path in snapshot.rglob("*") if path.is_file()]):
        file.symlink_to(file.rename(blobs / str(number)))
    assert check(opened(blobs.parent)).verdict == "match"


def test_an_id_brings_only_the_chosen_variant(repositories, opened, tmp_path, monkeypatch):
    """The hub is a stand-in here."""
    files = [path.relative_to(repositories[0]).as_posix() for path in repositories[0].rglob("*") if path.is_file()]

    def download(_, revision, allow_patterns):
        for name in huggingface_hub.utils.filter_repo_objects(files, allow_patterns=allow_patterns):
            (tmp_path / name).parent.mkdir(exist_ok=True)
            shutil.copy(repositories[0] / name, tmp_path / name)
        return tmp_path

    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: files)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    with pytest.raises(QnnRunnerError, match="somebody/tiny holds several variants"):
        opened("somebody/tiny")
    assert file_of(opened("somebody/tiny", variant="q4")) == "model_q4.onnx"
    assert [path.name for path in tmp_path.glob("onnx/*")] == ["model_q4.onnx"]


@pytest.mark.parametrize(
    ("card", "name"),
    [
        ("base_model: a/b", "a/b"),
        ("base_model:\r\n- a/b\r\nbase_model_relation: quantized", "a/b"),
        ("base_model: a/b\nbase_model_relation: finetune", "c/d"),
        ("base_model: [a/b, a/c]", "c/d"),
        ("{", "c/d"),
    ],
)
def test_the_files_may_name_the_model(repositories, opened, tmp_path, card, name):
    folder = shutil.copytree(repositories[0], tmp_path / "copy")
    assert opened(folder, model=None, variant="q4").model is None
    (folder / "README.md").write_text(f"---\n{card}\n---\n# A model\n")
    edit_json(folder / "config.json", lambda keys: keys | {"_name_or_path": "c/d"})
    bundle = opened(folder, model=None, variant="q4")
    assert bundle.model.name == name
    assert f"taken to be {name}" in bundle.notes[-1].message


def test_weights_beside_the_graphs_are_the_reference(repositories, opened, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(), tmp_path / "copy")
    shutil.copytree(repositories[0] / "onnx", folder / "onnx")
    assert check(opened(folder, model=None, variant="fp32")).verdict == "match"


def test_a_bundle_and_a_dump_may_lie_deeper(exported, checkpoint, tmp_path):
    shutil.copytree(exported(), tmp_path / "pulled/inner")
    (tmp_path / "pulled/__MACOSX/inner").mkdir(parents=True)
    app = App(exported(), checkpoint())
    app.generate(some_ids(11), 3)
    (tmp_path / "dumps").mkdir()
    app.write(tmp_path / "dumps/first")
    assert check_dump(open_bundle(tmp_path / "pulled"), tmp_path / "dumps").verdict == "match"
    app.write(tmp_path / "dumps/second")
    with pytest.raises(QnnRunnerError, match="first and second"):
        check_dump(open_bundle(tmp_path / "pulled"), tmp_path / "dumps")


def test_olives_finished_folder(samples, cli):
    bundle, model = samples / "olive-qnn/composed", samples / "olive-qnn/checkpoint"
    assert cli("inspect", bundle, "--json").json["verdict"] == "match"

    def transposed(name, old):
        return old.T if MATRIX in name else old

    other = altered_checkpoint(shutil.copytree(model, "writable", copy_function=shutil.copyfile), Path("m"), transposed)
    asked = ["--ids", some_ids(19, seed=1), "-n", 3, "--context", 64, "--max-kl", 9, "--json"]
    healthy, broken = (cli("parity", bundle, "--model", each, *asked).json for each in (model, other))
    assert (healthy["verdict"], broken["verdict"]) == ("match", "diverged"), json.dumps(healthy["findings"])
    assert broken["findings"][0]["module"].startswith("model.layers.1.self_attn")
    assert cli("split", bundle / "context_ctx.onnx", "-o", "x", "--shards", 2).refused("context binaries")
