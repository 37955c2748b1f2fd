"""onnxruntime-genai's genai_config.json, which its builder and Olive write beside their graphs."""

from pathlib import Path

from pydantic import AliasPath, BaseModel, Field, PositiveInt

from context_bins.model.config import Tokens
from context_bins.model.settings import Settings, id_list
from context_bins.system.files import read_json

GENAI_CONFIG = "genai_config.json"


class _Model(Tokens):
    head_size: PositiveInt | None = Field(None, validation_alias=AliasPath("decoder", "head_size"))


class _File(BaseModel):
    model: _Model


def genai_settings(folder: Path) -> Settings:
    if not (folder / GENAI_CONFIG).exists():
        return Settings()
    model = read_json(folder / GENAI_CONFIG, _File).model
    return Settings(
        stop_ids=tuple(id_list(model.eos_token_id)) or None,
        bos_id=model.bos_token_id,
        pad_id=model.pad_token_id,
        head_size=model.head_size,
    )
