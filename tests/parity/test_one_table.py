"""No command passes what it did not check."""

import json
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
from onnx import helper

from parity import Report, check_dump, check_run, write_report
from parity.locate.loss_ranking import Simulation
from qnn_runner import OrtBackend, open_bundle
from qnn_runner.tokenizer import sample_prose
from tests.support import recipes
from tests.support.graph_faults import change_weight, edited_copy
from tests.support.host import App
from tests.support.models import some_ids
from tests.support.spoiling import Spoiler, SpoilingBackend, reversed_rows

IDS = ["--ids", some_ids(21), "-n", 4]
SIZES = {"shards": 2, "chunk": 16}
MATRIX = "model.layers.2.mlp.down_proj.weight"
DAMAGE = {"reversed": reversed_rows, "NaN": lambda values: values * np.nan}


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text").write_text(sample_prose())
    return ["--text", tmp_path / "text", "-n", 60]


@pytest.fixture(scope="module")
def two_contexts(exported):
    return exported(**SIZES, context=1024, smaller_contexts=(320,))


@pytest.mark.slow
def test_noise_in_one_shard_hides_no_fault_in_the_next(checkpoint, tmp_path):
    def report(name, is_damaged):
        model = recipes.Model(checkpoint())
        recipes.r2(model)
        if is_damaged:
            recipes.damage(model, 3, "mlp.down_proj", "zeroed")
        options = {"precision": "w4a16", "keep_8bit": ["model.layers.1"], "context": 48, **SIZES}
        folder = recipes.export(model.save(tmp_path / f"{name}-model"), tmp_path / name, **options)
        bare = recipes.without_source(open_bundle(folder, model=checkpoint()))
        app = App(folder, checkpoint())
        app.generate(some_ids(26), 4)
        return check_dump(bare, app.write(tmp_path / f"{name}-dump"), max_kl=10)

    healthy, broken = report("healthy", False), report("broken", True)
    assert (healthy.verdict, healthy.coverage.shards) == ("match", (1, 2))
    assert (broken.verdict, broken.findings[0].shard) == ("diverged", 2)


class WithItsSource(SpoilingBackend):
    """Runs graphs that are given to it as bare binaries."""

    def __init__(self, bundle, spoiler=None):
        super().__init__(spoiler or Spoiler(0, 0, 0, 0, 0))
        self.graphs = {(graph.shard, graph.width, graph.context): graph for graph in bundle.graphs}

    def with_source(self, graph):
        return self.graphs[graph.shard, graph.width, graph.context]

    def prepare(self, graphs):
        return super().prepare([*map(self.with_source, graphs)])

    def preload(self, graphs):
        pass

    def run(self, calls):
        super().run([type(call)(self.with_source(call.graph), call.buffers, call.step, call.rows) for call in calls])


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_to_the_token_graphs_alone(cli, exported, text, tmp_path, damage):
    healthy = exported(**SIZES, context=64)
    broken = edited_copy(healthy, tmp_path / "broken", change_weight(MATRIX, DAMAGE[damage]), "*Token*.onnx")
    for limit in (4, 1):  # with one token, nothing is decoded
        ids = ["--ids", some_ids(40), "-n", limit, "--no-verify"]
        assert cli("compare", healthy, healthy, *ids).status == 0
        for builds in ((healthy, broken), (broken, healthy)):
            result = cli("compare", *builds, *ids, "--json")
            assert (result.status, result.json["findings"][0]["graph"]) == (1, "token")
        assert cli("parity", broken, *ids, "--json").json["findings"][0]["graph"] == "token"

    assert cli("eval", healthy, *text, "--max-kl", 1e-6).status == 0
    result = cli("eval", broken, *text, "--max-kl", 0.05, "--no-verify")
    assert (result.status, "Failed: " in result.out, "the token graphs" in result.out) == (1, True, True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["prompt", "token"])
def test_damage_to_the_larger_context_alone(cli, two_contexts, text, tmp_path, kind):
    [file] = [
        g.source.path.name for g in open_bundle(two_contexts).graphs if (g.shard, g.kind, g.context) == (2, kind, 1024)
    ]
    broken = edited_copy(two_contexts, tmp_path / "broken", change_weight(MATRIX, reversed_rows), file)
    [finding] = cli("parity", broken, *IDS, "--no-verify", "--json").json["findings"]
    assert (finding["graph"], finding["context"], finding["cause"]) == (kind, 1024, "weights-differ")
    assert cli("parity", broken, *IDS, "--no-verify", "--shard", 2).status == 1
    assert cli("compare", two_contexts, broken, *IDS, "--no-verify", "--json").json["findings"][0]["context"] == 1024
    assert cli("eval", broken, *text, "--max-kl", 0.05, "--no-verify").status == 1
    fixed = cli("fix", broken, *IDS, "--no-verify", "-o", "fixed", "--json")
    assert (fixed.status, len(fixed.json["changes"])) == (0, 1)
    assert cli("compare", two_contexts, "fixed", *IDS).status == 0


