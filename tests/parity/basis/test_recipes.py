"""Weights that a toolchain has changed, and faults among them. `python -m benchmarks.recipes` runs many more."""

import numpy as np
import pytest

from parity import check_dump, check_run
from parity.compare.outputs.quantized import are_odd_tokens
from qnn_runner import OrtBackend, open_bundle
from tests.support import recipes
from tests.support.host import App
from tests.support.models import make_checkpoint, some_ids, true_logits

pytestmark = pytest.mark.slow

ROTATED = ("r1", "r2", "r3")


@pytest.fixture
def changed(checkpoint, tmp_path):
    def make(changes, fault=None, precision="float", **sizes):
        model = recipes.Model(checkpoint(**sizes))
        for name in changes:
            recipes.CHANGES[name](model)
        if fault:
            recipes.damage(model, *fault)
        folder = recipes.export_changed(model, tmp_path / "x", precision, shards=2, chunk=16, context=48)
        return open_bundle(folder, model=checkpoint(**sizes))

    return make


@pytest.fixture
def both_ways(tmp_path):
    """An app's dump, judged with the source and without."""

    def judge(bundle, **habits):
        app = App(bundle.folder, bundle.checkpoint().folder, **habits)
        app.generate(some_ids(26), 4)
        dump = app.write(tmp_path / "dump")
        return check_dump(bundle, dump), check_dump(recipes.without_source(bundle), dump)

    return judge


@pytest.mark.parametrize("change", recipes.CHANGES)
def test_a_change_leaves_the_logits_alone_and_is_no_fault(changed, both_ways, checkpoint, tmp_path, change):
    reports = both_ways(changed([change]))
    made, right = (true_logits(each, some_ids(9)) for each in (tmp_path / "x/checkpoint", checkpoint()))
    np.testing.assert_allclose(made, right, atol=2e-3)
    for report in reports:
        assert (report.verdict, "logits only" in report.coverage.scope) == ("match", False)
        assert any("basis" in note.message for note in report.notes) == (change != "fold_norms")


def test_a_hadamard_matrix_of_another_size_is_recognised(changed, both_ways):
    for report in both_ways(changed(["r1", "r2"], hidden_size=48)):
        [note] = [note for note in report.notes if "basis" in note.message]
        assert note.values == dict.fromkeys(["hidden state", "values"], "a Hadamard rotation")
        assert (report.verdict, report.coverage.sensitivity < 1e-3) == ("match", True)


@pytest.mark.parametrize("changes", [ROTATED, ["random_r1"], ["fold_norms"], ["smoothing"]], ids=" ".join)
def test_a_damaged_matrix_is_placed_among_them(changed, both_ways, changes):
    with_source, bare = both_ways(changed(changes, (2, "mlp.gate_proj", "permuted")))
    assert with_source.findings[0].module == "model.layers.2.mlp.gate_proj"
    assert with_source.findings[0].confirmed or changes in (["fold_norms"], ["smoothing"])
    assert [found.layers for found in bare.findings] == [(2, 3)]


def test_zeroed_queries_are_not_confirmed_as_another_scale(changed, both_ways):
    for report in both_ways(changed(["r1", "r2", "smoothing"], (1, "self_attn.q_proj", "zeroed"))):
        assert report.findings[0].layer == 1
        assert [found.cause for found in report.findings if found.confirmed] in ([], ["weights-differ"])


def quantized_dump(tmp_path, seed, changes, fault=None, precision="w8a16", model_seed=5100):
    """The report on bare graphs, with the model and prompt that `benchmarks.recipes` draws for that seed."""
    checkpoint = make_checkpoint(tmp_path / "model", seed=model_seed)
    model = recipes.Model(checkpoint, seed)
    for name in changes:
        recipes.CHANGES[name](model)
    if fault:
        recipes.damage(model, *fault)
    folder = recipes.export_changed(model, tmp_path / "x", precision, shards=2, chunk=16, context=48)
    app = App(folder, checkpoint)
    app.generate(some_ids(26, seed), 4)
    return check_dump(recipes.without_source(open_bundle(folder, model=checkpoint)), app.write(tmp_path / "dump"))


