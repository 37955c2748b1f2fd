import json
import shutil

import onnx
import pytest

from graph_split import export
from parity import check_run
from qnn_runner import HtpBackend, OrtBackend, open_bundle
from tests.support.graph_faults import change_weight, edited_copy, noise
from tests.support.models import KINDS, some_ids, true_greedy, with_massive_activation

MATRICES = [*(f"self_attn.{name}_proj" for name in "qkvo"), *(f"mlp.{name}_proj" for name in ("gate", "up", "down"))]


def check(folder, backend=None, **options):
    with backend or OrtBackend() as running:
        return check_run(open_bundle(folder, verify=False), running, some_ids(11), 4, **options)


@pytest.mark.parametrize("kind", KINDS)
def test_a_fault_is_placed_in_each_family(exported, tmp_path, kind):
    names = [
        t.name for t in onnx.load(exported(kind) / "TokenGenerator_2_of_2.onnx").graph.initializer if len(t.dims) == 2
    ]
    weight = next(name for name in names if "layers.2.mlp" in name)
    [found] = check(edited_copy(exported(kind), tmp_path / "b", change_weight(weight, noise(0.05)))).findings
    assert (found.cause, found.layer, found.module) == ("weights-differ", 2, weight.removesuffix(".weight"))


def test_longrope_goes_by_the_context(exported, checkpoint):
    """transformers takes the short factors for these 14 tokens. A bundle takes them only if its context is short."""
    short, long = (check(exported("phi3", context=context)) for context in (16, 32))
    assert short.verdict == long.verdict == "match"
    assert short.generated.ids == true_greedy(checkpoint("phi3"), some_ids(11), 4) != long.generated.ids


@pytest.mark.parametrize("kind", KINDS)
def test_healthy_shards_match(exported, kind):
    report = check(exported(kind))
    assert report.verdict == "match"
    assert report.generated.ids == report.reference.ids
    assert report.logits.kl < 1e-6
    assert all(shard.local > 90 and shard.accumulated > 90 for shard in report.shards)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [kind for kind in KINDS if "-" not in kind])
def test_healthy_shards_match_on_htp(htp, exported, kind):
    report = check(exported(kind, shards=1), HtpBackend())
    assert report.verdict == "match"
    assert 30 < report.shards[0].local < 90  # fp16, so it did not run on the CPU