def test_a_prompt_graph_that_misreads_its_cache(cli, exported, tmp_path):
    def negate_the_past(model):
        for node in model.graph.node:
            node.input[:] = ["negated" if name == "past_value_2_in" else name for name in node.input]
        model.graph.node.insert(0, helper.make_node("Neg", ["past_value_2_in"], ["negated"]))
        return True

    healthy, ids = exported(**SIZES, context=64), ["--ids", some_ids(9), "-n", 3, "--no-verify"]
    broken = edited_copy(healthy, tmp_path / "broken", negate_the_past, "Prompt*2_of*.onnx")
    for bundle, status in ((healthy, 0), (broken, 1)):
        assert cli("parity", bundle, *ids).status == status
        assert cli("parity", bundle, *ids, "--shard", 2).status == status
        assert cli("compare", healthy, bundle, *ids).status == status
    cli("run", broken, *ids, "--record", "dump")
    assert "prompt graphs on an empty cache only" in cli("parity", broken, "--no-verify", "--dump", "dump").out


def test_a_dump_that_lacks_what_a_command_needs(cli, exported, tmp_path):
    def without(pattern, name):
        dump = shutil.copytree(tmp_path / "whole", tmp_path / name)
        for path in list(dump.glob(pattern)):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        return dump

    bundle = exported(**SIZES, context=64)
    cli("run", bundle, *IDS, "--record", "whole")
    assert "both dumps" not in cli("diff", bundle, "whole", "whole").out
    for dump in (without("step_000[34]", "cut"), without("*/*/out/past*", "no cache")):
        assert "only the steps and outputs that both dumps have" in cli("diff", bundle, "whole", dump).out
    assert cli("parity", bundle, "--dump", without("*/*/out/logits*", "no logits"), "--max-kl", 1).refused("--max-kl")
    result = cli("fix", bundle, "--dump", without("*/*/out", "inputs"), "-o", "fixed")
    assert (result.status, "Dump the outputs too" in result.out) == (1, True)


def test_every_graph_of_a_healthy_bundle_passes(cli, two_contexts, text):
    for command in (["parity", *IDS], ["compare", two_contexts, *IDS], ["eval", *text, "--max-kl", 1e-6]):
        coverage = cli(command[0], two_contexts, *command[1:], "--json").json["coverage"]
        assert {graph["status"] for graph in coverage["graphs"]} == {"passed"}
        assert coverage["limits"] == []


@pytest.mark.slow
def test_a_quantized_bundle_whose_contexts_hand_their_caches_back_and_forth(cli, exported):
    bundle = exported(chunk=32, context=96, smaller_contexts=(48,), precision="w8a16")
    assert cli("parity", bundle, *IDS, "--json").json["verdict"] == "match"


def test_the_verdict_says_what_flags_and_dumps_leave_out(cli, two_contexts, text):
    cli("run", two_contexts, *IDS, "--record", "dump")
    commands = [
        ["parity", two_contexts, *IDS, "--context", 320],
        ["parity", two_contexts, "--dump", "dump"],
        ["diff", two_contexts, "dump", "dump"],
        ["compare", two_contexts, two_contexts, *IDS, "--context", 320],
        ["eval", two_contexts, *text, "--context", 320, "--max-kl", 1],
        ["fix", two_contexts, *IDS, "--context", 320, "-o", "fixed"],
    ]
    for command in commands:
        result = cli(*command)
        [sentence] = [line for line in result.out.splitlines() if "all 2 shards" in line]
        assert (result.status, "the token graphs of context 1024" in sentence) == (0, True), command


def test_a_pass_is_true_of_a_small_error_in_one_call(exported):
    bundle = open_bundle(exported(**SIZES, context=64, precision="w8a16"))

    def report(share):
        backend = WithItsSource(bundle, Spoiler(2, 1, 64, output=0, share=share))
        return check_run(recipes.without_source(bundle), backend, some_ids(40), 8, repairs=False)

    small = report(0.13)
    assert small.verdict == "diverged" or small.coverage.sensitivity > 0.13
    assert report(1.05 * report(0).coverage.sensitivity).verdict == "diverged"


@pytest.mark.parametrize("flag", [["--max-kl", 0.2], ["--intermediates"], ["--rope-theta", 500000]])
def test_flags_that_cannot_apply_are_refused(cli, exported, flag):
    assert cli("parity", exported(), "--genie", *flag).refused(flag[0])
    assert cli("fix", exported(), "-o", "fixed", "--genie", *flag).refused(flag[0])
    assert cli("parity", exported(), *IDS, *flag).status == 0


def test_a_phone_that_is_not_used_is_said(cli, exported):
    assert "--backend adb" in cli("parity", exported(), *IDS, "--serial", "mine").err


def junit_counts(path):
    suite = ElementTree.parse(path).find("testsuite")
    return int(suite.get("failures")), int(suite.get("errors"))


