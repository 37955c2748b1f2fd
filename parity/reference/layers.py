"""Calling one of transformers' modules on arrays, with a past that we supply."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from context_bins.contract.tensors import Array

_CACHE_ARGUMENTS = ("cache", "layer_past", "past_key_values")


@dataclass
class Past:
    """Stands where a layer expects its cache: supplies a given past, and keeps the new rows. [1, H, time, D]"""

    keys: Tensor
    values: Tensor
    store: Callable[[int, Tensor], Tensor] = lambda kind, rows: rows  # kind 0 is keys and 1 is values
    new: tuple[Tensor, ...] = ()
    key_map: Tensor | None = None  # [H, D, D], for a cache that holds its keys in another basis

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if self.key_map is not None:
            keys = keys @ self.key_map
        self.new = self.store(0, keys), self.store(1, values)
        keys, values = torch.cat((self.keys, self.new[0]), dim=2), torch.cat((self.values, self.new[1]), dim=2)
        return keys if self.key_map is None else keys @ self.key_map.inverse(), values


def past_of(arguments: dict[str, Any]) -> Past:
    """Among the keyword arguments of a layer's call."""
    return next(value for value in arguments.values() if isinstance(value, Past))


def call_layer(
    layer: nn.Module, hidden: Array, cos: Array, sin: Array, mask: Array, past: Array | None
) -> tuple[Array, Array]:
    """hidden [rows, E], cos and sin [rows, pairs], mask [rows, slots + rows], past [2, H, slots, D]
    -> the next hidden state, and the new cache rows [2, H, rows, D]."""
    result, new = layer_forward(layer, _tensor(hidden, layer), cos, sin, mask, past)
    return result[0].numpy(force=True), np.concatenate([rows.numpy(force=True) for rows in new])


def layer_forward(
    layer: nn.Module, hidden: Tensor, cos: Array, sin: Array, mask: Array, past: Array | None
) -> tuple[Tensor, tuple[Tensor, ...]]:
    if past is None:
        cache = Past(hidden.new_empty(0), hidden.new_empty(0))
    else:
        cache = Past(_tensor(past[0], layer), _tensor(past[1], layer))
    cache.key_map = getattr(layer, "key_map", None)
    tables = tuple(_tensor(np.concatenate((table, table), axis=-1), layer) for table in (cos, sin))
    parameters = inspect.signature(layer.forward).parameters
    argument = next(name for name in _CACHE_ARGUMENTS if name in parameters)
    result = layer(hidden, attention_mask=_tensor(mask[None], layer), position_embeddings=tables, **{argument: cache})
    return result, cache.new


def call_stage(stage: nn.Module, rows: Array) -> Array:
    """The embedding, the final norm or the head, on [rows] of ids or [rows, E]."""
    result: Array = stage(_tensor(rows, stage))[0].numpy(force=True)
    return result


def _tensor(array: Array, stage: nn.Module) -> Tensor:
    """A batch of one, on the stage's device."""
    writeable = array if array.flags.writeable else array.copy()
    weight = next(stage.parameters(), None)
    return torch.from_numpy(writeable)[None].to("cpu" if weight is None else weight.device)
