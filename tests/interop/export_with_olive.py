"""Olive's passes for QNN on a model from onnxruntime-genai's builder: MODEL.onnx OUT CHUNK [CALIBRATION.json]

OUT/static gets the result of StaticLLM. With lists of ids to calibrate on, the model is quantized as in Olive's recipes
for the NPU, and OUT/composed gets what their last pass writes. No weights are shared, for the emulator's sake.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

os.environ["OLIVE_DISABLE_TELEMETRY"] = "1"

import torch
from olive.data.config import DataComponentConfig, DataConfig
from olive.data.registry import Registry
from olive.hardware import AcceleratorSpec
from olive.model import ONNXModelHandler
from olive.passes.olive_pass import create_pass_from_dict
from olive.passes.onnx.compose import ComposeOnnxModels
from olive.passes.onnx.context_binary import EPContextBinaryGenerator
from olive.passes.onnx.graph_surgeries import GraphSurgeries
from olive.passes.onnx.mnb_to_qdq import MatMulNBitsToQDQ
from olive.passes.onnx.quantization import OnnxStaticQuantization
from olive.passes.onnx.split import SplitModel
from olive.passes.onnx.static_llm import StaticLLM

NPU = AcceleratorSpec("npu", "QNNExecutionProvider")


@Registry.register_dataloader()
def batches_of_ids(_, path, sizes):
    """With an empty cache, which Olive cannot size from the graph."""
    empty = torch.zeros(1, sizes["num_key_value_heads"], 0, sizes["head_size"])
    layers = range(sizes["num_hidden_layers"])
    cache = {f"past_key_values.{layer}.{kind}": empty for layer in layers for kind in ("key", "value")}
    rows = [torch.tensor([ids]) for ids in json.loads(Path(path).read_text())]
    return [({"input_ids": ids, "attention_mask": torch.ones_like(ids), **cache}, None) for ids in rows]


def surgeries(*further):
    names = ("RemoveRopeMultiCache", "AttentionMaskToSequenceLengths", *further)
    return GraphSurgeries, {"surgeries": [{"surgeon": name} for name in names]}


def quantizing(calibration, sizes):
    loader = DataComponentConfig(type="batches_of_ids", params={"path": calibration, "sizes": sizes})
    head = ["/lm_head/MatMul_Q4", "/lm_head/MatMulNBits"]
    yield MatMulNBitsToQDQ, {"use_int4": True, "add_zero_point": True, "nodes_to_exclude": head}
    yield surgeries("SimplifiedLayerNormToL2Norm")
    yield (
        OnnxStaticQuantization,
        {
            "data_config": DataConfig(name="ids", dataloader_config=loader),
            "activation_type": "uint16",
            "precision": "uint8",
            "quant_preprocess": True,
            "op_types_to_exclude": ["GatherBlockQuantized", "GroupQueryAttention", "MatMulNBits"],
        },
    )


def main(file, out, chunk, calibration=None):
    folder = Path(file).parent
    beside = [str(path) for path in folder.iterdir() if not path.name.startswith("model.onnx")]
    model = ONNXModelHandler(file, model_attributes={"additional_files": beside})
    sizes = json.loads((folder / "genai_config.json").read_text())["model"]["decoder"]
    layers = sizes["num_hidden_layers"]
    parts = {f"model.layers.{layer}": 1 + 2 * layer // layers for layer in range(layers)}
    passes = [
        *(quantizing(calibration, sizes) if calibration else [surgeries()]),
        (SplitModel, {"split_assignments": parts | {"model.embed_tokens": 0, "lm_head": 3}}),
        (StaticLLM, {"batch_size": 1, "context_length": int(chunk)}),
    ]
    if calibration:
        passes += [(EPContextBinaryGenerator, {"provider_options": {"soc_model": "60"}}), (ComposeOnnxModels, {})]
    kept = {StaticLLM: f"{out}/static", ComposeOnnxModels: f"{out}/composed"}
    with tempfile.TemporaryDirectory() as scratch:
        for number, (kind, config) in enumerate(passes):
            step = create_pass_from_dict(kind, config, disable_search=True, accelerator_spec=NPU)
            model = step.run(model, kept.get(kind, f"{scratch}/{number}"))


if __name__ == "__main__":
    main(*sys.argv[1:])
