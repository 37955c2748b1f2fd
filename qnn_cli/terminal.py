"""Printing. Text from users and files stays text: no markup is read in it, and control characters are spelled out."""

import logging
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from context_bins.system.files import json_text
from context_bins.system.progress import COUNTER, log
from context_bins.system.text import spelled_out

_QUIET_SECONDS = 5  # between progress lines in a log file


def safe(text: str) -> str:
    encoding = sys.stdout.encoding or "utf-8"
    return spelled_out(text).encode(encoding, "backslashreplace").decode(encoding)


class _Progress(logging.Handler):
    """What is being done, and for how long the job has run. On a terminal, in one line that rewrites itself.
    Elsewhere, in a line every few seconds."""

    def __init__(self) -> None:
        super().__init__()
        self.start()

    def start(self) -> None:
        self.is_wanted, self._showing, self._doing = True, False, "Starting"
        self._started = self._last = time.monotonic()
        self._rounds: Counter[str] = Counter()

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno > logging.DEBUG:
            return warn(record.getMessage())
        self._doing = self._counted(*record.args) if record.msg == COUNTER else record.getMessage()  # type: ignore[misc]
        self.show()

    def _counted(self, label: str, done: int, count: int) -> str:
        """Work that comes round again says so."""
        self._rounds[label] += done == 1
        return COUNTER % (f"{label}, round {self._rounds[label]}" if self._rounds[label] > 1 else label, done, count)

    def show(self) -> None:
        with _printing:
            now = time.monotonic()
            line = f"[{int(now - self._started) // 60}:{int(now - self._started) % 60:02}] {safe(self._doing)}"
            if self.is_wanted and sys.stderr.isatty():
                sys.stderr.write(f"\r\x1b[K{line[:78]}")
                self._showing = True
            elif self.is_wanted and now - self._last > _QUIET_SECONDS:
                sys.stderr.write(f"{line}\n")
                self._last = now
            sys.stderr.flush()

    @contextmanager
    def aside(self) -> Iterator[None]:
        with _printing:
            if self._showing:
                sys.stderr.write("\r\x1b[K")
                sys.stderr.flush()
            self._showing = False
            yield


_printing, _progress = threading.RLock(), _Progress()


@contextmanager
def showing_progress() -> Iterator[None]:
    """A thread keeps the line alive while one long call says nothing."""
    done = threading.Event()

    def keep_showing() -> None:
        while not done.wait(1):
            _progress.show()

    log.setLevel(logging.DEBUG)
    log.propagate = False
    log.addHandler(_progress)
    _progress.start()
    threading.Thread(target=keep_showing, daemon=True).start()
    try:
        yield
    finally:
        done.set()
        log.removeHandler(_progress)
        with _progress.aside():
            _progress.is_wanted = False


@contextmanager
def asking() -> Iterator[None]:
    """No progress is shown while the user is to answer."""
    _progress.is_wanted = False
    yield
    _progress.is_wanted = True


def say(text: str = "", style: str = "") -> None:
    with _progress.aside():
        Console(soft_wrap=True).print(Text(safe(text), style))


def stream(text: str) -> None:
    with _progress.aside():
        _progress.is_wanted = False  # its lines would break into the text
        sys.stdout.write(safe(text))
        sys.stdout.flush()


def warn(text: str) -> None:
    with _progress.aside():
        sys.stderr.write(safe(text) + "\n")


def say_json(data: Any) -> None:
    with _progress.aside():
        sys.stdout.write(json_text(data, ascii_only=True))


def say_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text("-" if cell is None else safe(str(cell))) for cell in row))
    with _progress.aside():
        Console(width=None if sys.stdout.isatty() else 200).print(table)
