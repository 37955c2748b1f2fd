"""Graphs that were made with another value for one field of the model's config."""

import numpy as np
import pytest

from context_bins.inspection.inspector import inspect_bundle
from context_bins.model.checkpoint import find_checkpoint
from graph_split import export
from parity import check_dump, check_run, fix_bundle
from parity.reference.config_fields import fields_that_matter
from parity.reference.model import BundleTraits
from parity.reference.opening import load_reference
from parity.repair.remedies import planned_changes
from qnn_runner import OrtBackend, open_bundle
from tests.support.models import REFERENCE_KINDS, altered_checkpoint, some_ids, true_logits

pytestmark = pytest.mark.slow

GRANITE = ("granite", {"residual_multiplier": 0.263})
GEMMA, QWEN, NEOX = ("gemma2", {}), ("qwen2", {}), ("neox", {})
IDS = some_ids(13)


@pytest.fixture
def made_with(checkpoint, tmp_path):
    """A bundle that is exported with those changes to the model, and opened with the model itself."""

    def make(family, changes, shards=2, **options):
        model = checkpoint(family[0], **family[1])
        other = altered_checkpoint(model, tmp_path / "other", **changes)
        folder = export(other, tmp_path / "bundle", shards=shards, chunk=8, context=32, **options)
        return open_bundle(folder, model=model)

    return make


@pytest.fixture
def from_logits(made_with, tmp_path):
    """The report on the logits that transformers gives with those changes."""

    def check(family, changes):
        bundle, dump = made_with(family, changes), tmp_path / "dump"
        logits = true_logits(tmp_path / "other", IDS)
        dump.mkdir()
        for call, (start, end) in enumerate([(0, 8), *((at, at + 1) for at in range(8, len(IDS)))]):
            np.array(IDS[start:end], np.int32).tofile(dump / f"{call}.ids")
            logits[end - 1].tofile(dump / f"{call}.logits")
        return check_dump(bundle, dump, forced_tokens=True)

    return check


def run(bundle, ids=IDS):
    with OrtBackend() as backend:
        return check_run(bundle, backend, ids, 3, repairs=False)


def told(finding):
    return finding.cause, finding.confirmed, *map(finding.values.get, ("field", "value", "model_value"))


@pytest.mark.parametrize(
    ("family", "field", "used", "wanted"),
    [
        (GRANITE, "residual_multiplier", 1, 0.263),
        (GRANITE, "residual_multiplier", 0.41, 0.263),
        (GEMMA, "attn_logit_softcapping", None, 1),
        (GEMMA, "final_logit_softcapping", 3.0, 2),
        (QWEN, "sliding_window", 6, 5),
        (NEOX, "use_parallel_residual", False, True),
    ],
)
def test_the_field_is_told_once(made_with, family, field, used, wanted):
    [found] = run(made_with(family, {field: used})).findings
    assert told(found) == ("config-field", True, field, used, wanted)
    assert found.node is None or field == "final_logit_softcapping"


def test_a_value_that_the_config_takes_and_the_model_cannot_run_with(made_with, monkeypatch):
    """Granite 4 allows None for its multipliers."""
    fields = {
        "residual_multiplier": 0.263,
        "layer_types": ["attention"] * 4,
        "position_embedding_type": "rope",
        "num_local_experts": 0,
        "shared_intermediate_size": 96,
        "mamba_n_heads": 8,
    }
    monkeypatch.setitem(REFERENCE_KINDS, "granite4", ("granitemoehybrid", fields))
    [found] = run(made_with(("granite4", {}), {"residual_multiplier": 1.0})).findings
    assert told(found) == ("config-field", True, "residual_multiplier", 1, 0.263)


def test_in_a_quantized_bundle_of_four_shards(made_with):
    [found] = run(made_with(GRANITE, {"residual_multiplier": 1.0}, shards=4, precision="w8a16")).findings
    assert told(found) == ("config-field", True, "residual_multiplier", 1, 0.263)


