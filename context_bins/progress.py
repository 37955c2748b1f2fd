"""Progress of long work, sent to a logger so that only the command line decides what is shown."""

import logging
from collections.abc import Collection, Iterator
from typing import TypeVar

T = TypeVar("T")

log = logging.getLogger("qnn_runner")


def track(items: Collection[T], label: str) -> Iterator[T]:
    for done, item in enumerate(items):
        log.debug("%s (%d of %d)", label, done + 1, len(items))
        yield item
