"""Keys and values of a graph without source may saturate a little short of their edge's limits."""

import numpy as np
import pytest

from context_bins.contract.tensors import Encoding, TensorSpec
from parity.compare.outputs.errors import edges, narrowed_to_what_was_seen, tap_error


@pytest.mark.parametrize(
    ("change", "fails"),
    [
        (lambda rows: rows.clip(-1.8, None), False),
        (lambda rows: rows.clip(-1.2, None), True),
        (lambda rows: rows * 0.85, True),
        (lambda rows: rows * 0, True),
    ],
    ids=["mild", "severe", "scaled", "zeroed"],
)
def test_only_mild_saturation_is_excused(change, fails):
    expected = np.random.default_rng(0).uniform(-1, 1, (20, 1, 8)).astype(np.float32)
    expected[7, 0, 3] = -2.1
    observed, known = change(expected), np.ones((20, 1), bool)
    edge = edges([TensorSpec("value", (8,), "uint8", Encoding(0.017, 128))], 20)
    assert tap_error(observed, known, expected, edge, 0.01).fails.any()
    narrowed = narrowed_to_what_was_seen(edge, observed, known, expected)
    assert tap_error(observed, known, expected, narrowed, 0.01).fails.any() == fails
