"""A command as a whole process."""

import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path


def measured(*arguments, status=0):
    """Seconds, and peak resident memory in MB with mapped files included, of one `qnn-runner` command. For Linux."""
    started, peak = time.perf_counter(), 0
    process = subprocess.Popen([sys.executable, "-m", "qnn_cli", *map(str, arguments)], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(IndexError, OSError):  # it has just ended
            peak = int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0])
        time.sleep(0.005)
    assert process.returncode == status, f"exit status {process.returncode}"
    return time.perf_counter() - started, peak * 1024 / 1e6
