"""Weights that are described and not looked up, and the recipes that look like them."""

import numpy as np
import pytest
import torch
from onnx import numpy_helper

from graph_split import export
from graph_split.builder import ShardBuilder
from parity import check_dump, check_run, fix_bundle
from qnn_runner import OrtBackend, open_bundle
from tests.support import recipes
from tests.support.exporters import by_genai
from tests.support.graph_faults import edited_copy, set_value, value_of
from tests.support.host import App
from tests.support.models import altered_checkpoint, some_ids
from tests.support.spoiling import host_kl

pytestmark = pytest.mark.slow

SIZES = {"shards": 2, "chunk": 16, "context": 48}
TABLE = "model.embed_tokens"
PRECISIONS = ["float", "w4a16"]


def check(bundle, prompt=None):
    with OrtBackend(1) as backend:
        return check_run(bundle, backend, prompt or some_ids(26), 3, max_kl=10, repairs=False)


def as_binaries(bundle, tmp_path):
    app = App(bundle.folder, bundle.checkpoint().folder)
    app.generate(some_ids(26), 4)
    return check_dump(recipes.without_source(bundle), app.write(tmp_path / "dump"), max_kl=10)


def only_finding(report):
    assert [(each.cause, each.confirmed) for each in report.findings] == [("weights-differ", True)], report.findings
    return report.findings[0]


def is_mended(bundle, tmp_path, verdict="match"):
    fixed = fix_bundle(bundle, tmp_path / "fixed", some_ids(26), check=check)
    return (len(fixed.changes), fixed.unmended, fixed.verdict) == (1, [], verdict)


@pytest.fixture
def changed(checkpoint, tmp_path):
    def make(precision, *changes, kind="llama"):
        model = recipes.Model(checkpoint(kind))
        for change in changes:
            change(model)
        folder = recipes.export_changed(model, tmp_path / "x", precision, **SIZES)
        return open_bundle(folder, model=checkpoint(kind), verify=False)

    return make


def last_gain_in_the_table(model):
    model.weights[TABLE] = model.weights[TABLE] * model.weights["model.norm"]


def moved_into_the_mlp(model, readers=recipes.MLP_READERS):
    for layer in model.layers:
        factors = np.exp(model.random.normal(0, 0.5, model.hidden)).astype(np.float32)
        model.weights[f"{layer}post_attention_layernorm"] /= factors
        for reader in readers:
            model.weights[layer + reader] = model.weights[layer + reader] * factors


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("rotate", [recipes.r1, recipes.random_r1])
def test_the_last_gain_in_a_tied_and_rotated_table(changed, checkpoint, tmp_path, precision, rotate):
    bundle = changed(precision, last_gain_in_the_table, rotate, kind="llama3")
    found = only_finding(check(bundle))
    assert (found.module, "has a factor for each channel: the last norm's gain" in found.message) == (TABLE, True)
    assert is_mended(bundle, tmp_path)
    before, after = (
        host_kl(each, checkpoint("llama3"), some_ids(40, 5)) for each in (bundle.folder, tmp_path / "fixed")
    )
    assert after < before


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_tied_and_rotated_model_is_no_fault(changed, precision):
    assert check(changed(precision, recipes.r1, kind="llama3")).verdict == "match"


def other_factors_in_the_table(model):
    model.weights[TABLE] = model.weights[TABLE] * model.factors(model.hidden)


def rotated_but_for_the_table(model):
    table = model.weights[TABLE]
    recipes.r1(model)
    model.weights[TABLE] = table


def rotated_with_gains_left_in_place(model):
    gains = {norm: model.weights[norm] for norm, _ in model.norms()}
    recipes.r1(model)
    model.weights |= gains


def folded_with_gains_left_in_place(model):
    gains = {norm: model.weights[norm] for norm, _ in model.norms()}
    recipes.fold_norms(model)
    model.weights |= gains


