"""Genie on this machine, from the onnxruntime-qnn wheel, in a child process."""

import json
import os
import sys
from contextlib import closing
from itertools import count
from pathlib import Path

from context_bins.compiling import qnn
from context_bins.findings import QnnRunnerError
from context_bins.system.child import Child, python_module
from context_bins.system.progress import log
from qnn_runner.genie.job import Job
from qnn_runner.genie.state import WITHOUT_GENIE

_ADVICE = {"refuses the config": "Correct the key that it names. Another release of Genie may take other keys."}


def run_here(job: Job, state: Path, timeout: float) -> None:
    """Genie answers, and saves its state into that folder."""
    qnn.require_qnn()
    log.debug("Genie is loading the bundle and reading the prompt")
    libraries = qnn.library_folder()
    request = {
        "library": str(libraries / ("Genie.dll" if sys.platform == "win32" else "libGenie.so")),
        "folder": str(job.folder.resolve()),
        "config": json.dumps(job.config),
        "text": job.text,
        "state": str(state.resolve()),
    }
    command = python_module("qnn_runner.genie.child")
    child = Child(command, "Genie", timeout, "Check the binaries with `parity` and no --genie", _environment(libraries))
    with closing(child):
        with child.exchange("answering the prompt"):
            child.send(json.dumps(request).encode() + b"\n")
            pieces = count(1)
            while (reply := child.receive(1)) == b".":
                log.debug("Genie is answering (piece %d)", next(pieces))
            problem = child.receive(reply[0]).decode()
        if problem:
            said = qnn.first_complaint(child.log()) or "It gave no reason."
            raise QnnRunnerError(f"Genie {problem}. {said} {_ADVICE.get(problem, WITHOUT_GENIE)}")


def _environment(libraries: Path) -> dict[str, str]:
    search = "PATH" if sys.platform == "win32" else "LD_LIBRARY_PATH"
    return {
        search: os.pathsep.join(filter(None, (str(libraries), os.environ.get(search)))),
        "ADSP_LIBRARY_PATH": str(libraries),
        "MALLOC_PERTURB_": "255",  # otherwise its float cache starts as whatever was in memory
    }
