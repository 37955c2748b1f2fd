"""Where traces come from: a run of our own, an app's dump, Genie, a hosted device. The pipeline never asks which."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from context_bins.bundles.bundle import Bundle
from context_bins.contract.tensors import Array
from context_bins.results.table import Table
from parity.checks.result import CheckResult
from parity.compare.comparison import Comparison, ConversationResult, OutputsByShardAndStep
from parity.compare.outputs.targets import ExecutionTargets
from parity.diagnosis.stages import Diagnosis
from parity.reference.model import Reference
from parity.report.data import RepairTrial, Report
from qnn_runner.images import Look
from qnn_runner.trace import Trace

MAIN_RUN = ""  # the name of the run on the user's own tokens


@dataclass(frozen=True)
class Recording:
    """A trace, with all that it takes to compare it."""

    trace: Trace
    bundle: Bundle  # whose graphs its calls are of
    reference: Reference
    targets: ExecutionTargets
    known_ids: Mapping[int, Array] = field(default_factory=dict)  # by step, those that no call shows
    outputs: OutputsByShardAndStep | None = None  # to be judged in place of the trace's own


class Evidence(ABC):
    """`pipeline.judge` calls these in the order in which they stand."""

    bundle: Bundle  # as the user has it
    look: Look | None = None  # where the prompt has images
    measures_costs = True  # of the faults, which takes shards that have fed one another

    @abstractmethod
    def record(self) -> Recording:
        """The user's own tokens."""

    def record_instead(self, first: Comparison) -> Recording | None:
        """Where comparing has shown that the first recording cannot be judged as it is."""
        return None

    def record_further(self, main: Comparison) -> Iterable[tuple[str, Recording]]:
        """Runs that reach what the user's tokens do not, each under words that complete "the run with ..."."""
        return ()

    @abstractmethod
    def check(self, comparisons: Mapping[str, Comparison], table: Table) -> CheckResult:
        """What this evidence leaves out, and what it shows beside tensors. `table` holds the calls' results."""

    @abstractmethod
    def prompt_and_answer(self, shown: ConversationResult | None) -> tuple[Sequence[int], Sequence[int]]:
        """The ids of the prompt and of the answer, for the conversation that the report shows."""

    def reworded(self, report: Report, comparisons: Mapping[str, Comparison]) -> Report:
        """In the terms of whoever has this evidence. The table stays as it is."""
        return report

    def try_repairs(self, report: Report, main: Comparison, diagnosis: Diagnosis) -> list[RepairTrial]:
        """What taking the faults away would recover."""
        return []
