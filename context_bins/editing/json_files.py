"""Changing some keys of a JSON file. The others keep their order, and the file its indentation."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from context_bins.editing.workspace import CannotEdit, Workspace
from context_bins.system.files import read_json


def set_keys(workspace: Workspace, path: Path, values: Mapping[str, Any]) -> None:
    """Keys are paths such as `dialog.context.size`. None removes one."""
    data = read_json(path, dict[str, Any])
    for dotted, value in values.items():
        *parents, key = dotted.split(".")
        section = data
        for parent in parents:
            section = section.setdefault(parent, {})
            if not isinstance(section, dict):
                raise CannotEdit(f"In {path.name}, `{parent}` is not one section. Set `{dotted}` by hand.")
        if value is None:
            section.pop(key, None)
        elif section.get(key) != value:
            section[key] = value
    if data != read_json(path, dict[str, Any]):
        rewrite_json(workspace, path, data)


def rewrite_json(workspace: Workspace, path: Path, data: Any) -> None:
    with path.open("rb") as file:
        first_break = re.search(rb"(\r?\n)([ \t]*)", file.read(4096).replace(b"\0", b""))
    newline, indent = (part.decode() for part in first_break.groups()) if first_break else ("\n", "")
    text = json.dumps(data, indent=indent or None, ensure_ascii=False) + "\n"
    workspace.write(path, text.replace("\n", newline).encode(errors="backslashreplace"))
