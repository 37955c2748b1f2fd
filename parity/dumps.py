"""`parity --dump`: evidence from tensors that somebody's app wrote down."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from context_bins.bundles.bundle import Bundle
from context_bins.results.bundle_rows import graphs_left_out
from context_bins.results.table import Row, Table
from parity import policy
from parity.checks.prompt import check_prompt
from parity.checks.result import CheckResult
from parity.checks.sampling import CHOICES, check_sampling
from parity.compare.comparison import Comparison, ConversationResult
from parity.compare.outputs.targets import targets_for_dump
from parity.compare.rows import unread_file_rows
from parity.diagnosis.stages import Diagnosis
from parity.evidence import MAIN_RUN, Evidence, Recording
from parity.genie import GenieEvidence
from parity.pipeline import judge
from parity.reference.opening import open_reference
from parity.repair.trials import repair_in_the_reference
from parity.report.data import RepairTrial, Report
from parity.summary.header_words import with_the_headers_function
from parity.summary.notes import notes_on_the_dump
from qnn_runner.dump_reader import read_dump
from qnn_runner.genie.state import is_genie_state


def check_dump(
    bundle: Bundle,
    folder: str | Path,
    *,
    max_kl: float = policy.MAX_KL,
    intermediates: bool = False,
    reference_device: str = "cpu",
    forced_tokens: bool = False,
) -> Report:
    """Check a dump, or a state that Genie saved, against PyTorch. It needs no backend and no prompt.

    With `forced_tokens`, the app did not choose its tokens from the logits alone, and that choice is not judged.
    A state holds no logits and no inner tensors, so it has no KL to limit and no intermediates. Its scope says so.
    """
    if is_genie_state(Path(folder)):
        return judge(GenieEvidence(bundle, Path(folder), reference_device, forced_tokens=forced_tokens), max_kl=None)
    return judge(DumpEvidence(bundle, Path(folder), reference_device, forced_tokens), max_kl, intermediates)


class DumpEvidence(Evidence):
    def __init__(self, bundle: Bundle, folder: Path, reference_device: str, forced_tokens: bool) -> None:
        self.bundle, self._forced_tokens = bundle, forced_tokens
        self._dump = read_dump(folder, bundle)
        self._reference = open_reference(bundle, reference_device)

    def record(self) -> Recording:
        trace = self._dump.trace
        return Recording(trace, self.bundle, self._reference, targets_for_dump(self.bundle, trace))

    def check(self, comparisons: Mapping[str, Comparison], table: Table) -> CheckResult:
        main = comparisons[MAIN_RUN]
        rows = [*graphs_left_out(self.bundle.graphs), *unread_file_rows(self._dump.unread)]
        results = CheckResult(rows, [*self._dump.notes, *notes_on_the_dump(main)])
        if self._forced_tokens:
            results += CheckResult([Row.left_out(CHOICES, "not the choice of tokens")])
        else:
            results += check_sampling(main)
        for sequence in main.conversations:
            results += self._check_first_turn(sequence)
        return results

    def _check_first_turn(self, checked: ConversationResult) -> CheckResult:
        prompt, later = self.prompt_and_answer(checked)
        conversation = checked.sequence.conversation
        if len(prompt) < conversation.prompt_length:
            return CheckResult()
        answer = later[: conversation.first_turn_length - len(prompt)]
        return check_prompt(self.bundle, self._reference.checkpoint, prompt, answer, text=None)

    def prompt_and_answer(self, shown: ConversationResult | None) -> tuple[Sequence[int], Sequence[int]]:
        if shown is None:
            return [], []
        conversation = shown.sequence.conversation
        ids = conversation.ids[conversation.main_line].tolist()
        return ids[: conversation.prompt_length], ids[conversation.prompt_length :]

    def reworded(self, report: Report, comparisons: Mapping[str, Comparison]) -> Report:
        return replace(report, findings=[*map(with_the_headers_function, report.findings)])

    def try_repairs(self, report: Report, main: Comparison, diagnosis: Diagnosis) -> list[RepairTrial]:
        return repair_in_the_reference(report, diagnosis)
