"""`match` reaches as far as what was compared, and no further."""

import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from parity import check_dump, diff_dumps
from qnn_runner import open_bundle
from tests.support import faults
from tests.support.host import App
from tests.support.models import some_ids

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def only(wanted):
    return {"keep": lambda call, side, name: wanted(side, name)}


def fill_outputs(dump, value, first_step=0):
    for path in dump.glob("*/*/out/*"):
        if int(path.parts[-4][5:]) >= first_step:
            np.full(path.stat().st_size // 4, value, np.float32).tofile(path)


def test_the_verdict_gives_its_scope(cli, dumped):
    bundle, dump = dumped()
    assert cli("parity", bundle.folder, "--dump", dump).out.startswith("Verdict: match (all 2 shards, 5 steps; a fault")
    coverage = cli("parity", bundle.folder, "--dump", dump, "--json").json["coverage"]
    assert (coverage["shards"], coverage["tokens"], coverage["gaps"]) == ([1, 2], 14, [])
    assert 0 < coverage["sensitivity"] < 1e-3


def test_inspect_says_that_nothing_was_run(cli, exported):
    assert "Nothing was run" in cli("inspect", exported()).out
    assert cli("inspect", exported(), "--json").json["verdict"] == "match"


@pytest.mark.parametrize("wanted", [lambda _, name: name == "input_ids", lambda side, _: side == "in"])
def test_inputs_alone_are_inconclusive(cli, dumped, wanted):
    bundle, dump = dumped(write=only(wanted))
    result = cli("parity", bundle.folder, "--dump", dump, "--json")
    assert (result.status, result.json["verdict"]) == (1, "inconclusive")
    assert "Dump the outputs" in result.json["coverage"]["gaps"][0]["fix"]


@pytest.mark.parametrize("value", [np.nan, np.inf, 0])
@pytest.mark.parametrize(
    ("wanted", "step"),
    [(lambda side, _: side == "out", 0), (lambda side, name: side == "out" or "past" not in name, 3)],
    ids=["outputs alone", "no cache inputs"],
)
def test_dead_outputs_need_no_reference(dumped, value, wanted, step):
    bundle, dump = dumped(write=only(wanted))
    assert check_dump(bundle, dump).verdict == "match"
    fill_outputs(dump, value, step)
    report = check_dump(bundle, dump)
    assert (report.verdict, report.findings[0].step, report.findings[0].shard) == ("diverged", step, 1)
    assert not any(finding.confirmed for finding in report.findings)


def with_suffix(suffix):
    return lambda dump: [path.rename(path.with_suffix(suffix)) for path in list(dump.glob("*/*/out/*"))]


def in_folder(name):
    return lambda dump: [path.rename(path.with_name(name)) for path in list(dump.glob("*/*/out"))]


@pytest.mark.parametrize("rename", [with_suffix(".RAW"), with_suffix(".bin"), in_folder("output"), in_folder("OUT")])
def test_outputs_under_other_usual_names_are_read(dumped, rename):
    (bundle, healthy), (_, broken) = dumped(), dumped()
    path = broken / "step_0004/shard_2/out/logits.raw"
    np.fromfile(path, np.float32)[::-1].tofile(path)
    rename(healthy)
    rename(broken)
    assert [check_dump(bundle, dump).verdict for dump in (healthy, broken)] == ["match", "diverged"]
    assert [diff_dumps(bundle, dumped()[1], dump).verdict for dump in (healthy, broken)] == ["match", "diverged"]


@pytest.mark.parametrize("name", ["out/logits.dat", "out/result.raw", "out/logits.txt", "results/logits.raw"])
def test_an_unread_output_is_never_passed_over(dumped, name):
    bundle, dump = dumped()
    call = dump / "step_0003/shard_2"
    (call / name).parent.mkdir(exist_ok=True)
    (call / "out/logits.raw").rename(call / name)
    for result in (check_dump(bundle, dump), diff_dumps(bundle, dumped()[1], dump)):
        assert result.verdict == "inconclusive"
        assert name in result.coverage.gaps[0].message


def test_diff_sees_a_nan_after_the_ids_part(dumped):
    (bundle, first), (_, second) = dumped(), dumped(sample_seed=1)
    assert "only the 11 tokens before their ids part" in diff_dumps(bundle, first, second).coverage.scope
    fill_outputs(second, np.nan, first_step=4)
    [found] = diff_dumps(bundle, first, second).findings
    assert (found.step, "NaN" in found.message, str(second) in found.message) == (4, True, True)


def test_diff_does_not_call_other_precisions_the_same(exported, checkpoint, tmp_path):
    def dump(precision, name):
        app = App(exported(precision=precision), checkpoint())
        app.generate(some_ids(11), 3, forced=[7, 8, 9])
        return app.write(tmp_path / name)

    bundle, first = open_bundle(exported(precision="w8a16")), dump("w8a16", "a")
    assert diff_dumps(bundle, first, dump("w8a16", "b")).verdict == "match"
    assert diff_dumps(bundle, first, dump("w4a16", "c")).verdict in ("inconclusive", "diverged")


PLANTS = [None, None, None, "rope-theta", "kv-swapped", "kv-stale", "mask-alignment", "position-offset", "activation"]
GROUPS = ["step_0000", "step_0001", "step_0003", "shard_1", "shard_2", "/in/", "/out/", "in/past", "out/past"]
GROUPS += ["input_ids", "mask", "cos", "sin", "logits", "in/past_key", "out/past_value", "hidden"]


@st.composite
def damage(draw):
    """Whole groups of files, and a share of the rest, to be removed or renamed."""
    return {
        "groups": draw(st.lists(st.sampled_from(GROUPS), max_size=3)),
        "share": draw(st.sampled_from([0, 0, 0.03, 0.2, 0.6])),
        "renames": draw(st.booleans()),
        "seed": draw(st.integers(0, 999)),
    }


def damage_files(dump, groups, share, renames, seed):
    """Gives the files that are left as they were, and whether one was renamed."""
    random, files = np.random.default_rng(seed), sorted(dump.rglob("*.raw"))
    hit = [path for path in files[1:] if random.random() < share or any(each in path.as_posix() for each in groups)]
    for path in hit:
        if renames:
            path.rename(path.with_name([f"x_{path.name}", f"{path.stem}.dat", f"{path.name}.old"][random.integers(3)]))
        else:
            path.unlink()
    return [path for path in files if path not in hit], bool(hit and renames)


@pytest.mark.slow
@settings(max_examples=70)
@given(name=st.sampled_from(["current", "legacy", "current-quantized"]), plant=st.sampled_from(PLANTS), harm=damage())
def test_any_part_of_a_dump_is_judged_soundly(layout, checkpoint, tmp_path_factory, name, plant, harm):
    scratch, random = tmp_path_factory.mktemp("x"), np.random.default_rng(harm["seed"])
    subject = faults.Subject(layout(name), checkpoint(), ())
    planted = faults.FAULTS[plant](random, subject) if plant else faults.Planted(None, "host")
    folder = faults.faulty_bundle(subject, [planted], scratch)
    app = App(folder, checkpoint(), **faults.conventions(random) | planted.habits)
    app.generate(some_ids(int(random.integers(2, 14))), 4)
    dump, bundle = app.write(scratch / "dump"), subject.open(folder)
    left, has_renamed = damage_files(dump, **harm)
    report = check_dump(bundle, dump)
    assert {finding.cause for finding in report.findings if finding.confirmed} <= {plant}
    assert plant or report.verdict != "diverged"
    assert not (has_renamed and report.verdict == "match")
    if report.verdict == "match":
        # Then every output was compared, so spoiling any one must cost the match.
        spoiled = random.choice([path for path in left if path.parent.name == "out"])
        [call] = [each for each in app.calls if f"step_{each.step:04}/shard_{each.shard}/" in spoiled.as_posix()]
        values = call.outputs[spoiled.stem]
        random.permutation(values.ravel()).tofile(spoiled)
        assert check_dump(bundle, dump).verdict != "match"
    shutil.rmtree(scratch)


def test_a_cache_that_no_output_vouches_for_is_checked_through_the_logits(dumped):
    def forget(call):
        for rows in call.past.values() if call.step == 4 else ():
            rows[:, 3] = 0

    no_cache_outputs = only(lambda side, name: side == "in" or "past" not in name)
    assert check_dump(*dumped(write=no_cache_outputs)).verdict == "match"
    assert [found.step for found in check_dump(*dumped(write=no_cache_outputs, on_real=forget)).findings] == [4]


def test_ids_and_logits_where_the_head_is_a_shard_of_its_own(cli, samples, tmp_path):
    bundle = [samples / "aihub-0.65/bundle", "--model", samples / "aihub-0.65/checkpoint", "--chunk", 8]
    cli("run", *bundle, "--ids", "1,7,9", "-n", 3, "--record", "dump")
    for path in (tmp_path / "dump").rglob("*.raw"):
        if path.stem not in ("input_ids", "logits"):
            path.unlink()
    assert cli("parity", *bundle, "--dump", "dump", "--json").json["verdict"] == "match"
