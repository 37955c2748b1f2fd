"""A long run of our own is not read whole at each step, nor rounded whole. Neither may hide a fault."""

import pytest

from parity import check_run, policy
from qnn_runner import OrtBackend, open_bundle
from qnn_runner.cache import ShardCache
from tests.support.graph_faults import change_weight, edited_copy, noise
from tests.support.models import some_ids

IDS = some_ids(policy.FIRST_SAMPLE_TOKENS + 40)


def check(folder):
    bundle = open_bundle(folder, verify=False)
    return check_run(bundle, OrtBackend(1), IDS[:-12], continuation=IDS[-12:], repairs=False)


@pytest.fixture
def long_bundle(exported):
    return exported(chunk=64, context=704)


def test_it_vouches_for_no_more_than_a_whole_sample_would(long_bundle, monkeypatch):
    in_part = check(long_bundle)
    monkeypatch.setattr(policy, "FIRST_SAMPLE_TOKENS", len(IDS))
    whole = check(long_bundle)
    assert (in_part.verdict, whole.verdict) == ("match", "match")
    assert in_part.coverage.sensitivity >= whole.coverage.sensitivity


def test_a_faint_fault_is_found(long_bundle, tmp_path):
    faulty = edited_copy(long_bundle, tmp_path / "b", change_weight("model.layers.2.mlp.up_proj.weight", noise(0.002)))
    assert [found.layer for found in check(faulty).findings] == [2]


def test_a_late_row_in_the_wrong_slot_is_found(long_bundle, monkeypatch):
    move, late = ShardCache._move, len(IDS) - 4

    def onto_the_row_before(self, source, rows, target, slot, new):
        move(self, source, rows, target, slot - (slot == late), new)

    monkeypatch.setattr(ShardCache, "_move", onto_the_row_before)
    report = check(long_bundle)
    assert (report.verdict, report.findings[0].origin) == ("diverged", "host")
