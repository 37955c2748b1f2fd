"""How much memory and disk there is, and refusing work that cannot fit before it starts."""

import math
import os
import shutil
from pathlib import Path

import psutil

from context_bins.findings import QnnRunnerError

_CONTAINER_LIMITS = Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")


def gigabytes_from(variable: str) -> int | None:
    """An environment variable's size, in bytes."""
    if not (text := os.environ.get(variable)):
        return None
    try:
        size = float(text)
    except ValueError:
        size = math.nan
    if not 0 <= size < 1e9:
        raise QnnRunnerError(f"{variable} is {text!r}. Give a number of gigabytes, such as 16 or 0.5.")
    return int(size * 1e9)


def memory_budget() -> int:
    """The bytes that this process may take in all, what it holds already included."""
    if (given := gigabytes_from("QNN_RUNNER_MEMORY_GB")) is not None:
        return given
    own = psutil.Process().memory_info()
    budget = psutil.virtual_memory().available + own.rss - getattr(own, "shared", 0)  # mapped files count as available
    if hasattr(psutil, "RLIMIT_AS") and (most := psutil.Process().rlimit(psutil.RLIMIT_AS)[0]) > 0:
        budget = min(budget, most - own.vms + own.rss)
    limits = (path.read_text().strip() for path in _CONTAINER_LIMITS if path.exists())
    return min([int(budget), *(int(limit) for limit in limits if limit.isdigit())])


def check_memory(needed: int, work: str, fix: str) -> None:
    if needed > (budget := memory_budget()):
        raise QnnRunnerError(
            f"{work} needs {size_in_words(needed)} of memory and there is {size_in_words(budget)}. {fix}"
        )


def check_space(out: Path, needed: int, fix: str = "Free some space or choose another disk.") -> None:
    existing = next(folder for folder in (out.absolute(), *out.absolute().parents) if folder.exists())
    if (free := shutil.disk_usage(existing).free) < needed:
        raise QnnRunnerError(
            f"This needs {size_in_words(needed)} and the disk of {existing} has {size_in_words(free)} free. {fix}"
        )


def size_in_words(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
