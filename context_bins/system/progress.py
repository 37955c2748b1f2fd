"""Progress of long work, sent to a logger so that only the command line decides what is shown."""

import logging
from collections.abc import Collection, Iterator
from typing import TypeVar

T = TypeVar("T")

COUNTER = "%s (%d of %d)"
LOADING_PYTORCH = "Loading PyTorch and the model"

log = logging.getLogger("qnn_runner")


def track(items: Collection[T], label: str) -> Iterator[T]:
    """It gives no time left, since one loop does not know what the job has still to do."""
    for done, item in enumerate(items, 1):
        log.debug(COUNTER, label, done, len(items))
        yield item
    finished()


def finished() -> None:
    """So that what comes next is not shown under the name of the last piece of work."""
    log.debug("Working")


def about(seconds: float) -> str:
    return f"about {seconds:.0f} s" if seconds < 120 else f"about {seconds / 60:.0f} min"
