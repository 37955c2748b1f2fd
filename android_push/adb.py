"""The adb executable. Every call has a time limit, and every argument is quoted."""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

from context_bins.findings import QnnRunnerError

QUICK = 30.0  # seconds, for anything that is not loading or running a graph
_END = "qnn-runner-status"
_RECONNECT = "Check the cable and `adb devices`, then run the command again: finished files are kept."
_STATES = {
    "unauthorized": "Unlock it and accept the USB debugging prompt.",
    "offline": "Plug it in again, or run `adb reconnect offline`.",
}


def executable() -> str:
    if (path := shutil.which("adb")) is None:
        raise QnnRunnerError("adb is not on PATH. Install Android's platform-tools.")
    return path


def _run(arguments: list[str], timeout: float) -> subprocess.CompletedProcess[str]:
    try:
        command = [executable(), *arguments]
        return subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=timeout
        )
    except subprocess.TimeoutExpired as error:
        raise QnnRunnerError(f"The phone gave adb no answer in {timeout:g} s. {_RECONNECT}") from error


def attached(timeout: float = QUICK) -> dict[str, str]:
    """Each device's state, by serial."""
    result = _run(["devices"], min(timeout, QUICK))
    if result.returncode:
        raise QnnRunnerError(f"`adb devices` failed: {_said(result.stdout, result.stderr)} Try `adb kill-server`.")
    return dict(line.split("\t", 1) for line in result.stdout.splitlines() if "\t" in line)


def _said(*streams: str) -> str:
    return " ".join(" ".join(streams).split())[-300:]


class Adb:
    """One device: `serial`, or else ANDROID_SERIAL, or else the only one."""

    def __init__(self, serial: str | None, timeout: float) -> None:
        self.timeout, self._quick = timeout, min(timeout, QUICK)
        devices, serial = attached(timeout), serial or os.environ.get("ANDROID_SERIAL")
        if not devices:
            raise QnnRunnerError("No device is attached. Plug the phone in and turn USB debugging on.")
        if serial not in devices and (serial or len(devices) > 1):
            problem = f"The device {serial} is not attached" if serial else "More than one device is attached"
            raise QnnRunnerError(f"{problem}. Choose with --serial or ANDROID_SERIAL from: {', '.join(devices)}.")
        self.serial = serial or next(iter(devices))
        if (state := devices[self.serial]) != "device":
            raise QnnRunnerError(f"The device {self.serial} is {state}. {_STATES.get(state, _RECONNECT)}")

    def stream_command(self, script: str) -> list[str]:
        """For a process whose standard streams carry bytes. A terminal would corrupt them."""
        return [executable(), "-s", self.serial, "shell", "-T", script]

    def script(self, script: str, slow: bool = False) -> tuple[int, str]:
        """The status and output of shell code that is already quoted. adb exits 0 if the daemon dies, so only an
        end marker shows that the code ran to its end."""
        wrapped = f"({script}) 2>&1; status=$?; echo; echo {_END} $status"
        result = _run(["-s", self.serial, "shell", "-T", wrapped], self.timeout if slow else self._quick)
        if not (end := re.search(rf"\n{_END} (\d+)\n", result.stdout)):
            raise QnnRunnerError(f"The connection to {self.serial} was lost. {_said(result.stderr)} {_RECONNECT}")
        return int(end[1]), result.stdout[: end.start()]

    def shell(self, *commands: list[str]) -> str:
        """Commands one after another, all of which must succeed."""
        status, output = self.script(" && ".join(map(shlex.join, commands)))
        if status:
            raise QnnRunnerError(f"`{commands[0][0]}` failed on the phone: {_said(output)} {_advice(output)}")
        return output

    def transfer(
        self, verb: str, source: Path | str, target: Path | str, watch: Callable[[], None] = lambda: None
    ) -> None:
        """push or pull. That may take any time, for as long as the phone answers in between."""
        command = [executable(), "-s", self.serial, verb, str(source), str(target)]
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        try:
            output = self._wait(process, watch)
        finally:
            process.kill()
            process.wait()
        if process.returncode:
            raise QnnRunnerError(f"adb could not {verb} {source}: {_said(output)} {_advice(output)}")

    def _wait(self, process: subprocess.Popen[str], watch: Callable[[], None]) -> str:
        for _ in range(int(self.timeout) + 1):
            try:
                return process.communicate(timeout=1)[0]
            except subprocess.TimeoutExpired:
                self.script("true")
                watch()
        raise QnnRunnerError(f"A transfer took over {self.timeout:g} s. Raise --timeout.")


def _advice(output: str) -> str:
    return "The phone's disk is full: free some space, or run `device clean`." if "No space" in output else _RECONNECT
