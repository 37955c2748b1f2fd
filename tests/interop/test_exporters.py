"""Olive, optimum and qai-hub-models' own classes. `make interop-exporters` installs them and runs this."""

import json

import numpy as np
import onnx
import pytest
import transformers

from context_bins.compiling import qnn
from graph_split import split
from parity import check_run
from qnn_runner import HtpBackend, OrtBackend, open_bundle
from tests.support import recipes
from tests.support.download import METADATA
from tests.support.every_type import make_tiny, tiny_keys
from tests.support.exporters import (
    ROOT,
    by_genai,
    by_olive,
    by_optimum,
    edit_json,
    for_transformers_4,
    run_python,
    with_shuffled_matrix,
)
from tests.support.layout_app import check_app, place_of
from tests.support.models import altered_checkpoint, make_tokenizer, some_ids

pytestmark = pytest.mark.exporters


def check(folder, model):
    with OrtBackend() as backend:
        return check_run(open_bundle(folder, model=model, chunk=8, context=32, verify=False), backend, some_ids(19), 4)


def by_qai_hub_models(layout, checkpoint, out):
    script, python = ROOT / "tests/interop/layouts_with_qai_hub_models.py", ROOT / ".venv-interop/bin/python"
    packages = "gemma4" if layout == "gemma4" else None
    run_python(script, layout, checkpoint, out, packages=packages, python=python, HOME=str(out.parent))
    return open_bundle(out, model=checkpoint, chunk=8, context=32)


@pytest.fixture(scope="module")
def olive_stages(checkpoint, tmp_path_factory):
    def transposed(name, old):
        return old.T if "layers.1.self_attn.o_proj" in name else old

    folder, model, made = tmp_path_factory.mktemp("olive"), checkpoint(hidden_size=128), []
    for name, source in (("healthy", model), ("broken", altered_checkpoint(model, folder / "model", transposed))):
        whole = by_genai(source, folder / f"{name}-whole", "int4", "op_types_to_quantize=MatMul/Gather")
        made.append(by_olive(whole, folder / name, 8, [some_ids(40, seed) for seed in range(8)]))
    return model, *made


def test_olive(checkpoint, tmp_path):
    out = by_olive(by_genai(checkpoint(), tmp_path / "whole", "fp32"), tmp_path / "olive", 8) / "static"
    assert check(out, checkpoint()).verdict == "match"
    [found] = check(with_shuffled_matrix(out, tmp_path / "b", "layers.3.", "o_proj"), checkpoint()).findings
    assert found.module == "model.layers.3.self_attn.o_proj"


@pytest.mark.parametrize("stage", ["static", "composed"])
def test_olive_through_its_last_pass(olive_stages, stage):
    model, healthy, broken = olive_stages
    reports = []
    for folder in (healthy, broken):
        bundle = open_bundle(folder / stage, model=model, context=64)
        with HtpBackend() if stage == "composed" else OrtBackend() as backend:
            reports.append(check_run(bundle, backend, some_ids(19), 4, max_kl=9))
    assert [report.verdict for report in reports] == ["match", "diverged"]
    assert reports[1].findings[0].module.startswith("model.layers.1.self_attn")


def test_optimum(checkpoint, tmp_path):
    out = by_optimum(for_transformers_4(checkpoint(), tmp_path / "model", rope_theta=500000.0), tmp_path / "optimum")
    assert check(out, checkpoint()).verdict == "match"
    assert check(split(out / "model.onnx", tmp_path / "parts", 2, model=checkpoint()), checkpoint()).verdict == "match"
    nodes = onnx.load(out / "model.onnx").graph.node
    [weight] = [node.input[1] for node in nodes if node.name.endswith("layers.1/mlp/gate_proj/MatMul")]
    [found] = check(with_shuffled_matrix(out, tmp_path / "b", weight), checkpoint()).findings
    assert found.module == "model.layers.1.mlp.gate_proj"


