"""A quick part of the fault benchmark, and the values that causes recover."""

import json
import re
from pathlib import Path
from unittest.mock import ANY

import numpy as np
import onnxruntime
import pytest

from parity import check_dump, check_run, write_report
from parity.causes.registry import catalogue
from qnn_runner import OrtBackend, open_bundle
from tests.support import faults, graph_faults, host_faults
from tests.support.graph_faults import BrokenKernel, change_weight, edited_copy, noise
from tests.support.host import App
from tests.support.models import some_ids


@pytest.fixture(scope="module")
def subjects(checkpoint, tmp_path_factory):
    return faults.subjects(checkpoint("llama3", num_hidden_layers=8), tmp_path_factory.mktemp("subjects"), some_ids(24))


SLOW_FAULTS = {"activation", "attention-scale", "head-grouping", "rope-pairing in the graph"}


# This model is so sure of itself that a wrong logits row can pass for sampling. That cause is tested below.
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.slow if name in SLOW_FAULTS else ())
        for name in faults.FAULTS
        if name != "logits-row"
    ],
)
def test_each_fault_is_placed_and_named(subjects, tmp_path, name):
    trials = [
        faults.run_trial(name, subject, seed, tmp_path / "trial") for seed, subject in enumerate(subjects.values())
    ]
    assert not any(trial.wrongly_confirmed for trial in trials if trial)
    assert not [note for trial in trials if trial for note in trial.report.notes if "could not be run" in note.message]
    clear = [trial for trial in trials if trial and trial.strength >= 3]
    assert clear
    for trial in clear:
        assert trial.placed and trial.named, trial.report.findings


def test_the_docs_list_every_cause():
    listed = set(re.findall(r"^\| `([a-z0-9-]+)`", (Path(__file__).parents[3] / "docs/causes.md").read_text(), re.M))
    assert listed >= {cause.name for cause in catalogue().causes}


@pytest.fixture
def diagnose(layout, checkpoint, tmp_path):
    def run(name="current", bundle=None, keep=lambda *_: True, **habits):
        app = App(bundle or layout(name), checkpoint(), **habits)
        app.generate(some_ids(11), 5)
        opened = open_bundle(bundle or layout(name), model=checkpoint(), verify=False)
        return check_dump(opened, app.write(tmp_path / "dump", keep))

    return run


def theta(value):
    return lambda call: setattr(call, "frequencies", value ** -(np.arange(8) / 8))


def test_a_position_stuck_at_zero_is_no_scaling(diagnose):
    def stuck(call):
        call.positions = call.positions * (call.part.width > 1)

    found = diagnose(on_positions=stuck).findings[0]
    assert (found.cause, found.confirmed) == ("position-offset", True)


@pytest.mark.parametrize("value", [10000, 123456])
def test_theta_is_recovered_not_guessed(diagnose, value):
    [found] = diagnose(on_positions=theta(value), offset=3).findings
    assert (found.cause, found.confirmed) == ("rope-theta", True)
    recovered = {"theta": pytest.approx(value, rel=1e-4), "model_theta": 500000, "lacks_scaling": False}
    assert found.values == recovered | {"cost_kl": ANY}


def test_theta_is_recovered_from_outputs_alone(diagnose):
    [found] = diagnose(on_positions=theta(10000), keep=lambda call, side, name: side == "out").findings
    assert (found.cause, found.origin, found.values["theta"]) == ("rope-theta", "host", 10000)


@pytest.mark.parametrize("name", ["current", "current-quantized"])
def test_a_pad_rows_logits(diagnose, name):
    [found] = diagnose(name, on_logits=lambda call: setattr(call, "row", -1)).findings
    assert (found.cause, found.confirmed, found.step, found.shard, found.tensor) == ("logits-row", True, 1, 2, "logits")


@pytest.mark.parametrize(("factor", "offset"), [(3, 3), (2, 8), (4, 1)])
def test_a_valid_offset_under_wrong_scaling_is_no_second_fault(diagnose, factor, offset):
    def scaled(call):
        call.frequencies = call.frequencies / factor

    [found] = diagnose(on_positions=scaled, offset=offset).findings
    assert (found.cause, found.values["factor"]) == ("rope-scaling", pytest.approx(factor, rel=1e-3))


def test_two_mistakes_in_one_table(diagnose):
    def both(call):
        theta(10000)(call)
        call.positions = call.positions + 5 * (call.part.width == 1)

    first, second = diagnose(on_positions=both).findings
    assert (first.cause, first.step, first.values["theta"]) == ("rope-theta", 0, 10000)
    assert (second.cause, second.step, second.values["offset"]) == ("position-offset", 2, 5)


def test_the_senders_encoding_is_recovered(diagnose, layout):
    def pass_bytes(call):
        if call.shard == 2:
            call.native[call.part.entry] = call.sent

    [found] = diagnose("legacy-quantized", on_native=pass_bytes).findings
    sent = open_bundle(layout("legacy-quantized")).graphs[0].exit.encoding
    assert (found.values["scale"], found.values["zero_point"]) == (pytest.approx(sent.scale, rel=1e-3), sent.zero_point)


