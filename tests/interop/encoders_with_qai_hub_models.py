"""A Qwen-VL checkpoint's image encoder, through the classes of qai-hub-models. Run in its environment.

Those call three methods that transformers has since made functions, and get them back here.
"""

import importlib
import importlib.util
import sys
import types
from pathlib import Path
from unittest.mock import MagicMock

import torch
import transformers
from transformers import vision_utils

INPUTS = ["pixel_values", "position_ids_cos", "position_ids_sin", "window_attention_mask", "full_attention_mask"]


def their_template(name):
    """Without the packages around it, which import much that an export does not need."""
    [root] = importlib.util.find_spec("qai_hub_models").submodule_search_locations
    for part in (
        "",
        ".models",
        ".models.templates",
        *(f".models.templates.{each}" for each in ("llm", "qwen2_vl", name)),
    ):
        package = sys.modules[f"qai_hub_models{part}"] = types.ModuleType(f"qai_hub_models{part}")
        package.__path__, package.Precision = [root + part.replace(".", "/")], MagicMock()
    for part in ("configs", "configs.tensor_spec", "utils", "utils.input_spec", "utils.base_model"):
        sys.modules[f"qai_hub_models.{part}"] = MagicMock(BaseModel=torch.nn.Module)
    return lambda module: importlib.import_module(f"qai_hub_models.models.templates.{module}")


def with_old_methods(visual, grid):
    merge, windows = visual.spatial_merge_size, getattr(visual, "window_size", None)
    [rotary] = (each for each in visual.children() if hasattr(each, "inv_freq"))
    angles = (vision_utils.get_vision_position_ids(grid, merge)[..., None] * rotary.inv_freq).flatten(1)
    visual.rot_pos_emb = lambda _: angles
    if windows:
        order, ends = vision_utils.get_vision_window_index(grid, merge, windows, visual.patch_size)
        visual.get_window_index = lambda _: (order, ends.tolist())
    else:
        options = visual.num_grid_per_side, visual.interpolation_mode, visual.interpolation_align_corners, merge
        keys = ("num_grid_per_side", "mode", "align_corners", "spatial_merge_size")
        at, weights = vision_utils.get_vision_interpolation_indices_and_weights(
            grid, **dict(zip(keys, options, strict=True))
        )
        visual.fast_pos_embed_interpolate = lambda _: (visual.pos_embed(at) * weights[..., None]).sum(1).detach()
    return visual


def main(checkpoint, out, width, height):
    model = transformers.AutoModelForImageTextToText.from_pretrained(checkpoint, dtype=torch.float32).eval()
    name = "qwen3_vl" if model.config.model_type == "qwen3_vl" else "qwen2_vl"
    theirs, patch = their_template(name), model.config.vision_config.patch_size
    grid = torch.tensor([[1, int(height) // patch, int(width) // patch]])
    visual = with_old_methods(model.model.visual, grid)
    theirs(f"{name}.vision_encoder_adaptations").replace_visual_attention_with_adaptation(visual)
    theirs("qwen2_vl.vision_encoder_adaptations").replace_linears_with_convs(visual)
    kind = getattr(theirs(f"{name}.vision_encoder"), f"Qwen{name[4]}VLVisionEncoder")
    encoder = kind(visual, grid, patch_size=patch).eval()
    constants = (
        encoder._pos_emb_cos,
        encoder._pos_emb_sin,
        encoder._window_attention_mask,
        encoder._full_attention_mask,
    )
    inputs = (torch.zeros(int(grid.prod()), 6 * patch**2), *(each.clone() for each in constants))
    outputs = encoder.get_output_names() if name == "qwen3_vl" else ["vision_embeddings"]
    torch.onnx.export(encoder, inputs, Path(out), input_names=INPUTS, output_names=outputs, external_data=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
