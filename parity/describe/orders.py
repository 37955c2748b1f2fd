"""The regular orders that values get into when they are packed in one way and read in another."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from context_bins.contract.tensors import Array


@dataclass(frozen=True)
class Order:
    """It repeats itself in each run of `period` places."""

    how: Literal["interleaved", "deinterleaved", "reversed", "halves exchanged"]
    period: int

    def sources(self, count: int) -> Array:
        """For each place, the one that its value has come from."""
        runs = np.arange(count).reshape(-1, self.period)
        halves, pairs = runs.reshape(len(runs), 2, -1), runs.reshape(len(runs), -1, 2)
        moved = {
            "interleaved": halves.swapaxes(1, 2),
            "deinterleaved": pairs.swapaxes(1, 2),
            "reversed": runs[:, ::-1],
            "halves exchanged": halves[:, ::-1],
        }
        return moved[self.how].ravel()

    @property
    def words(self) -> str:
        half = self.period // 2
        how = {
            "interleaved": f"j and j + {half} have become neighbours",
            "deinterleaved": f"neighbours have become j and j + {half}",
            "reversed": "the order is reversed",
            "halves exchanged": f"j and j + {half} are exchanged",
        }
        return f"in each run of {self.period}, {how[self.how]}"


# The two 4-bit codes of a byte exchanged, AWQ's words of 8 codes, and GGML's blocks of 32.
PACKINGS = (
    Order("halves exchanged", 2),
    *(Order(how, period) for period in (8, 32) for how in ("interleaved", "deinterleaved")),
)


def orders_of(count: int) -> Iterator[Order]:
    for period in (period for period in range(2, count + 1, 2) if count % period == 0):
        yield Order("halves exchanged", period)
        if period > 2:
            yield from (Order(how, period) for how in ("interleaved", "deinterleaved", "reversed"))
