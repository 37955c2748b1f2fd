"""Our static attention and cache, put in through transformers' attention interface."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from context_bins.decoder.skeleton import Unsupported
from graph_split.blocks import Cached, attend
from graph_split.tracing.tape import Tape

IMPLEMENTATION = "qnn-runner"
_CHANGE_NOTHING = ("dropout", "sliding_window", "position_ids", "is_causal", "use_cache", "logits_to_keep")


@dataclass(frozen=True)
class Group:
    """How the tensors of one cache group are named, and how many slots it has."""

    cache_prefix: str
    input_prefix: str
    slots: int


@dataclass(frozen=True)
class _Stored:
    keys: Tensor
    values: Tensor
    layer: int
    shard: int


class StaticAttention:
    """It stands for the cache too. That gives each layer its new rows back, and attention then knows whose they are."""

    def __init__(self, tape: Tape, groups: list[Group]) -> None:
        self._tape, self._groups = tape, groups  # by layer
        self._stored: list[_Stored] = []
        self.layer = 0  # that is running
        self.attended: list[int] = []

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        """[1, H, AR, D]"""
        tape, (_batch, heads, width, size) = self._tape, keys.shape
        key, value = (self._name(self.layer, kind, "out") for kind in ("key", "value"))
        by_head = tape.graph.reshape(tape.module, tape.name_of(keys), heads, 1, width, size)
        tape.graph.node(tape.module, "Transpose", by_head, perm=(0, 1, 3, 2), out=key)
        tape.graph.reshape(tape.module, tape.name_of(values), heads, 1, width, values.shape[3], out=value)
        self._stored.append(_Stored(keys, values, self.layer, tape.shard))
        return keys, values

    def get_recurrent_state(self, *_: Any, **__: Any) -> None:
        """`StaticRecurrence` reads and writes the states, so a layer is told that there are none."""

    def get_recurrent_states_to_keep(self, *_: Any) -> int:
        return 0

    def update_recurrent_state(self, state: Tensor | None, *_: Any, **__: Any) -> None:
        if state is not None:
            raise Unsupported("its recurrent layers have a scan that has no static form here")

    def __call__(
        self, module: nn.Module, query: Tensor, keys: Tensor, values: Tensor, attention_mask: Any = None, **options: Any
    ) -> tuple[Tensor, None]:
        tape, group = self._tape, self._groups[self.layer]
        stored = next((each for each in self._stored if each.keys is keys and each.values is values), None)
        if stored is None or attention_mask is not None:
            raise Unsupported("it changes its keys, values or mask between the cache and attention")
        scale, cap = options.pop("scaling", None) or query.shape[3] ** -0.5, options.pop("softcap", None)
        given = (name for name, value in options.items() if value is not None and value is not False)
        for name in (name for name in given if name not in _CHANGE_NOTHING):
            raise Unsupported(f"its attention takes `{name}`, which has no static form here")
        _batch, heads, width, size = query.shape
        graph, cached = tape.graph, self._cached(stored, group.slots)
        mask = graph.input(f"{group.input_prefix}attention_mask", (1, 1, width, group.slots + width))
        grouped = graph.reshape(tape.module, tape.name_of(query), keys.shape[1], -1, width, size)
        by_token = graph.node(
            tape.module, "Transpose", attend(graph, tape.module, grouped, cached, mask, scale, cap), perm=(2, 0, 1, 3)
        )
        shape = (1, width, heads, values.shape[3])
        self.attended.append(self.layer)
        return tape.made(graph.reshape(tape.module, by_token, *shape), *shape), None

    def _cached(self, stored: _Stored, slots: int) -> Cached:
        """The new rows of a layer in an earlier shard are inputs here."""
        graph, (_batch, heads, width, size) = self._tape.graph, stored.keys.shape
        declare_new = graph.output if stored.shard == self._tape.shard else graph.input
        layer, value_size = stored.layer, stored.values.shape[3]
        return Cached(
            graph.input(self._name(layer, "key", "in"), (heads, 1, size, slots)),
            graph.input(self._name(layer, "value", "in"), (heads, 1, slots, value_size)),
            declare_new(self._name(layer, "key", "out"), (heads, 1, size, width)),
            declare_new(self._name(layer, "value", "out"), (heads, 1, width, value_size)),
            slots,
            width,
        )

    def _name(self, layer: int, kind: str, side: str) -> str:
        return f"{self._groups[layer].cache_prefix}{kind}_{layer}_{side}"
