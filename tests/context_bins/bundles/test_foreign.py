import json
import shutil

import numpy as np
import onnx
import pytest
import yaml

from context_bins import compile_bundle, open_bundle
from context_bins.compiling import qnn
from context_bins.contract.names import shard_number
from graph_split import export
from qnn_runner import OrtBackend, Scheduler
from tests.support.foreign import bare_binaries, legacy_bundle
from tests.support.genie import genie_text
from tests.support.graph_faults import edited_copy
from tests.support.models import some_ids, true_greedy, true_logits

IDS = some_ids(11)


def tokens(cli, bundle, *flags, ids=IDS, count=4):
    return cli("run", bundle, "--ids", ids, "-n", count, "--json", *flags).json["ids"]


def verdict(cli, bundle, *flags, ids=IDS):
    report = cli("parity", bundle, "--ids", ids, "-n", 4, "--json", *flags).json
    return report["findings"] or report["verdict"]


def loose_files(bundle, out):
    return shutil.copytree(bundle, out, ignore=shutil.ignore_patterns("bundle.json", ".*"))


@pytest.mark.parametrize(("name", "flags"), [("aihub-0.65", ["--chunk", 8]), ("llama2-2024", [])])
def test_the_samples_give_their_expected_tokens(cli, samples, name, flags):
    bundle, flags = samples / name / "bundle", [*flags, "--model", samples / name / "checkpoint"]
    for case in json.loads((samples / name / "expected.json").read_text())["cases"]:
        assert tokens(cli, bundle, *flags, ids=case["prompt_ids"], count=16) == case["greedy_ids"]
        assert verdict(cli, bundle, *flags, ids=case["prompt_ids"]) == "match"


@pytest.mark.slow
def test_the_quantized_sample_matches_also_as_bare_binaries(htp, cli, samples, tmp_path):
    bundle, model = samples / "llama2-2024/bundle-quantized-edges", ["--model", samples / "llama2-2024/checkpoint"]
    assert verdict(cli, bundle, *model) == "match"
    bare = bare_binaries(compile_bundle(open_bundle(bundle), tmp_path / "compiled"), tmp_path / "bare")
    assert sorted(path.suffix for path in bare.iterdir()) == [".bin"] * 8 + [".json"] * 8
    assert verdict(cli, bare, *model, "--backend", "htp") == "match"


def test_dynamic_shapes_name_the_flag(cli, samples):
    assert cli("run", samples / "aihub-0.65/bundle", "--ids", "1").refused("input_ids", "--chunk")
    assert cli("inspect", samples / "aihub-0.65/bundle", "--json").json["verdict"] == "match"


@pytest.mark.parametrize("name", ["legacy", "legacy-quantized", "legacy-half", "current-quantized", "current-half"])
def test_every_layout_runs_and_matches(cli, layout, checkpoint, name):
    with OrtBackend() as backend:
        rows = list(Scheduler(open_bundle(layout(name), model=checkpoint()), backend).replay(IDS[:9], IDS[9:]))
    tolerance = {"quantized": 0.2, "half": 0.02, "legacy": 2e-4}[name.rpartition("-")[2]]
    np.testing.assert_allclose(np.concatenate(rows)[-3:], true_logits(checkpoint(), IDS)[-3:], atol=tolerance)
    assert verdict(cli, layout(name), "--model", checkpoint()) == "match"


def test_eleven_shards_in_any_case_and_prefix(cli, checkpoint, tmp_path):
    model = checkpoint(num_hidden_layers=11)
    bundle = legacy_bundle(model, tmp_path / "b", shards=11)
    for path in list(bundle.iterdir()):
        path.rename(path.with_name(f"v3_2_{path.name}".upper()))
    assert tokens(cli, bundle, "--model", model) == true_greedy(model, IDS, 4)


@pytest.mark.parametrize(
    ("name", "number"),
    [
        ("llama_v2_7b_chat_quantized_TokenGenerator_3_Quantized", 3),
        ("llama_v3_2_1b_instruct_part_12_of_13", 12),
        ("weight_sharing_model_2_of_4.serialized", 2),
        ("Llama2_Part4_Quantized", 4),
        ("prompt_ar128_cl4096_1_of_5", 1),
        ("llama_pp_sha_0", 0),
        ("model_dynamic", None),
    ],
)
def test_shard_numbers(name, number):
    assert shard_number(name) == number


def test_several_contexts_in_one_bundle(cli, checkpoint, exported, tmp_path):
    for context in (12, 32):
        for path in exported(chunk=4, context=context).glob("*.onnx"):
            folder = tmp_path / "b" / f"cl{context}_{path.stem}.aimet"
            folder.mkdir(parents=True)
            onnx.save(onnx.load(path), folder / "model.onnx")
    for flags in ([], ["--context", 32]):
        assert tokens(cli, "b", "--model", checkpoint(), *flags, count=8) == true_greedy(checkpoint(), IDS, 8)
    assert verdict(cli, "b", "--model", checkpoint()) == "match"
    assert cli("run", "b", "--ids", "1", "--context", 20).refused("context 12", "context 32")


def renaming(old, new):
    def edit(model):
        for value in model.graph.input:
            value.name = new if value.name == old else value.name
        for node in model.graph.node:
            node.input[:] = [new if name == old else name for name in node.input]
        return True

    return edit


