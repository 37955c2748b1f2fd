"""A command as a whole process."""

import subprocess
import sys
import time

import psutil


def measured(*arguments, status=0):
    """Seconds, and peak resident memory in MB, of one `qnn-runner` command."""
    started, peak = time.perf_counter(), 0
    process = psutil.Popen([sys.executable, "-m", "qnn_cli", *map(str, arguments)], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        peak = max(peak, process.memory_info().rss)
        time.sleep(0.02)
    assert process.returncode == status, f"exit status {process.returncode}"
    return time.perf_counter() - started, peak / 1e6
