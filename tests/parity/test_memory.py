"""Models that do not fit. The tiny model's files hold 0.7 MB, so a budget of that order stands for a small machine."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from parity import Auditor, check_run, evaluate
from qnn_runner import HtpBackend, OrtBackend, Scheduler, open_bundle
from qnn_runner.backends.fit import Fit
from tests.support.graph_faults import change_weight, edited_copy, noise
from tests.support.models import some_ids, true_greedy, true_logits

GIGABYTES = {Fit.TOGETHER: "1", Fit.IN_TURN: "0.002", Fit.FROM_DISK: "0.0008"}


@pytest.fixture
def budget(monkeypatch):
    return lambda gigabytes: monkeypatch.setenv("QNN_RUNNER_MEMORY_GB", gigabytes)


class Watched(OrtBackend):
    def __init__(self):
        super().__init__(1)
        self.most_loaded, self.shards = 0, []

    def run(self, calls):
        super().run(calls)
        self.most_loaded = max(self.most_loaded, len(self._sessions))
        self.shards.append(calls[0].graph.shard)


@pytest.mark.parametrize("fit", Fit)
def test_generation_is_the_same_in_any_memory(exported, checkpoint, budget, fit):
    bundle = open_bundle(exported())
    budget(GIGABYTES[fit])
    with Watched() as backend:
        scheduler = Scheduler(bundle, backend)
        assert list(scheduler.generate(some_ids(11), 5)) == true_greedy(checkpoint(), some_ids(11), 5)
    assert (scheduler.fit, backend.most_loaded) == (fit, 4 if fit is Fit.TOGETHER else 1)


def test_a_replay_from_disk_holds_one_shards_cache_and_can_be_continued(exported, checkpoint, budget):
    class Counting(OrtBackend):
        most_shards = 0

        def run(self, calls):
            caches = [name for name, held in self._buffers.items() if name.endswith("_in") and held.size > 1]
            self.most_shards = max(self.most_shards, len({name.split()[0] for name in caches}))
            super().run(calls)

    bundle, ids = open_bundle(exported()), some_ids(15)
    budget(GIGABYTES[Fit.FROM_DISK])
    with Counting(1) as backend:
        scheduler = Scheduler(bundle, backend)
        rows = list(scheduler.replay(ids[:11], ids[11:14]))
        assert backend.most_shards == 1
        rows.append(scheduler.decode(ids[14])[None])
        assert backend.most_shards == 2
    np.testing.assert_allclose(np.concatenate(rows), true_logits(checkpoint(), ids), atol=2e-4)


def test_htp_takes_graphs_in_turn_too(htp, exported, checkpoint, budget):
    bundle = open_bundle(exported())
    budget("0.001")
    with HtpBackend() as backend:
        scheduler = Scheduler(bundle, backend)
        assert list(scheduler.generate(some_ids(5), 2)) == true_greedy(checkpoint(), some_ids(5), 2)
    assert scheduler.fit is Fit.IN_TURN


@pytest.mark.parametrize("fit", [Fit.IN_TURN, Fit.FROM_DISK])
def test_parity_finds_a_fault_in_the_token_graph_and_no_other(exported, tmp_path, budget, fit):
    planted = change_weight("model.layers.2.mlp.up_proj.weight", noise(0.05))
    folders = exported(), edited_copy(exported(), tmp_path / "b", planted, "Token*.onnx")
    budget(GIGABYTES[fit])
    backend = Watched()
    healthy = check_run(open_bundle(folders[0]), backend, some_ids(11), 4)
    assert (healthy.verdict, backend.most_loaded) == ("match", 1)
    assert (backend.shards == sorted(backend.shards)) == (fit is Fit.FROM_DISK)
    faulty = check_run(open_bundle(folders[1], verify=False), backend, some_ids(11), 4)
    [found] = faulty.findings
    assert (found.step, found.layer, found.cause, found.confirmed) == (2, 2, "weights-differ", True)
    assert bool(faulty.repairs) == (fit is Fit.IN_TURN)


@pytest.mark.parametrize("right", range(4))
def test_only_what_the_shards_would_say_counts_as_generated(exported, checkpoint, right):
    greedy = true_greedy(checkpoint(), some_ids(11), 4)
    given = [*greedy[:right], *(token + 1 for token in greedy[right:3])]
    report = check_run(open_bundle(exported()), OrtBackend(), some_ids(11), continuation=given)
    assert (report.verdict, report.generated.ids, report.reference.ids) == ("match", *[greedy[: right + 1]] * 2)
    assert len(report.shards[0].outputs[0].excess_by_token) == 14


def test_the_command_says_that_it_replays(cli, exported, budget):
    assert "3 given token(s)" in cli("parity", exported(), "--ids", "1,7", "--continuation", "a b").out
    assert cli("parity", exported(), "--ids", "1,7", "--continuation", "a b", "--shard", 2).status == 0
    assert cli("parity", exported(), "--ids", "1,7", "--continuation", "a" * 40).out.count("30 given token(s)") == 1
    budget(GIGABYTES[Fit.FROM_DISK])
    result = cli("parity", exported(), "--ids", some_ids(30))
    assert "shard by shard. That takes about" in result.err
    assert (result.status, "2 given token(s)" in result.out) == (0, True)


def test_repairs_replay_the_same_tokens(exported, tmp_path):
    def plant(model):
        return any(change_weight(f"model.layers.{n}.mlp.up_proj.weight", noise(0.3))(model) for n in (1, 3))

    bundle = open_bundle(edited_copy(exported(), tmp_path / "b", plant, "Token*.onnx"), verify=False)
    first, second = check_run(bundle, OrtBackend(), some_ids(4), 1, continuation=some_ids(5)).repairs
    assert first.after.error < 40 < 90 < second.after.error


def test_eval_is_the_same_from_disk(exported, budget):
    def perplexity():
        return evaluate(open_bundle(exported()), OrtBackend(), "some text to score " * 3).perplexity

    roomy = perplexity()
    budget(GIGABYTES[Fit.FROM_DISK])
    assert perplexity() == pytest.approx(roomy, rel=1e-4)


def test_audit_falls_back_to_bfloat16(checkpoint, budget):
    prompt = some_ids(9)
    output = true_greedy(checkpoint(), prompt, 14)
    budget(GIGABYTES[Fit.FROM_DISK])
    auditor = Auditor(checkpoint())
    assert str(auditor._scorer.model.dtype) == "torch.bfloat16"
    assert {finding.cause for finding in auditor.audit(prompt, output).findings} <= {"length-limit"}


def test_too_little_memory_is_refused(cli, exported, checkpoint, budget, tmp_path):
    bundle = exported()
    budget("0.0002")
    assert cli("run", bundle, "--ids", "1").refused("0.2 MB", "more --shards")
    assert cli("parity", bundle, "--ids", "1").refused("of memory")
    assert cli("export", checkpoint(), "-o", "out").refused("of memory")
    assert cli("audit", checkpoint(), "-p", "a", "--output", "b").refused("of memory")
    assert not list(tmp_path.iterdir())
    budget("lots")
    assert cli("run", bundle, "--ids", "1").refused("QNN_RUNNER_MEMORY_GB", "'lots'")


def test_too_little_disk_is_refused(cli, exported, checkpoint, monkeypatch, tmp_path):
    bundle = exported()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100_000))
    assert cli("export", checkpoint(), "-o", "out").refused("0.1 MB free")
    assert cli("compile", bundle, "-o", "out").refused("0.1 MB free")
    assert cli("run", bundle, "--ids", some_ids(30), "--record", "out").refused("0.1 MB free")
    assert not list(tmp_path.iterdir())
