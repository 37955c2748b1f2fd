"""Weights that differ from the checkpoint's, apart from any run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from parity.compare.weights.differences import Difference
    from parity.reference.model import Reference


@dataclass(frozen=True)
class ReadWeights:
    """One weight of a file, or several for which one map holds."""

    reference: Reference
    alike: Sequence[Difference]


@dataclass(frozen=True)
class ManyWeights:
    """More of them than any few mistakes explain."""

    observation: str
    values: Mapping[str, Any]  # of the first fault among them
