"""What the host must know that no graph tells it: RoPE, the attention window and the special tokens."""

import math
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt

from context_bins.contract.tensors import Array
from context_bins.findings import QnnRunnerError
from context_bins.system.files import read_json, validate

ROPE_TYPES = ("default", "linear", "llama3", "longrope")


@dataclass(frozen=True)
class Rope:
    """RoPE's base and scaling, under the names of transformers' `rope_parameters`."""

    rope_theta: PositiveFloat = 10000.0
    rope_type: str = "default"
    factor: PositiveFloat = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: PositiveInt = 8192
    short_factor: tuple[float, ...] = ()
    long_factor: tuple[float, ...] = ()
    attention_factor: float | None = None

    def frequencies(self, pairs: int, context: int) -> Array:
        """Radians per position for each channel pair. A static bundle picks longrope's factors by its context."""
        # float32 as in transformers: at position 4000 one last bit of a frequency is 2e-4 radians.
        exponents = np.arange(pairs, dtype=np.float32) / np.float32(pairs)
        base: Array = 1 / (self.rope_theta ** exponents.astype(np.float64)).astype(np.float32)
        if self.rope_type == "linear":
            return base / self.factor
        if self.rope_type == "llama3":
            turns = self.original_max_position_embeddings * base / (2 * math.pi)
            kept = ((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)).clip(0, 1)
            return np.asarray((1 - kept) * base / self.factor + kept * base)
        if self.rope_type == "longrope":
            factors = self.long_factor if context > self.original_max_position_embeddings else self.short_factor
            if len(factors) != pairs:
                raise QnnRunnerError(
                    f"longrope lists {len(factors)} factors for {pairs} channel pairs. Use this model's own config."
                )
            return base / np.array(factors, np.float32)
        if self.rope_type != "default":
            raise QnnRunnerError(
                f"rope_scaling type {self.rope_type!r} is not supported. Use a model with: {', '.join(ROPE_TYPES)}."
            )
        return base

    @property
    def scaling_in_words(self) -> str:
        if self.rope_type == "default":
            return "no RoPE scaling"
        trained = f" over {self.original_max_position_embeddings} positions" if self.rope_type != "linear" else ""
        return f"{self.rope_type} RoPE scaling with factor {self.factor:g}{trained}"

    @property
    def amplitude(self) -> float:
        if self.rope_type != "longrope":
            return 1.0
        stretch = math.log(max(self.factor, 1)) / math.log(self.original_max_position_embeddings)
        return self.attention_factor or math.sqrt(1 + stretch)


@dataclass(frozen=True)
class Settings:
    """None means that this source does not say."""

    rope: Rope | None = None
    window: PositiveInt | None = None  # if every layer has this sliding window
    stop_ids: tuple[int, ...] | None = None
    bos_id: int | None = None
    pad_id: int | None = None
    context: PositiveInt | None = None  # these two fix dynamic shapes
    chunk: PositiveInt | None = None

    def over(self, fallback: "Settings") -> "Settings":
        said = {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) is not None}
        return replace(fallback, **said)


class _Tokens(BaseModel):
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None


class ModelConfig(_Tokens):
    """A Hugging Face config.json. Keys that only some families have stay in `model_extra`."""

    model_config = ConfigDict(extra="allow")

    model_type: str = ""
    num_hidden_layers: PositiveInt | None = None
    hidden_size: PositiveInt | None = None
    num_attention_heads: PositiveInt | None = None
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    vocab_size: PositiveInt | None = None
    max_position_embeddings: PositiveInt | None = None
    original_max_position_embeddings: PositiveInt | None = None
    rope_theta: float | None = None
    rotary_emb_base: float | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    sliding_window: PositiveInt | None = None
    use_sliding_window: bool | None = None
    max_window_layers: int | None = None
    layer_types: list[str] | None = None

    @property
    def rope_keys(self) -> dict[str, Any]:
        return {key: value for key, value in (self.rope_scaling or self.rope_parameters or {}).items() if value}

    def rope(self, path: Path) -> Rope:
        keys = {"rope_theta": self.rope_theta or self.rotary_emb_base or 10000.0} | self.rope_keys
        kind = keys.get("rope_type", keys.get("type", "default"))
        keys["rope_type"] = "longrope" if self.model_type == "phi3" and kind in ("su", "yarn") else kind
        trained = self.original_max_position_embeddings or keys.get("original_max_position_embeddings")
        if trained := trained or self.max_position_embeddings:
            keys["original_max_position_embeddings"] = trained
            if keys["rope_type"] == "longrope" and self.max_position_embeddings:
                keys.setdefault("factor", self.max_position_embeddings / trained)
        return validate(keys, Rope, path)

    def windows(self) -> list[int | None]:
        """Each layer's sliding window."""
        layers = range(self.num_hidden_layers or 0)
        if self.model_type in ("llama", "gpt_neox", "phi"):  # transformers ignores the key in these
            return [None for _ in layers]
        if self.model_type not in ("qwen2", "qwen3"):
            unstated = self.model_type == "mistral" and "sliding_window" not in self.model_fields_set
            return [4096 if unstated else self.sliding_window for _ in layers]
        first = 28 if self.max_window_layers is None else self.max_window_layers
        kinds = self.layer_types or ["sliding_attention" if layer >= first else "" for layer in layers]
        window = self.sliding_window if self.use_sliding_window else None
        return [window if kind == "sliding_attention" else None for kind in kinds]


def model_settings(folder: Path) -> Settings:
    """The settings that a folder's config.json and generation_config.json give."""
    if not (path := folder / "config.json").exists():
        return Settings()
    config = read_json(path, ModelConfig)
    generation = folder / "generation_config.json"
    sources = [config, read_json(generation, _Tokens)] if generation.exists() else [config]
    stop_ids = [token for source in sources for token in id_list(source.eos_token_id)]
    windows = set(config.windows())
    return Settings(
        rope=config.rope(path),
        window=windows.pop() if len(windows) == 1 else None,
        stop_ids=tuple(dict.fromkeys(stop_ids)),
        bos_id=config.bos_token_id,
        pad_id=config.pad_token_id,
    )


def id_list(ids: int | list[int] | None) -> list[int]:
    return [token for token in (ids if isinstance(ids, list) else [ids]) if token is not None and token >= 0]
