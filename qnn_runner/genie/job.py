"""One question for Genie, under the user's own config."""

from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

from context_bins.bundles.bundle import Bundle
from context_bins.bundles.genie import GENIE_CONFIG, find_genie_config
from context_bins.findings import QnnRunnerError
from context_bins.system.files import read_json

_FILE_KEYS = ("ctx-bins", "path", "extensions", "lut-path")


@dataclass(frozen=True)
class Job:
    folder: Path
    config: dict[str, Any]  # with its files named relative to `folder`
    files: list[Path]
    text: str  # with the chat template applied


def make_job(bundle: Bundle, text: str, limit: int) -> Job:
    """Only the limit and the paths change: those are often the phone's."""
    genie = find_genie_config(bundle.folder)
    if genie is None or not bundle.graphs[0].binary:
        raise QnnRunnerError(
            f"--genie needs context binaries with one {GENIE_CONFIG} beside them, and {bundle.folder} is not such a "
            "folder. `compile` writes both."
        )
    files: list[Path] = []

    def local(named: str) -> str:
        files.append(_file_named(named, bundle.folder, genie.path))
        return files[-1].relative_to(bundle.folder).as_posix()

    def with_local_files(value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            return {name: with_local_files(each, name) for name, each in value.items()}
        if isinstance(value, list):
            return [with_local_files(each, key) for each in value]
        return local(value) if key in _FILE_KEYS and isinstance(value, str) and value else value

    config = with_local_files(read_json(genie.path, dict[str, Any]))
    if "dialog" not in config:
        raise QnnRunnerError(f"{genie.path} is a part of a pipeline. Give Genie's config for a `dialog`.")
    config["dialog"]["max-num-tokens"] = limit
    return Job(bundle.folder, config, files, text)


def _file_named(named: str, folder: Path, config: Path) -> Path:
    path = PureWindowsPath(named)  # which reads either kind of slash
    within = [] if path.anchor or ".." in path.parts else [folder.joinpath(*path.parts)]
    found = next((each for each in (*within, folder / path.name) if each.is_file()), None)
    if found is None:
        raise QnnRunnerError(
            f"{config} names {named!r}, and {folder} has no such file. Put it there, or correct the name."
        )
    return found
