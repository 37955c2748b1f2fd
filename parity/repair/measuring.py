"""Whether a change has brought a bundle nearer to PyTorch."""

from dataclasses import dataclass

import numpy as np

from context_bins.findings import BEST_FIRST, Finding, Verdict
from context_bins.inspection.inspector import Inspection
from context_bins.results.table import Row, Subject, Table
from parity import policy
from parity.report.data import Report


@dataclass(frozen=True)
class Assessment:
    """A bundle's files, and its run on one prompt."""

    inspection: Inspection
    report: Report | None
    problem: str | None = None  # why it could not be run

    @property
    def findings(self) -> list[Finding]:
        return [*self.inspection.findings, *(self.report.findings if self.report else ())]

    @property
    def table(self) -> Table:
        of_the_files = self.inspection.table.having("passed", "failed")
        if self.report:
            return self.report.table.with_rows(of_the_files)
        not_run = Row.blocked(Subject("run"), "It could not be run, so its numbers are unchecked.", self.problem or "")
        return self.inspection.table.with_rows([not_run])

    @property
    def verdict(self) -> Verdict:
        return self.table.verdict

    @property
    def kl(self) -> float | None:
        return self.report.logits.kl if self.report and self.report.logits else None

    def has(self, finding: Finding) -> bool:
        return identity(finding) in map(identity, self.findings)

    def has_more_wrong_than(self, other: "Assessment") -> bool:
        return self._run_rank > other._run_rank or len(self.inspection.findings) > len(other.inspection.findings)

    @property
    def _run_rank(self) -> int:
        """Getting rid of a fault may bring loss or blind spots to light, so those two rank alike."""
        verdict = self.report.verdict if self.report else None
        return (
            len(BEST_FIRST)
            if verdict is None
            else BEST_FIRST.index("degraded" if verdict == "inconclusive" else verdict)
        )


def identity(finding: Finding) -> object:
    about = [finding.values.get(key) for key in ("weight", "config", "field")]
    return finding.origin, finding.cause, finding.shard, finding.layer, finding.module, repr(about)


def paired_kl(before: Assessment, after: Assessment) -> tuple[float, float] | None:
    """The mean KL of each, over the tokens that both were fed in the same graphs. Each run chooses its own answer."""
    if before.report is None or after.report is None:
        return None
    old, new = before.report.kl_by_prefix, after.report.kl_by_prefix
    shared = [prefix for prefix in old if prefix in new]
    if not shared:
        return None
    return float(np.mean([old[each] for each in shared])), float(np.mean([new[each] for each in shared]))


def is_progress(finding: Finding, before: Assessment, after: Assessment) -> bool:
    """The finding is gone, and no unexplained one has taken its place. Or else the logits are clearly nearer."""
    if after.has_more_wrong_than(before):
        return False
    new = [each for each in after.findings if not before.has(each)]
    is_replaced = any(each.cause in (None, "weights-differ") and _place(each) <= _place(finding) for each in new)
    if not after.has(finding) and (finding in before.inspection.findings or not is_replaced):
        return True
    old_kl, new_kl = paired_kl(before, after) or (0, 0)
    return new_kl + policy.FLOAT32_KL < policy.KEPT_KL_SHARE * old_kl


def is_nearer(before: Assessment, after: Assessment, is_for_an_app: bool) -> bool:
    """For changes that have taken findings away.

    Where the KL cannot tell, as with a config that our host does not read, they count only if the graphs are known to
    be the model's. Encodings that suit an app's way of copying bytes may cost our own host some: the app gains.
    """
    old_kl, new_kl = paired_kl(before, after) or (0, 0)
    if abs(new_kl - old_kl) <= policy.NO_KL:
        of_the_run = after.report.findings if after.report else []
        return not any(each.cause is None and each.origin in ("graph", "unknown") for each in of_the_run)
    return new_kl < (old_kl / policy.HELPFUL_KL_SHARE if is_for_an_app else old_kl)


def is_worse(before: Assessment, after: Assessment, is_for_an_app: bool) -> bool:
    old_kl, new_kl = paired_kl(before, after) or (0, 0)
    allowed = old_kl / policy.HELPFUL_KL_SHARE if is_for_an_app else old_kl
    return after.has_more_wrong_than(before) or new_kl > allowed + policy.NO_KL


def _place(finding: Finding) -> tuple[int, float]:
    return finding.shard or 0, finding.layers[1] if finding.layers else float("inf")
