"""`parity --dump`: the three questions, asked of tensors that somebody's app wrote down."""

from dataclasses import replace
from pathlib import Path

from context_bins.bundles.bundle import Bundle
from parity import policy
from parity.compare.comparison import Comparison, SequenceChecks, compare
from parity.compare.outputs.targets import targets_for_dump
from parity.diagnosis.prompt import check_prompt
from parity.diagnosis.sampling import check_sampling
from parity.diagnosis.stages import diagnose
from parity.diagnosis.wrong_inputs import Explained
from parity.history.reading import read_history
from parity.mending.remedies import planned_changes
from parity.reference.opening import open_reference
from parity.repair.in_the_reference import repair_dump
from parity.report.coverage import unread_files
from parity.report.data import Report
from parity.states import check_state
from parity.summary.assembly import Told, most_telling, summarize, with_intermediates
from parity.summary.header_words import with_the_headers_function
from parity.summary.notes import notes_on_the_dump
from qnn_runner.dump_reader import Dump, read_dump
from qnn_runner.genie.state import is_genie_state

_OF_THE_APP = ("rope-theta", "rope-scaling", "mask-weak")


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
    """
    if is_genie_state(Path(folder)):
        return check_state(bundle, Path(folder), reference_device, forced_tokens=forced_tokens)
    dump = read_dump(Path(folder), bundle)
    reference = open_reference(bundle, reference_device)
    history = read_history(bundle, reference, dump.trace)
    comparison = compare(history, targets_for_dump(bundle, dump.trace))
    diagnosis = diagnose(comparison, max_kl)
    shown = most_telling(comparison, diagnosis)
    sampling = Explained([], []) if forced_tokens else check_sampling(comparison)
    report = summarize([comparison], diagnosis, _told_by(dump, comparison, shown, sampling))
    if intermediates:
        report = with_intermediates(report, shown)
    findings = [*map(with_the_headers_function, report.findings)]
    planned = planned_changes(findings, bundle)
    # An app's own tables are not the bundle's to mend, whatever config lies beside it.
    planned = [
        None if each.cause in _OF_THE_APP and each.origin == "host" else words
        for each, words in zip(findings, planned, strict=True)
    ]
    return replace(report, findings=findings, repairs=repair_dump(report, diagnosis), planned_changes=planned)


def _told_by(dump: Dump, comparison: Comparison, shown: SequenceChecks | None, sampling: Explained) -> Told:
    notes, gaps = [*dump.notes, *notes_on_the_dump(comparison), *sampling.notes], list(unread_files(dump.unread))
    if shown is None:
        return Told([], [], notes=notes, gaps=gaps)
    history, conversation = comparison.history, shown.sequence.conversation
    ids, length = conversation.ids[conversation.main_line].tolist(), conversation.prompt_length
    if len(ids) >= length:
        first_answer = ids[length : conversation.first_turn_length]
        notes += check_prompt(history.bundle, history.reference.checkpoint, ids[:length], first_answer, None).notes
    return Told(ids[:length], ids[length:], sampling.findings, notes, gaps)
