"""A GGUF's keys against the model's config.json."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from context_bins.findings import Finding
from context_bins.model.config import read_config
from context_bins.model.rope import Rope
from context_bins.model.settings import model_settings
from context_bins.runtimes.gguf_file import GgufFile

_USUAL_BASE = 10000.0  # where the file states none
_FIELDS = {  # that mean the same in every architecture which has both
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_eps",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
}
_FLOAT32 = 1e-6  # the file's floats are rounded to that


def against_the_config(gguf: GgufFile, model: Path) -> Iterator[Finding]:
    fields = read_config(model / "config.json").model_dump(exclude_unset=True)
    for key, field in _FIELDS.items():
        stated, wanted = gguf.number(key), fields.get(field)
        if (
            stated is not None
            and isinstance(wanted, int | float)
            and not math.isclose(stated, wanted, rel_tol=_FLOAT32)
        ):
            cause = "norm-epsilon" if "epsilon" in key else "config-field"
            yield _wrong_key(gguf, key, stated, wanted, f"the model's {field}", cause)
    if rope := model_settings(model).rope:
        base = gguf.number("rope.freq_base") or _USUAL_BASE
        if not math.isclose(base, rope.rope_theta, rel_tol=_FLOAT32):
            yield _wrong_key(gguf, "rope.freq_base", base, rope.rope_theta, "the model's RoPE theta", "rope-theta")
        yield from _scaling(gguf, rope)


def _wrong_key(gguf: GgufFile, key: str, stated: float, wanted: float, what: str, cause: str) -> Finding:
    override = f"--override-kv {gguf.key(key)}={'int' if isinstance(stated, int) else 'float'}:{wanted:.10g}"
    return Finding(
        f"{gguf.path.name} has `{gguf.key(key)}` {stated:.7g}, and {what} is {wanted:.10g}.",
        "graph",
        cause,
        True,
        fix=f"Convert the model again, or run llama.cpp with `{override}`.",
        values={"key": gguf.key(key), "value": stated, "model_value": wanted},
    )


def _scaling(gguf: GgufFile, rope: Rope) -> Iterator[Finding]:
    """Llama 3's and LongRoPE's are tensors of factors, and the others keys."""
    kind, factor = gguf.keys.get(gguf.key("rope.scaling.type")), gguf.number("rope.scaling.factor") or 1
    if rope.rope_type == "llama3":
        held = gguf.tensors["rope_freqs.weight"].read().ravel() if "rope_freqs.weight" in gguf.tensors else np.zeros(1)
        wanted = Rope(rope.rope_theta).frequencies(len(held), 1) / rope.frequencies(len(held), 1)
        is_right, keys = np.allclose(held, wanted, rtol=1e-3), "the tensor `rope_freqs.weight`"
    elif rope.rope_type == "longrope":
        is_right, keys = "rope_factors_long.weight" in gguf.tensors, "the tensor `rope_factors_long.weight`"
    else:
        stated = (str(kind), round(factor, 4)) if factor != 1 and str(kind) != "none" else None
        is_scaled = rope.rope_type in ("linear", "yarn") and rope.factor != 1
        is_right = stated == ((rope.rope_type, round(rope.factor, 4)) if is_scaled else None)
        keys = f"`{gguf.key('rope.scaling.type')}` and `{gguf.key('rope.scaling.factor')}`"
    if not is_right:
        message = f"The model has {rope.scaling_in_words}, and {gguf.path.name} says otherwise in {keys}."
        yield Finding(message, "graph", "rope-scaling", True, fix="Convert the model again.")