@pytest.mark.parametrize("junit", ["result.xml", "parity-report/result.xml"])
@pytest.mark.parametrize("mistake", [["--shard", 9], ["--no-such-flag"], ["--model", "./gone"], ["-n", "many"]])
def test_a_job_that_cannot_be_done_leaves_an_error_in_junit(cli, exported, tmp_path, junit, mistake):
    for _ in range(2):
        assert cli("parity", exported(), *IDS, "--junit", junit).status == 0
        assert junit_counts(tmp_path / junit) == (0, 0)
        assert cli("parity", exported(), *IDS, "--junit", junit, *mistake).status == 2
        assert junit_counts(tmp_path / junit) == (0, 1)


def test_every_judging_command_writes_junit(cli, exported, text, tmp_path):
    healthy = exported(**SIZES, context=64)
    broken = edited_copy(healthy, tmp_path / "broken", change_weight(MATRIX, reversed_rows))
    commands = [
        (["compare", healthy, broken, *IDS], 1),
        (["eval", broken, *text, "--max-kl", 0.01], 1),
        (["inspect", broken, "--rope-theta", 7], 1),
        (["inspect", broken], 0),
        (["fix", broken, *IDS, "-o", "fixed"], 0),
        (["diff", broken, "gone", "gone"], 2),
    ]
    for command, status in commands:
        assert cli(*command, "--no-verify", "--junit", "result.xml").status == status
        failures, errors = junit_counts(tmp_path / "result.xml")
        assert (bool(failures), bool(errors)) == (status == 1, status == 2), command


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["granite", "gemma2"])
def test_loss_is_ranked_in_models_that_change_their_logits(cli, exported, kind):
    report = cli("parity", exported(kind, precision="w4a16"), *IDS, "--max-kl", 1e-6, "--json").json
    assert (report["verdict"], report["findings"][0]["cause"]) == ("degraded", "resolution")
    assert any(each["kind"] == "module" and each["recovered"] > 0 for each in report["ranking"])


def broken_stage(*_):
    raise RuntimeError("a stage met something new")


@pytest.mark.parametrize(
    "stage", ["parity.diagnosis.stages.explain_local_errors", "parity.own_run.rerun_without_faults"]
)
def test_a_late_stage_that_raises_costs_a_note(cli, exported, tmp_path, monkeypatch, failed_stages, stage):
    broken = edited_copy(exported(), tmp_path / "broken", change_weight(MATRIX, reversed_rows))
    monkeypatch.setattr(stage, broken_stage)
    result = cli("parity", broken, *IDS, "--no-verify", "--json")
    assert (result.status, result.json["verdict"], result.json["findings"][0]["shard"]) == (1, "diverged", 2)
    assert any("a stage met something new" in note["message"] for note in result.json["notes"])
    assert "in broken_stage" in (tmp_path / "parity-report/traceback.txt").read_text()
    failed_stages.clear()


def test_a_ranking_that_raises_leaves_the_loss(exported, tmp_path, monkeypatch, failed_stages):
    monkeypatch.setattr(Simulation, "ranking", property(broken_stage))
    report = check_run(open_bundle(exported(precision="w4a16")), OrtBackend(), some_ids(9), 3, max_kl=1e-6)
    write_report(report, tmp_path)
    assert (report.verdict, report.findings[0].origin) == ("degraded", "quantization")
    assert "Ranking" in json.dumps(json.loads((tmp_path / "report.json").read_text())["notes"])
    failed_stages.clear()


def test_a_forgotten_check_earns_no_match(exported, monkeypatch):
    monkeypatch.setattr("parity.checks.calls.output_rows", lambda *_: [])
    assert check_run(open_bundle(exported()), OrtBackend(), some_ids(9), 3).verdict == "inconclusive"


def test_a_report_that_a_program_made_has_the_verdict_of_its_findings(exported, tmp_path):
    broken = edited_copy(exported(), tmp_path / "broken", change_weight(MATRIX, reversed_rows))
    found = check_run(open_bundle(broken, verify=False), OrtBackend(), some_ids(9), 3)
    assert Report(found.findings, [], "ort", "float32", [], None, [], None, found.generated, None).verdict == "diverged"


@pytest.mark.parametrize(
    "command",
    [
        ["parity", *IDS, "-o"],
        ["parity", *IDS, "--junit"],
        ["fix", *IDS, "-o"],
        ["run", *IDS, "--record"],
        ["header", "-o"],
        ["compile", "-o"],
    ],
    ids=lambda command: f"{command[0]} {command[-1]}",
)
@pytest.mark.parametrize("is_named", [True, False])
def test_nothing_is_written_into_the_checkpoint(cli, checkpoint, tmp_path, command, is_named):
    model = shutil.copytree(checkpoint(), tmp_path / "model")
    cli("export", model, "-o", "bundle", "--shards", 2, "--chunk", 16, "--context", 64)
    before = sorted(model.rglob("*"))
    named = ["--model", model] if is_named else []
    assert cli(command[0], "bundle", *named, *command[1:], model / "out").refused("never written to")
    assert sorted(model.rglob("*")) == before
