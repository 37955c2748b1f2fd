"""Cases from public bug reports that were once misjudged. `python -m benchmarks.reports` runs them all."""

import pytest

from benchmarks.reports.build import build
from benchmarks.reports.cases import CASES
from parity import check_dump
from qnn_runner import open_bundle

pytestmark = pytest.mark.slow


@pytest.fixture
def findings(tmp_path):
    def of(name):
        built = build(next(case for case in CASES if case.name == name), tmp_path)
        return check_dump(open_bundle(built.bundle, model=built.checkpoint, verify=False), built.dump).findings

    return of


def test_weights_that_only_differ_together_are_found_in_their_first_layer(findings):
    modules = [found.module for found in findings("kv-heads-tiled") if found.confirmed]
    assert modules == ["model.layers.0.self_attn.q_proj", "model.layers.0.self_attn.o_proj"]


def test_a_ring_with_some_wrong_rows_is_not_shifted(findings):
    [found] = findings("padding-evicts-window")
    assert (found.origin, found.cause) == ("host", None)
    assert "8 of the shard's 44 cached rows" in found.message


def test_a_cause_that_fits_only_the_faintest_shard_is_not_confirmed(findings):
    first, *others = findings("epsilon-after-root")
    assert first.module == "model.layers.0.input_layernorm"
    assert not any(found.confirmed for found in (first, *others))
