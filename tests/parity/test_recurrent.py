"""Models with recurrent layers: our own runs, somebody's app, Genie and the C header."""

from functools import cache

import numpy as np
import pytest

from context_bins import compile_bundle
from graph_split import export
from parity import check_dump, check_genie, check_run, diff_dumps
from qnn_runner import HtpBackend, OrtBackend, Scheduler, open_bundle
from tests.support import hybrids
from tests.support.c_host import run_c_host
from tests.support.every_type import greedy_of, logits_of
from tests.support.graph_faults import change_weight, edited_copy, noise
from tests.support.hybrids import HEALTHY_APPS, HOST_FAULTS, HYBRIDS, HybridApp, make_hybrid
from tests.support.models import some_ids

pytestmark = pytest.mark.slow

QWEN, PROMPT = "qwen3_5_text", some_ids(19, seed=2)  # it ends inside its third chunk
PRECISIONS = ["float", "w8a16"]


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """The model and its bundle."""

    @cache
    def make(model_type=QWEN, precision="float", shards=2, **options):
        folder = tmp_path_factory.mktemp(model_type)
        model = make_hybrid(model_type, folder / "model")
        sizes = {"shards": shards, "chunk": 8, "context": 48}
        return model, export(folder / "model", folder / "bundle", precision=precision, **sizes, **options)

    return make


def on_ort(bundle, **options):
    with OrtBackend(1) as backend:
        return check_run(open_bundle(bundle, verify=False), backend, PROMPT, 4, **options)


def causes(report):
    return [(finding.cause, finding.origin, finding.confirmed) for finding in report.findings]


@pytest.mark.parametrize("model_type", HYBRIDS)
@pytest.mark.parametrize("shards", [1, 4])
def test_an_export_gives_transformers_tokens_and_matches(hybrid, model_type, shards):
    model, bundle = hybrid(model_type, shards=shards)
    report = on_ort(bundle, thorough=shards == 1)
    assert (report.verdict, report.generated.ids) == ("match", greedy_of(model, PROMPT, len(report.generated.ids)))


@pytest.mark.parametrize("model_type", HYBRIDS)
@pytest.mark.parametrize("precision", ["float", "w8a16"])
def test_it_compiles_and_matches_on_htp(htp, hybrid, model_type, precision, tmp_path):
    model, source = hybrid(model_type, precision)
    with HtpBackend() as backend:
        report = check_run(open_bundle(compile_bundle(open_bundle(source), tmp_path / "bins")), backend, PROMPT, 4)
    assert report.verdict == "match", report.findings
    assert precision != "float" or report.generated.ids == greedy_of(model, PROMPT, len(report.generated.ids))


@pytest.mark.parametrize("model_type", [QWEN, "lfm2"])
def test_a_recipe_is_followed(hybrid, model_type):
    report = on_ort(hybrid(model_type, "w4a16", recipe="auto")[1], max_kl=1)
    assert report.verdict == "match", report.findings
    assert "logits only" not in report.coverage.scope


@pytest.mark.parametrize("kept", [0, 5, 8, 19])
def test_the_scheduler_goes_back(hybrid, kept):
    model, bundle = hybrid()
    other = some_ids(3, seed=1)
    with OrtBackend(1) as backend:
        scheduler = Scheduler(open_bundle(bundle), backend)
        scheduler.prefill(PROMPT)
        scheduler.rewind(kept)
        np.testing.assert_allclose(scheduler.prefill(other), logits_of(model, PROMPT[:kept] + other)[-1], atol=1e-3)


def test_the_c_header_carries_the_states(hybrid, tmp_path):
    bundle = open_bundle(hybrid()[1])
    assert check_dump(bundle, run_c_host(bundle, tmp_path, PROMPT, 4)).verdict == "match"


def test_one_shard_runs_alone(hybrid):
    assert on_ort(hybrid()[1], shard=2).verdict == "match"


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("app", HEALTHY_APPS)
def test_a_healthy_app_matches(hybrid, app, precision, tmp_path):
    bundle = hybrid(QWEN, precision)[1]
    report = check_dump(open_bundle(bundle), HEALTHY_APPS[app](bundle, PROMPT, tmp_path))
    is_too_blunt = app == "dumps no states" and precision != "float"  # the noise of all calls adds up
    assert (report.verdict, report.findings) == ("inconclusive" if is_too_blunt else "match", []), report.coverage.gaps


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("fault", HOST_FAULTS)
def test_an_apps_fault_is_named(hybrid, fault, precision, tmp_path):
    bundle, (dump, cause, step) = hybrid(QWEN, precision)[1], HOST_FAULTS[fault]
    report = check_dump(open_bundle(bundle), dump(bundle, PROMPT, tmp_path))
    is_placed_only = "unseen" in fault and precision != "float"  # it differs from its own graph, for unknown inputs
    assert causes(report) == [(None, "unknown", False) if is_placed_only else (cause, "host", True)], report.findings
    assert (report.findings[0].step, report.findings[0].shard) == (step, 1)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("model_type", [QWEN, "lfm2"])
@pytest.mark.parametrize(
    ("edit", "cause"), [(hybrids.heeds_no_padding, "state-padding"), (hybrids.convolves_a_column_early, "conv-window")]
)
def test_a_graphs_fault_is_named(hybrid, model_type, edit, cause, precision, tmp_path):
    report = on_ort(edited_copy(hybrid(model_type, precision)[1], tmp_path / "wrong", edit))
    assert causes(report) == [(cause, "graph", True)], report.findings
    assert report.findings[0].shard == 1


@pytest.mark.parametrize("weight", ["in_proj_qkv.weight", "conv1d.weight", "out_proj.weight"])
def test_a_damaged_weight_of_a_recurrent_layer_is_placed(hybrid, weight, tmp_path):
    name = f"model.layers.1.linear_attn.{weight}"
    [finding] = on_ort(edited_copy(hybrid()[1], tmp_path / "wrong", change_weight(name, noise(0.5)))).findings
    assert (finding.cause, finding.confirmed, finding.values["weight"]) == ("weights-differ", True, name)


def test_one_wrong_value_of_a_last_state_costs_the_match(hybrid, tmp_path):
    app = HybridApp(hybrid()[1])
    app.generate(PROMPT, 3)
    app.calls[-1][3]["recurrent_state_3_out"].flat[77] += 0.05
    [finding] = check_dump(open_bundle(app.bundle), app.write(tmp_path)).findings
    assert (finding.tensor, finding.step) == ("recurrent_state_3_out", 4)


def test_diff_names_a_dropped_state(hybrid, tmp_path):
    bundle = hybrid()[1]
    healthy = HEALTHY_APPS["plain"](bundle, PROMPT, tmp_path / "healthy")
    broken = HOST_FAULTS["dropped"][0](bundle, PROMPT, tmp_path / "broken")
    assert diff_dumps(open_bundle(bundle), healthy, healthy).verdict == "match"
    assert diff_dumps(open_bundle(bundle), healthy, broken).findings[0].cause == "state-dropped"


@pytest.mark.parametrize(("model_type", "precision"), [(QWEN, "float"), ("lfm2", "w8a16")])
def test_the_real_genie_drops_the_state(htp, hybrid, model_type, precision, tmp_path):
    bundle = open_bundle(compile_bundle(open_bundle(hybrid(model_type, precision)[1]), tmp_path / "bins"))
    report = check_genie(bundle, "Why is the sky blue?", 4)
    assert causes(report) == [("state-dropped", "host", True)]
    assert report.findings[0].values["cost_kl"] > 0.05