def test_optimum_drops_the_theta_of_a_newer_config(checkpoint, tmp_path):
    """Nothing is planted: its transformers does not read `rope_parameters`."""
    out = by_optimum(for_transformers_4(checkpoint(), tmp_path / "model"), tmp_path / "optimum")
    [found] = check(out, checkpoint()).findings
    assert (found.origin, found.cause, found.confirmed, found.values["theta"]) == ("graph", "rope-theta", True, 10000)


def test_native_kv(checkpoint, tmp_path):
    model = for_transformers_4(checkpoint(), tmp_path / "model", rope_theta=500000.0)
    bundle = by_qai_hub_models("native", model, tmp_path / "bundle")
    assert check(bundle.folder, model).verdict == check_app(bundle, tmp_path / "good").verdict == "match"
    report = check_app(bundle, tmp_path / "bad", "cache_index", lambda index: index + 1, 2)
    assert place_of(report) == ("host", 2, 2, "cache_index")


def test_gemma4(tmp_path):
    sizes = tiny_keys(transformers.AutoConfig.for_model("gemma4_text"))
    kinds = ["sliding_attention", "full_attention"] * 4
    text = sizes | {"num_hidden_layers": 8, "num_kv_shared_layers": 4, "layer_types": kinds}
    model = tmp_path / "model"
    make_tiny("gemma4", model, auto=transformers.AutoModelForImageTextToText, text_config=text)
    make_tokenizer(ascii_only=False).save_pretrained(model)

    def as_released(keys):
        del keys["text_config"]["per_layer_config"]
        return keys | {"text_config": keys["text_config"] | {"global_head_dim": 32}}

    edit_json(model / "config.json", as_released)
    bundle = by_qai_hub_models("gemma4", model, tmp_path / "bundle")
    assert check(bundle.folder, model).verdict == check_app(bundle, tmp_path / "good").verdict == "match"
    for tensor, shard in (("per_layer_inputs", 2), ("swa_value_2_h1_out", 3), ("inputs_embeds", 1)):
        report = check_app(bundle, tmp_path / tensor, tensor, np.negative, 1, shard)
        assert place_of(report) == ("host", 1, shard, tensor)


def test_the_fixture_is_what_qai_hub_models_writes(download, tmp_path):
    script, python = ROOT / "tests/interop/metadata_with_qai_hub_models.py", ROOT / ".venv-interop/bin/python"
    run_python(script, download.linked.folder / "bundle.json", tmp_path / "m.json", python=python, HOME=str(tmp_path))
    assert json.loads((tmp_path / "m.json").read_text()) == json.loads(METADATA.read_text())


def by_executorch(checkpoint, out, recipe):
    script, libraries = ROOT / "tests/interop/export_with_executorch.py", str(qnn.library_folder())
    run_python(script, checkpoint, out, recipe, 2, 16, 96, packages="executorch", LD_LIBRARY_PATH=libraries)
    return out / "hybrid_llama_qnn.pte"


@pytest.mark.parametrize(("recipe", "changes"), [("w4", []), ("blocks", [recipes.r1, recipes.r2])])
def test_executorch(checkpoint, tmp_path, recipe, changes):
    model = checkpoint(hidden_size=128, intermediate_size=128, num_attention_heads=2, num_key_value_heads=1)
    changed = recipes.Model(model)
    for change in changes:
        change(changed)
    healthy = changed.save(tmp_path / "model")
    broken = altered_checkpoint(healthy, tmp_path / "m", lambda name, old: old.T if "2.self_attn.o_" in name else old)
    reports = []
    for name, source in (("healthy", healthy), ("broken", broken)):
        with HtpBackend() as backend:
            bundle = open_bundle(by_executorch(source, tmp_path / name, recipe), model=model)
            reports.append(check_run(bundle, backend, limit=4))
    assert reports[0].findings == []
    first, last = reports[1].findings[0].layers
    assert first <= 2 <= last <= first + 1
