"""Where the user's QAIRT SDK is, and which release."""

import os
import re
from pathlib import Path

from context_bins.system.files import read_text


def sdk_folder(given: str | Path | None) -> Path | None:
    root = given or os.environ.get("QNN_SDK_ROOT") or os.environ.get("QAIRT_SDK_ROOT")
    return Path(root) if root else None


def sdk_version(root: Path) -> str:
    """Text that holds it."""
    description = read_text(root / "sdk.yaml") if (root / "sdk.yaml").exists() else ""
    stated = re.search(r"^version:(.*)", description, re.MULTILINE)
    return stated[1] if stated else root.resolve().name
