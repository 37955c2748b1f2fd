"""From what the user points at to a bundle's folder, one of its variants, and the model that its files name."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from context_bins.bundles.bundle import Options
from context_bins.bundles.discovery import GRAPHS_BELOW, chosen_variant, holds_graphs, may_be_a_shard
from context_bins.contract.names import shard_number
from context_bins.findings import Finding, QnnRunnerError
from context_bins.model.checkpoint import ModelRef, download, files_of
from context_bins.system.files import only_folder_below, read_json, read_text

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_TEXT_PATTERNS = ("*.json", "*.jinja", "README.md")


def locate(given: Path, options: Options) -> tuple[Path, Options]:
    """The folder is the one with the configs, and the options say which variant."""
    if _HUB_ID.fullmatch(given.as_posix()) and not given.parent.exists():
        return _fetched(ModelRef(given.as_posix()), options)
    if given.is_file() and given.suffix.lower() == ".onnx":
        is_whole = shard_number(given.stem) is None
        return with_the_configs(given.parent), replace(options, variant=given.name if is_whole else options.variant)
    if given.is_file() and given.suffix.lower() == ".pte":
        return given.parent, replace(options, variant=given.name)
    if not given.is_dir():
        raise QnnRunnerError(
            f"{given} is not a folder. Give the folder that holds the shards, an .onnx, .pte or .gguf file, or a "
            "Hugging Face id."
        )
    return with_the_configs(only_folder_below(given, holds_graphs)), options


def with_the_configs(folder: Path) -> Path:
    """A repository has them at its top, above its graphs."""
    parent = folder.absolute().parent
    is_below = folder.absolute().name == GRAPHS_BELOW and not any(folder.glob("*.json"))
    return parent if is_below and (parent / "config.json").exists() else folder


def _fetched(repository: ModelRef, options: Options) -> tuple[Path, Options]:
    """Only the chosen variant is downloaded. A repository with float weights is its own reference."""
    names = files_of(repository)
    files = [file for file in map(Path, names) if may_be_a_shard(file)]
    places = sorted({file.parent.as_posix() for file in files if file.suffix == ".onnx"})
    if not places:
        raise QnnRunnerError(f"{repository.name} holds no .onnx files. If it is a checkpoint, `export` it first.")
    if len(places) > 1 and options.variant not in places:
        raise QnnRunnerError(f"{repository.name} holds several exports. Choose with --variant: {', '.join(places)}.")
    place, variant = (places[0], options.variant) if len(places) == 1 else (options.variant or "", None)
    files = [file for file in files if file.parent == Path(place)]
    graphs = chosen_variant([file for file in files if file.suffix == ".onnx"], variant, repository.name)
    wanted = [*graphs, *(file for file in files if file.suffix == ".bin")]
    folder = download(repository, [*_TEXT_PATTERNS, *(f"{file.as_posix()}*" for file in wanted)])  # with their data
    model = options.model or (repository.name if _has_weights(names) else None)
    return with_the_configs(folder / place), replace(options, model=model, variant=variant)


def _has_weights(names: Sequence[str]) -> bool:
    return not {"model.safetensors", "model.safetensors.index.json"}.isdisjoint(names)


def named_model(folder: Path) -> tuple[ModelRef | None, list[Finding]]:
    """And a note, since a name may be that of the model from which this one was tuned."""
    if _has_weights([path.name for path in folder.iterdir()]):
        return ModelRef(str(folder.resolve())), []
    for file, name_in in (("README.md", _base_in_the_card), ("config.json", _base_in_the_config)):
        name = name_in(folder / file) if (folder / file).is_file() else None
        if isinstance(name, str) and _HUB_ID.fullmatch(name):
            fix = "If the graphs are of another model, such as one that was tuned from it, give that with --model."
            return ModelRef(name), [Finding(f"The model is taken to be {name}, which {file} names.", fix=fix)]
    return None, []


def _base_in_the_card(path: Path) -> object:
    header = re.match(r"---\s*\n(.*?)\n---", read_text(path, "replace"), re.DOTALL)
    try:
        card = yaml.safe_load(header[1]) if header else None
    except (yaml.YAMLError, RecursionError):
        return None
    if not isinstance(card, dict) or card.get("base_model_relation", "quantized") != "quantized":
        return None
    base = card.get("base_model")
    return base[0] if isinstance(base, list) and len(base) == 1 else base


def _base_in_the_config(path: Path) -> object:
    return read_json(path, dict[str, Any]).get("_name_or_path")
