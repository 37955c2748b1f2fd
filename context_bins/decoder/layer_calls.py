"""How the model's `forward` calls each layer: with which window, which RoPE tables, and whose keys and values."""

from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, LinearAttentionCacheLayerMixin

from context_bins.contract.tensors import Array
from context_bins.decoder.shell import Arguments, Shell
from context_bins.decoder.skeleton import Unsupported

MASK, TABLES, POSITIONS = "attention_mask", "position_embeddings", "position_ids"
_LONGEST = 1 << 18  # tokens, at which any window has shown
_SAME_TABLE = 1e-4

Columns = Literal["halves", "neighbours", "once", "complex"]  # where a pair's cos or sin stands in the table


@dataclass(frozen=True)
class RopeTable:
    """One of the model's RoPE tables."""

    frequencies: tuple[float, ...]
    amplitude: float


NO_ROPE = RopeTable((), 1.0)


@dataclass(frozen=True)
class LayerCall:
    arguments: Arguments  # as `forward` gave them for some tokens
    window: int | None
    rope: RopeTable | None  # None for a layer that is given no tables
    columns: Columns
    kv_source: int | None  # the layer whose keys and values it reads, if it has none of its own
    attends: bool
    recurs: bool  # it keeps a state, in place of keys and values or beside them

    @property
    def has_cache(self) -> bool:
        return self.attends and self.kv_source is None

    @property
    def cache_argument(self) -> str:
        return next(name for name, value in self.arguments.items() if isinstance(value, transformers.Cache))

    @property
    def shared_arguments(self) -> list[str]:
        """Through these, layers pass keys and values on."""
        return [name for name, value in self.arguments.items() if isinstance(value, MutableMapping) and not value]

    @property
    def token_arguments(self) -> list[str]:
        """Further tensors that are made of the tokens, such as an embedding for this layer alone."""
        _, *others = self.arguments.items()
        tensors = (name for name, value in others if isinstance(value, Tensor) and value.is_floating_point())
        return [name for name in tensors if name not in (MASK, TABLES)]

    def tables(self, cos: Tensor, sin: Tensor) -> Any:
        """From [1, rows, pairs] each, to what the layer takes."""
        if self.rope is None:
            return self.arguments.get(TABLES)
        if self.columns == "complex":
            return torch.complex(cos, sin)
        streams = self.arguments[TABLES][0].shape[:-3]  # a vision model has several, which are alike for text
        return tuple(_arranged(table, self.columns).expand(*streams, -1, -1, -1) for table in (cos, sin))


def find_layer_calls(shell: Shell, context: int) -> list[LayerCall]:
    """Some kinds of RoPE go by the last position, and a static bundle by its context."""
    attends, recurs = _what_layers_keep(shell)
    needs_rope = not any(recurs)  # a recurrent layer tells the order of its tokens by itself
    if needs_rope and next(_frequency_buffers(shell), None) is None:
        raise Unsupported("its positions are not RoPE's, made once for all layers")
    windows = _windows(shell, context, attends)
    positions = torch.tensor([[0, 1, min(2, context - 1), min(7, context - 1), context - 1]]).clamp(max=context - 1)
    seen = shell.forward(positions).layers
    known = list(_frequency_buffers(shell))
    calls = []
    for layer, arguments in enumerate(seen):
        rope, columns = _recognised(arguments.get(TABLES), positions[0].numpy(), known)
        kv_source = _kv_source(shell, windows, layer)
        calls.append(LayerCall(arguments, windows[layer], rope, columns, kv_source, attends[layer], recurs[layer]))
    if needs_rope and not any(call.rope for call in calls):
        raise Unsupported("its layers are not given RoPE tables")
    if not all(any(isinstance(value, transformers.Cache) for value in each.values()) for each in seen):
        raise Unsupported("its layers are not given a cache")
    return calls


def rope_tables(calls: list[LayerCall]) -> tuple[RopeTable, RopeTable]:
    """Those of the global layers and of the sliding ones. Where there is just one, it is both."""
    by_kind = [
        {call.rope for call in calls if call.rope and not call.window},
        {call.rope for call in calls if call.rope and call.window},
    ]
    if any(len(kind) > 1 for kind in by_kind):
        raise Unsupported("layers with the same window take different RoPE tables")
    [of_global], [of_sliding] = by_kind[0] or by_kind[1] or {NO_ROPE}, by_kind[1] or by_kind[0] or {NO_ROPE}
    return of_global, of_sliding


