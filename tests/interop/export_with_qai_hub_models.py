"""SmolLM2-135M through qai-hub-models' own exporter and splitter. Runs in that package's environment."""

import shutil
import sys
from pathlib import Path

from huggingface_hub import snapshot_download
from qai_hub_models.models.templates.llama3.model import LlamaPreSplitBase

PARTS = 3


class SmolLM2(LlamaPreSplitBase):
    model_id = split_model_name = "SmolLM2"
    hf_repo_name = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"])
    num_layers, hidden_size, num_attention_heads, num_key_value_heads = 30, 576, 9, 3
    num_splits, num_layers_per_split = PARTS, 15
    min_memory_recommended = 1


def main(out):
    model = SmolLM2.from_pretrained()
    for part in range(1, PARTS + 1):
        folder = model.convert_to_onnx_and_split(part).bundle_path
        shutil.copytree(folder, out / folder.name, dirs_exist_ok=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
