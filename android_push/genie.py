"""Genie on a phone, through the SDK's genie-t2t-run."""

import json
import shlex
import shutil
import tempfile
import uuid
from pathlib import Path

from android_push.check import versions
from android_push.failures import explain_failure, recent_logcat
from android_push.phone import HOME, RUNTIME, Phone, files_below, folder_for, with_runtime
from android_push.sdk import GENIE_RUN, Sdk, version_text
from context_bins.bundles.bundle import Bundle
from context_bins.findings import QnnRunnerError
from context_bins.system.progress import log
from qnn_runner.genie.job import Job
from qnn_runner.genie.state import NEWEST_RELEASE, OLDEST_RELEASE


def require_sdk(sdk: Sdk | None, bundle: Bundle) -> None:
    """Before anything is sent. Without an SDK, the phone may have Genie from an earlier push."""
    oldest, newest = version_text(OLDEST_RELEASE), version_text(NEWEST_RELEASE)
    if sdk and not any(path.name == GENIE_RUN for path in sdk.extras()):
        raise QnnRunnerError(f"{sdk.root} has no bin/aarch64-android/{GENIE_RUN}. Give --sdk a whole QAIRT SDK.")
    for stops, problem in versions(sdk, [graph.binary for graph in bundle.graphs if graph.binary]):
        if stops:
            raise QnnRunnerError(f"{problem.message} {problem.fix}")
    version = sdk.version if sdk else None
    if version and version < OLDEST_RELEASE:
        raise QnnRunnerError(
            f"The SDK is QAIRT {version_text(version)}, and Genie's states are read as {oldest} to {newest} write "
            "them. Give --sdk one of those, or leave --genie out."
        )
    if version is None or version > NEWEST_RELEASE:
        release = f"QAIRT {version_text(version)}" if version else "a release that is not known"
        log.info(
            "Warning: Genie is of %s. Its state may be refused: those of %s to %s are read.", release, oldest, newest
        )


def run_on_phone(phone: Phone, bundle: Bundle, job: Job, state: Path) -> None:
    """Genie answers there, and its state is pulled into that folder."""
    adb, folder, remote = phone.adb, folder_for(job.folder), f"{HOME}/call-{uuid.uuid4().hex}"
    phone.push(phone.runtime_files(phone.target(bundle).hexagon))
    if not phone.has(f"{RUNTIME}/{GENIE_RUN}"):
        raise QnnRunnerError(f"There is no {GENIE_RUN} on the phone. Pass --sdk or set QNN_SDK_ROOT to an SDK with it.")
    phone.push(files_below(job.folder, job.files))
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
