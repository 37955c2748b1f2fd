"""Apps that do more than one prompt and one answer. `python -m benchmarks.histories` runs many more."""

import numpy as np
import pytest

from parity import check_dump, diff_dumps
from qnn_runner import open_bundle
from tests.support.foreign import with_quantized_edges
from tests.support.histories import BEHAVIOURS, FAULTS, play
from tests.support.host import App, model_rotary
from tests.support.models import LONGROPE, some_ids

NOTES = {
    "loaded-cache": "starts from a cache that holds",
    "draft": "draft is rejected",
    "tree-draft": "tree of drafts",
    "shared-prefix": "keeps the first",
    "regenerate": "keeps the first",
    "abandoned-request": "the host",
    "shift": "turns the later keys back",
    "shift-keeping-first": "after the first",
    "eviction": "drops the oldest tokens.",
    "eviction-keeping-first": "after the first",
}


@pytest.fixture(scope="module")
def played(exported, checkpoint, tmp_path_factory):
    """Odd seeds have quantized edges."""
    plain = exported(context=48)
    bundles = [plain, with_quantized_edges(plain, checkpoint(), tmp_path_factory.mktemp("edges"), some_ids(40))]

    def make(seed, behaviours=None, fault=None):
        history = play(bundles[seed % 2], checkpoint(), seed, behaviours, fault)
        return history, open_bundle(bundles[seed % 2], model=checkpoint()), history.write(tmp_path_factory.mktemp("d"))

    return make


@pytest.mark.parametrize("behaviour", BEHAVIOURS)
@pytest.mark.parametrize("seed", [0, 1])
def test_a_healthy_app_matches_and_is_described(played, behaviour, seed):
    _, bundle, dump = played(seed, [behaviour])
    report = check_dump(bundle, dump)
    assert (report.findings, report.verdict) == ([], "match")
    assert NOTES[behaviour] in " ".join(note.message for note in report.notes)
    assert report.logits.kl < (0.01 if seed else 1e-8)
    assert diff_dumps(bundle, dump, dump).verdict == "match"


@pytest.mark.parametrize(("seed", "fault"), list(enumerate(FAULTS)))
def test_a_broken_twin_is_placed(played, seed, fault):
    history, bundle, dump = played(seed, fault=fault)
    findings, truth = check_dump(bundle, dump).findings, history.truth
    assert (findings[0].origin, findings[0].step, findings[0].shard) == ("host", truth.step, truth.shard)
    assert {finding.cause for finding in findings if finding.confirmed} <= truth.causes


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("shift-wrong-base", "rope-theta"),
        ("shift-keys-not-turned", "position-offset"),
        ("prefix-values-lost", "kv-stale"),
    ],
)
def test_a_broken_twin_is_named(played, fault, cause):
    _, bundle, dump = played(2, [], fault)
    found = check_dump(bundle, dump).findings[0]
    assert (found.cause, found.confirmed) == (cause, True)


@pytest.mark.parametrize("behaviour", BEHAVIOURS)
def test_without_cache_inputs_a_healthy_app_is_not_accused(played, behaviour):
    _, bundle, dump = played(4, [behaviour])
    for path in dump.glob("*/*/in/past_*"):
        path.unlink()
    assert check_dump(bundle, dump).findings == []


def test_a_host_that_never_advances_is_not_taken_to_go_back(exported, checkpoint, tmp_path):
    def forget_to_count(call):
        call.app.length = min(call.app.length, 5)

    app = App(exported(), checkpoint(), on_logits=forget_to_count)
    app.generate(some_ids(5), 5)
    assert check_dump(open_bundle(exported()), app.write(tmp_path)).findings[0].step == 2


@pytest.mark.parametrize(("short_until", "causes"), [(0, []), (16, []), (99, ["rope-scaling"])])
def test_longrope_may_go_by_the_length_of_the_text(exported, checkpoint, tmp_path, short_until, causes):
    model = checkpoint("phi3")
    assert len(model_rotary(model).inv_freq) == len(LONGROPE["long_factor"])

    def by_length(call):
        factors = LONGROPE["short_factor" if call.positions.max() < short_until else "long_factor"]
        call.frequencies = 10000.0 ** -(np.arange(6) / 6) / factors

    def slide(call):
        call.mask[np.cumsum(call.mask[:, ::-1] == 0, axis=1)[:, ::-1] > 10] = -100

    app = App(exported("phi3"), model, on_positions=by_length, on_real=slide)
    app.generate(some_ids(13), 7)
    report = check_dump(open_bundle(exported("phi3")), app.write(tmp_path))
    assert [(found.cause, found.step) for found in report.findings] == [(cause, 5) for cause in causes]
    assert any("short factors" in note.message for note in report.notes) == (short_until > 0)
    assert causes or report.logits.kl < 1e-8
