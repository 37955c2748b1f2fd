"""Judging the further runs of `--thorough`, and the pairs of runs that must agree."""

from collections.abc import Sequence
from dataclasses import dataclass

from context_bins.findings import Finding
from parity import policy
from parity.compare.comparison import Comparison
from parity.compare.outputs.chain import chain_noise
from parity.drive.further_runs import Invariant
from parity.measure import decibels, relative_error
from parity.reference.forward import FreeRun
from parity.report.data import ExtraCheck


@dataclass(frozen=True)
class Judged:
    check: ExtraCheck
    allowed: float  # dB

    @property
    def finding(self) -> Finding:
        evidence = f"The logits agree to {self.check.error} dB, where noise allows {self.allowed} dB."
        return Finding(f"The check that {self.check.name} fails.", evidence=(evidence,))


def check_invariants(main: Comparison, invariants: Sequence[Invariant]) -> list[Judged]:
    if not invariants:
        return []
    reference, bundle, ids = main.history.reference, main.history.bundle, invariants[0].ids
    noisy = FreeRun(reference, chain_noise(reference, bundle, main.targets.precision)).logits(ids)
    floor = float(relative_error(noisy, FreeRun(reference).logits(ids)).max())
    allowed = 2 * policy.FACTOR * floor  # either side may be as far from the truth as a healthy run is
    judged = []
    for invariant in invariants:
        error = float(relative_error(invariant.changed, invariant.unchanged).max())
        judged.append(Judged(ExtraCheck(invariant.name, error <= allowed, decibels(error)), decibels(allowed)))
    return judged


def extra_check(name: str, comparison: Comparison) -> ExtraCheck:
    shards = [shard for checked in comparison.conversations for shard in checked.summaries]
    worst = min((shard.local for shard in shards if shard.local is not None), default=decibels(0))
    return ExtraCheck(name, comparison.is_clean, worst)
