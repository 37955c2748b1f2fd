"""Native KV, embedding inputs, cache groups and shared caches. `make interop` has the same on AI Hub's own graphs."""

from functools import cache

import numpy as np
import onnx
import pytest

from context_bins import QnnRunnerError
from graph_split import export
from parity import check_dump, check_run
from qnn_runner import OrtBackend, open_bundle
from tests.support.every_type import make_tiny
from tests.support.graph_faults import edited_copy
from tests.support.layout_app import check_app, place_of
from tests.support.layouts import stand_in_bundle
from tests.support.models import some_ids, true_greedy

STAND_INS = {
    "native": {"native": True},
    "native, no token graph": {"native": True, "widths": (8,)},
    "embeddings": {"embeds": True},
}
LAYOUTS = [*STAND_INS, "two groups", "shared caches"]


@pytest.fixture(scope="module")
def opened(checkpoint, exported, tmp_path_factory):
    @cache
    def make(name):
        folder = tmp_path_factory.mktemp("layout")
        if name in STAND_INS:
            return open_bundle(stand_in_bundle(checkpoint(), folder, **STAND_INS[name]), model=checkpoint())
        if name == "two groups":
            return open_bundle(exported("gemma3"))
        make_tiny("gemma4_text", folder / "model", num_kv_shared_layers=2)
        return open_bundle(export(folder / "model", folder / "bundle", shards=2, chunk=8, context=32))

    return make


@pytest.mark.parametrize("name", LAYOUTS)
def test_our_run_matches(opened, name):
    bundle = opened(name)
    report = check_run(bundle, OrtBackend(), some_ids(13), 4)
    assert report.verdict == "match"
    assert report.generated.ids == true_greedy(bundle.checkpoint().folder, some_ids(13), 4)


@pytest.mark.parametrize("cache_inputs", [True, False])
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_healthy_app_matches(opened, tmp_path, name, cache_inputs):
    report = check_app(opened(name), tmp_path, cache_inputs=cache_inputs)
    assert (report.verdict, report.findings) == ("match", [])


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_record_matches_and_its_contract_names_every_input(opened, cli, tmp_path, name):
    bundle = opened(name)
    model = bundle.checkpoint().folder
    assert cli("run", bundle.folder, "--model", model, "--ids", some_ids(13), "-n", 4, "--record", "dump").status == 0
    assert check_dump(bundle, tmp_path / "dump").verdict == "match"
    words = (tmp_path / "dump/HOST_CONTRACT.md").read_text().partition("## Tensors")[0]
    sides = {spec.name for graph in bundle.graphs for spec in graph.inputs if not spec.name.endswith(("_in", "_out"))}
    assert {name for name in sides - {graph.entry.name for graph in bundle.graphs} if name not in words} == set()


def open_a_far_slot(mask):
    return np.concatenate((np.zeros_like(mask[..., :1]), mask[..., 1:]), axis=-1)


@pytest.mark.parametrize(
    ("name", "tensor", "change", "step", "shard"),
    [
        ("native", "cache_index", lambda index: index - 1, 2, 1),
        ("native", "past_nativekvcache__key_2_in", lambda keys: np.roll(keys, 1, 3), 1, 2),
        ("native, no token graph", "cache_index", np.zeros_like, 3, 1),
        ("embeddings", "inputs_embeds", lambda rows: rows * 8, 2, 1),
        ("two groups", "swa_attention_mask", open_a_far_slot, 2, 1),
        ("two groups", "swa_position_ids_sin", np.negative, 1, 1),
        ("two groups", "swa_value_2_in", np.zeros_like, 2, 2),
        ("shared caches", "past_key_1_out", np.zeros_like, 1, 2),
        ("shared caches", "swa_value_0_in", lambda values: values[:, :, ::-1], 2, 2),
        ("shared caches", "attention_mask", lambda mask: np.roll(mask, 1, 3), 3, 2),
    ],
)
def test_a_host_fault_is_placed(opened, tmp_path, name, tensor, change, step, shard):
    report = check_app(opened(name), tmp_path, tensor, change, step, shard)
    assert place_of(report) == ("host", step, shard, tensor)
    assert {finding.origin for finding in report.findings} == {"host"}


def test_a_table_of_another_model_is_a_fault(checkpoint, tmp_path):
    folder = stand_in_bundle(checkpoint(), tmp_path / "bundle", embeds=True)
    np.fromfile(folder / "embedding_weights.raw", np.float32)[::-1].tofile(folder / "embedding_weights.raw")
    report = check_run(open_bundle(folder, model=checkpoint()), OrtBackend(), some_ids(13), 2)
    assert (report.verdict, report.findings[0].module) == ("diverged", "model.embed_tokens")


def test_an_image_without_its_encoder_is_refused(opened, tmp_path):
    with pytest.raises(QnnRunnerError, match="Dump the encoder's outputs too"):
        check_app(opened("embeddings"), tmp_path, "visual_pos_masks", np.ones_like, 0)


def test_a_state_without_an_output_is_refused_by_name_and_still_listed(opened, cli, checkpoint, tmp_path):
    def add_state(model):
        model.graph.input.append(onnx.helper.make_tensor_value_info("conv_state_0_in", 1, [1, 64, 3]))
        return True

    folder = edited_copy(opened("native").folder, tmp_path / "bundle", add_state)
    assert cli("run", folder, "--model", checkpoint(), "--ids", "1,2").refused("conv_state_0_in", "no partner")
    listed = cli("inspect", folder, "--json").json
    assert listed["verdict"] == "inconclusive"
    assert "conv_state_0_in" in [tensor["name"] for tensor in listed["unread"][0]["inputs"]]