@pytest.mark.parametrize("layer", range(4))
@pytest.mark.parametrize("matrix", MATRICES)
@pytest.mark.parametrize(("files", "step", "graph"), [("*.onnx", 0, "prompt"), ("Token*.onnx", 2, "token")])
def test_a_noisy_matrix_is_placed(exported, tmp_path, layer, matrix, files, step, graph):
    module = f"model.layers.{layer}.{matrix}"
    report = check(edited_copy(exported(), tmp_path / "b", change_weight(f"{module}.weight", noise(0.05)), files))
    [found] = report.findings
    assert (found.step, found.graph, found.shard, found.layer) == (step, graph, layer // 2 + 1, layer)
    assert (found.origin, found.module) == ("graph", module)


@pytest.mark.parametrize(
    ("kind", "module", "layer"),
    [
        ("llama", "model.embed_tokens", None),
        ("llama", "lm_head", None),
        ("llama", "model.norm", None),
        ("llama", "model.layers.1.post_attention_layernorm", 1),
        ("neox", "gpt_neox.layers.1.attention.query_key_value", 1),
        ("neox", "gpt_neox.layers.2.attention.dense", 2),
        ("neox", "gpt_neox.layers.3.mlp.dense_h_to_4h", 3),
    ],
)
def test_other_weights_are_placed(exported, tmp_path, kind, module, layer):
    [found] = check(
        edited_copy(exported(kind), tmp_path / "b", change_weight(f"{module}.weight", noise(0.05)))
    ).findings
    assert (found.module, found.layer) == (module, layer)


def test_smaller_contexts_match_as_binaries(htp, cli, checkpoint):
    shape = ["--shards", 1, "--chunk", 4, "--context", 20]
    assert cli("export", checkpoint(), "-o", "onnx", *shape, "--smaller-contexts", "4").refused("between the chunk")
    assert cli("export", checkpoint(), "-o", "onnx", *shape, "--smaller-contexts", "10").status == 0
    assert cli("compile", "onnx", "-o", "bins").status == 0
    report = cli("parity", "bins", "--ids", some_ids(7), "-n", 6, "--json").json
    assert (report["verdict"], report["ids"]) == ("match", true_greedy(checkpoint(), some_ids(7), 6))


@pytest.mark.parametrize(("files", "graph"), [("TokenGenerator_cl21_*", "token"), ("PromptProcessor_cl21_*", "prompt")])
def test_graphs_that_a_short_prompt_does_not_reach(exported, tmp_path, files, graph):
    planted = change_weight("model.layers.1.mlp.up_proj.weight", noise(0.3))
    bundle = edited_copy(exported(smaller_contexts=(18, 21)), tmp_path / "b", planted, files)
    for report in (check(bundle), check(bundle, thorough=True)):
        assert [(found.graph, found.context, found.layer) for found in report.findings] == [(graph, 21, 1)]


def test_one_shard_alone_is_not_blamed_for_another(exported, tmp_path):
    bundle = edited_copy(exported(), tmp_path / "b", change_weight("model.layers.0.mlp.up_proj.weight", noise(0.5)))
    assert [finding.layer for finding in check(bundle, shard=1).findings] == [0]
    alone = check(bundle, shard=2)
    assert (alone.verdict, [shard.shard for shard in alone.shards], alone.logits.top1) == ("match", [2], 1)


@pytest.fixture(scope="module")
def massive(checkpoint, tmp_path_factory):
    folder = with_massive_activation(checkpoint("llama", seed=7), 1, 2000)
    return export(folder, tmp_path_factory.mktemp("massive"), shards=1, chunk=16, context=32, norm="decomposed")


@pytest.mark.slow
def test_an_overflowing_norm_is_the_backends_fault(htp, massive):
    assert check(massive).verdict == "match"
    report = check(massive, HtpBackend())
    [found], [repair] = report.findings, report.repairs
    assert (found.origin, found.step, found.module) == ("backend", 0, "model.layers.2.input_layernorm")
    assert (found.cause, found.confirmed, found.values["limit"]) == ("fp16-overflow", True, 131008)
    assert repair.before.kl > 1 > 0.01 > repair.after.kl
    assert "(Mul)" in report.reproduction.node


def test_the_command_prints_the_verdict_first_and_writes_the_report(cli, exported, tmp_path):
    bundle = edited_copy(exported(), tmp_path / "b", change_weight("model.layers.2.mlp.up_proj.weight", noise(0.05)))
    result = cli("parity", bundle, "-p", "Hi", "-n", 2, "--no-verify", "-o", "report")
    assert (result.status, result.out.splitlines()[0]) == (1, "Verdict: diverged")
    report = json.loads((tmp_path / "report" / "report.json").read_text())
    assert (report["format"], report["verdict"], report["findings"][0]["layers"]) == (1, "diverged", [2, 2])
    assert [note["cause"] for note in report["notes"]] == ["length-limit"]


def test_another_models_shape_is_refused(cli, exported, checkpoint):
    assert cli("parity", exported(), "--model", checkpoint(num_hidden_layers=2), "-p", "x").refused("4 layers")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_weights_are_never_a_match(cli, exported, checkpoint, tmp_path):
    model = with_massive_activation(shutil.copytree(checkpoint(), tmp_path / "model"), 2, float("nan"))
    bundle = export(model, tmp_path / "b", shards=2, chunk=8, context=32)
    (tmp_path / "text").write_text("Some text")
    assert cli("parity", bundle, "--ids", "1,7").refused("down_proj.weight", "NaN")
    assert cli("eval", bundle, "--model", checkpoint(), "--text", "text").refused("NaN")
    assert cli("export", model, "-o", "q", "--precision", "w8a16", "--context", 32).refused("NaN")
    found = cli("parity", bundle, "--model", checkpoint(), "--ids", "1,7", "-n", 2, "--json").json["findings"][0]
    assert (found["origin"], found["layer"]) == ("graph", 2)


def test_a_genie_config_is_named_only_where_it_is_the_source(layout, checkpoint, tmp_path):
    bundle = shutil.copytree(layout("legacy"), tmp_path / "b")
    dialog = {"engine": {"model": {"positional-encoding": {"type": "rope", "rope-theta": 777}}}}
    (bundle / "genie_config.json").write_text(json.dumps({"dialog": dialog}))
    fixes = []
    for options in ({}, {"rope_theta": 999}):
        with OrtBackend() as backend:
            report = check_run(open_bundle(bundle, model=checkpoint(), **options), backend, some_ids(11), 2)
        fixes.append(report.findings[0].fix)
    assert [fix.startswith("In genie_config.json, set") for fix in fixes] == [True, False]
