"""Tiny models that take images, pictures for them, and what unmodified transformers makes of both."""

import numpy as np
import torch
import transformers
from PIL import Image, ImageDraw

from tests.support.every_type import make_tiny
from tests.support.hybrids import HYBRIDS
from tests.support.models import VOCABULARY, make_tokenizer

IMAGE, START, END = range(VOCABULARY - 3, VOCABULARY)
MEAN, DEVIATION = [0.48, 0.46, 0.41], [0.27, 0.26, 0.28]
WIDE = (48, 32)  # 6 x 4 rows, of 2 x 2 patches of 4 x 4 pixels

_QWEN = {"image_token_id": IMAGE, "video_token_id": 0, "vision_start_token_id": START, "vision_end_token_id": END}
_PATCHES = {
    "depth": 3,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_heads": 2,
    "patch_size": 4,
    "out_hidden_size": 64,
}
_WHOLE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 2}
_TEXT = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 4, "num_attention_heads": 4}
_TEXT |= {
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": VOCABULARY,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_AXES = {
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 100.0,
        "mrope_section": [3, 3, 2],
        "partial_rotary_factor": 1.0,
    }
}
_RECURRENT = HYBRIDS["qwen3_5_text"] | {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
MODELS = {
    "qwen3_vl": (_TEXT | _AXES, _PATCHES | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}, _QWEN),
    "qwen2_5_vl": (_TEXT | _AXES, _PATCHES | {"window_size": 16, "fullatt_block_indexes": [1]}, _QWEN),
    "qwen3_5": (_TEXT | _AXES | _RECURRENT, _PATCHES | {"num_position_embeddings": 16}, _QWEN),
    "idefics3": (
        _TEXT | {"model_type": "llama"},
        _WHOLE | {"image_size": 32, "patch_size": 4},
        {"image_token_id": IMAGE},
    ),
    "internvl": (
        _TEXT | {"model_type": "qwen2"},
        _WHOLE | {"image_size": [32, 32], "patch_size": [4, 4]},
        {"image_token_id": IMAGE},
    ),
}
_TOKENS = {
    "idefics3": ("<image>", "<global-img>", "<fake_token_around_image>"),
    "internvl": ("<IMG_CONTEXT>", "<img>", "</img>"),
}
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role[0] }} {% if m.content is string %}{{ m.content }}"
    "{% else %}{% for part in m.content %}{{ part.text if part.type == 'text' else 'IMAGE' }}{% endfor %}{% endif %}"
    "<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>a {% endif %}"
)


def processor_for(model_type):
    colours = {"image_mean": MEAN, "image_std": DEVIATION}
    if model_type == "idefics3":
        sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 32}}
        return transformers.Idefics3ImageProcessorPil(do_image_splitting=False, **sizes, **colours)
    if model_type == "internvl":
        return transformers.GotOcr2ImageProcessorPil(size={"height": 32, "width": 32}, **colours)
    return transformers.Qwen2VLImageProcessorPil(patch_size=4, min_pixels=64, **colours)


def make_vision_model(model_type, folder, seed=0):
    text, vision, keys = MODELS[model_type]
    auto = transformers.AutoModelForImageTextToText
    model = make_tiny(model_type, folder, seed, auto, text_config=text, vision_config=vision, **keys)
    for name, parameter in model.named_parameters():
        if "patch_embed" in name and parameter.ndim > 2:
            parameter.data.normal_(0, parameter[0].numel() ** -0.5)
    model.save_pretrained(folder)
    processor_for(model_type).save_pretrained(folder)
    image, start, end = _TOKENS.get(model_type, ("<|image_pad|>", "<|vision_start|>", "<|vision_end|>"))
    tokenizer = make_tokenizer(ascii_only=False, last=[image, start, end])
    tokenizer.chat_template = _TEMPLATE.replace("IMAGE", image if model_type in _TOKENS else start + image + end)
    tokenizer.save_pretrained(folder)
    return model


def size_for(model_type):
    return (32, 32) if model_type in _TOKENS else WIDE


def some_picture(seed=0, size=(200, 150)):
    """Soft colours, with shapes on them."""
    random = np.random.default_rng(seed)
    picture = Image.fromarray(random.integers(256, size=(3, 4, 3), dtype=np.uint8)).resize(size, Image.BICUBIC)
    for left, top, *colour in random.integers(256, size=(6, 5)).tolist():
        corner = np.array([left, top]) / 320 * size
        ImageDraw.Draw(picture).ellipse([*corner, *(corner + min(size) / 4)], tuple(colour))
    return picture


def true_answer(model, picture, prompt_ids, count):
    """`prompt_ids` has a placeholder for each row."""
    model_type, ids = model.config.model_type, list(prompt_ids)
    processor = processor_for(model_type)
    given = dict(processor(images=[picture.resize(size_for(model_type), processor.resample)], return_tensors="pt"))
    given = {key: value for key, value in given.items() if key in ("pixel_values", "image_grid_thw")}
    for _ in range(count):
        tokens = torch.tensor([ids])
        kinds = {"mm_token_type_ids": (tokens == IMAGE).int()} if "image_grid_thw" in given else {}
        with torch.no_grad():
            ids.append(int(model(input_ids=tokens, use_cache=False, **given, **kinds).logits[0, -1].argmax()))
    return ids[len(prompt_ids) :]
