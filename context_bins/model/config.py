"""A checkpoint's config.json, as far as a host needs it."""

import copy
import json
import re
from functools import lru_cache
from pathlib import Path
from typing import Any

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt

from context_bins.findings import QnnRunnerError
from context_bins.model.rope import Rope
from context_bins.system.files import read_json, read_text, validate

SLIDING, GLOBAL = "sliding_attention", "full_attention"
# These are read as they stand. Other types have defaults that only transformers knows, which is slow to import.
_PLAIN_TYPES = ("", "llama", "mistral", "qwen2", "qwen3", "phi", "phi3", "starcoder2", "gpt_neox")
_LANGUAGE_PARTS = ("text_config", "llm_config")
GENIE_ROOTS = ("dialog", "text-generator")
_GENIE_SECTION = re.compile(rf'"({"|".join(GENIE_ROOTS)})"\s*:\s*{{')
_MAX_GENIE_BYTES = 1 << 20  # so that no tokenizer is read for the question


class Tokens(BaseModel):
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None


class _Sizes(BaseModel):
    """Far beyond any model's. transformers and we make lists of these lengths before any weight is seen."""

    layers: int = Field(
        0, le=4096, validation_alias=AliasChoices("num_hidden_layers", "n_layer", "n_layers", "num_layers")
    )
    hidden: int = Field(0, le=1 << 18, validation_alias=AliasChoices("hidden_size", "n_embd", "d_model"))
    heads: int = Field(0, le=4096, validation_alias=AliasChoices("num_attention_heads", "n_head", "n_heads"))
    num_key_value_heads: int = Field(0, le=4096)
    head_dim: int = Field(0, le=1 << 14)
    intermediate_size: int = Field(0, le=1 << 20)
    vocab_size: int = Field(0, le=1 << 24)


class ModelConfig(Tokens):
    """Of the language model. Keys that only some families have stay in `model_extra`."""

    model_config = ConfigDict(extra="allow")

    model_type: str = ""
    num_hidden_layers: PositiveInt | None = None
    num_kv_shared_layers: NonNegativeInt | None = None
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
    sliding_window: NonNegativeInt | None = None
    use_sliding_window: bool | None = None
    max_window_layers: int | None = None
    layer_types: list[str] | None = None

    @property
    def head_size(self) -> int | None:
        if self.head_dim or not (self.hidden_size and self.num_attention_heads):
            return self.head_dim
        return self.hidden_size // self.num_attention_heads

    def rope_keys(self, layer_type: str = GLOBAL) -> dict[str, Any]:
        keys = self.rope_scaling or self.rope_parameters or {}
        by_layer_type = {name: each for name, each in keys.items() if isinstance(each, dict)}
        if by_layer_type:
            in_use = layer_type if layer_type in (self.layer_types or ()) else next(iter(self.layer_types or [""]))
            keys = by_layer_type.get(in_use, {})
        return {key: value for key, value in keys.items() if value is not None}

    def rope(self, path: Path, layer_type: str = GLOBAL) -> Rope:
        keys = {"rope_theta": self.rope_theta or self.rotary_emb_base or 10000.0} | self.rope_keys(layer_type)
        kind = keys.get("rope_type", keys.get("type", "default"))
        if self.model_type == "phi3" and kind in ("su", "yarn"):
            kind = "longrope"
        stated = self.original_max_position_embeddings or keys.get("original_max_position_embeddings")
        trained = (None if kind == "dynamic" else stated) or self.max_position_embeddings
        if trained:
            keys["original_max_position_embeddings"] = trained
        if kind in ("longrope", "yarn") and trained and self.max_position_embeddings:
            keys.setdefault("factor", self.max_position_embeddings / trained)
        if kind == "proportional":
            keys["turning_share"] = keys.get("partial_rotary_factor", 1.0)
        return validate(keys | {"rope_type": kind}, Rope, path)

    def windows(self) -> list[int | None]:
        """Each layer's sliding window."""
        layers, window = range(self.num_hidden_layers or 0), self.sliding_window or None
        kinds = self.layer_types or [SLIDING for _ in layers]
        if self.model_type in ("llama", "gpt_neox", "phi"):  # transformers ignores the key in these
            window = None
        elif self.model_type == "mistral" and "sliding_window" not in self.model_fields_set:
            window = 4096
        elif self.model_type in ("qwen2", "qwen3"):
            first = 28 if self.max_window_layers is None else self.max_window_layers
            kinds = self.layer_types or [SLIDING if layer >= first else GLOBAL for layer in layers]
            window = window if self.use_sliding_window else None
        return [window if kind == SLIDING else None for kind in kinds]


def is_genie_config(path: Path) -> bool:
    """By its root key, whatever its name. One that is broken counts too, so that reading it says what is wrong."""
    if not path.is_file() or path.stat().st_size > _MAX_GENIE_BYTES:
        return False
    try:
        if not _GENIE_SECTION.search(read_text(path, errors="replace")):
            return False
    except QnnRunnerError:  # a Git LFS pointer
        return False
    try:
        keys = read_json(path, object)
    except QnnRunnerError:
        return True
    return isinstance(keys, dict) and any(isinstance(keys.get(root), dict) for root in GENIE_ROOTS)


def model_config_in(folder: Path) -> Path | None:
    """Its config.json, unless that is Genie's."""
    path = folder / "config.json"
    return path if path.exists() and not is_genie_config(path) else None


def read_config_keys(path: Path) -> dict[str, Any]:
    keys = read_json(path, dict[str, Any])
    for part in (keys, language_part(keys)):
        validate({key: value for key, value in part.items() if isinstance(value, int)}, _Sizes, path)
    return keys


def read_config(path: Path) -> ModelConfig:
    keys = read_config_keys(path)
    if keys.get("model_type", "") not in _PLAIN_TYPES:
        keys = _language_keys(json.dumps(keys))
    return validate(keys, ModelConfig, path)


def language_part(keys: dict[str, Any]) -> dict[str, Any]:
    return next((keys[name] for name in _LANGUAGE_PARTS if isinstance(keys.get(name), dict)), keys)


def transformers_config(keys: dict[str, Any]) -> Any:
    """A vision model that needs code of its own, which is never run, stands for its language part."""
    import transformers

    transformers.logging.set_verbosity_error()
    if keys.get("model_type") not in transformers.CONFIG_MAPPING:
        keys = language_part(keys)
    if keys.get("model_type") not in transformers.CONFIG_MAPPING:
        raise ValueError(f"it has no model type {keys.get('model_type')!r}, and a checkpoint's own code is never run.")
    kind = transformers.CONFIG_MAPPING[keys["model_type"]]
    return kind.from_dict(kind._decode_special_floats(copy.deepcopy(keys)))


@lru_cache(maxsize=8)
def _language_keys(text: str) -> dict[str, Any]:
    """With all of the type's defaults. A config that transformers cannot read is taken as it stands."""
    stated = json.loads(text)
    try:
        config = transformers_config(stated).get_text_config(decoder=True)
    except Exception:  # transformers reports a bad config with many exception types.
        return language_part(stated)
    keys = config.to_dict() | {name: getattr(config, name) for name in config.attribute_map if hasattr(config, name)}
    if not hasattr(type(config), "sliding_window"):
        keys.pop("sliding_window", None)
    outer_ids = {name: stated[name] for name in Tokens.model_fields if stated.get(name) is not None}
    return dict(keys | outer_ids | {"model_type": stated["model_type"]})
