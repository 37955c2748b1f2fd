import numpy as np
import pytest

from context_bins import open_bundle
from parity.compare.comparison import open_reference
from parity.measure import decibels, kl_divergence, relative_error
from parity.reference.forward import FreeRun
from tests.support.models import KINDS, some_ids, true_logits


@pytest.mark.parametrize("kind", KINDS)
def test_layer_at_a_time_equals_the_whole_model(exported, checkpoint, kind):
    bundle, ids = open_bundle(exported(kind)), some_ids(150)
    run, graphs = FreeRun(open_reference(bundle)), bundle.pipelines[0].graphs
    logits = np.concatenate([run.through(graphs, part) for part in (ids[:140], ids[140:141], ids[141:])])
    np.testing.assert_allclose(logits, true_logits(checkpoint(kind), ids), atol=1e-4)


def test_a_huge_first_position_hides_nothing():
    expected = np.ones((5, 1, 4))
    expected[0] = 26000
    observed = expected.copy()
    observed[3] *= 1.1
    assert [decibels(error) for error in relative_error(observed, expected)[:, 0]] == [200, 200, 200, 20, 200]


def test_kl_is_from_the_reference():
    reference, other = np.log([[0.5, 0.5]]), np.log([[0.9, 0.1]])
    assert kl_divergence(reference, other + 7) == pytest.approx([0.5 * np.log(0.25 / 0.09)])