def test_a_mistake_that_is_seen_in_one_layer_alone_is_not_confirmed_for_all(tmp_path):
    report = quantized_dump(tmp_path, 5109, ["random_r1"], (0, "self_attn.k_proj", "zeroed"))
    assert report.findings[0].layers[0] == 0
    assert [found.cause for found in report.findings if found.confirmed] in ([], ["weights-differ"])


@pytest.mark.parametrize(
    "fault", [None, (1, "self_attn.q_proj", "zeroed"), (3, "self_attn.q_proj", "permuted")], ids=str
)
def test_lost_queries_do_not_pass_for_attention_that_rounding_has_softened(tmp_path, fault):
    report = quantized_dump(tmp_path, 6213, ["smoothing"], fault, "w4a16", model_seed=6200)
    accused = [found.module for found in report.findings if found.origin != "quantization"]
    assert accused == ([f"model.layers.{fault[0]}.self_attn"] if fault else [])


def test_a_clipped_token_that_comes_twice_is_no_fault(tmp_path):
    report = quantized_dump(tmp_path, 5118, ["random_r1", "random_r2", "scalars"])
    assert report.findings == []
    assert any("a little clipping" in note.message for note in report.notes)


@pytest.mark.parametrize(
    ("ids", "fails", "are_odd"),
    [
        ([7, 3, 7], [1, 0, 1], True),
        ([7, 3, 9], [1, 0, 1], False),
        ([3, -1, -1], [0, 1, 1], False),  # ids that the dump lacks
        ([7, 7, 7], [1, 1, 1], False),
        ([3, 7, 7, 7], [0, 0, 1, 1], False),  # it goes by the position, and not by the token
    ],
)
def test_only_a_token_that_always_fails_counts_once(ids, fails, are_odd):
    assert are_odd_tokens(np.array(ids), np.array(fails, bool)) == are_odd


def test_values_that_nothing_turns_back_are_a_fault(checkpoint, tmp_path, both_ways):
    model = recipes.Model(checkpoint())
    for layer in model.layers:
        model.after(f"{layer}self_attn.v_proj", np.kron(np.eye(2), recipes.hadamard(16)))
    folder = recipes.export_changed(model, tmp_path / "x", shards=2, chunk=16, context=48)
    assert [report.findings[0].layers[0] for report in both_ways(open_bundle(folder, model=checkpoint()))] == [0, 0]


def wrong_theta(call):
    call.frequencies = 10000 ** -(np.arange(8) / 8)


def swapped_cache(call):
    call.past = {(kind, *at): call.past["value" if kind == "key" else "key", *at] for kind, *at in call.past}


@pytest.mark.parametrize("changes", [ROTATED, ["random_r1", "random_r2"]], ids=" ".join)
@pytest.mark.parametrize(
    ("habits", "cause"), [({"on_positions": wrong_theta}, "rope-theta"), ({"on_real": swapped_cache}, "kv-swapped")]
)
def test_a_host_fault_is_named_as_in_a_plain_bundle(changed, both_ways, changes, habits, cause):
    for report in both_ways(changed(changes), **habits):
        assert [(found.cause, found.confirmed) for found in report.findings] == [(cause, True)]


def test_one_rotated_shard_alone(changed):
    with OrtBackend() as backend:
        assert check_run(changed(ROTATED), backend, some_ids(11), 3, shard=2).verdict == "match"


@pytest.mark.parametrize("fault", [None, (1, "self_attn.o_proj", "permuted"), (3, "mlp.down_proj", "permuted")])
def test_at_four_bits_a_fault_gets_its_block(changed, both_ways, fault):
    with_source, bare = both_ways(changed(ROTATED, fault, "w4a16"))
    if fault is None:
        assert (with_source.verdict, bare.verdict, bare.coverage.faint_blocks) == ("match", "match", ())
        return
    assert with_source.findings[0].module == f"model.layers.{fault[0]}.{fault[1]}"
    assert bare.findings[0].module == f"model.layers.{fault[0]}.{fault[1].partition('.')[0]}"
