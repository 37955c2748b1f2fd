"""Whole commands on models that do not fit in memory: `7b FOLDER` or `1.7b FOLDER`.

The first needs 42 GB of disk in FOLDER, and the second 8 GB. Both delete what they wrote.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import safetensors.torch
import torch
import transformers
from onnx.external_data_helper import ExternalDataInfo

from benchmarks.processes import measured
from context_bins.system.limits import check_space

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


def show(*arguments, status=0):
    seconds, megabytes = measured(*arguments, status=status)
    print(f"{arguments[0]}: {seconds:.1f} s, {megabytes / 1e3:.1f} GB", flush=True)


def show_parity(bundle, *flags, status=0):
    show("parity", bundle, "-o", (out := bundle.parent / "report"), *flags, status=status)
    report = json.loads((out / "report.json").read_text())
    print(report["verdict"], repr(report["text"]))
    for finding in report["findings"]:
        print({key: finding[key] for key in ("shard", "layer", "module", "cause", "confirmed")})


def seven_billion(scratch):
    check_space(scratch, 42_000_000_000)
    random_llama_7b(scratch / "model")
    show("export", scratch / "model", "-o", (bundle := scratch / "bundle"), "--shards", 4)
    show("inspect", bundle)
    plant_noise(bundle, FAULTY)
    show_parity(bundle, "--no-verify", "--ids", ",".join(map(str, range(1, 33))), status=1)


def smollm2(scratch):
    show("export", "HuggingFaceTB/SmolLM2-1.7B-Instruct", "-o", (bundle := scratch / "bundle"))
    show_parity(bundle)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[2]) as scratch:
        {"7b": seven_billion, "1.7b": smollm2}[sys.argv[1]](Path(scratch))
