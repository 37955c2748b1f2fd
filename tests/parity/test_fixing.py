"""`fix`. `python -m benchmarks.fixes` tries every cause in two layouts."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from parity import check_dump, check_run, fix_bundle
from qnn_runner import OrtBackend, open_bundle
from tests.support import recipes
from tests.support.graph_faults import change_weight, edited_copy, noise, other_epsilon
from tests.support.host import App
from tests.support.mendable import FAULTS, Site
from tests.support.models import some_ids, true_greedy

IDS = ["--ids", some_ids(13), "-n", 4]
MATRIX = "model.layers.2.mlp.up_proj.weight"


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and not path.name.startswith("."))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("norm-epsilon", "foreign"),
        ("activation", "foreign"),
        ("attention-scale", "ours"),
        ("rope-pairing", "foreign"),
        ("head-grouping", "ours"),
        ("exchanged matrices", "ours"),
        ("missing biases", "foreign"),
        ("missing-norm", "ours"),
        ("output-scale", "ours"),
        ("clipping", "foreign"),
        ("mask-weak", "ours"),
        ("damaged at 4 bits", "foreign"),
    ],
)
def test_a_fault_is_mended(tmp_path, name, layout):
    broken = FAULTS[name](Site(layout, tmp_path, seed=3))
    before = contents(broken.folder)
    fixed = broken.fix(tmp_path / "fixed")
    assert (len(fixed.changes), fixed.unmended, fixed.verdict) == (1, [], "match")
    assert broken.verdict(fixed.folder, seed=77) == "match"
    assert contents(broken.folder) == before


@pytest.mark.slow
def test_binaries_are_compiled_again_and_stand_alone(htp, tmp_path):
    broken = FAULTS["fp16-overflow"](Site("ours", tmp_path, seed=3))
    fixed = broken.fix(tmp_path / "fixed")
    shutil.rmtree(tmp_path / "healthy")
    assert [change.finding.cause for change in fixed.changes] == ["fp16-overflow"]
    assert broken.verdict(fixed.folder, seed=77) == "match"
    assert broken.open(fixed.folder).graphs[0].binary.soc_model == 57


@pytest.mark.slow
def test_a_config_keeps_its_other_keys_and_their_order(htp, tmp_path):
    broken = FAULTS["Genie's vocabulary"](Site("foreign", tmp_path, seed=3))
    before, after = contents(broken.folder), contents(broken.fix(tmp_path / "fixed").folder)
    assert after.pop("genie_config.json").strip() == before.pop("genie_config.json").replace(b"32000", b"384")
    assert after == before


def test_what_cannot_be_mended_is_said_and_left(tmp_path):
    broken = FAULTS["kernel"](Site("ours", tmp_path, seed=3))
    fixed = broken.fix(tmp_path / "fixed")
    assert (fixed.verdict, fixed.changes, fixed.unmended[0].finding.cause) == ("diverged", [], "kernel")
    assert contents(fixed.folder) == contents(broken.folder)


@pytest.mark.parametrize("options", [{}, {"precision": "w8a16"}])
def test_a_healthy_bundle_is_not_changed(cli, exported, tmp_path, options):
    result = cli("fix", exported(**options), "-o", "fixed", *IDS)
    assert (result.status, "with no changes" in result.out) == (0, True)
    assert contents(tmp_path / "fixed") == contents(exported(**options))


def test_two_faults_by_the_command(cli, exported, checkpoint, tmp_path):
    damaged = edited_copy(exported(), tmp_path / "a", change_weight(MATRIX, noise(2)))
    damaged = edited_copy(damaged, tmp_path / "b", other_epsilon(1e-2))
    result = cli("fix", damaged, "--no-verify", "-o", "fixed", *IDS, "--json")
    causes = {change["finding"]["cause"] for change in result.json["changes"]}
    assert (result.status, causes) == (0, {"norm-epsilon", "weights-differ"})
    answer = cli("run", "fixed", "--ids", some_ids(9, 5), "-n", 6, "--json").json["ids"]
    assert answer == true_greedy(checkpoint(), some_ids(9, 5), 6)
    assert cli("fix", damaged, "--no-verify", "-o", damaged / "fixed").refused("never written to")


def test_the_report_says_what_fix_would_change(cli, exported, tmp_path):
    damaged = edited_copy(exported(), tmp_path / "a", change_weight(MATRIX, noise(2)))
    [planned] = cli("parity", damaged, "--no-verify", *IDS, "--json").json["planned_changes"]
    assert planned.startswith(f"Restore {MATRIX}")
    assert "from the checkpoint, and the same matrix" in (tmp_path / "parity-report/report.html").read_text()


def test_another_checkpoint_is_not_written_over_the_bundle(cli, exported, checkpoint, tmp_path):
    result = cli("fix", exported(), "--model", checkpoint(seed=1), "-o", "fixed", *IDS, "--json")
    assert (result.status, result.json["changes"]) == (1, [])
    assert contents(tmp_path / "fixed") == contents(exported())


@pytest.mark.parametrize("precision", ["float", "w8a16"])
def test_a_matrix_is_restored_in_the_bundles_own_basis(checkpoint, tmp_path, precision):
    model = recipes.Model(checkpoint())
    recipes.r1(model)
    recipes.r2(model)
    recipes.damage(model, 2, "self_attn.o_proj", "permuted")
    folder = recipes.export_changed(model, tmp_path / "x", precision, shards=2, chunk=16, context=48)
    fixed = fix_bundle(open_bundle(folder, model=checkpoint()), tmp_path / "fixed", some_ids(26))
    report = check_run(open_bundle(fixed.folder, model=checkpoint()), OrtBackend(), some_ids(20, 9), 4)
    assert (len(fixed.changes), report.verdict) == (1, "match")
    assert report.precision.startswith(precision)


@pytest.mark.slow
@pytest.mark.parametrize("version", ["0.6.1", "1.0.0", "2.0.0"])
def test_aimets_files_keep_their_form(cli, tmp_path, version):
    zipfile.ZipFile(Path(__file__).parents[1] / "fixtures/aimet.zip").extractall(tmp_path)
    folder = shutil.copytree(tmp_path / version, tmp_path / "model", dirs_exist_ok=True)
    for path in folder.glob("*.onnx"):
        model = onnx.load(path)
        [tensor] = [each for each in model.graph.initializer if each.name == "model.layers.0.mlp.up_proj.weight"]
        tensor.CopyFrom(numpy_helper.from_array(np.roll(numpy_helper.to_array(tensor), 1, axis=0), tensor.name))
        onnx.save(model, path)
    ids = ["--model", "checkpoint", "--ids", "1,9,33,60,5,17,41,8,22,50,7", "-n", 3]
    assert cli("parity", folder, *ids).status == 1
    assert cli("fix", folder, *ids, "-o", "fixed").status == 0
    assert contents(tmp_path / "fixed").keys() == contents(folder).keys()
    assert {json.loads(path.read_text())["version"] for path in (tmp_path / "fixed").glob("*.encodings")} == {version}


def test_the_sides_of_a_cut_are_made_equal_for_an_app_that_copies_bytes(cli, layout, checkpoint, tmp_path):
    def pass_bytes(call):
        if call.shard == 2:
            call.native[call.part.entry] = call.sent

    def dump_of(bundle, name):
        app = App(bundle, checkpoint(), on_native=pass_bytes)
        app.generate(some_ids(11), 4)
        return app.write(tmp_path / name)

    bundle = layout("current-quantized")
    result = cli("fix", bundle, "--model", checkpoint(), "--dump", dump_of(bundle, "before"), "-o", "fixed", "--json")
    assert [change["finding"]["cause"] for change in result.json["changes"]] == ["encoding-mismatch"]
    fixed = open_bundle(tmp_path / "fixed", model=checkpoint())
    assert check_dump(fixed, dump_of(fixed.folder, "after")).verdict == "match"
