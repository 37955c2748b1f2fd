"""More that differs in the graphs than any few mistakes explain."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ManyWeights:
    observation: str
    values: Mapping[str, Any]  # of the first fault among them
