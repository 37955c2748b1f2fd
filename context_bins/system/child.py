"""A child process spoken to over pipes, whose crash or hang becomes a message."""

import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import BinaryIO

from context_bins.findings import QnnRunnerError

DEFAULT_TIMEOUT = 1800.0
printed_by_children = logging.getLogger("qnn_runner_children")


def python_module(name: str, *arguments: str) -> list[str]:
    # -P keeps the current folder, which may be a stranger's bundle, off the import path.
    return [sys.executable, "-P", "-m", name, *arguments]


def private_stdout() -> BinaryIO:
    """In the child: take standard output for replies alone, because QNN prints on it."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    return replies


class Child:
    def __init__(
        self,
        command: Sequence[str],
        name: str,
        timeout: float,
        advice: str = "Check that the files are whole",
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self._name, self._timeout, self._advice = name, timeout, advice
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  Lives until close().
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={**os.environ, **(environment or {})},
        )
        self._timed_out = False

    def send(self, data: bytes) -> None:
        if self._process.stdin:
            self._process.stdin.write(data)
            self._process.stdin.flush()

    def receive(self, size: int) -> bytes:
        data = self._process.stdout.read(size) if self._process.stdout else b""
        if len(data) < size:
            raise EOFError
        return data

    @contextmanager
    def exchange(self, task: str) -> Iterator[None]:
        """Sends and receives in this block share the time limit."""
        watchdog = threading.Timer(self._timeout, self._give_up)
        watchdog.daemon = True
        watchdog.start()
        try:
            yield
        except (EOFError, OSError) as error:
            raise QnnRunnerError(self._obituary(task)) from error
        finally:
            watchdog.cancel()

    def log(self) -> str:
        self._log.seek(0)
        return self._log.read().decode(errors="replace")

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        if printed_by_children.isEnabledFor(logging.DEBUG) and not self._log.closed:
            printed_by_children.debug("%s printed:\n%s", self._name, self.log())
        for stream in (self._process.stdin, self._process.stdout, self._log):
            with suppress(OSError):
                if stream:
                    stream.close()

    def _give_up(self) -> None:
        self._timed_out = True
        self._process.kill()

    def _obituary(self, task: str) -> str:
        code = self._process.wait()
        if self._timed_out:
            return (
                f"{self._name} gave no answer in {self._timeout:g} s while {task}, and was stopped. "
                f"{self._advice}, or raise --timeout."
            )
        how = f"crashed ({signal.strsignal(-code)})" if code < 0 else f"ended (status {code})"
        last = " ".join(self.log().strip().splitlines()[-2:])[-400:] or "nothing"
        return f"{self._name} {how} while {task}. It last printed: {last}. {self._advice}."
