"""What was compared, and the verdict that follows from it. `match` is earned here and nowhere else."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from context_bins.findings import Finding, Verdict, verdict_of
from parity.report.words import counted, numbered, percent


@dataclass(frozen=True)
class Gap:
    """Something that stands in the way of `match`, and what to supply."""

    message: str
    fix: str


@dataclass(frozen=True)
class Coverage:
    """The default covers nothing."""

    shard_count: int = 0  # of the bundle
    shards: tuple[int, ...] = ()  # whose results were compared
    steps: int = 0
    tokens: int = 0
    sensitivity: float | None = None  # the smallest error that would have shown in every compared output
    faint_layers: tuple[int, ...] = ()  # that could be dead without showing
    weighed_blocks: int = 0  # attention and MLP modules that were judged by the direction of the error
    faint_blocks: tuple[str, ...] = ()  # those of them that could be missing without showing
    limits: tuple[str, ...] = ()  # further words for the scope, such as "logits only"
    gaps: tuple[Gap, ...] = ()

    @property
    def earns_match(self) -> bool:
        return bool(self.shards) and not self.gaps

    @property
    def scope(self) -> str:
        if not self.shards or self.sensitivity is None:
            return "no shard's result was compared"
        extent = ", ".join([self._shards_in_words, counted(self.steps, "step"), *self.limits])
        by_direction = "a missing attention or MLP block, or " if self.weighed_blocks else ""
        return f"{extent}; {by_direction}a fault above {percent(self.sensitivity)} would have shown"

    @property
    def _shards_in_words(self) -> str:
        if len(self.shards) < self.shard_count:
            return f"{numbered('shard', self.shards)} of {self.shard_count}"
        return "the one shard" if self.shard_count == 1 else f"all {self.shard_count} shards"

    def to_json(self) -> dict[str, Any]:
        return {"scope": self.scope} | asdict(self)


def verdict(findings: Sequence[Finding], coverage: Coverage) -> Verdict:
    if findings:
        return verdict_of(findings)
    return "match" if coverage.earns_match else "inconclusive"


def unread_files(paths: Sequence[str]) -> Iterator[Gap]:
    """A file that may be a tensor, and was not read as one, could hold the fault."""
    if paths:
        yield Gap(
            f"{counted(len(paths), 'file')} of the dump could not be read as a tensor of this bundle: "
            f"{', '.join(paths[:3])}{' and more' if len(paths) > 3 else ''}.",
            "Name each step_N/shard_K/in|out/<tensor>.raw, with a name that `inspect` lists, or move it out.",
        )
