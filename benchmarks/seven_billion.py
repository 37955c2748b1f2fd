"""A checkpoint of Llama 2 7B's shape with random weights, and a fault for its bundle."""

import json

import numpy as np
import onnx
import safetensors.torch
import torch
import transformers
from onnx.external_data_helper import ExternalDataInfo

FAULTY = "model.layers.20.mlp.down_proj.weight"


def random_llama_7b(folder):
    """LlamaConfig's defaults are Llama 2 7B's. Each layer goes into a file of its own, in float16."""
    config = transformers.LlamaConfig(max_position_embeddings=4096)
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: each.shape for name, each in transformers.LlamaForCausalLM(config).state_dict().items()}
    files = {name: f"model-{name.split('.')[2] if '.layers.' in name else 'ends'}.safetensors" for name in shapes}
    torch.manual_seed(0)
    for file in dict.fromkeys(files.values()):
        weights = {name: random_weight(shapes[name]) for name in shapes if files[name] == file}
        safetensors.torch.save_file(weights, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def random_weight(shape):
    return (torch.randn(shape) * 0.02 + (len(shape) == 1)).half()


def plant_noise(bundle, name):
    """5% noise, in place, in the weights file that both of a shard's graphs read."""
    for path in bundle.glob("TokenGenerator*.onnx"):
        for tensor in onnx.load(path, load_external_data=False).graph.initializer:
            if tensor.name == name:
                place = ExternalDataInfo(tensor)
                values = np.memmap(bundle / place.location, np.float32, "r+", place.offset, tuple(tensor.dims))
                values += 0.05 * values.std() * np.random.default_rng(0).standard_normal(values.shape, np.float32)
                values.flush()
