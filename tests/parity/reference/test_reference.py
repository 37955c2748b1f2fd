import numpy as np
import pytest
import transformers

from context_bins import open_bundle
from context_bins.findings import QnnRunnerError
from context_bins.model.checkpoint import find_checkpoint
from context_bins.model.logits import kl_divergence
from parity.measure import decibels, relative_error
from parity.reference.forward import FreeRun
from parity.reference.model import BundleTraits
from parity.reference.opening import load_reference, open_reference
from tests.support.every_type import make_tiny
from tests.support.models import KINDS, altered_checkpoint, some_ids, true_logits


@pytest.mark.parametrize("kind", KINDS)
def test_layer_at_a_time_equals_the_whole_model(exported, checkpoint, kind):
    bundle, ids = open_bundle(exported(kind)), some_ids(150)
    run = FreeRun(open_reference(bundle))
    logits = np.concatenate([run.logits(part) for part in (ids[:140], ids[140:141], ids[141:])])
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


@pytest.mark.parametrize("kind", ["granite", "gemma2", "yarn"])
def test_what_forward_does_around_the_layers_is_kept(checkpoint, kind):
    reference, ids = load_reference(find_checkpoint(checkpoint(kind)), BundleTraits(32)), some_ids(20)
    np.testing.assert_allclose(FreeRun(reference).logits(ids), true_logits(checkpoint(kind), ids), atol=1e-4)


def test_a_model_that_it_cannot_follow_is_refused_by_name(cli, exported, tmp_path):
    make_tiny("gpt2", tmp_path / "model")
    assert cli("parity", exported(), "--model", "model", "--ids", "1,7").refused("gpt2", "RoPE")


def test_a_forward_that_does_more_between_its_layers_is_refused(checkpoint, tmp_path, monkeypatch):
    forward = transformers.LlamaModel.forward

    def with_a_boost(model, *arguments, **options):
        with model.layers[1].register_forward_hook(lambda _, __, hidden: hidden * 1.1):
            return forward(model, *arguments, **options)

    monkeypatch.setattr(transformers.LlamaModel, "forward", with_a_boost)
    with pytest.raises(QnnRunnerError, match=r"'llama' is not supported.*its own forward"):
        load_reference(find_checkpoint(altered_checkpoint(checkpoint(), tmp_path / "model")), BundleTraits(32))
