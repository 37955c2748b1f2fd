"""Progress of long work, sent to a logger so that only the command line decides what is shown."""

import logging
import time
from collections.abc import Collection, Iterator
from typing import TypeVar

T = TypeVar("T")

log = logging.getLogger("qnn_runner")


def track(items: Collection[T], label: str) -> Iterator[T]:
    started = time.monotonic()
    for done, item in enumerate(items):
        left = (time.monotonic() - started) / done * (len(items) - done) if done else 0
        log.debug("%s (%d of %d%s)", label, done + 1, len(items), f", {about(left)} left" if left > 10 else "")
        yield item


def about(seconds: float) -> str:
    return f"about {seconds:.0f} s" if seconds < 120 else f"about {seconds / 60:.0f} min"
