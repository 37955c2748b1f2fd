"""Any evidence of a GGUF: judged against PyTorch with the file's own weights, and the file against the checkpoint."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from context_bins.bundles.bundle import Bundle
from context_bins.inspection.inspector import Inspection
from context_bins.results.table import Table
from parity.checks.gguf import check_file, check_loss
from parity.checks.result import CheckResult
from parity.compare.comparison import Comparison, ConversationResult
from parity.compare.weights.stored import StoredWeights
from parity.evidence import Evidence, Recording
from parity.reference.opening import open_reference
from parity.report.data import Report
from parity.summary.llama_words import in_llama_cpps_words


def open_weights(bundle: Bundle, reference_device: str = "cpu") -> StoredWeights:
    return StoredWeights(open_reference(bundle, reference_device), bundle.graphs[0])


def with_the_file_checked(inspection: Inspection, bundle: Bundle) -> Inspection:
    """For `inspect`, which needs PyTorch only here: to know the checkpoint's weights."""
    weights = open_weights(bundle)
    results = check_file(bundle, weights)
    rows = [replace(row, findings=(*in_llama_cpps_words(row.findings, bundle, weights.plain),)) for row in results.rows]
    return replace(inspection, table=inspection.table.with_rows(rows), notes=[*inspection.notes, *results.notes])


class GgufEvidence(Evidence):
    """`run` has the reference of those `weights`. So what is left in it is the runtime's, or a key's."""

    def __init__(self, run: Evidence, weights: StoredWeights, max_kl: float) -> None:
        self.bundle, self._run, self._weights, self._max_kl = run.bundle, run, weights, max_kl

    def record(self) -> Recording:
        return self._run.record()

    def check(self, comparisons: Mapping[str, Comparison], table: Table) -> CheckResult:
        results = self._run.check(comparisons, table) + check_file(self.bundle, self._weights)
        if table.with_rows(results.rows).faults:
            return results
        prompt, answer = self._run.prompt_and_answer(next(iter(comparisons.values())).conversations[0])
        return results + check_loss(self._weights, [*prompt, *answer], self._max_kl)

    def prompt_and_answer(self, shown: ConversationResult | None) -> tuple[Sequence[int], Sequence[int]]:
        return self._run.prompt_and_answer(shown)

    def reworded(self, report: Report, comparisons: Mapping[str, Comparison]) -> Report:
        report = self._run.reworded(report, comparisons)
        findings, notes = (
            in_llama_cpps_words(each, self.bundle, self._weights.plain) for each in (report.findings, report.notes)
        )
        return replace(report, findings=findings, notes=notes)
