"""A command as a whole process."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path


def measured(*arguments, status=0, tree=None):
    """Seconds, and peak resident memory in MB with mapped files included, of one `qnn-runner` command. For Linux.

    Its cache starts empty. `tree` is a folder with the source of another release.
    """
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-m", "qnn_cli", *map(str, arguments)]
        started, peak = time.perf_counter(), 0
        process = subprocess.Popen(
            command, cwd=tree, env=os.environ | {"QNN_RUNNER_CACHE": cache}, stdout=subprocess.DEVNULL
        )
        while process.poll() is None:
            with suppress(IndexError, OSError):  # it has just ended
                peak = int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0])
            time.sleep(0.02)
        assert process.returncode in ((0, 1) if status is None else (status,)), f"exit status {process.returncode}"
        return time.perf_counter() - started, peak * 1024 / 1e6
