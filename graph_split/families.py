"""Model families as data: where a checkpoint keeps each module, and what its config leaves unsaid."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

_LLAMA = {"rms_norm_eps": 1e-6, "hidden_act": "silu"}


@dataclass(frozen=True)
class Family:
    """The defaults are Llama's. A bias or a QK norm is added wherever the checkpoint has one."""

    trunk: str = "model"
    embedding: str = "embed_tokens"
    final_norm: str = "norm"
    head: tuple[str, ...] = ("lm_head",)  # the names that checkpoints have used for it
    norm: Literal["rms", "layer"] = "rms"
    epsilon_key: str = "rms_norm_eps"
    attention: str = "self_attn"
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")  # one name if the three are fused
    qkv_by_head: bool = False  # fused rows run q, k, v of head 0, then of head 1, ...
    qk_norm: tuple[str, str] | None = None
    attention_out: str = "o_proj"
    mlp_norm: str | None = "post_attention_layernorm"  # None: the MLP shares attention's normed input
    mlp_in: tuple[str, ...] = ("gate_proj", "up_proj")  # one name if ungated, or gate and up are fused
    gated: bool = True
    mlp_out: str = "down_proj"
    parallel_key: str | None = None  # the option that makes attention and MLP read the same hidden state
    rotary_key: str | None = None  # the option that limits RoPE to part of each head
    defaults: Mapping[str, Any] = field(default_factory=lambda: _LLAMA)


FAMILIES = {
    "llama": Family(),
    "mistral": Family(),
    "qwen2": Family(),
    "qwen3": Family(qk_norm=("q_norm", "k_norm"), defaults={**_LLAMA, "head_dim": 128}),
    "phi3": Family(
        qkv=("qkv_proj",),
        mlp_in=("gate_up_proj",),
        rotary_key="partial_rotary_factor",
        defaults={**_LLAMA, "rms_norm_eps": 1e-5, "partial_rotary_factor": 1.0},
    ),
    "phi": Family(
        final_norm="final_layernorm",
        norm="layer",
        epsilon_key="layer_norm_eps",
        qk_norm=("q_layernorm", "k_layernorm"),
        attention_out="dense",
        mlp_norm=None,
        mlp_in=("fc1",),
        gated=False,
        mlp_out="fc2",
        rotary_key="partial_rotary_factor",
        defaults={"layer_norm_eps": 1e-5, "hidden_act": "gelu_new", "partial_rotary_factor": 0.5},
    ),
    "starcoder2": Family(
        norm="layer",
        epsilon_key="norm_epsilon",
        mlp_in=("c_fc",),
        gated=False,
        mlp_out="c_proj",
        defaults={"norm_epsilon": 1e-5, "hidden_act": "gelu_pytorch_tanh", "tie_word_embeddings": True},
    ),
    "gpt_neox": Family(
        trunk="gpt_neox",
        embedding="embed_in",
        final_norm="final_layer_norm",
        head=("embed_out", "lm_head"),
        norm="layer",
        epsilon_key="layer_norm_eps",
        attention="attention",
        qkv=("query_key_value",),
        qkv_by_head=True,
        attention_out="dense",
        mlp_in=("dense_h_to_4h",),
        gated=False,
        mlp_out="dense_4h_to_h",
        parallel_key="use_parallel_residual",
        rotary_key="rotary_pct",
        defaults={"layer_norm_eps": 1e-5, "hidden_act": "gelu", "use_parallel_residual": True, "rotary_pct": 0.25},
    ),
}
