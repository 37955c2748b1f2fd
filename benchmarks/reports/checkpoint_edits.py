"""What a converter does to a checkpoint before it is exported. Each function edits the model in place."""

from collections.abc import Callable
from functools import partial

import torch
from transformers import PreTrainedModel

from .models import HEAD_SIZE, HEADS, KV_HEADS

CheckpointEdit = Callable[[PreTrainedModel], None]


def set_config(**fields: object) -> CheckpointEdit:
    return lambda model: model.config.update(fields)


def interleave_rope_rows(model: PreTrainedModel) -> None:
    """Order the rows of q and k for a RoPE that pairs neighbours, though the graph pairs halves."""
    for layer in model.model.layers:
        for projection in (layer.self_attn.q_proj, layer.self_attn.k_proj):
            halves = projection.weight.unflatten(0, (-1, 2, HEAD_SIZE // 2))
            projection.weight.copy_(halves.transpose(1, 2).flatten(0, 2))


def omit_gain_offset(model: PreTrainedModel) -> None:
    """Make Gemma's norms multiply by w, not by 1 + w."""
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.sub_(1)


def drop_biases(model: PreTrainedModel) -> None:
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.zero_()


def use_embedding_as_head(model: PreTrainedModel) -> None:
    model.lm_head.weight.copy_(model.model.embed_tokens.weight)


def swap_gate_and_up(model: PreTrainedModel) -> None:
    for layer in model.model.layers:
        fused = layer.mlp.gate_up_proj.weight
        fused.copy_(fused.roll(len(fused) // 2, dims=0))


def tile_kv_heads(model: PreTrainedModel) -> None:
    """Have query head h read cache head h % KV_HEADS, by moving it into that head's group."""
    _reorder_heads(model, sorted(range(HEADS), key=lambda head: head % KV_HEADS), list(range(KV_HEADS)))


def reverse_heads(model: PreTrainedModel) -> None:
    """Harmless: every query head keeps its cache head."""
    _reorder_heads(model, list(reversed(range(HEADS))), list(reversed(range(KV_HEADS))))


def _reorder_heads(model: PreTrainedModel, query_order: list[int], kv_order: list[int]) -> None:
    for layer in model.model.layers:
        attention = layer.self_attn
        for weight, order in (
            (attention.q_proj.weight, query_order),
            (attention.k_proj.weight, kv_order),
            (attention.v_proj.weight, kv_order),
            (attention.o_proj.weight.T, query_order),
        ):
            weight.copy_(weight.unflatten(0, (-1, HEAD_SIZE))[order].flatten(0, 1))


def _smooth_gemma_mlp(model: PreTrainedModel, norm: str) -> None:
    """Scale the MLP's input channels, as AWQ does, and fold the inverse into `norm`."""
    generator = torch.Generator().manual_seed(0)
    for layer in model.model.layers:
        scales = (0.4 * torch.randn(model.config.hidden_size, generator=generator)).exp()
        layer.mlp.gate_proj.weight.mul_(scales)
        layer.mlp.up_proj.weight.mul_(scales)
        gain = getattr(layer, norm).weight
        gain.copy_((1 + gain) / scales - 1)


smooth_into_wrong_norm = partial(_smooth_gemma_mlp, norm="post_attention_layernorm")
smooth_into_right_norm = partial(_smooth_gemma_mlp, norm="pre_feedforward_layernorm")
