import shutil

import numpy as np
import pytest
import torch

from graph_split import export
from parity import check_dump
from qnn_runner import open_bundle
from tests.support import samplers
from tests.support.host import App
from tests.support.models import altered_checkpoint, some_ids


@pytest.fixture(scope="module")
def sure(checkpoint, tmp_path_factory):
    """A model whose logits are as far apart as a trained one's."""
    folder = tmp_path_factory.mktemp("sure")
    model = altered_checkpoint(checkpoint(), folder / "m", lambda name, old: old * 5 if "lm_head" in name else old)
    return export(model, folder / "b", shards=2, chunk=8, context=64), model


@pytest.fixture
def judge(sure, tmp_path):
    def run(choose, prompt=None, top=None, **options):
        app = App(*sure, choose=choose)
        app.generate(prompt or some_ids(7), 24)
        shutil.rmtree(tmp_path / "dump", ignore_errors=True)
        return check_dump(open_bundle(sure[0]), app.write_logits(tmp_path / "dump", top), **options)

    return run


@pytest.mark.parametrize("name", [name for name in samplers.wrong(0) if "penalty" not in name])
def test_a_wrong_sampler_is_named(judge, name):
    choose, mistake = samplers.wrong(0)[name]
    [found] = judge(choose).findings
    assert (found.cause, found.confirmed, found.origin, found.values["mistake"]) == ("sampler", True, "host", mistake)


def test_a_penalty_for_each_occurrence(checkpoint, tmp_path):
    def few_words(name, old):
        return old * 8 * (torch.arange(len(old)) < 12)[:, None] if "lm_head" in name else old

    model = altered_checkpoint(checkpoint(), tmp_path / "m", few_words)
    bundle, mistakes = export(model, tmp_path / "b", shards=2, chunk=8, context=64), []
    for each in (False, True):
        app = App(bundle, model, choose=samplers.ordinary(0, 0, penalty=1.3, for_each_occurrence=each))
        app.generate(some_ids(7), 40)
        report = check_dump(open_bundle(bundle), app.write_logits(tmp_path / str(each)))
        mistakes.append([found.values for found in report.findings if found.cause == "sampler"])
    assert mistakes == [[], [{"mistake": "penalty", "penalty": 1.3}]]


@pytest.mark.parametrize("seed", range(10))
def test_ordinary_sampling_is_not_accused(judge, seed):
    assert judge(samplers.ordinary(seed, **samplers.usual_settings(seed))).verdict == "match"


def test_logits_that_a_dump_leaves_out_may_be_as_noisy_as_those_that_it_gives(sure, tmp_path):
    """Shards whose every logit is some nats off: the app samples from its own, and dumps the best two."""
    random = np.random.default_rng(0)

    def blur(name, old):
        return old * torch.from_numpy(random.normal(1, 2, old.shape)).float() if "lm_head" in name else old

    blurred = altered_checkpoint(sure[1], tmp_path / "m", blur)
    app = App(export(blurred, tmp_path / "b", shards=2, chunk=8, context=64), blurred, choose=samplers.ordinary(0, 1.4))
    app.generate(some_ids(7), 48)
    report = check_dump(open_bundle(sure[0]), app.write_logits(tmp_path / "dump", 2))
    assert "sampler" not in [found.cause for found in report.findings]


def test_ordinary_sampling_is_a_note_with_its_settings(judge):
    [note] = [note for note in judge(samplers.ordinary(0, 1.0, top_k=40)).notes if "temperature" in note.values]
    assert (note.values["temperature"], note.values["top_k"] <= 40) == (pytest.approx(1, abs=0.45), True)


def test_the_best_logits_are_enough(judge):
    assert judge(samplers.ordinary(0, 1.2), top=5).verdict == "match"
    assert [found.cause for found in judge(samplers.ordinary(0, 50), top=5).findings] == ["sampler"]


def test_a_grammar_is_suspected_but_not_confirmed_and_can_be_declared(judge):
    def bound(logits, ids):
        return logits.argmin() if len(ids) % 4 == 0 else logits.argmax()

    [found] = judge(bound).findings
    assert (found.cause, found.confirmed, "--forced-tokens" in found.fix) == ("sampler", False, True)
    assert judge(bound, forced_tokens=True).verdict == "match"


def test_our_own_hot_run(cli, sure):
    cli("run", sure[0], "--ids", some_ids(5), "-n", 20, "--temperature", 50, "--record", "dump")
    assert cli("parity", sure[0], "--dump", "dump", "--json").json["findings"][0]["cause"] == "sampler"
    assert cli("parity", sure[0], "--dump", "dump", "--forced-tokens").status == 0
    assert cli("parity", sure[0], "--ids", "1,2", "--forced-tokens").refused("--dump")


def test_codes_read_with_a_sign(layout, checkpoint, tmp_path):
    bundle = open_bundle(layout("current-quantized"), model=checkpoint())
    app = App(bundle.folder, checkpoint(), choose=samplers.reading_as(np.int16, bundle.graphs[-1].exit.encode))
    app.generate(some_ids(7), 12)
    assert [found.values for found in check_dump(bundle, app.write(tmp_path)).findings] == [
        {"mistake": "type", "dtype": "int16"}
    ]
