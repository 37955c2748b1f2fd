"""Printing. Text from users and files stays text: no markup is read in it, and control characters are spelled out."""

import logging
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from context_bins.system.files import json_text
from context_bins.system.progress import log
from context_bins.system.text import spelled_out

_QUIET_SECONDS = 5  # between progress lines in a log file


def safe(text: str) -> str:
    encoding = sys.stdout.encoding or "utf-8"
    return spelled_out(text).encode(encoding, "backslashreplace").decode(encoding)


class _Progress(logging.Handler):
    """On a terminal, one line that rewrites itself. Elsewhere, a line now and then."""

    def __init__(self) -> None:
        super().__init__()
        self._showing, self._last = False, time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno > logging.DEBUG:
            warn(record.getMessage())
        elif sys.stderr.isatty():
            sys.stderr.write(f"\r\x1b[K{safe(record.getMessage())[:78]}")
            self._showing = True
        elif time.monotonic() - self._last > _QUIET_SECONDS:
            warn(record.getMessage())
            self._last = time.monotonic()
        sys.stderr.flush()

    def clear(self) -> None:
        if self._showing:
            sys.stderr.write("\r\x1b[K")
            sys.stderr.flush()
        self._showing = False


_progress = _Progress()


@contextmanager
def showing_progress() -> Iterator[None]:
    log.setLevel(logging.DEBUG)
    log.propagate = False
    log.addHandler(_progress)
    try:
        yield
    finally:
        log.removeHandler(_progress)
        _progress.clear()


def say(text: str = "", style: str = "") -> None:
    _progress.clear()
    Console(soft_wrap=True).print(Text(safe(text), style))


def stream(text: str) -> None:
    _progress.clear()
    if sys.stdout.isatty():
        log.setLevel(logging.INFO)  # a progress line would rub the text out
    sys.stdout.write(safe(text))
    sys.stdout.flush()


def warn(text: str) -> None:
    _progress.clear()
    sys.stderr.write(safe(text) + "\n")


def say_json(data: Any) -> None:
    _progress.clear()
    sys.stdout.write(json_text(data, ascii_only=True))


def say_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text("-" if cell is None else safe(str(cell))) for cell in row))
    _progress.clear()
    Console(width=None if sys.stdout.isatty() else 200).print(table)
