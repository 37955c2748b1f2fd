"""A tiny checkpoint through qai-hub-models' own exporter and splitter: LAYOUT CHECKPOINT OUT

It runs in that package's environment.
"""

import json
import shutil
import sys
from pathlib import Path

from qai_hub_models.models.templates.llm.common import LLMIOType


def native_kv(checkpoint):
    from qai_hub_models.models.templates.llama3.model import LlamaPreSplitBase

    class Tiny(LlamaPreSplitBase):
        model_id = split_model_name = "Tiny"
        hf_repo_name = str(checkpoint)
        num_layers, hidden_size, num_attention_heads, num_key_value_heads = 4, 64, 4, 2
        llm_io_type = LLMIOType.genie_input_ids_native_kv
        num_splits, num_layers_per_split = 3, 2
        min_memory_recommended = 1

    return Tiny


def gemma4(checkpoint):
    from qai_hub_models.models.templates.gemma4.model import Gemma4PreSplitBase

    config = json.loads((checkpoint / "config.json").read_text())["text_config"]

    class Tiny(Gemma4PreSplitBase):
        model_id = split_model_name = "Tiny"
        hf_repo_name = str(checkpoint)
        num_layers, hidden_size, num_attention_heads, num_key_value_heads = 8, 64, 4, 2
        head_dim, global_head_dim, hidden_size_per_layer_input = 16, 32, 8
        num_kv_shared_layers, sliding_window_pattern, sliding_window = 4, 2, config["sliding_window"]
        num_splits, num_layers_per_split, split_lm_head, splitting_points = 4, None, True, [4, 6]
        min_memory_recommended = 1

    return Tiny


def write_gemma4_tables(checkpoint, out):
    from qai_hub_models.models.templates.gemma4.model import export_gemma4_embeddings

    tables = export_gemma4_embeddings(checkpoint, out, hidden_size=64, num_layers=8, ple_dim=8)
    sections = {
        name.replace("_", "-"): {
            "lut-path": table["lut-path"],
            "datatype": f"ufixed{table['bw']}",
            "quant-param": {"scale": table["scale"], "offset": table["offset"]},
        }
        for name, table in tables.items()
    }
    scaling = {"rope-type": "proportional", "partial-rotary-factor": 0.25}
    ropes = [{"rope-theta": 1e6, "rope-scaling": scaling}, {"prefix": "swa_", "rope-theta": 1e4}]
    engine = {"model": {"positional-encoding": ropes}}
    (out / "genie_config.json").write_text(json.dumps({"dialog": sections | {"engine": engine}}))


def main(layout, checkpoint, out):
    kind = {"native": native_kv, "gemma4": gemma4}[layout](checkpoint)
    model = kind.from_pretrained()
    for part in range(1, kind.num_splits + 1):
        folder = model.convert_to_onnx_and_split(part).bundle_path
        shutil.copytree(folder, out / folder.name, dirs_exist_ok=True)
    if layout == "gemma4":
        write_gemma4_tables(checkpoint, out)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
