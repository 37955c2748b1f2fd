"""Finding a Hugging Face checkpoint, and reading its tensors one at a time."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  Teaches numpy bfloat16, which most checkpoints are stored in.
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open

from context_bins.contract.tensors import Array
from context_bins.findings import QnnRunnerError
from context_bins.model.config import ModelConfig, is_genie_config, read_config
from context_bins.system.files import file_identity, inside, read_json, require_file
from context_bins.system.progress import finished, log

TEXT_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "preprocessor_config.json",
    "processor_config.json",
)
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_SLOW_TOKENIZER = ("vocab.json", "merges.txt", "tokenizer.model")
_INDEX = "model.safetensors.index.json"
_GIVE_FLOAT = "Give the float checkpoint that it was made from: a folder or id with config.json and safetensors."


@dataclass(frozen=True)
class ModelRef:
    """A Hugging Face id with its revision, or a folder."""

    name: str
    revision: str | None = None
    adapter: "ModelRef | None" = None  # a PEFT adapter that is merged into it


class _AdapterConfig(BaseModel):
    base_model_name_or_path: str | None = None


class _Index(BaseModel):
    weight_map: dict[str, str]


@dataclass(frozen=True)
class Checkpoint:
    ref: ModelRef
    folder: Path
    adapter: Path | None = None  # its folder

    @cached_property
    def config(self) -> ModelConfig:
        return read_config(self.folder / "config.json")

    @cached_property
    def _files(self) -> dict[str, Path]:
        index = self.folder / _INDEX
        if stated := read_json(self.folder / "config.json", dict[str, Any]).get("quantization_config"):
            method = stated.get("quant_method", "unnamed") if isinstance(stated, dict) else "unnamed"
            raise QnnRunnerError(
                f"{self.ref.name} is quantized already: its config has a quantization_config ({method}). {_GIVE_FLOAT}"
            )
        if index.exists():
            names = sorted(set(read_json(index, _Index).weight_map.values()))
        elif (self.folder / "model.safetensors").exists():
            names = ["model.safetensors"]
        else:
            raise QnnRunnerError(
                f"{self.ref.name} has no model.safetensors. Pickled weights (.bin, .pt) can run code and are "
                "never loaded: convert them to safetensors."
            )
        paths = [require_file(inside(self.folder, name, index)) for name in names]
        return {name: path for path in paths for name in _open(path).offset_keys()}

    @cached_property
    def identity(self) -> str:
        """Of the config and the weights. Hashing those would take as long as running the model."""
        files = [self.folder / "config.json", *sorted(set(self._files.values()))]
        files += [self.adapter / ADAPTER_CONFIG, self.adapter / ADAPTER_WEIGHTS] if self.adapter else []
        return " ".join(map(file_identity, files))

    @property
    def names(self) -> Sequence[str]:
        return list(self._files)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(_open(self.file_of(name)).get_slice(name).get_shape())

    def tensor(self, name: str) -> Array:
        """The tensor in its stored type. The file is mapped afresh each time, so that memory stays bounded."""
        tensor: Array = _open(self.file_of(name)).get_tensor(name)
        return tensor

    def file_of(self, name: str) -> Path:
        if name not in self._files:
            raise QnnRunnerError(f"{self.ref.name} has no tensor {name}. Check that config.json is this model's.")
        return self._files[name]


def _open(path: Path) -> safe_open:
    try:
        return safe_open(path, framework="np")
    except SafetensorError as error:
        raise QnnRunnerError(f"{path} is cut or damaged ({error}). Download or copy it again.") from error


def model_ref(model: str | Path | ModelRef, adapter: str | Path | None = None) -> ModelRef:
    ref = model if isinstance(model, ModelRef) else ModelRef(str(model))
    return replace(ref, adapter=ModelRef(str(adapter))) if adapter else ref


def find_checkpoint(model: str | Path | ModelRef, weights: bool = True) -> Checkpoint:
    """A folder as it is, or a Hugging Face id, downloaded (without its weights unless they are needed).

    As in transformers, an adapter that lies beside the weights is applied, and one alone brings its base model.
    """
    wanted = model_ref(model)
    patterns = [*TEXT_FILES, ADAPTER_CONFIG, *(["model*.safetensors", _INDEX, *_SLOW_TOKENIZER] if weights else [])]
    ref, folder = _located(wanted, patterns)
    has_adapter = (folder / ADAPTER_CONFIG).exists()
    if has_adapter and not (folder / "config.json").exists():
        return find_checkpoint(ModelRef(_base_of(folder), adapter=wanted.adapter or ref), weights)
    if not (folder / "config.json").exists() and any(folder.glob("*.gguf")):
        raise QnnRunnerError(f"{ref.name} holds a GGUF file, which is no reference. {_GIVE_FLOAT}")
    require_file(folder / "config.json")
    if not (wanted.adapter or has_adapter):
        return Checkpoint(ref, folder)
    adapter, its_folder = _located(wanted.adapter or ref, [ADAPTER_CONFIG, ADAPTER_WEIGHTS])
    require_file(its_folder / ADAPTER_CONFIG)
    if not (its_folder / ADAPTER_WEIGHTS).exists():
        raise QnnRunnerError(
            f"{adapter.name} has no {ADAPTER_WEIGHTS}. Pickled weights can run code and are never loaded: save the "
            "adapter as safetensors."
        )
    return Checkpoint(replace(ref, adapter=adapter), folder, its_folder)


def _located(ref: ModelRef, patterns: list[str]) -> tuple[ModelRef, Path]:
    path = Path(ref.name)
    if path.is_dir():
        return ModelRef(str(path.resolve())), path.resolve()
    if ref.name.lower().endswith((".gguf", "-gguf")):
        raise QnnRunnerError(f"{ref.name} is in the GGUF format, which is no reference. {_GIVE_FLOAT}")
    if path.exists() or path.is_absolute() or ref.name.startswith("."):
        raise QnnRunnerError(f"The model {ref.name} is not a folder. Give the checkpoint's folder or its id.")
    folder = download(ref, patterns)
    return ModelRef(ref.name, folder.name), folder


def _base_of(adapter: Path) -> str:
    base = read_json(adapter / ADAPTER_CONFIG, _AdapterConfig).base_model_name_or_path
    is_gone = not base or (base.startswith(("/", ".")) and not Path(base).is_dir())
    if is_gone or (Path(base or "") / ADAPTER_CONFIG).exists() > (Path(base or "") / "config.json").exists():
        raise QnnRunnerError(
            f"{adapter} is an adapter, and the base model that it names, {base!r}, is not there. Give the base as "
            "the model, and this folder with --adapter."
        )
    return str(base)


def download(ref: ModelRef, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    with _fetching(ref):
        return Path(snapshot_download(ref.name, revision=ref.revision, allow_patterns=patterns))


def files_of(ref: ModelRef) -> list[str]:
    from huggingface_hub import list_repo_files

    with _fetching(ref):
        return list_repo_files(ref.name, revision=ref.revision)


@contextmanager
def _fetching(ref: ModelRef) -> Iterator[None]:
    from huggingface_hub import errors

    log.debug("Fetching %s", ref.name)
    try:
        yield
        finished()
    except errors.GatedRepoError as error:
        raise QnnRunnerError(
            f"The model {ref.name} is gated. Accept its licence on huggingface.co and run `hf auth login`, "
            "or give a local folder."
        ) from error
    except Exception as error:  # Those of its HTTP library come through as they are.
        raise QnnRunnerError(
            f"The model {ref.name} is not a folder and could not be fetched from Hugging Face "
            f"({type(error).__name__}). Check the name and the network; "
            "for a gated or private model, run `hf auth login`."
        ) from error


def copy_text_files(folders: Sequence[Path], out: Path) -> None:
    """Copy config and tokenizer files, each from the first folder that has it."""
    for name in TEXT_FILES:
        paths = (folder / name for folder in folders)
        if found := next((path for path in paths if path.exists() and not is_genie_config(path)), None):
            shutil.copyfile(require_file(found), out / name)