@pytest.mark.parametrize("precision", ["float", "w8a16"])
@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ([other_factors_in_the_table, recipes.r1], "embed_tokens.weight is not the checkpoint's: it has a factor"),
        ([rotated_but_for_the_table], "embed_tokens.weight is not the checkpoint's: it is still the checkpoint's"),
        ([rotated_with_gains_left_in_place], "every gain is still the checkpoint's"),
        ([folded_with_gains_left_in_place], "has a factor for each channel: the gain of the norm before it"),
    ],
    ids=["table with factors", "table not rotated", "rotated, gains kept", "folded, gains kept"],
)
def test_a_recipe_that_is_half_done(changed, precision, changes, words):
    assert words in only_finding(check(changed(precision, *changes))).message


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    ("kind", "offset", "words"), [("gemma3", -1, "1 too small"), ("llama", 0.25, "0.25 too large")]
)
def test_an_offset_in_every_gain(checkpoint, tmp_path, precision, kind, offset, words):
    model = checkpoint(kind)
    other = altered_checkpoint(model, tmp_path / "m", lambda name, old: old + offset if "norm" in name else old)
    bundle = open_bundle(export(other, tmp_path / "b", precision=precision, **SIZES), model=model)
    found = only_finding(check(bundle))
    assert (f"every gain is {words}." in found.message, found.module) == (True, "model.layers.0.input_layernorm")
    assert "RMSNormalization" in found.node
    # Ranges that were calibrated with the wrong gains do not suit Gemma's own well enough to vouch for each layer.
    assert is_mended(bundle, tmp_path, "inconclusive" if (kind, precision) == ("gemma3", "w4a16") else "match")


@pytest.mark.parametrize("precision", PRECISIONS)
def test_gemma_with_its_own_gains_is_no_fault(exported, precision):
    assert check(open_bundle(exported("gemma3", precision=precision, **SIZES))).verdict == "match"


def test_an_offset_in_every_gain_of_binaries(checkpoint, tmp_path):
    other = altered_checkpoint(checkpoint(), tmp_path / "m", lambda name, old: old + 1 if "norm" in name else old)
    bundle = open_bundle(export(other, tmp_path / "b", **SIZES), model=checkpoint())
    assert "every gain is 1 too large" in only_finding(as_binaries(bundle, tmp_path)).message


def in_four_bit_codes(change):
    def edit(model):
        tensors = [each for each in model.graph.initializer if len(each.dims) == 2 and each.data_type in (21, 22)]
        for tensor in tensors:
            set_value(tensor, change(value_of(tensor).astype(np.int8)))  # [inputs, outputs]
        return bool(tensors)

    return edit


def halves_as_neighbours(codes):
    return codes.reshape(-1, 2, 16).swapaxes(1, 2).reshape(codes.shape)


MISREADINGS = {
    "input channels permuted: in each run of 32, j and j + 16": lambda codes: halves_as_neighbours(codes.T).T,
    "output channels permuted: in each run of 32, j and j + 16": halves_as_neighbours,
    "signed and unsigned codes confused": lambda codes: codes % 16 - 8,
}


@pytest.mark.parametrize("words", MISREADINGS)
def test_misread_codes_are_one_finding(exported, tmp_path, words):
    healthy = exported(precision="w4a16", **SIZES)
    bundle = open_bundle(edited_copy(healthy, tmp_path / "b", in_four_bit_codes(MISREADINGS[words])), verify=False)
    found = only_finding(check(bundle))
    assert all(each in found.message for each in ("every 4-bit matrix has", words))
    assert (found.layer, len(found.values["weights"])) == (0, 28)
    assert is_mended(bundle, tmp_path)


def test_misread_codes_in_binaries(exported, tmp_path):
    healthy, [(words, change), *_] = exported(precision="w4a16", **SIZES), MISREADINGS.items()
    bundle = open_bundle(edited_copy(healthy, tmp_path / "b", in_four_bit_codes(change)), verify=False)
    assert words in only_finding(as_binaries(bundle, tmp_path)).message
    assert as_binaries(open_bundle(healthy), tmp_path / "healthy").verdict == "match"


@pytest.mark.parametrize("precision", ["float", "w8a16", "w4a16"])
@pytest.mark.parametrize("more", [[], [recipes.smoothing]], ids=["alone", "and smoothed"])
def test_moved_factors_are_no_fault(changed, tmp_path, precision, more):
    bundle = changed(precision, moved_into_the_mlp, *more)
    report = check(bundle)
    assert (report.verdict, report.findings) == ("match", [])
    assert as_binaries(bundle, tmp_path).findings == []


@pytest.mark.parametrize("precision", PRECISIONS)
def test_factors_that_one_reader_lacks_are_a_fault(changed, tmp_path, precision):
    bundle = changed(precision, lambda model: moved_into_the_mlp(model, ["mlp.gate_proj"]))
    found = only_finding(check(bundle))
    assert "mlp.up_proj.weight is not the checkpoint's in every layer: it has a factor for each input" in found.message


