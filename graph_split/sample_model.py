"""A tiny Llama with random weights, for trying a machine or a phone with nothing to download."""

import string
from pathlib import Path

import numpy as np
import tokenizers
from safetensors.numpy import save_file

from context_bins.contract.tensors import Array
from context_bins.system.files import write_json

_LAYERS, _HIDDEN, _MLP, _HEADS, _CACHE_HEADS = 4, 64, 96, 4, 2
_SPACE = "\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}"  # as a byte-level tokenizer spells it
_TOKENS = ["</s>", _SPACE, *string.ascii_letters, *string.digits, *string.punctuation]


def write_sample_model(folder: Path) -> Path:
    folder.mkdir()
    config = {
        "model_type": "llama",
        "num_hidden_layers": _LAYERS,
        "hidden_size": _HIDDEN,
        "intermediate_size": _MLP,
        "num_attention_heads": _HEADS,
        "num_key_value_heads": _CACHE_HEADS,
        "vocab_size": len(_TOKENS),
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "bos_token_id": None,
        "eos_token_id": 0,
    }
    write_json(folder / "config.json", config)
    save_file(_weights(), folder / "model.safetensors", {"format": "pt"})
    _tokenizer().save(str(folder / "tokenizer.json"))
    return folder


def _weights() -> dict[str, Array]:
    cache = _CACHE_HEADS * _HIDDEN // _HEADS
    of_a_layer = {
        "input_layernorm": (_HIDDEN,),
        "self_attn.q_proj": (_HIDDEN, _HIDDEN),
        "self_attn.k_proj": (cache, _HIDDEN),
        "self_attn.v_proj": (cache, _HIDDEN),
        "self_attn.o_proj": (_HIDDEN, _HIDDEN),
        "post_attention_layernorm": (_HIDDEN,),
        "mlp.gate_proj": (_MLP, _HIDDEN),
        "mlp.up_proj": (_MLP, _HIDDEN),
        "mlp.down_proj": (_HIDDEN, _MLP),
    }
    shapes = {f"model.layers.{layer}.{name}": shape for layer in range(_LAYERS) for name, shape in of_a_layer.items()}
    shapes |= {
        "model.embed_tokens": (len(_TOKENS), _HIDDEN),
        "model.norm": (_HIDDEN,),
        "lm_head": (len(_TOKENS), _HIDDEN),
    }
    random = np.random.default_rng(0)

    def drawn(shape: tuple[int, ...]) -> Array:
        is_a_gain = len(shape) == 1
        return random.normal(1, 0.15, shape) if is_a_gain else random.normal(0, shape[1] ** -0.5, shape)

    return {f"{name}.weight": drawn(shape).astype(np.float32) for name, shape in shapes.items()}


def _tokenizer() -> tokenizers.Tokenizer:
    """A token for each ASCII character."""
    codec = tokenizers.Tokenizer(tokenizers.models.BPE({token: at for at, token in enumerate(_TOKENS)}, []))
    codec.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    codec.decoder = tokenizers.decoders.ByteLevel()
    codec.add_special_tokens(_TOKENS[:1])
    return codec
