"""Where a fault is placed inside a graph, and that one mistake is one finding."""

import numpy as np
import pytest
from onnx import helper

from graph_split import export
from parity import check_dump, check_run
from qnn_runner import OrtBackend, open_bundle
from tests.support.graph_faults import add_constant, change_weight, edited_copy, noise
from tests.support.host import App
from tests.support.models import altered_checkpoint, some_ids


def findings(folder, **options):
    with OrtBackend() as backend:
        bundle = open_bundle(folder, verify=False, **options)
        return check_run(bundle, backend, some_ids(11), 3, repairs=False).findings


def subtracting(*addends):
    """The residual adds that take those modules' results subtract them."""

    def edit(model):
        adds = [node for node in model.graph.node if node.op_type == "Add" and node.input[1].endswith(addends)]
        for node in adds:
            node.op_type = "Sub"
        return bool(adds)

    return edit


@pytest.mark.parametrize(
    ("addend", "reader"),
    [
        ("model.layers.1.self_attn.o_proj", "model.layers.1.post_attention_layernorm"),
        ("model.layers.2.mlp.down_proj", "model.layers.3"),
    ],
)
def test_a_wrong_sum_is_placed_between_two_modules(exported, tmp_path, addend, reader):
    [found] = findings(edited_copy(exported(), tmp_path / "b", subtracting(addend)))
    assert (found.cause, found.between) == (None, (addend, reader))
    assert f"the residual add between {addend} and {reader}" in found.place
    assert found.node is None or "(Sub)" in found.node


@pytest.mark.parametrize("module", ["post_attention_layernorm", "self_attn.o_proj"])
def test_a_wrong_module_beside_the_sum_is_not_taken_for_it(exported, tmp_path, module):
    damage = change_weight(f"model.layers.1.{module}.weight", noise(0.5))
    [found] = findings(edited_copy(exported(), tmp_path / "b", damage))
    assert (found.module, found.between) == (f"model.layers.1.{module}", None)


def test_the_one_node_between_right_and_wrong_is_named(exported, tmp_path):
    def adding_more(model):
        adds = [node for node in model.graph.node if node.input[-1] == "model.layers.2.mlp.down_proj"]
        for node in adds:
            node.op_type, node.name = "Sum", "planted"
            node.input.append(add_constant(model, np.float32(0.1)))
        return bool(adds)

    [found] = findings(edited_copy(exported(), tmp_path / "b", adding_more))
    assert found.node == "planted (Sum)"


def test_a_healthy_node_is_not_named_for_being_the_nearest(exported, tmp_path):
    """With its channels reversed, the first norm's result is further from PyTorch's than the embeddings are."""

    def reversing(model):
        norm = next(node for node in model.graph.node if node.op_type == "RMSNormalization")
        index, reversed_input = list(model.graph.node).index(norm), f"{norm.input[0]}/reversed"
        order = add_constant(model, np.arange(64)[::-1])
        model.graph.node.insert(index, helper.make_node("Gather", [norm.input[0], order], [reversed_input], axis=-1))
        norm.input[0] = reversed_input
        return True

    [found] = findings(edited_copy(exported(), tmp_path / "b", reversing, "*_1_of_*.onnx"))
    assert (found.module, found.node) == ("model.layers.0.input_layernorm", None)


@pytest.mark.slow
def test_a_gain_that_is_far_off_is_not_taken_for_smoothing(checkpoint, tmp_path):
    def less_one(name, weight):
        return weight - 1 if "layers.0." in name and "feedforward_layernorm" in name else weight

    model = checkpoint("gemma3")
    folder = export(altered_checkpoint(model, tmp_path / "m", less_one), tmp_path / "b", shards=2, chunk=8, context=32)
    found = findings(folder, model=model)
    assert found[0].module == "model.layers.0.pre_feedforward_layernorm"
    assert all(each.cause == "weights-differ" and "Normalization" in each.node for each in found)


def test_no_head_is_named_if_another_is_wrong_too(exported, tmp_path):
    def two_heads(weight):
        return weight * np.array([1, 1.01, 1.2, 1]).repeat(16)

    bundle = edited_copy(exported(), tmp_path / "b", change_weight("model.layers.1.self_attn.q_proj.weight", two_heads))
    assert [found.head for found in findings(bundle)] == [None]


def test_an_unknown_mistake_in_every_shard_is_one_finding(exported, tmp_path):
    [found] = findings(edited_copy(exported(shards=4), tmp_path / "b", subtracting("o_proj")))
    assert (found.shard, found.layer) == (1, 0)
    assert [line[:7] for line in found.evidence if "in the same way" in line] == ["Shard 2", "Shard 3", "Shard 4"]


def test_two_unknown_mistakes_stay_two(exported, tmp_path):
    edit = subtracting("layers.0.self_attn.o_proj", "layers.2.mlp.down_proj")
    assert [found.layer for found in findings(edited_copy(exported(), tmp_path / "b", edit))] == [0, 2]


@pytest.mark.slow
def test_it_is_one_finding_too_where_no_module_can_be_named(exported, checkpoint, tmp_path):
    app = App(edited_copy(exported(), tmp_path / "b", subtracting("o_proj")), checkpoint())
    app.generate(some_ids(11), 3)
    [found] = check_dump(open_bundle(exported()), app.write(tmp_path / "dump")).findings
    assert (found.module, found.layers) == (None, (0, 1))
    assert "Shard 2 differs in the same way, in layers 2 to 3." in found.evidence


def test_an_epsilon_in_one_norm_of_every_layer_is_one_finding(exported, tmp_path):
    def edit(model):
        for node in (node for node in model.graph.node if "post_attention_layernorm" in node.name):
            next(each for each in node.attribute if each.name == "epsilon").f = 0.03
        return True

    [found] = findings(edited_copy(exported(), tmp_path / "b", edit))
    assert (found.cause, found.confirmed, found.values["wrong_layers"]) == ("norm-epsilon", True, [0, 1, 2, 3])
    assert "post_attention_layernorm uses epsilon 0.03 in every layer" in found.message
