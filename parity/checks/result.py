"""What a check gives."""

from collections.abc import Sequence
from dataclasses import dataclass

from context_bins.findings import Finding
from context_bins.results.table import Row


@dataclass(frozen=True)
class CheckResult:
    rows: Sequence[Row] = ()
    notes: Sequence[Finding] = ()

    def __add__(self, other: "CheckResult") -> "CheckResult":
        return CheckResult([*self.rows, *other.rows], [*self.notes, *other.notes])
