import json
import shutil
import signal
import subprocess
import sys

import numpy as np
import onnx
import pytest

from context_bins import open_bundle
from graph_split.exporter import spread
from qnn_runner import OrtBackend, Scheduler
from tests.support.models import KINDS, some_ids, true_logits


@pytest.mark.parametrize(("kind", "norm"), [*((kind, "fused") for kind in KINDS), ("qwen3", "decomposed")])
def test_logits_equal_transformers(exported, checkpoint, kind, norm):
    ids = some_ids(30)
    with OrtBackend() as backend:
        rows = list(Scheduler(open_bundle(exported(kind, norm=norm)), backend).replay(ids[:19], ids[19:]))
    np.testing.assert_allclose(np.concatenate(rows), true_logits(checkpoint(kind), ids), atol=2e-4)


def test_tensors_are_ai_hubs(exported):
    graph = onnx.load(exported() / "PromptProcessor_2_of_2.onnx").graph
    shapes = {v.name: [d.dim_value for d in v.type.tensor_type.shape.dim] for v in (*graph.input, *graph.output)}
    assert shapes["attention_mask"] == [1, 1, 8, 32]
    assert shapes["position_ids_cos"] == shapes["position_ids_sin"] == [1, 1, 8, 8]
    assert (shapes["past_key_2_in"], shapes["past_value_2_in"]) == ([2, 1, 16, 24], [2, 1, 24, 16])
    assert (shapes["past_key_3_out"], shapes["past_value_3_out"]) == ([2, 1, 16, 8], [2, 1, 8, 16])
    assert shapes["logits"] == [1, 8, 384]
    assert "model.layers.2.mlp.down_proj" in {name for node in graph.node for name in node.output}


def test_both_graphs_read_one_copy_of_the_weights(exported):
    def places(name):
        model = onnx.load(exported() / name, load_external_data=False)
        return {t.name: str(t.external_data) for t in model.graph.initializer if t.name.endswith("weight")}

    assert places("PromptProcessor_1_of_2.onnx") == places("TokenGenerator_1_of_2.onnx")
    assert all("weights_1_of_2.data" in place for place in places("TokenGenerator_1_of_2.onnx").values())


def test_layers_are_spread_evenly():
    assert spread(30, 4) == [range(8), range(8, 16), range(16, 23), range(23, 30)]


@pytest.mark.parametrize(
    ("change", "word"),
    [
        ({"model_type": "mamba"}, "mamba"),
        ({"model_type": "gpt2"}, "gpt2"),
        ({"rope_parameters": {"rope_type": "spiral", "factor": 4}}, "spiral"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"num_hidden_layers": 3}, "model.layers.3"),
        ({"num_key_value_heads": 4}, "k_proj"),
        ({"hidden_size": "wide"}, "hidden_size"),
    ],
)
def test_an_unsupported_config_is_refused_by_name(cli, checkpoint, tmp_path, change, word):
    config = shutil.copytree(checkpoint(), tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    assert cli("export", "model", "-o", "out").refused(word)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize(
    ("content", "words"),
    [(b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"), (b"\x10" + bytes(20), "cut or damaged")],
)
def test_broken_weights_are_named(cli, checkpoint, tmp_path, content, words):
    (shutil.copytree(checkpoint(), tmp_path / "model") / "model.safetensors").write_bytes(content)
    assert cli("export", "model", "-o", "out").refused("model.safetensors", words)


def test_bad_sizes_are_refused(cli, checkpoint):
    assert cli("export", checkpoint(), "-o", "out", "--shards", 5).refused("5 shards of 4 layers")
    assert cli("export", checkpoint(), "-o", "out", "--chunk", 64, "--context", 64).refused("--chunk")
    assert cli("export", checkpoint(), "-o", "out", "--context", 10**9).refused("limit")


@pytest.mark.parametrize(
    ("error", "fix"), [("GatedRepoError", "licence"), ("RepositoryNotFoundError", "Check the name")]
)
def test_gated_and_unknown_models(cli, monkeypatch, error, fix):
    import huggingface_hub

    def refuse(*_, **__):
        kind = getattr(huggingface_hub.errors, error)
        raise kind.__new__(kind)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    assert cli("export", "someone/something", "-o", "out").refused("someone/something", fix)


def test_only_its_own_output_is_overwritten(cli, checkpoint, tmp_path):
    assert cli("export", checkpoint(), "-o", "out", "--shards", 4).status == 0
    assert cli("export", checkpoint(), "-o", "out", "--shards", 1).status == 0
    assert open_bundle(tmp_path / "out").shards == 1
    (tmp_path / "out" / "notes.txt").write_text("mine")
    assert cli("export", checkpoint(), "-o", "out").refused("notes.txt")
    assert (tmp_path / "out" / "notes.txt").read_text() == "mine"
    assert cli("export", checkpoint(), "-o", checkpoint() / "inner").refused("never written to")


def test_a_killed_export_leaves_nothing_that_loads(cli, checkpoint, tmp_path):
    program = (
        "import os, sys, graph_split.exporter as e\n"
        "e.write_manifest = lambda *_: os.kill(os.getpid(), 9)\n"
        "e.export(sys.argv[1], 'out')"
    )
    assert subprocess.run([sys.executable, "-c", program, checkpoint()]).returncode == -signal.SIGKILL
    [left] = [path for path in tmp_path.iterdir() if path.is_dir()]
    assert cli("run", left, "--ids", "1").refused("interrupted")
    assert cli("export", checkpoint(), "-o", "out").status == 0
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
