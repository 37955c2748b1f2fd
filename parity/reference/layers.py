"""Calling one of transformers' modules on arrays, with a past that we supply."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from context_bins.contract.graphs import StateKind
from context_bins.contract.tensors import Array
from context_bins.decoder.layer_calls import MASK, POSITIONS, TABLES, LayerCall
from context_bins.decoder.skeleton import Unsupported
from parity import policy
from parity.reference.batch import Rows, States


@dataclass
class Past:
    """Stands where a layer expects its cache: supplies a given past, and keeps the new rows. [1, H, time, D]"""

    keys: Tensor
    values: Tensor
    store: Callable[[int, Tensor], Tensor] = lambda kind, rows: rows  # kind 0 is keys and 1 is values
    new: tuple[Tensor, ...] = ()
    key_map: Tensor | None = None  # [H, D, D], for a cache that holds its keys in another basis
    states: Mapping[StateKind, Tensor] = field(default_factory=dict)  # of a recurrent layer
    new_states: dict[StateKind, Tensor] = field(default_factory=dict)

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if self.key_map is not None:
            keys = keys @ self.key_map
        self.new = self.store(0, keys), self.store(1, values)
        keys, values = _after(self.keys, self.new[0]), _after(self.values, self.new[1])
        return keys if self.key_map is None else keys @ self.key_map.inverse(), values

    def get_seq_length(self, *_: Any) -> int:
        return (self.keys.shape[2] if self.keys.numel() else 0) + (self.new[0].shape[2] if self.new else 0)

    def get_conv_state(self, *_: Any, **__: Any) -> None:
        """Given none, a layer asks `update_conv_state` for the rows before its own, and writes nothing in place."""

    def update_conv_state(self, rows: Tensor, *_: Any, conv_kernel_size: int, **__: Any) -> Tensor:
        """[1, channels, time]"""
        past = self.states.get("conv", rows.new_zeros(*rows.shape[:2], conv_kernel_size))
        joined = torch.cat((past, rows), dim=-1)
        self._keep("conv", joined[..., -past.shape[-1] :])
        return joined

    def get_recurrent_state(self, *_: Any, **__: Any) -> Tensor | None:
        return self.states.get("recurrent")

    def get_recurrent_states_to_keep(self, *_: Any) -> int:
        return 0

    def update_recurrent_state(self, state: Tensor, *_: Any, **__: Any) -> Tensor:
        self._keep("recurrent", state)
        return state

    def _keep(self, kind: StateKind, state: Tensor) -> None:
        if kind in self.new_states:
            raise Unsupported(f"its layers keep several {kind} states each")
        self.new_states[kind] = state.clone()


def _after(past: Tensor, new: Tensor) -> Tensor:
    return torch.cat((past[:, : new.shape[1], :, : new.shape[3]], new), dim=2) if past.numel() else new


@dataclass(frozen=True, eq=False)
class Feed:
    """What a layer gets beside the hidden state. For a batch of runs, the arrays have that axis in front."""

    call: LayerCall
    cos: Array  # [rows, pairs], of this layer's tables
    sin: Array
    mask: Array  # [rows, slots + rows]
    past: Rows | None  # for a layer with no cache of its own, its KV source's, with these rows' too
    of_the_tokens: Mapping[str, Tensor] = field(default_factory=dict)
    states: States = field(default_factory=dict)


def past_of(arguments: dict[str, Any]) -> Past:
    """Among the keyword arguments of a layer's call."""
    return next(value for value in arguments.values() if isinstance(value, Past))


def call_layer(layer: nn.Module, hidden: Array, feed: Feed) -> tuple[Array, list[Array], States]:
    """[rows, E] -> the next hidden state, and whatever new keys, values and states the layer has of its own."""
    result, cache = layer_forward(layer, _tensor(hidden, layer, axes=3), feed)
    states = {kind: state.numpy(force=True) for kind, state in cache.new_states.items()}
    return result[0].numpy(force=True), [rows[0].numpy(force=True) for rows in cache.new], states


def call_layer_on_batch(layer: nn.Module, hidden: Array, feed: Feed) -> tuple[Array, list[Array]]:
    """[runs, rows, E] -> the next hidden state, and the new keys and values."""
    result, cache = layer_forward(layer, _tensor(hidden, layer, axes=3), feed)
    return result.numpy(force=True), [rows.numpy(force=True) for rows in cache.new]


def layer_forward(layer: nn.Module, hidden: Tensor, feed: Feed) -> tuple[Tensor, Past]:
    """With the arguments that the model's own `forward` gives it, but for those that depend on the call."""
    call = feed.call
    no_past = (hidden.new_empty(0),) * 2
    keys, values = no_past if feed.past is None else (_tensor(rows, layer, axes=4) for rows in feed.past)
    states = {kind: _tensor(state, layer, state.ndim) for kind, state in feed.states.items()}
    cache = Past(keys, values, key_map=getattr(layer, "key_map", None), states=states)
    cos, sin = getattr(layer, "change_tables", lambda *tables: tables)(feed.cos, feed.sin)
    tokens_before = (feed.mask > -policy.OPEN_DEPTH).sum(axis=-1).clip(1) - 1
    ours = {
        MASK: _tensor(feed.mask, layer, axes=3)[:, None] if call.attends else None,
        TABLES: call.tables(_tensor(cos, layer, axes=3), _tensor(sin, layer, axes=3)),
        POSITIONS: _tensor(tokens_before, layer, axes=2),
        call.cache_argument: cache,
        **{name: defaultdict(lambda: (keys, values)) for name in call.shared_arguments},
        **{name: rows.to(hidden.device) for name, rows in feed.of_the_tokens.items()},
    }
    _, *names = call.arguments
    result = layer(hidden, **{name: ours.get(name, call.arguments[name]) for name in names})
    return result, cache


class _Reached(Exception):
    """Ends a call that has shown what was wanted of it."""


def cache_shapes(empty_layer: nn.Module, hidden: Array, feed: Feed) -> list[tuple[int, int]]:
    """The heads and channels of its keys and values. The layer has no weights, and runs only as far as its cache."""
    shapes: list[tuple[int, int]] = []

    def note(kind: int, rows: Tensor) -> Tensor:
        shapes.append((rows.shape[1], rows.shape[3]))
        if kind:
            raise _Reached
        return rows

    empty_layer.register_forward_pre_hook(lambda _, __, given: setattr(past_of(given), "store", note), with_kwargs=True)
    with suppress(_Reached):
        call_layer(empty_layer.to("meta"), hidden, feed)
    return shapes


def state_shapes(empty_layer: nn.Module, hidden: Array, feed: Feed) -> dict[StateKind, tuple[int, ...]]:
    """The layer has no weights, and so computes nothing but shapes."""
    layer = empty_layer.to("meta")
    _, cache = layer_forward(layer, _tensor(hidden, layer, axes=3), feed)
    return {kind: tuple(state.shape) for kind, state in cache.new_states.items()}


def call_stage(stage: nn.Module, rows: Array) -> Array:
    """The embedding, the final norm or the head, on [rows] of ids or [rows, E]."""
    result: Array = stage(_tensor(rows, stage, rows.ndim + 1))[0].numpy(force=True)
    return result


def _tensor(array: Array, stage: nn.Module, axes: int) -> Tensor:
    """On the stage's device. An array with fewer axes becomes a batch of one."""
    writeable = array if array.flags.writeable else array.copy()
    batch = writeable if array.ndim == axes else writeable[None]
    weight = next(stage.parameters(), None)
    return torch.from_numpy(batch).to("cpu" if weight is None else weight.device)
