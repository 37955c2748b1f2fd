"""A host loop that follows HOST_CONTRACT.md. Each decision is a method, for a subclass to get wrong."""

from dataclasses import dataclass

import numpy as np
from transformers import LlamaConfig, PretrainedConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from .graphs import Call, Shards, Tensors, input_shapes
from .models import HEAD_SIZE, PAD

CHUNK, CONTEXT = 8, 64
BLOCKED = -1e9
EMPTY = -1
# The two kinds of layer, as the prefixes of their tensors' names.
FULL, SLIDING = "", "swa_"


@dataclass(frozen=True)
class Step:
    ids: list[int]
    logits: np.ndarray  # of the last id
    calls: list[Call]


class Cache:
    """The keys and values of one kind of layer."""

    def __init__(self, shapes: dict[str, list[int]]):
        self.buffers = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
        capacity = len(self.by_slot(next(iter(shapes))))
        self.tokens = np.full(capacity, EMPTY)  # which token of the text each slot holds

    def by_slot(self, name: str) -> np.ndarray:
        return time_first(name, self.buffers[name])


def time_first(name: str, tensor: np.ndarray) -> np.ndarray:
    """A view of keys or values as [time, head, 1, channel]."""
    return np.moveaxis(tensor, _time_axis(name), 0)


def _time_axis(name: str) -> int:
    return 3 if "_key_" in name else 2


class Host:
    def __init__(self, shards: Shards, config: PretrainedConfig):
        self.shards = shards
        self.config = config
        self.past = 0
        self.prompt_length = 0
        self.caches = {}
        for kind, prefix in ((FULL, "past_"), (SLIDING, "swa_")):
            names = (f"{prefix}key_", f"{prefix}value_")
            if shapes := {name: shape for name, shape in input_shapes(shards.token).items() if name.startswith(names)}:
                self.caches[kind] = Cache(shapes)

    def prefill(self, prompt: list[int]) -> list[Step]:
        self.prompt_length = len(prompt)
        return [self.step(ids) for ids in self.chunks(prompt)]

    def step(self, ids: list[int]) -> Step:
        graphs, width = (self.shards.token, 1) if len(ids) == 1 else (self.shards.prompt, CHUNK)
        rows = self.real_rows(len(ids), width)
        values = self._inputs(ids, rows, input_shapes(graphs))
        calls = []
        for graph in graphs:
            outputs, call = graph.run(values)
            values |= outputs
            calls.append(call)
        for kind in self.caches:
            self.store(kind, values, rows)
        self.past += len(ids)
        return Step(ids, values["logits"][0, rows[-1]], calls)

    @property
    def decoding(self) -> bool:
        return self.past >= self.prompt_length

    def chunks(self, prompt: list[int]) -> list[list[int]]:
        return [prompt[start : start + CHUNK] for start in range(0, len(prompt), CHUNK)]

    def real_rows(self, count: int, width: int) -> np.ndarray:
        return np.arange(count)

    def first_position(self) -> int:
        return self.past

    def rope_parameters(self, kind: str) -> dict:
        parameters = self.config.rope_parameters
        return parameters.get("sliding_attention" if kind == SLIDING else "full_attention", parameters)

    def frequencies(self, kind: str) -> tuple[np.ndarray, float]:
        """RoPE's inverse frequencies, and the factor on its tables."""
        config = LlamaConfig(
            head_dim=HEAD_SIZE,
            max_position_embeddings=self.config.max_position_embeddings,
            rope_parameters=dict(self.rope_parameters(kind)),
        )
        rotary = LlamaRotaryEmbedding(config)
        return rotary.inv_freq.numpy(), rotary.attention_scaling

    def visible(self, kind: str, queries: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """Whether each query [m, 1] may see each key [n]. Both are indices into the text."""
        window = self.config.sliding_window if kind == SLIDING else CONTEXT
        return (keys <= queries) & (queries - keys < window)

    def slot(self, kind: str, token: int) -> int:
        return token % len(self.caches[kind].tokens)

    def store(self, kind: str, outputs: Tensors, rows: np.ndarray) -> None:
        for token, row in enumerate(rows, start=self.past):
            slot = self.slot(kind, token)
            self.caches[kind].tokens[slot] = token
            self.copy_row(kind, outputs, row, slot)

    def copy_row(self, kind: str, outputs: Tensors, row: int, slot: int) -> None:
        cache = self.caches[kind]
        for name in cache.buffers:
            cache.by_slot(name)[slot] = time_first(name, outputs[name.removesuffix("_in") + "_out"])[row]

    def _inputs(self, ids: list[int], rows: np.ndarray, shapes: dict[str, list[int]]) -> Tensors:
        width = shapes["input_ids"][1]
        values = {"input_ids": np.full((1, width), PAD, np.int32)}
        values["input_ids"][0, rows] = ids
        for kind, cache in self.caches.items():
            slots = shapes[f"{kind}attention_mask"][-1] - width
            values[f"{kind}attention_mask"] = self._mask(kind, rows, width, slots)
            values |= self._tables(kind, rows, width)
            values |= {name: buffer.take(range(slots), _time_axis(name)) for name, buffer in cache.buffers.items()}
        return values

    def _mask(self, kind: str, rows: np.ndarray, width: int, slots: int) -> np.ndarray:
        new = np.full(width, EMPTY)
        new[rows] = self.past + np.arange(len(rows))
        keys = np.concatenate([self.caches[kind].tokens[:slots], new])
        mask = np.full((1, 1, width, len(keys)), BLOCKED, np.float32)
        mask[0, 0, rows] = np.where(self.visible(kind, new[rows, None], keys) & (keys != EMPTY), 0, BLOCKED)
        return mask

    def _tables(self, kind: str, rows: np.ndarray, width: int) -> Tensors:
        positions = np.zeros(width, np.float32)
        positions[rows] = self.first_position() + np.arange(len(rows))
        frequencies, factor = self.frequencies(kind)
        angles = np.outer(positions, frequencies)[None, None]
        return {f"{kind}position_ids_cos": factor * np.cos(angles), f"{kind}position_ids_sin": factor * np.sin(angles)}
