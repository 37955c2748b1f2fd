"""From wrong inputs and local errors to findings, each fault told once."""

from dataclasses import replace

from context_bins.findings import Finding
from parity.batches import Batching
from parity.divergence import locate
from parity.inputs import Mismatch
from parity.ladder import Ladder
from parity.local import LocalCheck, worst_excess
from parity.measure import FACTOR
from parity.rotary import Rotary


class Diagnosis:
    def __init__(self, ladder: Ladder) -> None:
        self._ladder = ladder
        self._findings: list[Finding] = []

    @property
    def findings(self) -> list[Finding]:
        return in_order(self._findings)

    def add_mismatches(self, mismatches: list[Mismatch], shards: list[Batching], rotary: Rotary) -> None:
        self._findings += explain_mismatches(mismatches, shards, rotary)

    def add_check(self, check: LocalCheck) -> None:
        for graph in dict.fromkeys(batch.graph for batch in check.batches):
            if worst_excess(check.errors, check.rows_of(graph)) <= FACTOR:
                continue
            own = check.of([batch for batch in check.batches if batch.graph is graph])
            if not own.passes and not any(finding.shard == graph.shard for finding in self._findings):
                ladder = replace(self._ladder, backend=None) if self._findings else self._ladder
                finding = locate(own, ladder).finding
                where = finding.module or f"layers {finding.layers}"
                self._findings.append(
                    replace(finding, message=f"Shard {graph.shard} diverges from PyTorch in {where}.")
                )


def in_order(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: (finding.step or 0, finding.shard or 0, finding.origin != "host"))


def explain_mismatches(mismatches: list[Mismatch], shards: list[Batching], rotary: Rotary | None) -> list[Finding]:
    findings = []
    for role in dict.fromkeys(mismatch.role for mismatch in mismatches):
        first = min((m for m in mismatches if m.role == role), key=lambda m: (m.step.index, m.view.graph.shard))
        graph = first.view.call(first.step).graph
        message = f"In step {first.step.index}, `{first.tensor}` of shard {graph.shard} {first.problem}."
        findings.append(
            Finding(message, "host", step=first.step.index, graph=graph.kind, shard=graph.shard, tensor=first.tensor)
        )
    return findings
