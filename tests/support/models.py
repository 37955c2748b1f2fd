"""Tiny random checkpoints from transformers' own classes, and what transformers makes of them."""

import copy
import json
import shutil
import string
from functools import cache

import safetensors.torch
import tokenizers
import torch
import transformers

SPECIAL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role[0] }} {{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>a {% endif %}"
)
WEIGHTS = "model.safetensors"
VOCABULARY = 384
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_hidden_layers": 4}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 50000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.0, 1.1, 1.2, 1.3, 1.5],
    "long_factor": [1.0, 1.5, 2.5, 4.0, 8.0, 16.0],
}
KINDS = {
    "llama": ("llama", {"num_key_value_heads": 2, "rope_theta": 500000.0}),
    "llama3": ("llama", {"num_key_value_heads": 2, "rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    "llama-biased": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 24, "rms_norm_eps": 1e-3}),
    "llama-linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.5, "rope_theta": 3000.0}}),
    "mistral": ("mistral", {"num_key_value_heads": 1, "sliding_window": 6, "head_dim": 32}),
    "qwen2": (
        "qwen2",
        {"num_key_value_heads": 2, "use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    ),
    "qwen3": (
        "qwen3",
        {
            "num_key_value_heads": 2,
            "head_dim": 32,
            "use_sliding_window": True,
            "sliding_window": 7,
            "max_window_layers": 0,
        },
    ),
    "starcoder2": ("starcoder2", {"num_key_value_heads": 2, "sliding_window": 9, "norm_epsilon": 1e-3}),
    "phi2": ("phi", {"partial_rotary_factor": 0.25, "qk_layernorm": True, "num_key_value_heads": 2}),
    "phi3": (
        "phi3",
        {
            "num_key_value_heads": 2,
            "sliding_window": 10,
            "rope_parameters": LONGROPE,
            "original_max_position_embeddings": 16,
            "max_position_embeddings": 256,
        },
    ),
    "neox": ("gpt_neox", {"rotary_pct": 0.5, "rotary_emb_base": 2000}),
    "neox-serial": ("gpt_neox", {"use_parallel_residual": False, "hidden_act": "gelu_new"}),
}
# The exporter has no entry for these, and traces them.
_GEMMA = {"num_key_value_heads": 2, "head_dim": 16, "sliding_window": 6}
YARN = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 4.0, "original_max_position_embeddings": 16}
REFERENCE_KINDS = {
    "granite": (
        "granite",
        {
            "num_key_value_heads": 2,
            "rope_theta": 500000.0,
            "attention_multiplier": 0.25,
            "embedding_multiplier": 3.0,
            "logits_scaling": 4.0,
        },
    ),
    "gemma2": ("gemma2", {**_GEMMA, "final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0}),
    "gemma3": ("gemma3_text", {**_GEMMA, "layer_types": ["sliding_attention", "full_attention"] * 2}),
    "yarn": ("llama", {"num_key_value_heads": 2, "rope_parameters": YARN, "max_position_embeddings": 64}),
}

transformers.logging.disable_progress_bar()


def make_checkpoint(folder, kind="llama", seed=0, ascii_only=False, **settings):
    model_type, defaults = (KINDS | REFERENCE_KINDS)[kind]
    ids = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None, "vocab_size": VOCABULARY}
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy({**SIZES, **ids, **defaults, **settings}))
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        # Large enough that attention is uneven and that no weight or bias can be dropped unnoticed.
        if parameter.ndim == 2:
            parameter.data.normal_(0, 0.5 if "embed" in name else 1.1 * parameter.shape[1] ** -0.5)
        else:
            parameter.data.normal_(0 if name.endswith("bias") else 1, 0.15)
    model.save_pretrained(folder)
    make_tokenizer(ascii_only).save_pretrained(folder)
    return folder


def with_massive_activation(folder, layer, gain):
    """From that layer's MLP on, one channel of the residual stream is huge, as in real models."""
    weights = safetensors.torch.load_file(folder / WEIGHTS)
    weights[f"model.layers.{layer}.mlp.down_proj.weight"][5] *= gain
    safetensors.torch.save_file(weights, folder / WEIGHTS, {"format": "pt"})
    return folder


def with_massive_first_token(folder, peak=5e4):
    """As in real models: layer 0's MLP gives BOS alone a huge value in one channel, and hardly moves other tokens."""
    weights = safetensors.torch.load_file(folder / WEIGHTS)
    table, layer = weights["model.embed_tokens.weight"], "model.layers.0"
    table[:, 0], table[1], table[1, 0] = 0, 0, 4  # only BOS has channel 0
    weights[f"{layer}.self_attn.o_proj.weight"][0] = 0
    for reader in ("gate_proj", "up_proj"):
        weights[f"{layer}.mlp.{reader}.weight"][0] = torch.eye(table.shape[1])[0] * 3
    weights[f"{layer}.mlp.down_proj.weight"][:, 0] = torch.eye(table.shape[1])[5] * peak / 300
    safetensors.torch.save_file(weights, folder / WEIGHTS, {"format": "pt"})
    return folder


def altered_checkpoint(folder, out, weights=None, **settings):
    """A copy with other settings. `weights` gets each name and tensor, and gives the new tensor, or None to drop it."""
    shutil.copytree(folder, out)
    config = json.loads((out / "config.json").read_text())
    (out / "config.json").write_text(json.dumps(config | settings))
    if weights:
        changed = {name: weights(name, old) for name, old in safetensors.torch.load_file(out / WEIGHTS).items()}
        kept = {name: new.contiguous() for name, new in changed.items() if new is not None}
        safetensors.torch.save_file(kept, out / WEIGHTS, {"format": "pt"})
    return out


def make_tokenizer(ascii_only, last=()):
    """Byte level, so that a character can span tokens. Genie needs one whose every token is ASCII."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    if ascii_only:
        alphabet = [*string.ascii_letters, *string.digits, *".,?!", "\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}"]
    pairs = [(a, b) for a in string.ascii_uppercase for b in string.ascii_lowercase]
    pairs = pairs[: VOCABULARY - len(SPECIAL) - len(alphabet) - len(last)]
    vocabulary = {token: index for index, token in enumerate([*SPECIAL, *alphabet, *map("".join, pairs), *last])}
    codec = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, pairs))
    codec.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    codec.decoder = tokenizers.decoders.ByteLevel()
    codec.add_special_tokens([*SPECIAL, *last])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=codec, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


@cache
def whole_model(folder, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="eager")


def true_logits(folder, ids, dtype=torch.float32):
    with torch.inference_mode():
        return whole_model(folder, dtype)(torch.tensor([list(ids)])).logits[0].numpy()


def true_greedy(folder, prompt, count):
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(true_logits(folder, ids)[-1].argmax()))
    return ids[len(prompt) :]


def some_ids(count, seed=0):
    return [1, *torch.randint(5, VOCABULARY, (count - 1,), generator=torch.Generator().manual_seed(seed)).tolist()]
