"""Genie on a phone, through the SDK's genie-t2t-run."""

import json
import shlex
import shutil
import tempfile
import uuid
from pathlib import Path

from android_push.failures import explain_failure, recent_logcat
from android_push.phone import HOME, RUNTIME, Phone, folder_for, with_runtime
from android_push.sdk import GENIE_RUN
from context_bins.bundles.bundle import Bundle
from context_bins.findings import QnnRunnerError
from context_bins.system.progress import log
from qnn_runner.genie.job import Job


def run_on_phone(phone: Phone, bundle: Bundle, job: Job, state: Path) -> None:
    """Genie answers there, and its state is pulled into that folder."""
    adb, folder, remote = phone.adb, folder_for(job.folder), f"{HOME}/call-{uuid.uuid4().hex}"
    phone.push(phone.runtime_files(phone.target(bundle).hexagon))
    if not phone.has(f"{RUNTIME}/{GENIE_RUN}"):
        raise QnnRunnerError(f"There is no {GENIE_RUN} on the phone. Pass --sdk or set QNN_SDK_ROOT to an SDK with it.")
    phone.push({f"{folder}/{path.relative_to(job.folder).as_posix()}": path for path in job.files})
    command = [f"{RUNTIME}/{GENIE_RUN}", "-c", f"{remote}/config.json", "--prompt_file", f"{remote}/prompt.txt"]
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        (scratch / "in").mkdir()
        (scratch / "in/config.json").write_text(json.dumps(job.config))
        (scratch / "in/prompt.txt").write_bytes(job.text.encode())
        adb.transfer("push", scratch / "in", remote)
        adb.shell(["mkdir", f"{remote}/state"])
        log.debug("Genie is answering on the phone")
        script = with_runtime([*command, "--save", f"{remote}/state"])
        status, output = adb.script(f"cd {shlex.quote(folder)} && {{ {script}; }}", slow=True)
        if not status:
            adb.transfer("pull", f"{remote}/state", scratch / "state")
            shutil.copytree(scratch / "state", state, dirs_exist_ok=True)
    adb.shell(["rm", "-rf", remote])
    if status or not any(state.iterdir()):
        raise QnnRunnerError(f"{GENIE_RUN} saved no state: {explain_failure(output + recent_logcat(adb))}")
