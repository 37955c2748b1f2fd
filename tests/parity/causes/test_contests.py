"""Explanations that compete for the logits of quantized shards."""

import numpy as np
import pytest

from graph_split import export
from parity import check_dump
from parity.checks import contest
from parity.compare.logits import race
from parity.measure import is_nearer, lead
from qnn_runner import open_bundle
from tests.support import faults
from tests.support.graph_faults import change_weight, edited_copy
from tests.support.host import App
from tests.support.models import altered_checkpoint, some_ids
from tests.support.recipes import without_source

pytestmark = pytest.mark.slow

SHAPE = {"chunk": 8, "context": 48}


@pytest.fixture
def judged(exported, checkpoint, tmp_path):
    def judge(precision="float", top=None, has_source=True, count=24, **habits):
        bundle = exported(precision=precision, **SHAPE)
        app = App(bundle, checkpoint(), **habits)
        app.generate(some_ids(11), count)
        opened = open_bundle(bundle) if has_source else without_source(open_bundle(bundle))
        return check_dump(opened, app.write_logits(tmp_path / f"{len(list(tmp_path.iterdir()))}", top), max_kl=9)

    return judge


def stuck(call):
    call.positions = np.minimum(call.positions, 11)


def causes(finding):
    return {finding.cause, *finding.values.get("tied_with", ())}


def test_the_paired_test_holds_its_rate():
    random = np.random.default_rng(0)
    for count in (1, 3, 32):
        noise = np.exp(random.normal(0, 0.3, (2000, 2, count)))
        assert sum(is_nearer(*pair) for pair in noise) <= 1
        assert sum(is_nearer(ours, 30 * theirs) for ours, theirs in noise) >= 1990


def test_tokens_that_a_mistake_leaves_alone_do_not_count():
    ours, theirs, same = np.array([1, 1.1, 0.9]), np.array([2, 30, 3]), np.ones(100)
    assert lead(np.append(same, ours), np.append(same, theirs)) == lead(ours, theirs) == -lead(theirs, ours) > 4


@pytest.mark.parametrize(
    ("precision", "top", "has_source"),
    [("w8a16", None, True), ("w4a16", 20, True), ("w4a16", None, False)],
)
def test_stuck_positions_and_their_healthy_twin(judged, precision, top, has_source):
    healthy = judged(precision, top, has_source, pad_left=True, cache_right=True, junk=True, truncate=True, offset=3)
    assert healthy.verdict == "match"
    report = judged(precision, top, has_source, on_positions=stuck)
    [found] = report.findings
    assert (found.origin, found.cause, found.confirmed) == ("host", "position-offset", True)
    assert "stuck" in found.message
    assert 0 < found.values["cost_kl"] < (9 if top else report.logits.kl)


def test_a_loop_on_one_token_confirms_nothing(exported, checkpoint, tmp_path):
    bundle = exported(precision="w8a16", **SHAPE)
    app = App(bundle, checkpoint(), on_positions=stuck)
    app.generate(some_ids(11), 12, forced=[77] * 12)
    report = check_dump(open_bundle(bundle), app.write_logits(tmp_path / "dump"), max_kl=9)
    [found] = [each for each in report.findings if each.cause != "sampler"]  # no sampler would choose those
    assert ("position-offset" in causes(found), found.confirmed) == (True, False)
    assert "repeats one token" in found.evidence[-1]


def test_a_mistake_that_drives_the_graphs_out_of_their_ranges(checkpoint, tmp_path, monkeypatch):
    def large_keys(name, old):
        return old * (16 if "k_proj" in name else 1 / 16 if "q_proj" in name else 1)

    def swap(call):
        call.past = {(kind, *at): call.past["value" if kind == "key" else "key", *at] for kind, *at in call.past}

    model = altered_checkpoint(checkpoint(), tmp_path / "m", large_keys)
    bundle = export(model, tmp_path / "b", shards=2, precision="w8a16", **SHAPE)
    app = App(bundle, model, on_real=swap, sample_seed=1)
    app.generate(some_ids(11), 24)
    dump = app.write_logits(tmp_path / "dump")
    found = check_dump(open_bundle(bundle), dump, max_kl=9).findings[0]
    assert (found.cause, found.confirmed) == ("kv-swapped", True)
    monkeypatch.setattr(contest, "takes_any_host", lambda *_: False)
    assert not check_dump(open_bundle(bundle), dump, max_kl=9).findings[0].confirmed


def frozen_cache(**habits):
    first = {}

    def freeze(call):
        if call.part.width == 1:
            call.past = first.setdefault(call.shard, call.past)

    return {"on_real": freeze, **habits}


def never_advanced():
    """The app adds each step's tokens to its length after this."""
    return {"on_logits": lambda call: setattr(call.app, "length", call.app.length - (call.part.width == 1))}


@pytest.mark.parametrize("habits", [frozen_cache, lambda: frozen_cache(cache_right=True), never_advanced])
def test_a_cache_that_is_never_written_after_the_prompt(judged, habits):
    [found] = judged(**habits()).findings
    assert "kv-stale" in causes(found)
    assert found.confirmed == (len(causes(found)) == 1)


