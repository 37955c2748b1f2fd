import numpy as np
import pytest

from qnn_runner import OrtBackend, QuickOrtBackend, Scheduler, open_bundle
from tests.support.models import some_ids


def conversation(bundle, backend):
    """Logits as the cache grows past several strides, is rewound, and fills up."""
    scheduler, ids = Scheduler(bundle, backend), some_ids(bundle.context)
    third = bundle.context // 3
    logits = [*scheduler.replay(ids[: third - 5], ids[third - 5 : 2 * third])]
    scheduler.rewind(third // 2)
    logits += scheduler.replay(ids[: third + 3], ids[third + 3 : bundle.context - third // 2])
    return np.concatenate(logits)


@pytest.mark.parametrize(
    ("options", "is_edited"),
    [
        ({}, True),
        ({"kind": "mistral"}, True),
        ({"smaller_contexts": (80,)}, True),
        ({"precision": "w8a16", "context": 32}, False),
    ],
)
def test_the_logits_are_those_of_the_graphs_as_they_are(exported, options, is_edited):
    bundle = open_bundle(exported(**{"context": 200} | options))
    with OrtBackend(1) as plain, QuickOrtBackend(1) as quick:
        tolerance = 0.02 if "precision" in options else 2e-4  # another order of summing flips some codes
        np.testing.assert_allclose(conversation(bundle, quick), conversation(bundle, plain), atol=tolerance)
        assert bool(quick._edited) == is_edited


def test_a_foreign_graph_runs_as_it_is(layout, checkpoint):
    bundle = open_bundle(layout("legacy"), model=checkpoint())
    with OrtBackend(1) as plain, QuickOrtBackend(1) as quick:
        generated = [[*Scheduler(bundle, backend).generate(some_ids(5), 9)] for backend in (plain, quick)]
    assert generated[0] == generated[1]
