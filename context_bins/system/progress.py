"""Progress of long work, sent to a logger so that only the command line decides what is shown."""

import logging
import time
from collections.abc import Collection, Iterator
from typing import TypeVar

T = TypeVar("T")

log = logging.getLogger("qnn_runner")


def track(items: Collection[T], label: str) -> Iterator[T]:
    """The time left goes by the items after the first, which often pays for loading."""
    second_started = 0.0
    for done, item in enumerate(items):
        second_started = time.monotonic() if done == 1 else second_started
        left = (time.monotonic() - second_started) / (done - 1) * (len(items) - done) if done > 1 else 0
        log.debug("%s (%d of %d%s)", label, done + 1, len(items), f", {about(left)} left" if left > 10 else "")
        yield item


def about(seconds: float) -> str:
    return f"about {seconds:.0f} s" if seconds < 120 else f"about {seconds / 60:.0f} min"
