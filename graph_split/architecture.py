"""A checkpoint's config, resolved into the numbers that the graph builder needs."""

from dataclasses import dataclass
from typing import Any

from context_bins.findings import QnnRunnerError
from context_bins.model.checkpoint import Checkpoint
from context_bins.system.files import validate
from graph_split.families import FAMILIES, Family

ACTIVATIONS = ("silu", "swish", "gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "relu")

# Options that change the maths and are not built, each with the value under which it does nothing.
_UNHANDLED = {
    "rope_interleaved": False,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "clip_qkv": None,
    "is_causal": True,
    "per_layer_config": None,
}


@dataclass(frozen=True)
class Architecture:
    family: Family
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    rotary_size: int
    vocabulary: int
    epsilon: float
    activation: str
    parallel: bool
    tied: bool
    own_windows: tuple[int | None, ...]  # where layers differ; a window that they all share is the host's to mask


def read_architecture(checkpoint: Checkpoint) -> Architecture | None:
    """None for a type that has no entry, or an option that the builder does not know. Such a model is traced."""
    config, path = checkpoint.config, checkpoint.folder / "config.json"
    family = FAMILIES.get(config.model_type)
    if family is None:
        return None
    options = {**family.defaults, **config.model_dump(exclude_none=True)}
    if not _is_handled(options, checkpoint):
        return None
    try:
        head_size = options.get("head_dim") or options["hidden_size"] // options["num_attention_heads"]
        rotary = config.rope_keys().get("partial_rotary_factor", options[family.rotary_key]) if family.rotary_key else 1
        sizes = {
            "layers": options["num_hidden_layers"],
            "hidden": options["hidden_size"],
            "heads": options["num_attention_heads"],
            "kv_heads": options.get("num_key_value_heads", options["num_attention_heads"]),
            "head_size": head_size,
            "rotary_size": int(head_size * validate(rotary, float, path)),
            "vocabulary": options["vocab_size"],
        }
    except KeyError as error:
        raise QnnRunnerError(f"{path} lacks {error}. Use the config that came with the weights.") from error
    if sizes["rotary_size"] % 2 or not sizes["rotary_size"] or sizes["heads"] % sizes["kv_heads"]:
        raise QnnRunnerError(f"{path}: RoPE needs channel pairs and the heads must divide into groups. Check it.")
    return Architecture(
        family,
        **sizes,
        epsilon=validate(options[family.epsilon_key], float, path),
        activation=options["hidden_act"],
        parallel=family.mlp_norm is None or bool(options.get(family.parallel_key or "")),
        tied=bool(options.get("tie_word_embeddings")),
        own_windows=tuple(window if len(set(config.windows())) > 1 else None for window in config.windows()),
    )


def _is_handled(options: dict[str, Any], checkpoint: Checkpoint) -> bool:
    rotary_share = checkpoint.config.rope_keys().get("partial_rotary_factor", options.get("partial_rotary_factor", 1))
    has_its_rope = rotary_share == 1 or FAMILIES[checkpoint.config.model_type].rotary_key is not None
    are_idle = all(options.get(key, idle) == idle for key, idle in _UNHANDLED.items())
    return has_its_rope and are_idle and options["hidden_act"] in ACTIVATIONS
