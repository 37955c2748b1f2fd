"""Which of two findings comes first: the earlier step, then the earlier shard, then its inputs before its outputs."""

from collections.abc import Iterable

from context_bins.findings import Finding


def when(finding: Finding) -> tuple[int, int, bool]:
    return finding.step or 0, finding.shard or 0, finding.origin != "host"


def in_order(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=when)


def is_before(finding: Finding, other: Finding) -> bool:
    """Or at the same place."""
    return when(finding) <= when(other)