def test_an_unknown_name_is_settled_by_rename(cli, exported, checkpoint, tmp_path):
    bundle = edited_copy(loose_files(exported(), tmp_path / "a"), tmp_path / "b", renaming("attention_mask", "bias"))
    assert cli("run", bundle, "--ids", "1").refused("`bias`", "--rename")
    assert tokens(cli, bundle, "--rename", "bias=attention_mask") == true_greedy(checkpoint(), IDS, 4)


@pytest.mark.parametrize("name", ["pixel_values", "past_recurrent_0"])
def test_unsupported_layouts_are_refused_by_name(cli, exported, tmp_path, name):
    bundle = edited_copy(loose_files(exported(), tmp_path / "a"), tmp_path / "b", renaming("position_ids_sin", name))
    assert cli("run", bundle, "--ids", "1").refused(name, "not supported")
    assert name in cli("inspect", bundle).out


@pytest.mark.parametrize("missing", [1, 2, 4])
def test_a_gap_in_the_chain(cli, exported, tmp_path, missing):
    for path in loose_files(exported(shards=4), tmp_path / "b").glob(f"*r_{missing}_of_4.onnx"):
        path.unlink()
    [found] = cli("inspect", "b", "--json").json["findings"]
    assert (found["cause"], found["shard"]) == ("shard-order", missing)
    assert cli("run", "b", "--ids", "1").refused("gap")


@pytest.fixture(scope="module")
def compiled(htp, checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("genie")
    source = export(checkpoint(ascii_only=True), folder / "onnx", shards=2, chunk=8, context=64)
    return compile_bundle(open_bundle(source), folder / "bins")


@pytest.fixture
def bare(compiled, tmp_path):
    bundle = bare_binaries(compiled, tmp_path / "bare")
    shutil.copy(compiled / "config.json", bundle)
    return bundle


def test_genie_gives_the_same_text(cli, compiled):
    ours = cli("run", compiled, "-p", "Hello there, Genie", "--raw", "-n", 12, "--json").json
    assert len(ours["text"]) >= 12
    assert genie_text(compiled, "Hello there, Genie", 12) == ours["text"]


def test_each_source_of_signatures(cli, no_adaptor, compiled, bare, tmp_path, monkeypatch):
    expected, graphs = tokens(cli, compiled), open_bundle(compiled).graphs
    described = {path.name: path.read_text() for path in bare.glob("*_of_2.json")}
    for name in described:
        (bare / name).rename(bare / name.replace(".json", ".bin.json"))
    assert tokens(cli, bare) == expected

    for path in bare.glob("*.bin.json"):
        path.rename(tmp_path / path.name)
    command = f"qnn-context-binary-utility --context_binary {bare}/PromptProcessor_1_of_2.bin --json_file"
    assert cli("inspect", bare).refused(command)

    utility = tmp_path / "sdk/bin/x86_64-linux-clang/qnn-context-binary-utility"  # a stand-in for the SDK's
    utility.parent.mkdir(parents=True)
    utility.write_text(f'#!/bin/sh\ncp "{tmp_path}/$(basename "$2").json" "$4"\n')
    utility.chmod(0o755)
    with monkeypatch.context() as patch:
        patch.setenv("QNN_SDK_ROOT", str(tmp_path / "sdk"))
        assert tokens(cli, bare) == expected

    def side(specs):
        return {spec.name: {"shape": list(spec.shape), "dtype": spec.dtype} for spec in specs}

    by_file = {g.binary.path.name: {"inputs": side(g.inputs), "outputs": side(g.outputs)} for g in graphs}
    (bare / "metadata.json").write_text(json.dumps({"model_files": by_file}))
    assert tokens(cli, bare) == expected
    (bare / "metadata.json").unlink()
    by_graph = {f"{g.kind}_{g.shard}_of_2": by_file[g.binary.path.name] for g in graphs}
    (bare / "metadata.yaml").write_text(yaml.safe_dump({"components": by_graph}, sort_keys=False))
    assert tokens(cli, bare) == expected
    (bare / "metadata.yaml").unlink()

    for graph in graphs:
        onnx.save(qnn.wrapper(graph, graph.binary), bare / f"{graph.binary.path.stem}_ctx.onnx")
    assert tokens(cli, bare) == expected


def test_one_binary_can_be_inspected(cli, bare):
    [graph] = cli("inspect", bare / "TokenGenerator_2_of_2.bin", "--json").json["graphs"]
    assert (graph["shard"], graph["graph"], graph["layers"], graph["binary"]["soc"]) == (2, "token", [2, 3], "sm8650")


def test_shared_weights_are_inspected_but_not_run(htp, cli, exported, tmp_path):
    assert cli("compile", exported(), "-o", "linked", "--share-weights").status == 0
    assert sorted(path.name for path in (tmp_path / "linked").glob("*.bin")) == ["part_1_of_2.bin", "part_2_of_2.bin"]
    for bundle in ("linked", bare_binaries(tmp_path / "linked", tmp_path / "bare")):
        report = cli("inspect", bundle, "--json").json
        assert (len(report["graphs"]), report["verdict"]) == (4, "match")
        assert cli("run", bundle, "--ids", "1", "--rope-theta", 5e5).refused("shares weights", "--dump", "phone")
