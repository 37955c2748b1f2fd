"""What the host must know that no graph tells it: RoPE, the attention window and the special tokens."""

from dataclasses import dataclass, fields, replace
from pathlib import Path

from pydantic import NonNegativeInt, PositiveInt

from context_bins.contract.tables import TableFile
from context_bins.model.config import SLIDING, Tokens, model_config_in, read_config
from context_bins.model.rope import Rope
from context_bins.system.files import read_json


@dataclass(frozen=True)
class Settings:
    """None means that this source does not say."""

    rope: Rope | None = None
    window: PositiveInt | None = None  # if every layer has this sliding window
    stop_ids: tuple[int, ...] | None = None
    bos_id: int | None = None
    pad_id: int | None = None
    context: PositiveInt | None = None  # these three fix dynamic shapes
    chunk: PositiveInt | None = None
    head_size: PositiveInt | None = None
    sliding_rope: Rope | None = None  # these two are for a cache group of the sliding layers
    sliding_window: PositiveInt | None = None
    shared_layers: NonNegativeInt | None = None  # the last so many have no cache of their own
    tables: tuple[TableFile, ...] | None = None  # that the host looks tokens up in
    image_size: tuple[PositiveInt, PositiveInt] | None = None  # the width and height that the encoder takes

    def over(self, fallback: "Settings") -> "Settings":
        said = {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) is not None}
        return replace(fallback, **said)


def model_settings(folder: Path) -> Settings:
    """The settings that a folder's config.json and generation_config.json give."""
    if not (path := model_config_in(folder)):
        return Settings()
    config = read_config(path)
    generation = folder / "generation_config.json"
    sources = [config, read_json(generation, Tokens)] if generation.exists() else [config]
    stop_ids = [token for source in sources for token in id_list(source.eos_token_id)]
    windows = set(config.windows())
    window = max(filter(None, windows), default=None)
    is_mixed = len(windows) > 1
    return Settings(
        rope=config.rope(path),
        window=None if is_mixed else window,
        stop_ids=tuple(dict.fromkeys(stop_ids)),
        bos_id=config.bos_token_id,
        pad_id=config.pad_token_id,
        head_size=config.head_size,
        shared_layers=config.num_kv_shared_layers or None,
        sliding_rope=config.rope(path, SLIDING) if is_mixed else None,
        sliding_window=window if is_mixed else None,
    )


def id_list(ids: int | list[int] | None) -> list[int]:
    return [token for token in (ids if isinstance(ids, list) else [ids]) if token is not None and token >= 0]
