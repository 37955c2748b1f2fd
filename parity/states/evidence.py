"""A saved state as evidence. Each runtime adds what it knows beside its cache."""

from collections.abc import Mapping, Sequence

from context_bins.bundles.bundle import Bundle
from context_bins.results.bundle_rows import graphs_left_out
from context_bins.results.table import Row, Subject, Table
from parity.checks.prompt import check_given_ids, judging_tokenizer
from parity.checks.result import CheckResult
from parity.checks.sampling import CHOICES
from parity.compare.comparison import Comparison, ConversationResult
from parity.compare.outputs.local import LocalCheck
from parity.compare.outputs.targets import ExecutionTargets
from parity.compare.turns import first_prompt_length
from parity.evidence import MAIN_RUN, Evidence, Recording
from parity.history.saved_state import StateTrace
from parity.reference.batch import Precision
from parity.reference.model import Reference
from parity.report.data import Report
from parity.summary.by_shard import for_the_real_shards

_UNSEEN = Row.left_out(
    Subject("output", "logits"),
    "cached keys and values only, so the last layer and the logits were not checked directly",
)


class StateEvidence(Evidence):
    def __init__(self, runtime: str, bundle: Bundle, reference: Reference, trace: StateTrace) -> None:
        self._runtime, self.bundle, self._reference, self._trace = runtime, bundle, reference, trace

    def record(self) -> Recording:
        return self._first_layers(self._trace.state.layers)

    def check(self, comparisons: Mapping[str, Comparison], table: Table) -> CheckResult:
        unseen = CheckResult([*graphs_left_out(self.bundle.graphs), _UNSEEN])
        return unseen + self._check_the_rest(check_of(comparisons[MAIN_RUN]), table)

    def _check_the_rest(self, check: LocalCheck, table: Table) -> CheckResult:
        """Of a state that does not say which tokens its runtime has chosen."""
        results = CheckResult([Row.left_out(CHOICES, "not the choice of tokens")])
        tokenizer = judging_tokenizer(self.bundle, self._reference.checkpoint)
        return results + check_given_ids(tokenizer, self.prompt_and_answer(None)[0], []) if tokenizer else results

    def prompt_and_answer(self, shown: ConversationResult | None) -> tuple[Sequence[int], Sequence[int]]:
        ids, length = self._trace.ids, self._trace.prompt_length
        if not self._trace.state.generated and (
            tokenizer := judging_tokenizer(self.bundle, self._reference.checkpoint)
        ):
            length = first_prompt_length(tokenizer, ids)
        return ids[:length], ids[length:]

    def reworded(self, report: Report, comparisons: Mapping[str, Comparison]) -> Report:
        return for_the_real_shards(report, self.bundle, check_of(comparisons[MAIN_RUN]), self._runtime)

    def _first_layers(self, count: int) -> Recording:
        whole = self._trace.whole
        targets = ExecutionTargets(self._runtime, Precision.of(whole, "float16"), whole.graphs)
        return Recording(self._trace.calls(count), whole, self._reference, targets)


def check_of(comparison: Comparison) -> LocalCheck:
    return comparison.conversations[0].checks[0]
