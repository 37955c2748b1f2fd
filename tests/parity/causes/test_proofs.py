"""Faults that look like another checkpoint, and healthy runs that look like faults."""

import json

import numpy as np
import pytest

from graph_split import export
from parity import check_dump, check_run
from parity.causes import registry
from parity.causes.proof import Proof, prove
from parity.report.data import Outcome, RepairTrial
from qnn_runner import OrtBackend, open_bundle
from tests.support.graph_faults import change_weight, edited_copy, insert_after, noise
from tests.support.host import App
from tests.support.models import altered_checkpoint, some_ids

SHAPE = {"shards": 2, "chunk": 8, "context": 32}
AS_LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}


def check(bundle, model=None, ids=None, **options):
    with OrtBackend() as backend:
        report = check_run(open_bundle(bundle, model=model, verify=False), backend, ids or some_ids(11), 4, **options)
    assert not [note for note in report.notes if "could not be run" in note.message]
    return report


def scaling(tensor, factor):
    def edit(model):
        is_here = any(tensor in node.output for node in model.graph.node)
        if is_here:
            insert_after(model, tensor, "Mul", np.float32(factor))
        return is_here

    return edit


def test_only_a_test_makes_a_proof():
    assert isinstance(prove("", mistake_fits=[True, True], healthy_fits=[True, False]), Proof)
    assert prove("", mistake_fits=[True, False], healthy_fits=False) is None
    assert prove("", mistake_fits=True, healthy_fits=True) is None
    assert prove("", mistake_fits=[], healthy_fits=False) is None
    with pytest.raises(TypeError):
        Proof("", (), object())


def test_granite_is_judged_with_its_factors(checkpoint, tmp_path):
    granite = checkpoint("granite")
    without = export(altered_checkpoint(granite, tmp_path / "llama", **AS_LLAMA), tmp_path / "without", **SHAPE)
    found = [
        (each.cause, each.confirmed, each.module, each.values["factor"]) for each in check(without, granite).findings
    ]
    assert sorted(found, key=lambda each: each[-1]) == [
        ("output-scale", True, "model.embed_tokens", pytest.approx(1 / 3)),
        ("output-scale", True, "lm_head", pytest.approx(4)),
    ]
    half = edited_copy(without, tmp_path / "half", scaling("model.embed_tokens", 3))
    assert check(edited_copy(half, tmp_path / "right", scaling("logits", 1 / 4)), granite).verdict == "match"


def test_gemma_2_gives_a_result(exported, checkpoint):
    assert check(exported(), checkpoint("gemma2")).verdict == "diverged"


def test_a_yarn_dump(exported, checkpoint, tmp_path):
    yarn = checkpoint("yarn")
    bundle = open_bundle(exported(), model=yarn)  # the graphs take their tables as inputs, and the weights are alike

    def dump(tables_of, name):
        app = App(exported(), tables_of)
        app.generate(some_ids(11), 4)
        return app.write(tmp_path / name)

    assert check_dump(bundle, dump(yarn, "right")).verdict == "match"
    [found] = check_dump(bundle, dump(checkpoint(rope_theta=10000.0), "plain")).findings
    assert (found.cause, found.confirmed) == ("rope-scaling", True)


def test_ids_with_zeros_between_may_be_meant(cli, exported, checkpoint, tmp_path):
    ids = [5, 0, 5, 0, 5, 0]
    assert cli("parity", exported(), "--ids", ids, "-n", 2, "--json").json["verdict"] == "match"

    def as_int64(call):
        if call.shard == 1:
            call.native["input_ids"] = call.entry.astype(np.int64).view(np.int32)[None, : call.part.width]

    for name, prompt, habits, causes in (
        ("meant", ids, {}, []),
        ("wide", [5, 6], {"on_native": as_int64, "pad_id": 2}, ["dtype-mismatch"]),
    ):
        app = App(exported(), checkpoint(), **habits)
        app.generate(prompt, 3)
        assert [
            found.cause for found in check_dump(open_bundle(exported()), app.write(tmp_path / name)).findings
        ] == causes


@pytest.mark.parametrize("module", ["self_attn.o_proj", "self_attn.q_proj"])
def test_one_matrix_transposed_in_every_layer(checkpoint, tmp_path, module):
    slipped = altered_checkpoint(checkpoint(), tmp_path / "m", lambda name, old: old.T if module in name else old)
    [found] = check(export(slipped, tmp_path / "b", **SHAPE), checkpoint()).findings
    assert (found.cause, found.confirmed) == ("weights-differ", True)
    assert f"{module}.weight is not the checkpoint's in every layer: it is transposed" in found.message


def as_llama_without(part, model, folder):
    stripped = altered_checkpoint(
        model, folder / "m", lambda name, old: None if part(name) else old, **AS_LLAMA, sliding_window=None
    )
    return export(stripped, folder / "b", **SHAPE)


def test_qwen2_without_its_biases(checkpoint, tmp_path):
    model = checkpoint("qwen2", use_sliding_window=False)
    [found] = check(as_llama_without(lambda name: name.endswith("bias"), model, tmp_path), model).findings
    assert (found.cause, found.confirmed) == ("weights-differ", True)
    assert all(words in found.message for words in ("biases", "q_proj", "k_proj", "v_proj", "missing", "every layer"))


def test_qwen3_without_its_query_and_key_norms(checkpoint, tmp_path):
    model = checkpoint("qwen3", use_sliding_window=False)
    [found] = check(as_llama_without(lambda name: "_norm" in name, model, tmp_path), model).findings
    assert (found.cause, found.confirmed) == ("missing-norm", True)
    assert "q_norm and self_attn.k_norm in every layer" in found.message


@pytest.mark.parametrize("factor", [0.25, 1.7])
def test_a_factor_after_the_head(exported, tmp_path, factor):
    [found] = check(edited_copy(exported(), tmp_path / "b", scaling("logits", factor))).findings
    assert (found.cause, found.confirmed, found.layer, found.layers) == ("output-scale", True, None, None)
    assert f"a factor of {factor} after the head" in found.message


def test_a_cause_whose_test_raises_costs_only_a_note(failed_stages):
    def raises(_):
        raise ZeroDivisionError

    causes = [registry.Cause("fragile", "graph", int, raises, 1)]
    tried = registry.Catalogue(causes).explain(3)
    assert (tried.best, "fragile could not be run" in tried.notes[0].message) == (None, True)
    failed_stages.clear()


@pytest.mark.parametrize(("after", "helped"), [(0.6, False), (2.0, False), (40.0, True)])
def test_a_repair_must_be_measured_better(after, helped):
    repair = RepairTrial([0], "", Outcome(0.6, 3.0, None), Outcome(after, 2.9, None))
    assert repair.headline == f"A trial without finding 1 is {'better' if helped else 'no better'}"


def test_a_repair_that_a_second_fault_hides_did_not_help(cli, exported, tmp_path):
    def ruin(model):
        names = ["model.layers.0.mlp.up_proj.weight", "lm_head.weight"]
        return any([change_weight(name, noise(30))(model) for name in names])  # noqa: C419

    bundle = edited_copy(exported(), tmp_path / "b", ruin)
    printed = cli("parity", bundle, "--ids", some_ids(5), "-n", 2, "--no-verify", "--evidence").out
    assert "A trial without finding 1" not in printed
    assert "A trial without finding 2 is better" in printed
    repairs = json.loads((tmp_path / "parity-report/report.json").read_text())["repairs"]
    assert [repair["helped"] for repair in repairs] == [False, True]
