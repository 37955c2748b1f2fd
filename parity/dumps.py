"""`parity --dump`: the three questions, asked of tensors that somebody's app wrote down."""

from dataclasses import replace
from pathlib import Path

from context_bins.bundles.bundle import Bundle
from parity import policy
from parity.compare.comparison import Answers, Comparison, compare
from parity.compare.outputs.ladder import ladder_for_dump
from parity.diagnosis.prompt import check_prompt
from parity.diagnosis.stages import diagnose
from parity.history.reading import read_history
from parity.reference.opening import open_reference
from parity.repair.in_the_reference import repair_dump
from parity.report.coverage import unread_files
from parity.report.data import Report
from parity.summary.assembly import Told, most_telling, summarize, with_intermediates
from parity.summary.notes import notes_on_the_dump
from qnn_runner.dump_reader import Dump, read_dump


def check_dump(
    bundle: Bundle,
    folder: str | Path,
    *,
    max_kl: float = policy.MAX_KL,
    intermediates: bool = False,
    reference_device: str = "cpu",
) -> Report:
    """Check a dump against PyTorch. It needs no backend and no prompt."""
    dump = read_dump(Path(folder), bundle)
    reference = open_reference(bundle, reference_device)
    history = read_history(bundle, reference, dump.trace)
    comparison = compare(history, ladder_for_dump(bundle, dump.trace))
    diagnosis = diagnose(comparison, max_kl)
    shown = most_telling(comparison, diagnosis)
    report = summarize([comparison], diagnosis, _told_by(dump, comparison, shown))
    if intermediates:
        report = with_intermediates(report, shown)
    return replace(report, repairs=repair_dump(report, diagnosis))


def _told_by(dump: Dump, comparison: Comparison, shown: Answers | None) -> Told:
    notes, gaps = [*dump.notes, *notes_on_the_dump(comparison)], list(unread_files(dump.unread))
    if shown is None:
        return Told([], [], notes=notes, gaps=gaps)
    history, conversation = comparison.history, shown.viewed.conversation
    ids, length = conversation.ids[: conversation.unbroken].tolist(), conversation.prompt_length
    if len(ids) >= length:
        first_answer = ids[length : conversation.first_turn_length]
        notes += check_prompt(history.bundle, history.reference.checkpoint, ids[:length], first_answer, None).notes
    return Told(ids[:length], ids[length:], notes=notes, gaps=gaps)
