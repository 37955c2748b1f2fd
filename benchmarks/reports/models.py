"""Tiny random checkpoints, with weights and settings for which every part of the model matters."""

import copy
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerFast

LAYERS, HEADS, KV_HEADS, HEAD_SIZE = 6, 4, 2, 16
SPECIAL_TOKENS = ["<s>", "</s>", "<pad>"]
BOS, EOS, PAD = range(3)

COMMON = {
    "vocab_size": len(SPECIAL_TOKENS) + 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD_SIZE,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-5,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": PAD,
}
GEMMA = {
    "query_pre_attn_scalar": HEAD_SIZE,
    "sliding_window": 12,
    "layer_types": ["sliding_attention", "full_attention"] * (LAYERS // 2),
}
FAMILIES = {
    "llama": {
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 5e5,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 128,
        }
    },
    "mistral": {
        "sliding_window": None,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 16.0,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "original_max_position_embeddings": 64,
        },
    },
    "qwen2": {},
    "qwen3": {},
    "phi3": {},
    "smollm3": {"no_rope_layers": [1, 1, 1, 0, 1, 1]},
    "granite": {
        "embedding_multiplier": 12.0,
        "attention_multiplier": 0.125,
        "residual_multiplier": 0.22,
        "logits_scaling": 2.0,
    },
    # The caps are lower than the real model's, because the scores and logits are too.
    "gemma2": GEMMA | {"attn_logit_softcapping": 5.0, "final_logit_softcapping": 8.0},
    "gemma3_text": GEMMA
    | {
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        }
    },
}


def make_tokenizer() -> PreTrainedTokenizerFast:
    """One token for each byte."""
    tokens = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", pad_token="<pad>")


@torch.no_grad()
def make_model(family: str) -> PreTrainedModel:
    """The same weights on every call."""
    config = AutoConfig.for_model(family, **copy.deepcopy(COMMON | FAMILIES[family]))
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    generator = torch.Generator().manual_seed(list(FAMILIES).index(family))
    for name, parameter in model.named_parameters():
        mean, deviation = _distribution(family, name, parameter.shape[-1])
        parameter.normal_(mean, deviation, generator=generator)
    return model


def _distribution(family: str, name: str, fan_in: int) -> tuple[float, float]:
    if "norm" in name:
        # Gemma stores a gain less one.
        return (0.0 if family.startswith("gemma") else 1.0), 0.25
    if name.endswith("bias"):
        return 0.0, 0.5
    if "embed_tokens" in name:
        return 0.0, 0.2
    if "lm_head" in name:
        return 0.0, 1.5 * fan_in**-0.5
    if "o_proj" in name or "down_proj" in name:
        # A block adds less than the residual stream holds, as in a trained model.
        return 0.0, 0.15 * fan_in**-0.5
    return 0.0, 1.2 * fan_in**-0.5


def save(model: PreTrainedModel, folder: Path) -> Path:
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder
