"""Parts of RoPE that a host leaves out or lets overflow, in its tables and behind its logits."""

import json

import numpy as np
import pytest

from graph_split import export
from parity import check_dump
from qnn_runner import open_bundle
from tests.support.host import App, model_rotary
from tests.support.models import make_checkpoint, some_ids
from tests.support.recipes import without_source


def dumped(bundle, model, folder, write=App.write, **habits):
    app = App(bundle, model, **habits)
    app.generate(some_ids(11), 8)
    return write(app, folder)


def without_the_amplitude(model):
    def divide(call):
        call.cos, call.sin = (table / model_rotary(model).attention_scaling for table in (call.cos, call.sin))

    return {"on_real": divide}


@pytest.mark.parametrize("options", [{}, {"precision": "w8a16"}])
def test_yarn_without_its_amplitude(exported, checkpoint, tmp_path, options):
    bundle, model = exported("yarn", **options), checkpoint("yarn")
    assert check_dump(open_bundle(bundle), dumped(bundle, model, tmp_path / "healthy")).verdict == "match"
    [found] = check_dump(
        open_bundle(bundle), dumped(bundle, model, tmp_path / "d", **without_the_amplitude(model))
    ).findings
    assert (found.origin, found.cause, found.confirmed) == ("host", "rope-scaling", True)
    assert "amplitude of 1.139" in found.message


@pytest.mark.parametrize("write", [App.write, App.write_logits])
def test_any_other_amplitude_is_fitted(exported, checkpoint, tmp_path, write):
    def enlarge(call):
        call.cos, call.sin = 1.3 * call.cos, 1.3 * call.sin

    bundle, model = exported("yarn"), checkpoint("yarn")
    [found] = check_dump(open_bundle(bundle), dumped(bundle, model, tmp_path / "d", write, on_real=enlarge)).findings
    assert (found.origin, found.cause, found.confirmed) == ("host", "rope-scaling", True)
    assert "amplitude of 1.48 in place of 1.139" in found.message


@pytest.mark.slow
def test_only_the_twin_parts_that_amplitude_from_an_attention_scale(exported, checkpoint, tmp_path):
    bundle, model = exported("yarn"), checkpoint("yarn")
    dump = dumped(bundle, model, tmp_path / "dump", App.write_logits, **without_the_amplitude(model))
    [with_twin] = check_dump(open_bundle(bundle), dump).findings
    assert (with_twin.origin, with_twin.cause, with_twin.confirmed) == ("host", "rope-scaling", True)
    [alone] = check_dump(without_source(open_bundle(bundle)), dump).findings
    assert {alone.cause, *alone.values["tied_with"]} == {"rope-scaling", "attention-scale"}
    assert (alone.origin, alone.confirmed) == ("unknown", False)
    assert "the cos and sin tables of each step" in alone.evidence[-1]


@pytest.mark.parametrize("factor", [2, 8])
def test_a_dropped_linear_factor_is_no_miscounting(tmp_path, factor):
    rope = {"rope_type": "linear", "factor": float(factor), "rope_theta": 3000.0}
    model = make_checkpoint(tmp_path / "model", "llama-linear", rope_parameters=rope)
    bundle = export(model, tmp_path / "bundle", shards=2, chunk=8, context=32)
    mistakes = {
        "rope-scaling": lambda call: setattr(call, "frequencies", call.frequencies * factor),
        "position-offset": lambda call: setattr(call, "positions", call.positions + factor * (call.part.width == 1)),
    }
    for cause, mistake in mistakes.items():
        [found] = check_dump(
            open_bundle(bundle), dumped(bundle, model, tmp_path / cause, on_positions=mistake)
        ).findings
        assert (found.cause, found.confirmed) == (cause, True)


def without_tables(app, folder):
    return app.write(folder, lambda call, side, name: "position_ids" not in name)


@pytest.mark.parametrize("write", [App.write, without_tables, App.write_logits])
def test_a_theta_that_overflows_fp16(exported, checkpoint, tmp_path, write):
    def overflow(call):
        call.frequencies = np.inf ** -(np.arange(8) / 8)

    report = check_dump(
        open_bundle(exported()), dumped(exported(), checkpoint(), tmp_path / "d", write, on_positions=overflow)
    )
    [found] = report.findings
    assert (found.origin, found.cause, found.confirmed) == ("host", "rope-theta", True)
    assert ("theta infinity" in found.message, "65504" in found.fix) == (True, True)
    json.dumps(found.values, allow_nan=False)
