"""A build of llama.cpp on a phone."""

import shlex
import tempfile
import uuid
from pathlib import Path

from android_push.phone import HOME, Phone, folder_for, with_runtime
from context_bins.system.progress import log
from qnn_runner.states.llama_job import LlamaJob, saved_no_session


def run_on_phone(phone: Phone, job: LlamaJob, session: Path) -> None:
    """It answers there, and its session is pulled into that file."""
    adb, build, remote = phone.adb, folder_for(job.program.parent), f"{HOME}/call-{uuid.uuid4().hex}"
    model = f"{folder_for(job.model.parent)}/{job.model.name}"
    phone.push({model: job.model} | {f"{build}/{path.name}": path for path in (job.program, *job.libraries)})
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch) / "in").mkdir()
        (folder / "prompt.txt").write_bytes(job.text.encode())
        adb.transfer("push", folder, remote)
    log.debug("llama.cpp is answering on the phone")
    command = [f"{build}/{job.program.name}", *job.arguments(model, f"{remote}/prompt.txt", f"{remote}/session")]
    status, output = adb.script(f"cd {shlex.quote(build)} && {{ {with_runtime(command, build)}; }}", slow=True)
    is_saved = not status and phone.has(f"{remote}/session")
    if is_saved:
        adb.transfer("pull", f"{remote}/session", session)
    adb.shell(["rm", "-rf", remote])
    if not is_saved:
        raise saved_no_session(output)
