"""`parity --dump`: evidence from tensors that somebody's app wrote down."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from context_bins.bundles.bundle import Bundle
from context_bins.findings import QnnRunnerError
from context_bins.results.bundle_rows import graphs_left_out
from context_bins.results.table import Row, Table
from context_bins.system.files import only_folder_below
from parity import policy
from parity.checks.prompt import check_given_ids, judging_tokenizer
from parity.checks.result import CheckResult
from parity.checks.sampling import CHOICES, check_sampling
from parity.checks.turns import DumpedChat, check_dumped_turns, read_chats, who_chose
from parity.compare.comparison import Comparison, ConversationResult
from parity.compare.inputs.images import refuse_unknown_images
from parity.compare.outputs.targets import targets_for_dump
from parity.compare.rows import unread_file_rows
from parity.compare.true_tokenizer import TrueTokenizer
from parity.diagnosis.stages import Diagnosis
from parity.drive.tokens import TokenPlan, drive
from parity.evidence import MAIN_RUN, Evidence, Recording
from parity.history.saved_state import likeliest_trace
from parity.pipeline import judge
from parity.reference.model import Reference
from parity.reference.opening import open_reference
from parity.repair.trials import repair_in_the_reference
from parity.report.data import RepairTrial, Report
from parity.states.evidence import StateEvidence
from parity.states.genie import GenieEvidence
from parity.states.gguf import GgufEvidence, open_weights
from parity.summary.header_words import with_the_headers_function
from parity.summary.notes import notes_on_the_dump
from qnn_runner.backends.ort import OrtBackend
from qnn_runner.chat import prompt_ids
from qnn_runner.dump_reader import Dump, is_a_dump, read_encoder_calls
from qnn_runner.dump_stream import is_a_stream
from qnn_runner.genie.state import is_genie_state
from qnn_runner.images import look_in
from qnn_runner.states.reading import read_saved
from qnn_runner.tokenizer import load_tokenizer


def check_dump(
    bundle: Bundle,
    folder: str | Path,
    *,
    max_kl: float = policy.MAX_KL,
    intermediates: bool = False,
    reference_device: str = "cpu",
    forced_tokens: bool = False,
    prompt: str | Sequence[int] | None = None,
    raw: bool = False,
    continuation: str | None = None,
    images: Sequence[str | Path] = (),
) -> Report:
    """Check a dump, or what a runtime has saved, against PyTorch. It needs no backend.

    `folder` may also be a file: a dump in one, or that of llama.cpp, GenieX or ExecuTorch's runner.
    Only one that holds no ids takes a `prompt`, and the runner's the `continuation` that it printed.
    With `forced_tokens`, the app did not choose its tokens from the logits alone, and that choice is not judged.
    A state holds no logits and no inner tensors, so it has no KL to limit and no intermediates. Its scope says so.
    `images` are the files that the app was given, one for each call of its encoder.
    """
    found = only_folder_below(Path(folder), lambda each: is_genie_state(each) or is_a_dump(each))
    holds_calls = not found.is_file() or is_a_stream(found)
    if (prompt is not None or continuation) and holds_calls:
        raise QnnRunnerError("A dump takes no prompt or --continuation: nothing is run.")
    encoded = read_encoder_calls(found, bundle) if holds_calls and found.exists() else Dump([], [], [])
    look = look_in(bundle, encoded.trace, images)
    bundle = look.bundle
    if is_genie_state(found):
        return judge(GenieEvidence(bundle, found, reference_device, forced_tokens=forced_tokens), max_kl=None)
    given = [] if prompt is None else prompt_ids(bundle, load_tokenizer(bundle), prompt, raw)
    saved = read_saved(found, bundle, given, continuation)
    weights = open_weights(bundle, reference_device) if bundle.graphs[0].weights_file else None
    reference = weights.reference if weights else open_reference(bundle, reference_device)
    if isinstance(saved, Dump):
        refuse_unknown_images(bundle, saved.trace)
        evidence: Evidence = DumpEvidence(
            bundle, replace(saved, unread=[*encoded.unread, *saved.unread]), reference, forced_tokens
        )
        evidence.look = look
    else:
        trace = likeliest_trace(saved.readings, bundle, reference, given)
        evidence = StateEvidence(saved.runtime, bundle, reference, trace)
    limit = max_kl if isinstance(saved, Dump) else None
    return judge(GgufEvidence(evidence, weights, max_kl) if weights else evidence, limit, intermediates)


class DumpEvidence(Evidence):
    def __init__(self, bundle: Bundle, dump: Dump, reference: Reference, forced_tokens: bool) -> None:
        self.bundle, self._dump, self._reference, self._forced_tokens = bundle, dump, reference, forced_tokens

    def record(self) -> Recording:
        trace = self._dump.trace
        return Recording(trace, self.bundle, self._reference, targets_for_dump(self.bundle, trace))

    def record_further(self, main: Comparison) -> Iterator[tuple[str, Recording]]:
        """Shards that give wrong logits behind our own host too are run again, with all their tensors."""
        for checked in main.conversations:
            if checked.chain and (wrong := checked.chain.twin_fails_at) is not None:
                ids, length = checked.chain.ids.tolist(), checked.sequence.conversation.prompt_length
                with OrtBackend() as backend:
                    trace = drive(self.bundle, backend, TokenPlan(ids[:length], ids[length : wrong + 2])).trace
                targets = targets_for_dump(self.bundle, trace)
                yield "the same ids behind our own host", Recording(trace, self.bundle, self._reference, targets)

    def check(self, comparisons: Mapping[str, Comparison], table: Table) -> CheckResult:
        main = comparisons[MAIN_RUN]
        rows = [*graphs_left_out(self.bundle.graphs), *unread_file_rows(self._dump.unread)]
        results = CheckResult(rows, [*self._dump.notes, *notes_on_the_dump(main)])
        tokenizer = judging_tokenizer(self.bundle, self._reference.checkpoint)
        chats = {checked: read_chats(tokenizer, checked) if tokenizer else [] for checked in main.conversations}
        if self._forced_tokens:
            results += CheckResult([Row.left_out(CHOICES, "not the choice of tokens")])
        else:
            results += check_sampling({checked: who_chose(lines) for checked, lines in chats.items()})
        for checked, lines in chats.items():
            results += self._check_first_prompt(tokenizer, checked, lines) if tokenizer else CheckResult()
        return results + check_dumped_turns([chat for lines in chats.values() for chat in lines], self._reference)

    def _check_first_prompt(
        self, tokenizer: TrueTokenizer, checked: ConversationResult, chats: Sequence[DumpedChat]
    ) -> CheckResult:
        prompt, later = _first_request_and_the_rest(checked)
        conversation = checked.sequence.conversation
        if len(prompt) < conversation.prompt_length:
            return CheckResult()
        if chats:  # whose answers are judged with their turns
            transcript = chats[0].transcript
            return check_given_ids(tokenizer, transcript.ids[: max(len(prompt), transcript.headers[0].stop)], [])
        return check_given_ids(tokenizer, prompt, later[: conversation.first_turn_length - len(prompt)])

    def prompt_and_answer(self, shown: ConversationResult | None) -> tuple[Sequence[int], Sequence[int]]:
        if shown is None:
            return [], []
        prompt, later = _first_request_and_the_rest(shown)
        is_fed_singly = shown.sequence.conversation.steps[0].pipeline.width == 1
        tokenizer = judging_tokenizer(self.bundle, self._reference.checkpoint) if is_fed_singly else None
        for chat in read_chats(tokenizer, shown)[:1] if tokenizer else ():  # only the template shows where it ends
            ids, length = [*prompt, *later], chat.transcript.after_white_space(chat.transcript.headers[0].stop)
            return ids[:length], ids[length:]
        return prompt, later

    def reworded(self, report: Report, comparisons: Mapping[str, Comparison]) -> Report:
        if self.bundle.graphs[0].weights_file or any(
            each.binary and each.binary.program for each in self.bundle.graphs
        ):
            return report  # their runtime is the host
        return replace(report, findings=[*map(with_the_headers_function, report.findings)])

    def try_repairs(self, report: Report, main: Comparison, diagnosis: Diagnosis) -> list[RepairTrial]:
        return repair_in_the_reference(report, diagnosis)


def _first_request_and_the_rest(checked: ConversationResult) -> tuple[list[int], list[int]]:
    conversation = checked.sequence.conversation
    ids = conversation.ids[conversation.main_line].tolist()
    return ids[: conversation.prompt_length], ids[conversation.prompt_length :]
