"""Olive's passes for QNN on a model from onnxruntime-genai's builder: MODEL.onnx OUT LAYERS CHUNK [SURGEON ...]"""

import os
import sys
import tempfile

os.environ["OLIVE_DISABLE_TELEMETRY"] = "1"

from olive.model import ONNXModelHandler
from olive.passes.olive_pass import create_pass_from_dict
from olive.passes.onnx.graph_surgeries import GraphSurgeries
from olive.passes.onnx.split import SplitModel
from olive.passes.onnx.static_llm import StaticLLM


def main(file, out, layers, chunk, *surgeons):
    folder, layers = os.path.dirname(file), int(layers)  # noqa: PTH120
    beside = [entry.path for entry in os.scandir(folder) if not entry.name.startswith("model.onnx")]
    model = ONNXModelHandler(file, model_attributes={"additional_files": beside})
    parts = {f"model.layers.{layer}": 1 + 2 * layer // layers for layer in range(layers)}
    parts |= {"model.embed_tokens": 0, "lm_head": 3}
    surgeries = [{"surgeon": name} for name in ("RemoveRopeMultiCache", "AttentionMaskToSequenceLengths", *surgeons)]
    passes = [
        (GraphSurgeries, {"surgeries": surgeries}),
        (SplitModel, {"split_assignments": parts}),
        (StaticLLM, {"batch_size": 1, "context_length": int(chunk)}),
    ]
    with tempfile.TemporaryDirectory() as scratch:
        for number, (kind, config) in enumerate(passes):
            target = out if kind is StaticLLM else f"{scratch}/{number}"
            model = create_pass_from_dict(kind, config, disable_search=True).run(model, target)


if __name__ == "__main__":
    main(*sys.argv[1:])
