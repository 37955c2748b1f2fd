import onnx
import pytest
import torch
import transformers

from graph_split import split
from tests.support.models import some_ids, true_greedy, whole_model


class Whole(torch.nn.Module):
    """transformers' model as people wrap it for export: its own cache layout, and integer positions."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, position_ids, *past):
        cache = transformers.DynamicCache(config=self.model.config)
        for layer, entry in enumerate(cache.layers):
            entry.lazy_initialization(past[2 * layer], past[2 * layer + 1])
            entry.keys, entry.values = past[2 * layer], past[2 * layer + 1]
        logits = self.model(input_ids, attention_mask=attention_mask, position_ids=position_ids, cache=cache).logits
        return logits, *(tensor for entry in cache.layers for tensor in (entry.keys, entry.values))


def torch_export(checkpoint, path, dynamo):
    config = whole_model(checkpoint).config
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    names = [f"{layer}.{kind}" for layer in range(4) for kind in ("key", "value")]
    past = [torch.zeros(1, heads, 7, 16) for _ in names]
    example = (torch.ones(1, 5, dtype=torch.int64), torch.zeros(1, 1, 5, 12), torch.arange(5)[None], *past)
    inputs = ["input_ids", "attention_mask", "position_ids", *(f"past_key_values.{name}" for name in names)]
    axes = [[1], [2, 3], [1], *[[2]] * len(names)]
    shapes = [dict.fromkeys(each, torch.export.Dim.DYNAMIC) for each in axes]
    outputs = ["logits", *(f"present.{name}" for name in names)]
    dynamic = {"dynamic_shapes": (*shapes[:3], tuple(shapes[3:]))}
    if not dynamo:
        dynamic = {"dynamic_axes": dict(zip([*inputs, *outputs], [*axes, [1], *axes[3:]], strict=True))}
    model = Whole(whole_model(checkpoint)).eval()
    torch.onnx.export(
        model, example, path, input_names=inputs, output_names=outputs, dynamo=dynamo, verbose=False, **dynamic
    )
    return path


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("kind", "dynamo"), [("llama", True), ("llama", False), ("neox", False)])
def test_a_plain_torch_export_matches_after_split(cli, checkpoint, tmp_path, kind, dynamo):
    whole, ids = torch_export(checkpoint(kind), tmp_path / "whole.onnx", dynamo), some_ids(11)
    assert cli("split", whole, "-o", "parts", "--shards", 3, "--model", checkpoint(kind)).status == 0
    report = cli("parity", "parts", "--chunk", 8, "--context", 32, "--ids", ids, "-n", 4, "--json").json
    assert (report["verdict"], report["ids"]) == ("match", true_greedy(checkpoint(kind), ids, 4))
    assert [shard["layers"] for shard in report["shards"]] == [[0, 1], [2, 2], [3, 3]]


def test_a_static_graph_with_external_weights(cli, exported, checkpoint, tmp_path):
    whole = exported(shards=1) / "PromptProcessor_1_of_1.onnx"
    parts = split(whole, tmp_path / "parts", 4, model=checkpoint())
    assert cli("parity", parts, "--ids", some_ids(11), "-n", 3).status == 0
    assert (
        sum(path.stat().st_size for path in parts.glob("*.data"))
        < 1.1 * (whole.parent / "weights_1_of_1.data").stat().st_size
    )
    assert cli("split", whole, "-o", "more", "--shards", 5).refused("5 shards of 4 layers")


def test_a_model_without_a_cache_is_refused(cli, exported, tmp_path):
    model = onnx.load(exported(shards=1) / "TokenGenerator_1_of_1.onnx")
    del model.graph.output[1:], model.graph.input[4:]
    onnx.save(model, tmp_path / "bare.onnx")
    assert cli("split", "bare.onnx", "-o", "parts", "--shards", 2).refused("keys and values")