def test_a_tie_confirms_neither_and_says_what_would_part_them(judged):
    def erase(call):
        call.past = {key: rows * (call.part.width > 1) for key, rows in call.past.items()}

    [found] = judged(count=8, on_real=erase).findings
    assert (causes(found), found.confirmed) == ({"kv-stale", "mask-alignment"}, False)
    assert "the cache inputs of each step and the mask of each step" in found.evidence[-1]


@pytest.mark.parametrize("seed", range(3))
def test_a_fault_in_no_catalogue_gets_no_cause_confirmed(judged, seed):
    random = np.random.default_rng(seed)

    def scramble(call):
        call.past = {key: rows[..., random.permutation(rows.shape[-1])] for key, rows in call.past.items()}

    [found] = judged("w8a16", on_real=scramble).findings
    assert not found.confirmed
    assert "the same shards are right" in " ".join(found.evidence)


@pytest.mark.parametrize("host_is_right", [True, False])
def test_the_twin_parts_the_graphs_faults_from_the_apps(exported, checkpoint, tmp_path, host_is_right):
    module = "model.layers.2.mlp.up_proj"
    broken = edited_copy(exported(**SHAPE), tmp_path / "b", change_weight(f"{module}.weight", lambda rows: rows[::-1]))
    app = App(broken, checkpoint(), **{} if host_is_right else {"on_positions": stuck})
    app.generate(some_ids(11), 24)
    findings = check_dump(faults.Subject(broken, checkpoint(), ()).open(), app.write_logits(tmp_path / "d")).findings
    assert [each.module for each in findings if each.origin == "graph"] == [module]
    assert host_is_right == (len(findings) == 1)
    assert {each.cause for each in findings if each.confirmed} <= {"weights-differ", "position-offset"}


def test_a_host_that_ignores_the_sliding_window(exported, checkpoint, tmp_path):
    bundle = exported("mistral", precision="w8a16", **SHAPE)
    app = App(bundle, checkpoint("mistral"))
    app.generate(some_ids(11), 12)
    [found] = check_dump(open_bundle(bundle), app.write_logits(tmp_path / "dump")).findings
    assert (found.cause, found.confirmed) == ("mask-alignment", True)
    assert found.message == "The mask ignores the sliding window."


def test_garbage_is_not_explained_by_smaller_logits(judged):
    random = np.random.default_rng(0)

    def scramble(call):
        call.entry = call.entry if call.shard < 4 else random.permutation(call.entry, axis=1)

    assert not any(found.confirmed for found in judged("w4a16", top=20, on_real=scramble).findings)


def test_without_a_twin_a_faint_lead_is_neither_a_fault_nor_a_match(judged):
    def miscount(call):
        call.frequencies = call.frequencies * 0.96

    assert judged("w8a16", on_positions=miscount).verdict == "diverged"
    report = judged("w8a16", has_source=False, on_positions=miscount)
    assert report.verdict == "inconclusive"
    assert "a little better than none" in report.table.gaps[0].message


def test_heats_change_no_result(judged, monkeypatch):
    [at_once] = judged(on_positions=stuck).findings
    monkeypatch.setattr(race, "memory_budget", lambda: 20_000_000)
    [in_heats] = judged(on_positions=stuck).findings
    assert (in_heats.message, in_heats.confirmed) == (at_once.message, True)


def swap_bytes(call):
    before = dict(call.native)
    for name in (name for name in before if name.startswith("past_key")):
        twin = name.replace("key", "value")
        call.native[name], call.native[twin] = (before[each].swapaxes(2, 3).copy() for each in (twin, name))


def write_no_bytes(call):
    call.native |= {name: codes * 0 for name, codes in call.native.items() if name.startswith("past_")}


@pytest.mark.parametrize(("mistake", "cause"), [(swap_bytes, "kv-swapped"), (write_no_bytes, "kv-stale")])
def test_a_host_that_copies_bytes_and_not_values(judged, mistake, cause):
    [found] = judged("w8a16", count=12, on_native=mistake).findings
    assert causes(found) == {cause}


@pytest.mark.parametrize(("share", "verdict"), [(0.1, "inconclusive"), (1, "diverged")])
def test_without_a_twin_odd_tokens_accuse_nobody_and_clear_nobody(exported, checkpoint, tmp_path, share, verdict):
    bundle = exported(precision="w8a16", **SHAPE)
    app = App(bundle, checkpoint())
    app.generate(some_ids(11), 20)
    dump, random = app.write_logits(tmp_path / "dump"), np.random.default_rng(0)
    for path in sorted(dump.glob("*.logits"))[1 :: round(1 / share)]:
        logits = np.fromfile(path, np.float32)
        (logits + random.normal(0, logits.std(), len(logits))).astype(np.float32).tofile(path)
    assert check_dump(without_source(open_bundle(bundle)), dump, max_kl=9, forced_tokens=True).verdict == verdict
