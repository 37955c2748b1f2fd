"""Whether a change has helped."""

from collections.abc import Sequence
from dataclasses import dataclass

from context_bins.findings import Finding, Verdict
from parity import policy
from parity.report.data import Report

_BEST_FIRST = ("match", "degraded", "inconclusive", "diverged", None)


@dataclass(frozen=True)
class Checked:
    """A bundle on one prompt."""

    static: Sequence[Finding]  # what shows in its files
    report: Report | None
    problem: str | None = None  # why it could not be run

    @property
    def findings(self) -> list[Finding]:
        return [*self.static, *(self.report.findings if self.report else ())]

    @property
    def verdict(self) -> Verdict:
        return "diverged" if self.static else self.report.verdict if self.report else "inconclusive"

    @property
    def kl(self) -> float | None:
        return self.report.logits.kl if self.report and self.report.logits else None

    @property
    def rank(self) -> int:
        return _BEST_FIRST.index(self.report.verdict if self.report else None)

    def has(self, finding: Finding) -> bool:
        return identity(finding) in map(identity, self.findings)

    def is_worse_than(self, other: "Checked") -> bool:
        """Two runs choose other tokens, so their KL differs somewhat by chance."""
        return (
            self.rank > other.rank
            or len(self.static) > len(other.static)
            or _has_less_kl(other, self, policy.HELPFUL_KL_SHARE)
        )


def identity(finding: Finding) -> object:
    about = [finding.values.get(key) for key in ("weight", "config")]
    return finding.origin, finding.cause, finding.shard, finding.layer, finding.module, repr(about)


def has_helped(finding: Finding, before: Checked, after: Checked) -> bool:
    """The finding is gone, and no unexplained one has taken its place. Or else the logits are nearer."""
    if after.rank > before.rank or len(after.static) > len(before.static):
        return False
    new = [each for each in after.findings if not before.has(each)]
    is_replaced = any(each.cause in (None, "weights-differ") and _place(each) <= _place(finding) for each in new)
    is_gone = not after.has(finding) and (finding in before.static or not is_replaced)
    return is_gone or _has_less_kl(after, before, policy.KEPT_KL_SHARE)


def _place(finding: Finding) -> tuple[int, float]:
    return finding.shard or 0, finding.layers[1] if finding.layers else float("inf")


def _has_less_kl(one: Checked, other: Checked, share: float) -> bool:
    return one.kl is not None and other.kl is not None and one.kl + policy.FLOAT32_KL < share * other.kl
