"""Evidence from our own scheduler, which can run whatever else is needed."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from context_bins.bundles.bundle import Bundle
from context_bins.bundles.genie import find_genie_config
from context_bins.findings import Finding
from context_bins.results.bundle_rows import binaries_left_out, graphs_left_out
from context_bins.results.table import Table
from context_bins.system.progress import track
from parity import policy
from parity.basis.rebased import Basis, Rebased, basis_of
from parity.checks.invariants import check_invariants, extra_checks
from parity.checks.prompt import check_ending, check_prompt
from parity.checks.result import CheckResult
from parity.compare.comparison import Comparison, ConversationResult, compare
from parity.compare.outputs.targets import targets_for_run
from parity.diagnosis.stages import Diagnosis
from parity.drive import further_runs, tokens
from parity.drive.one_shard import one_shard
from parity.drive.tokens import RecordedRun, TokenPlan
from parity.evidence import MAIN_RUN, Evidence, Recording
from parity.history.reading import read_history
from parity.reference.model import Reference
from parity.repair.trials import rerun_without_faults
from parity.report.data import RepairTrial, Report
from parity.summary.genie_words import in_the_configs_words
from qnn_runner.backends.fit import Fit
from qnn_runner.backends.protocol import Backend
from qnn_runner.scheduler import Scheduler

_NO_REPAIR = Finding("No repair was tried: it would read the model from disk again for every token.")


@dataclass(frozen=True)
class RunOptions:
    """The arguments of `check_run`."""

    plan: TokenPlan
    text: str | None  # that the prompt's ids were made of
    shard: int | None
    thorough: bool
    repairs: bool


class OwnRun(Evidence):
    def __init__(
        self,
        bundle: Bundle,
        backend: Backend,
        reference: Reference,
        options: RunOptions,
        existing_run: RecordedRun | None,
    ) -> None:
        """`existing_run` is the run, if it has been made already."""
        self.bundle, self._backend, self._reference, self._options = bundle, backend, reference, options
        self._run = existing_run or self._drive(options.plan)
        self.measures_costs = options.repairs and not options.shard

    def record(self) -> Recording:
        return self._recording(self._run)

    def record_instead(self, first: Comparison) -> Recording | None:
        """PyTorch feeds a later shard in its own basis. The first shard shows whether the stream is in another.

        If so, the run is made again with a reference in that basis, and both replace the first ones from here on.
        """
        if self._options.shard in (None, 1) or first.is_clean:
            return None
        run = one_shard(self.bundle, self._backend, self._reference, 1, self._options.plan)
        history = read_history(self.bundle, self._reference, run.trace, run.known_ids)
        stream = basis_of(compare(history, first.targets).history.reference).hidden
        if stream is None or stream.is_partial:
            return None
        self._reference = Rebased(self._reference, Basis(stream))
        self._run = self._drive(self._options.plan)
        return self.record()

    def record_further(self, main: Comparison) -> Iterator[tuple[str, Recording]]:
        plans = dict(further_runs.thorough_runs(self.bundle) if self._options.thorough else ())
        if not self._options.shard and _needs_more_tokens(main):
            prose = further_runs.run_on_prose(self.bundle)
            plans[f"{len(prose.prompt)} more tokens"] = prose
        is_cheap = main.is_clean and further_runs.runs_are_cheap(self.bundle, self._backend)
        plans |= further_runs.other_graphs(self.bundle, self._run.trace, is_cheap)
        for name in track(plans, "Further runs"):
            yield name, replace(self._recording(self._drive(plans[name])), targets=main.targets)

    def check(self, comparisons: Mapping[str, Comparison], table: Table) -> CheckResult:
        bundle, run, shard = self.bundle, self._run, self._options.shard
        other_shards = graphs_left_out(graph for graph in bundle.graphs if shard not in (None, graph.shard))
        results = CheckResult([*other_shards, *binaries_left_out(bundle, self._backend.runs_binaries)], run.notes)
        results += check_ending(run.cut_off_by)
        results += check_prompt(bundle, self._reference, run.prompt, run.ids, self._options.text)
        if self._options.thorough:
            invariants = further_runs.invariants(bundle, self._backend)
            results += check_invariants(comparisons[MAIN_RUN], invariants, follows_a_fault=bool(table.faults))
        if table.faults and self._options.repairs and not shard and self._reads_from_disk():
            results += CheckResult(notes=[_NO_REPAIR])
        return results

    def prompt_and_answer(self, shown: ConversationResult | None) -> tuple[Sequence[int], Sequence[int]]:
        return self._run.prompt, self._run.ids

    def reworded(self, report: Report, comparisons: Mapping[str, Comparison]) -> Report:
        genie = find_genie_config(self.bundle.folder)
        if genie and genie.settings.rope == self.bundle.settings.rope:  # our own host took RoPE from there
            findings = [in_the_configs_words(each, self.bundle) for each in report.findings]
            report = replace(report, findings=findings)
        return replace(report, checks=extra_checks(comparisons, report.table)) if self._options.thorough else report

    def try_repairs(self, report: Report, main: Comparison, diagnosis: Diagnosis) -> list[RepairTrial]:
        reference = main.history.reference
        is_wanted = self._options.repairs and not (self._options.shard or main.is_clean)
        if not is_wanted or basis_of(reference).rests_on_the_rows or self._reads_from_disk():
            return []
        drive = partial(tokens.drive, plan=self._options.plan)
        return rerun_without_faults(self.bundle, self._backend, reference, diagnosis.faults, drive, report.outcome)

    def _drive(self, plan: TokenPlan) -> RecordedRun:
        if self._options.shard:
            return one_shard(self.bundle, self._backend, self._reference, self._options.shard, plan)
        return tokens.drive(self.bundle, self._backend, plan)

    def _recording(self, run: RecordedRun) -> Recording:
        targets = targets_for_run(self.bundle, self._backend)
        return Recording(run.trace, self.bundle, self._reference, targets, run.known_ids)

    def _reads_from_disk(self) -> bool:
        return Scheduler(self.bundle, self._backend).fit is Fit.FROM_DISK


def _needs_more_tokens(comparison: Comparison) -> bool:
    """No fault has shown, and a longer run could vouch for more."""
    [checked] = comparison.conversations
    has_faint_blocks = any(block.is_below_noise for blocks in checked.blocks.values() for block in blocks)
    enough = min(policy.ENOUGH_TOKENS, comparison.history.bundle.context) / 2  # the longer run would double them
    return comparison.is_clean and len(checked.sequence.conversation.ids) < enough and has_faint_blocks
