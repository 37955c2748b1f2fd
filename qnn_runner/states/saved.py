"""A runtime's saved cache, whichever runtime it is."""

from dataclasses import dataclass
from pathlib import Path

from context_bins.contract.tensors import Array


@dataclass(frozen=True, eq=False)
class SavedState:
    path: Path
    history: Array  # the ids of the rows as far as it has them, and perhaps one more. A turn's last may stand twice
    keys: Array  # [layers, H, tokens, D], as floats or codes
    values: Array
    scales: Array | None = None  # of codes, [2, layers, H]. None where the bundle's own hold
    turns: int = 1
    generated: int = 0  # in the last turn, if it says
    is_speculative: bool = False  # then it ends with the prompt

    @property
    def layers(self) -> int:
        return len(self.keys)

    @property
    def tokens(self) -> int:
        return int(self.keys.shape[2])