def _what_layers_keep(shell: Shell) -> tuple[list[bool], list[bool]]:
    """Whether each attends, and whether it keeps a state: by the cache that transformers would make for it."""
    count = len(shell.skeleton.layers)
    kept = transformers.DynamicCache(config=shell.skeleton.config).layers[:count]
    recurs = [isinstance(each, LinearAttentionCacheLayerMixin) for each in kept]
    attends = [isinstance(each, CacheLayerMixin) for each in kept]
    if not any(recurs):
        return [True] * count, [False] * count
    if not any(attends):
        raise Unsupported("none of its layers attends, and a bundle's context and padding are read from its mask")
    return attends, recurs


def _windows(shell: Shell, context: int, attends: list[bool]) -> list[int | None]:
    """From the masks of the last two tokens of a very long text. Attention in chunks is global within the first."""
    far, near = _columns_seen(shell, _LONGEST, attends), _columns_seen(shell, max(context, 2), attends)
    windows: list[int | None] = []
    for (before, last), (_, in_the_context) in zip(far, near, strict=True):
        if before != last and in_the_context < context:
            raise Unsupported(f"it attends in chunks, and a context of {context} is longer than one")
        windows.append(last if before == last else None)
    if _LONGEST in windows:
        raise Unsupported("its attention is not causal")
    return windows


def _columns_seen(shell: Shell, length: int, attends: list[bool]) -> list[tuple[int, int]]:
    """A layer that does not attend has all earlier tokens in its state."""
    seen, counts = shell.forward(torch.tensor([[length - 2, length - 1]]), past=length - 2), []
    for arguments, is_masked in zip(seen.layers, attends, strict=True):
        mask = arguments.get(MASK) if is_masked else None
        if is_masked and not (isinstance(mask, Tensor) and mask.shape == (1, 1, 2, length)):
            raise Unsupported("its layers are not all given a plain causal mask, as where attention is sparse")
        before, last = (length - 1, length) if mask is None else (mask[0, 0] == 0).sum(dim=1).tolist()
        counts.append((before, last))
    return counts


def _kv_source(shell: Shell, windows: list[int | None], layer: int) -> int | None:
    """The last layer of the same kind that has a cache."""
    owners = len(windows) - (getattr(shell.skeleton.config, "num_kv_shared_layers", 0) or 0)
    return None if layer < owners else max(each for each in range(owners) if windows[each] == windows[layer])


def _frequency_buffers(shell: Shell) -> Iterator[Array]:
    for name, values in shell.skeleton.model.get_submodule(shell.skeleton.trunk).named_buffers():
        if name.endswith("inv_freq") and values.ndim == 1:
            yield values.numpy()


def _recognised(tables: Any, positions: Array, known: list[Array]) -> tuple[RopeTable | None, Columns]:
    if tables is None:
        return None, "once"
    if isinstance(tables, Mapping):
        raise Unsupported("each of its layers takes several RoPE tables")
    is_complex = isinstance(tables, Tensor) and tables.is_complex()
    cos, sin = (
        table.reshape(-1, *table.shape[-2:])[0] for table in ((tables.real, tables.imag) if is_complex else tables)
    )
    amplitude = float(cos[0, 0])
    ways: tuple[Columns, ...] = ("complex",) if is_complex else ("halves", "neighbours", "once")
    for frequencies in known:
        angles = torch.from_numpy(positions.astype(np.float32)[:, None] * frequencies)
        for way in ways:
            made = amplitude * _arranged(angles, way).sin()
            if made.shape == sin.shape and torch.allclose(made, sin, rtol=_SAME_TABLE, atol=_SAME_TABLE**2):
                return RopeTable(tuple(frequencies.tolist()), amplitude), way
    raise Unsupported("its RoPE tables are not the cos and sin of one set of frequencies")


def _arranged(table: Tensor, columns: Columns) -> Tensor:
    if columns == "halves":
        return torch.cat((table, table), dim=-1)
    return torch.stack((table, table), dim=-1).flatten(-2) if columns == "neighbours" else table