def test_from_logits_alone(from_logits):
    [found] = from_logits(GRANITE, {"residual_multiplier": 1.0}).findings
    assert ("config-field" in found.causes, found.values["field"], found.values["value"]) == (
        True,
        "residual_multiplier",
        1,
    )
    assert set(found.causes) <= {"config-field", "output-scale"}


@pytest.mark.parametrize("used", [1.0, 2.0])
def test_logits_cannot_part_smaller_embeddings_from_larger_blocks(from_logits, used):
    """Norms take any factor off the residual stream, so only the ratio of the two shows."""
    [found] = from_logits(GRANITE, {"embedding_multiplier": used}).findings
    assert "output-scale" in found.causes
    assert found.confirmed == (len(found.causes) == 1)


def test_a_dropped_cap_shows_in_the_logits(from_logits):
    [found] = from_logits(GEMMA, {"final_logit_softcapping": None}).findings
    assert (found.causes, found.confirmed) == (["output-scale"], True)


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        (GRANITE, {"attention_multiplier": 1.0}, "attention-scale"),
        (GRANITE, {"embedding_multiplier": 1.0}, "output-scale"),
        (GRANITE, {"logits_scaling": 1.0}, "output-scale"),
        (GEMMA, {"final_logit_softcapping": None}, "output-scale"),
        (NEOX, {"layer_norm_eps": 1e-2}, "norm-epsilon"),
    ],
)
def test_a_released_cause_keeps_its_name(made_with, family, changes, cause):
    [found] = run(made_with(family, changes)).findings
    assert (found.causes, found.confirmed) == ([cause], True)


def test_a_multiplier_that_is_folded_into_the_weights_is_no_fault(made_with, tmp_path):
    def folded(name, weight):
        return weight * 0.263 if name.endswith(("o_proj.weight", "down_proj.weight")) else weight

    bundle = made_with(GRANITE, {"residual_multiplier": 1.0, "weights": folded})
    fixed = fix_bundle(bundle, tmp_path / "fixed", IDS, check=run)
    assert (fixed.verdict, fixed.changes) == ("match", [])
    assert (fixed.folder / "config.json").read_text() == (bundle.folder / "config.json").read_text()


def test_healthy_logits_accuse_no_field(from_logits):
    assert from_logits(GRANITE, {}).findings == []


@pytest.mark.parametrize(
    ("kind", "names"), [("llama", set()), ("neox", {"layer_norm_eps", "use_parallel_residual"})]
)  # NeoX has fields for dropout too
def test_only_fields_that_change_the_result_are_tried(checkpoint, kind, names):
    reference = load_reference(find_checkpoint(checkpoint(kind)), BundleTraits(32))
    assert {field.name for field in fields_that_matter(reference)} == names


@pytest.mark.parametrize(
    ("family", "changes", "is_promised"),
    [
        (GRANITE, {"residual_multiplier": 1.0}, True),
        (GEMMA, {"attn_logit_softcapping": None}, True),
        (GEMMA, {"attn_logit_softcapping": 3.0}, True),
        (GEMMA, {"final_logit_softcapping": 3.0}, True),
        (QWEN, {"sliding_window": 6}, False),
    ],
)
def test_fix_gives_the_graphs_the_models_value(made_with, tmp_path, family, changes, is_promised):
    bundle = made_with(family, changes)
    fixed = fix_bundle(bundle, tmp_path / "fixed", IDS, check=run)
    [change] = fixed.changes
    assert (fixed.verdict, change.finding.values["field"]) == ("match", *changes)
    assert planned_changes([change.finding], bundle) == [change.description if is_promised else None]
    assert inspect_bundle(bundle.folder, bundle.options).findings
    assert not inspect_bundle(fixed.folder, bundle.options).findings
    assert open_bundle(fixed.folder).graphs  # its hashes are up to date


def test_what_no_edit_can_mend_is_not_promised(made_with, tmp_path):
    bundle = made_with(NEOX, {"use_parallel_residual": False})
    fixed = fix_bundle(bundle, tmp_path / "fixed", IDS, check=run)
    [left] = fixed.unmended
    assert (fixed.changes, planned_changes([left.finding], bundle)) == ([], [None])
    assert (fixed.folder / "config.json").read_text() == (bundle.folder / "config.json").read_text()