def test_faults_in_host_and_graph_are_all_found(diagnose, exported, checkpoint, tmp_path):
    def two_matrices(model):
        edits = [
            change_weight(f"model.layers.{name}.weight", noise(0.1)) for name in ("0.mlp.up_proj", "1.self_attn.o_proj")
        ]
        return all([edit(model) for edit in edits])  # noqa: C419

    bundle = edited_copy(exported(), tmp_path / "b", two_matrices)
    swapped = host_faults.kv_transposed(np.random.default_rng(0), faults.Subject(bundle, checkpoint(), ()))
    report = diagnose(bundle=bundle, on_native=swapped["on_native"], on_positions=theta(10000))
    assert [(found.cause, found.layer, found.confirmed) for found in report.findings] == [
        ("rope-theta", None, True),
        ("kv-transposed", 2, True),  # it comes last in the run, and costs more than the weights
        ("weights-differ", 1, True),
        ("weights-differ", 0, True),
    ]
    assert report.repairs[0].before.error < 20 < 90 < report.repairs[0].after.error


def run(bundle, backend=None, **options):
    with backend or OrtBackend() as running:
        return check_run(bundle, running, some_ids(11), 4, **options)


def test_repairs_go_one_fault_at_a_time(exported, tmp_path):
    bundle = edited_copy(
        exported(), tmp_path / "b", change_weight("model.layers.3.self_attn.q_proj.weight", np.transpose)
    )
    report = run(open_bundle(bundle, rope_theta=100, verify=False))
    assert [found.cause for found in report.findings] == ["rope-theta", "weights-differ"]
    assert "transposed" in report.findings[1].message
    assert report.findings[1].node.startswith("model.layers.3.self_attn.q_proj/MatMul")
    assert report.repairs[0].after.error < 40 < 100 < report.repairs[1].after.error
    assert report.repairs[1].after.generated == report.reference != report.generated


def test_one_damaged_head_is_named(exported, tmp_path):
    def third_head(weight):
        return weight * np.where(np.arange(64) // 16 == 2, 1.1, 1)

    bundle = edited_copy(
        exported(), tmp_path / "b", change_weight("model.layers.1.self_attn.q_proj.weight", third_head)
    )
    assert [found.head for found in run(open_bundle(bundle, verify=False)).findings] == [2]


def test_exchanged_gate_and_up(exported, tmp_path):
    def exchange(model):
        for node in model.graph.node:
            node.input[:] = [
                re.sub(r"(gate|up)(?=_proj.weight)", lambda m: "up" if m[0] == "gate" else "gate", n)
                for n in node.input
            ]
        return True

    [found] = run(open_bundle(edited_copy(exported(), tmp_path / "b", exchange), verify=False)).findings
    assert (found.cause, found.confirmed) == ("weights-differ", True)
    assert "exchanged in every layer" in found.message


def test_the_wrong_checkpoint_is_one_finding(exported, checkpoint):
    [found] = run(open_bundle(exported(), model=checkpoint(seed=1))).findings
    assert (found.cause, found.confirmed) == ("weights-differ", False)  # only that checkpoint could prove it
    assert "another checkpoint" in found.message


def test_a_foreign_graph_is_narrowed_to_its_node(samples, tmp_path):
    edit = change_weight("model.model.layers.3.self_attn.k_proj_sha.1.weight", noise(0.05))
    bundle = edited_copy(samples / "aihub-0.65/bundle", tmp_path / "b", edit)
    [found] = run(open_bundle(bundle, model=samples / "aihub-0.65/checkpoint", chunk=8)).findings
    assert (found.cause, found.module, found.head, found.shard) == (
        "weights-differ",
        "model.layers.3.self_attn.k_proj",
        1,
        3,
    )
    assert "(Conv)" in found.node


def test_a_backend_fault_comes_with_a_reproduction(exported, tmp_path):
    report = run(open_bundle(exported()), BrokenKernel("model.layers.2.self_attn/MatMul_2", 0.2))
    assert [(found.cause, found.node) for found in report.findings] == [
        ("kernel", "model.layers.2.self_attn/MatMul_2 (MatMul)")
    ]
    write_report(report, tmp_path)
    folder = tmp_path / "reproduction"
    facts = json.loads((folder / "reproduction.json").read_text())
    inputs = {name: np.load(folder / file) for name, file in facts["inputs"].items()}
    [result] = onnxruntime.InferenceSession(folder / "model.onnx").run(None, inputs)
    np.testing.assert_allclose(result, np.load(folder / "output_on_cpu.npy"), atol=1e-6)
    assert np.abs(result - np.load(folder / "output_on_backend.npy")).max() > 0.01


@pytest.mark.parametrize("name", ["current", "legacy", "current-quantized"])
def test_thorough_passes_when_healthy(layout, checkpoint, name):
    report = run(open_bundle(layout(name), model=checkpoint()), thorough=True)
    assert report.findings == []
    assert len(report.checks) >= 8
    assert all(check.passed for check in report.checks)


def test_thorough_finds_what_one_prompt_misses(exported, tmp_path):
    def hide_last_slot(model):
        bias = np.zeros(32, np.float32)
        bias[30] = -9
        graph_faults.insert_after(model, "model.layers.1.self_attn/Add_0", "Add", bias)
        return True

    bundle = open_bundle(edited_copy(exported(), tmp_path / "b", hide_last_slot, "Token*1_of*"), verify=False)
    assert run(bundle).verdict == "match"
    report = run(bundle, thorough=True)
    assert [(found.layer, found.evidence[0]) for found in report.findings] == [
        (1, "Seen in the run with a full context.")
    ]
    assert next(check.name for check in report.checks if not check.passed) == "a full context"


def test_every_intermediate_on_request(exported):
    rows = run(open_bundle(exported()), intermediates=True).intermediates
    assert {(row.step, row.shard) for row in rows} == {(0, 1), (0, 2), (2, 1), (2, 2)}
    assert {"model.layers.3.mlp.act_fn", "model.norm", "lm_head"} < {row.module for row in rows}
    assert min(row.error for row in rows) > 100
