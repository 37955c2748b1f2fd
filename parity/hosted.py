"""`parity` on backends too slow to generate: the host makes every call's inputs, and they run them all at once."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from context_bins.bundles.bundle import Bundle
from context_bins.findings import BEST_FIRST, Finding, distinct
from context_bins.results.bundle_rows import graphs_left_out
from context_bins.results.table import Table
from context_bins.system.progress import log
from parity import policy
from parity.checks.prompt import check_prompt
from parity.checks.result import CheckResult
from parity.compare.comparison import Comparison, ConversationResult
from parity.compare.outputs.targets import targets_for_run
from parity.drive.all_at_once import collect, submit
from parity.drive.further_runs import other_graphs
from parity.drive.tokens import RecordedRun, TokenPlan, drive
from parity.evidence import MAIN_RUN, Evidence, Recording
from parity.pipeline import judge
from parity.reference.model import Reference
from parity.reference.opening import open_reference
from parity.repair.stand_in import WithPyTorch
from parity.report.data import DeviceSummary, Report
from parity.runs import check_shard
from qnn_runner.backends.ort import OrtBackend
from qnn_runner.backends.protocol import Backend
from qnn_runner.chat import Chat
from qnn_runner.templates import DEFAULT_PROMPT

_FED_BY_THE_HOST = Finding(
    "The tokens and every call's inputs were computed on the host. Each shard is judged on those, so a device's "
    "errors do not accumulate from shard to shard or token to token."
)
_FED_BY_THE_DEVICE = Finding(
    "On inputs from PyTorch, the first step differed, as it also does for healthy shards with rotated weights. So the "
    "shards ran again on each other's results, for the prompt and one token, and only that run is judged."
)


def check_hosted(
    bundle: Bundle,
    backends: Sequence[Backend],
    prompt: str | Sequence[int] = DEFAULT_PROMPT,
    limit: int = 16,
    *,
    raw: bool = False,
    shard: int | None = None,
    max_kl: float = policy.MAX_KL,
    reference_device: str = "cpu",
) -> Report:
    """One report with a column for each backend. Its details are those of the first with the worst verdict."""
    check_shard(bundle, shard)
    reference = open_reference(bundle, reference_device)
    plan = TokenPlan(Chat(bundle, OrtBackend()).prompt_ids(prompt, raw), None, limit)
    runs = {MAIN_RUN: _on_the_host(bundle, reference, plan)}
    for name, other in other_graphs(bundle, runs[MAIN_RUN].trace, is_cheap=False).items():
        runs[name] = _on_the_host(bundle, reference, other)

    text = prompt if isinstance(prompt, str) and not raw else None
    started = [HostedRun(bundle, backend, reference, runs, text, shard) for backend in backends]
    return _side_by_side([judge(evidence, None if shard else max_kl) for evidence in started])


def _on_the_host(bundle: Bundle, reference: Reference, plan: TokenPlan) -> RecordedRun:
    without_source = {graph.shard for graph in bundle.graphs if not graph.source}
    with WithPyTorch(OrtBackend(), reference, without_source) as host:
        return drive(bundle, host, plan)


class HostedRun(Evidence):
    """The host's runs, by name, with each call made again on the device. Making one submits those calls."""

    measures_costs = False

    def __init__(
        self,
        bundle: Bundle,
        backend: Backend,
        reference: Reference,
        runs: Mapping[str, RecordedRun],
        text: str | None,
        shard: int | None,
    ) -> None:
        self.bundle, self._backend, self._reference = bundle, backend, reference
        self._runs, self._text, self._shard = dict(runs), text, shard
        self._is_fed_by_the_device = False
        # Looking inside a graph there would take a job for each look.
        self._targets = replace(targets_for_run(bundle, backend), backend=None)
        chosen = {name: [call for call in run.trace if shard in (None, call.graph.shard)] for name, run in runs.items()}
        self._submitted = submit(backend, chosen)

    def record(self) -> Recording:
        return self._collected(MAIN_RUN)

    def record_instead(self, first: Comparison) -> Recording | None:
        """The prompt and one token, with each call waiting for the one before."""
        if all(graph.source for graph in self.bundle.graphs) or not _may_be_another_basis(first):
            return None
        log.info("To rule out rotated weights, the shards now run on %s one after another.", self._backend.name)
        main = self._runs[MAIN_RUN]
        has_room = len(main.prompt) < self.bundle.context
        run = drive(self.bundle, self._backend, TokenPlan(main.prompt, main.ids[:1] if has_room else [], limit=2))
        self._runs, self._is_fed_by_the_device = {MAIN_RUN: run}, True
        outputs = {call.step: call.outputs for call in run.trace if call.graph.shard == self._shard}
        only_that_shard = {self._shard: outputs} if self._shard else None
        return Recording(run.trace, self.bundle, self._reference, self._targets, outputs=only_that_shard)

    def record_further(self, main: Comparison) -> Iterator[tuple[str, Recording]]:
        return ((name, self._collected(name)) for name in self._runs if name != MAIN_RUN)

    def check(self, comparisons: Mapping[str, Comparison], table: Table) -> CheckResult:
        if self._is_fed_by_the_device:
            results = CheckResult(graphs_left_out(self.bundle.graphs), [_FED_BY_THE_DEVICE])
        else:
            other_shards = [graph for graph in self.bundle.graphs if self._shard not in (None, graph.shard)]
            results = CheckResult(graphs_left_out(other_shards), [_FED_BY_THE_HOST])
        return results + check_prompt(self.bundle, self._reference, *self.prompt_and_answer(None), self._text)

    def prompt_and_answer(self, shown: ConversationResult | None) -> tuple[Sequence[int], Sequence[int]]:
        return self._runs[MAIN_RUN].prompt, self._runs[MAIN_RUN].ids

    def _collected(self, name: str) -> Recording:
        outputs = collect(self._backend, self._submitted[name])
        return Recording(self._runs[name].trace, self.bundle, self._reference, self._targets, outputs=outputs)


def _may_be_another_basis(comparison: Comparison) -> bool:
    """That shows in the first step. Only the shards themselves can then make inputs that suit them."""
    looks_rotated = any(checked.drift.in_another_basis for checked in comparison.conversations)
    return looks_rotated or any(step == 0 for step, _ in comparison.wrong_calls)


def _side_by_side(reports: Sequence[Report]) -> Report:
    main = max(reports, key=lambda report: BEST_FIRST.index(report.verdict))
    findings = [
        finding if finding.origin == "prompt" else replace(finding, device=report.backend)
        for report in reports
        for finding in report.findings
    ]
    devices = [
        DeviceSummary(report.backend, report.verdict, {each.shard: each.local for each in report.shards})
        for report in reports
    ]
    return replace(main, findings=distinct(findings), planned_changes=[], devices=devices)