def test_factors_that_an_operator_undoes_are_no_fault(changed, monkeypatch):
    plain, factors = ShardBuilder._linear, np.exp(np.random.default_rng(0).normal(0, 0.5, 1024)).astype(np.float32)

    def after_a_product(builder, module, tensor, inner, *arguments, **options):
        if module.endswith("up_proj"):
            inverse = builder._graph.initializer(numpy_helper.from_array(1 / factors[:inner], f"{module}.smoothing"))
            tensor = builder._graph.node(f"{module}.smoothed", "Mul", tensor, inverse)
        return plain(builder, module, tensor, inner, *arguments, **options)

    def smoothed(model):
        for layer in model.layers:
            model.weights[f"{layer}mlp.up_proj"] *= factors[: model.hidden]

    monkeypatch.setattr(ShardBuilder, "_linear", after_a_product)
    assert check(changed("w4a16", smoothed)).findings == []


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_matrix_among_moved_factors_is_named_and_mended(changed, tmp_path, precision):
    bundle = changed(precision, moved_into_the_mlp, lambda model: recipes.damage(model, 2, "mlp.up_proj", "permuted"))
    found = only_finding(check(bundle))
    assert (found.module, found.values["damage"]) == ("model.layers.2.mlp.up_proj", "permuted")
    assert is_mended(bundle, tmp_path)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("shards", [1, 2])
def test_a_table_that_is_still_tied_to_the_head(checkpoint, tmp_path, precision, shards):
    model = recipes.Model(checkpoint("llama3"))
    last_gain_in_the_table(model)
    recipes.r1(model)
    model.config["tie_word_embeddings"] = True
    del model.weights["lm_head"]
    folder = recipes.export_changed(model, tmp_path / "x", precision, **SIZES | {"shards": shards})
    bundle = open_bundle(folder, model=checkpoint("llama3"))
    assert "a factor for each channel" in only_finding(check(bundle)).message
    assert is_mended(bundle, tmp_path)


def test_misread_codes_in_genais_packed_and_joined_matrices(checkpoint, tmp_path):
    def edit(model):
        names = {node.input[1] for node in model.graph.node if node.op_type == "MatMulNBits"}
        for tensor in (each for each in model.graph.initializer if each.name in names):
            pairs = value_of(tensor)  # [outputs, blocks, 16]
            codes = np.stack((pairs & 15, pairs >> 4), axis=-1).reshape(*pairs.shape[:2], 32)
            set_value(tensor, codes[..., :16] | codes[..., 16:] << 4)
        return bool(names)

    broken = edited_copy(by_genai(checkpoint(), tmp_path / "genai", "int4"), tmp_path / "b", edit)
    bundle = open_bundle(broken, model=checkpoint(), context=48)
    assert (
        "every 4-bit matrix has its input channels permuted: in each run of 32" in only_finding(check(bundle)).message
    )
    assert is_mended(bundle, tmp_path)


@pytest.mark.parametrize(("columns", "causes"), [(slice(0, None, 2), []), (slice(1, None, 2), ["weights-differ"])])
def test_a_matrix_is_tuned_only_if_it_moved_where_its_inputs_do_not_go(checkpoint, tmp_path, columns, causes):
    def with_quiet_even_channels(name, old):
        if name == "model.layers.1.mlp.up_proj.weight":
            old[::2] *= 0.05
        return old

    def moved(name, old):
        if name == "model.layers.1.mlp.down_proj.weight":
            noise = torch.randn(old[:, columns].shape, generator=torch.Generator().manual_seed(0))
            old[:, columns] += 0.55 * old.std() * noise
        return old

    model = altered_checkpoint(checkpoint(), tmp_path / "model", with_quiet_even_channels)
    folder = export(altered_checkpoint(model, tmp_path / "other", moved), tmp_path / "b", precision="w4a16", **SIZES)
    assert [found.cause for found in check(open_bundle(folder, model=model)).findings] == causes


@pytest.mark.parametrize(("gained", "modules"), [(1, []), (0, ["model.layers.1.mlp.gate_up_proj"])])
def test_factors_move_out_of_a_half_of_a_joined_matrix(checkpoint, tmp_path, gained, modules):
    def moved(name, old):
        if name == "model.layers.1.mlp.gate_up_proj.weight":
            old[len(old) // 2 :] /= torch.logspace(-1, 1, len(old) // 2, base=3)[:, None]
        if name == "model.layers.1.mlp.down_proj.weight":
            old *= torch.logspace(-1, 1, old.shape[1], base=3) ** gained
        return old

    model, sizes = checkpoint("phi3"), SIZES | {"chunk": 8, "context": 16}
    folder = export(altered_checkpoint(model, tmp_path / "other", moved), tmp_path / "b", precision="w4a16", **sizes)
    assert [found.module for found in check(open_bundle(folder, model=model), some_ids(12)).findings] == modules
