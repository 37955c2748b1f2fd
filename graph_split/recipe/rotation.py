"""SpinQuant's R1 and R2 on a Llama-like model. Its logits stay the same, and no channel stands out any more."""

from typing import Any

import torch
from torch import Tensor, nn

from context_bins.model.rotations import spreading_rotation


def rotate(model: Any) -> None:
    trunk = model.model
    stream = _rotation(model.config.hidden_size)
    model.config.tie_word_embeddings = False
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.clone(), requires_grad=False)
    trunk.embed_tokens.weight.data = trunk.embed_tokens.weight @ stream
    for layer in trunk.layers:
        attention, mlp = layer.self_attn, layer.mlp
        _read(layer.input_layernorm, stream, attention.q_proj, attention.k_proj, attention.v_proj)
        _read(layer.post_attention_layernorm, stream, mlp.gate_proj, mlp.up_proj)
        _write(attention.o_proj, stream)
        _write(mlp.down_proj, stream)
        head = _rotation(attention.head_dim)
        _write(attention.v_proj, _for_each_head(head, attention.v_proj.out_features))
        attention.o_proj.weight.data = attention.o_proj.weight @ _for_each_head(head, attention.o_proj.in_features)
    _read(trunk.norm, stream, model.lm_head)


def _rotation(size: int) -> Tensor:
    return torch.from_numpy(spreading_rotation(size)).float()


def _for_each_head(rotation: Tensor, channels: int) -> Tensor:
    return torch.kron(torch.eye(channels // len(rotation)), rotation)


def _read(norm: Any, rotation: Tensor, *readers: Any) -> None:
    """A norm without its gain does not mind a rotation, so the gain moves into the matrices after it."""
    for reader in readers:
        reader.weight.data = (reader.weight * norm.weight) @ rotation
    norm.weight.data = torch.ones_like(norm.weight)


def _write(writer: Any, rotation: Tensor) -> None:
    writer.weight.data = rotation.T @ writer.weight
    if writer.bias is not None:
        writer.bias.data = writer.bias @ rotation
