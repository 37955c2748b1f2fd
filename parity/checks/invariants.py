"""Judging the further runs of `--thorough`, and the pairs of runs that must agree."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from context_bins.findings import Finding
from context_bins.results.table import Row, Subject, Table
from parity import policy
from parity.checks.result import CheckResult
from parity.compare.comparison import Comparison
from parity.compare.logits.rounding import chain_noise
from parity.drive.further_runs import Invariant
from parity.measure import decibels, relative_error
from parity.reference.forward import FreeRun
from parity.report.data import ExtraCheck


def check_invariants(main: Comparison, invariants: Sequence[Invariant], follows_a_fault: bool) -> CheckResult:
    """A fault that has been found breaks them as a matter of course, and then they are no further finding."""
    if not invariants:
        return CheckResult()
    reference, bundle, ids = main.history.reference, main.history.bundle, invariants[0].ids
    noisy = FreeRun(reference, chain_noise(reference, bundle, main.targets.precision)).logits(ids)
    floor = float(relative_error(noisy, FreeRun(reference).logits(ids)).max())
    allowed = 2 * policy.FACTOR * floor  # either side may be as far from the truth as a healthy run is
    rows, is_told = [], follows_a_fault
    for invariant in invariants:
        error = float(relative_error(invariant.changed, invariant.unchanged).max())
        row = Row.measured(Subject("run", invariant.name), error, allowed)
        if row.status == "failed" and not is_told:
            evidence = f"The logits agree to {decibels(error)} dB, where noise allows {decibels(allowed)} dB."
            finding = Finding(f"The check that {invariant.name} fails.", evidence=(evidence,))
            row, is_told = replace(row, findings=(finding,)), True
        rows.append(row)
    return CheckResult(rows)


def extra_checks(comparisons: Mapping[str, Comparison], table: Table) -> list[ExtraCheck]:
    """The further runs, and then the invariants."""
    checks = []
    for name, comparison in list(comparisons.items())[1:]:
        shards = [shard for checked in comparison.conversations for shard in checked.summaries]
        worst = min((shard.local for shard in shards if shard.local is not None), default=decibels(0))
        checks.append(ExtraCheck(name, comparison.is_clean, worst))
    for row in table.having("passed", "failed", kind="run"):
        checks.append(ExtraCheck(str(row.subject.name), row.status == "passed", decibels(row.error or 0)))
    return checks
