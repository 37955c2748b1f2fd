"""One question for Genie, under the user's own config."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from context_bins.bundles.bundle import Bundle
from context_bins.bundles.genie import GenieConfig, find_genie_configs
from context_bins.findings import QnnRunnerError


@dataclass(frozen=True)
class Job:
    folder: Path
    config: dict[str, Any]  # with its files named relative to `folder`
    files: list[Path]
    text: str  # with the chat template applied


def config_to_run(bundle: Bundle) -> GenieConfig:
    if not bundle.graphs[0].binary:
        raise QnnRunnerError(
            f"--genie needs context binaries, and {bundle.folder} holds ONNX graphs. `compile` them, or leave --genie "
            "out."
        )
    configs = find_genie_configs(bundle.folder)
    if not configs.own:
        raise QnnRunnerError(
            f"--genie needs a config for one QnnHtp engine, and {bundle.folder} has none. Put your app's there: a JSON "
            "file of any name, whose root key is `dialog`. Or leave --genie out."
        )
    return configs.own[0]


def make_job(genie: GenieConfig, text: str, limit: int) -> Job:
    """Only the limit and the paths change. A pipeline's `text-generator` is run as a dialog."""
    dialog = genie.section(partial(_local_name, genie))
    dialog["max-num-tokens"] = 1 if genie.dialog.forecast_rows else limit  # only the prompt of such a state is read
    return Job(genie.path.parent, {"dialog": dialog}, genie.files(), text)


def _local_name(genie: GenieConfig, named: str) -> str:
    folder = genie.path.parent
    if (found := genie.locate(named)) is None:
        raise QnnRunnerError(
            f"{genie.path} names {named!r}, and {folder} has no such file. Put it there, or correct the name."
        )
    return found.relative_to(folder).as_posix()
