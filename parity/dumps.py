"""`parity --dump`: the same three questions, asked of tensors that somebody's app wrote down."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from context_bins.bundles.bundle import Bundle
from context_bins.findings import Finding, QnnRunnerError
from parity.compare.comparison import Judge, Judgement, open_reference
from parity.compare.outputs.ladder import ladder_for_dump
from parity.history.missing_inputs import recovered_ids
from parity.measure import decibels
from parity.report.data import Outcome, Repair, Report
from parity.runs import MAX_KL, build_report, check_prompt, outcome
from qnn_runner.dump_reader import read_dump
from qnn_runner.trace import Trace

_IN_THE_REFERENCE = (
    "A dump cannot be run again, so the repair ran in the reference: the text after is PyTorch's, and the error "
    "after is what these findings leave unexplained."
)
_ONLY_INPUTS = Finding(
    "No output could be compared with PyTorch, so the verdict is about the inputs alone.",
    fix="Dump outputs too, from step 0 on or with the cache inputs.",
)


def check_dump(
    bundle: Bundle,
    folder: str | Path,
    *,
    max_kl: float = MAX_KL,
    intermediates: bool = False,
    reference_device: str = "cpu",
) -> Report:
    """Check a dump against PyTorch. It needs no backend and no prompt."""
    dump = read_dump(Path(folder), bundle)
    judge = Judge(bundle, open_reference(bundle, reference_device), ladder_for_dump(bundle, dump.trace))
    recovered = recovered_ids(judge.reference, dump.trace)
    judgements = judge.trace(dump.trace, recovered)
    if not judgements:
        raise QnnRunnerError(f"{folder} has neither step 0 nor a mask that says how far it has come. Add one of them.")
    fed = any(spec.name in call.inputs for call in dump.trace for spec in call.graph.inputs if spec != call.graph.entry)
    if not (fed or judge.diagnosis.findings or any(each.checks or each.logits for each in judgements)):
        raise QnnRunnerError(f"Nothing in {folder} can be checked. Add the ids, or the first shard's outputs.")
    judged = _most_telling(judgements, judge)
    judged.notes = [*dump.notes, *_distinct(judgements), *_about_the_ids(dump.trace, len(recovered))]
    if not any(each.checks or each.logits for each in judgements):
        judged.notes.insert(0, _ONLY_INPUTS)
    conversation = judged.conversation
    ids, length = conversation.ids[: conversation.unbroken].tolist(), conversation.prompt_length
    first_turn = next(
        (step.start for step in conversation.steps if step.start > length and step.pipeline.width > 1), None
    )
    judged.notes += check_prompt(judge, ids[:length] if len(ids) >= length else [], ids[length:first_turn], None)[1]
    report = build_report(judge, judged, ids[:length], ids[length:], max_kl, intermediates)
    if not any(fault.finding.cause for fault in judge.diagnosis.faults):
        return report
    after = Outcome(decibels(judge.diagnosis.unexplained), None, report.reference)
    return replace(
        report, repairs=[Repair(list(range(len(report.findings))), _IN_THE_REFERENCE, outcome(report), after)]
    )


def _about_the_ids(trace: Trace, recovered: int) -> Iterator[Finding]:
    if recovered:
        yield Finding(f"The ids of {recovered} step(s) are not in the dump, and were recovered from shard 1's outputs.")
    if any(call.float_ids for call in trace):
        yield Finding("The dump holds the ids as floats. They were read as whole numbers.")


def _distinct(judgements: list[Judgement]) -> list[Finding]:
    return list({note.message: note for each in judgements for note in each.notes}.values())


def _most_telling(judgements: list[Judgement], judge: Judge) -> Judgement:
    """The conversation with the first finding, or else the one that drifted furthest."""
    first = next((finding.step for finding in judge.diagnosis.findings), None)
    return max(
        judgements,
        key=lambda each: (
            any(step.index == first for step in each.conversation.steps),
            each.logits.kl if each.logits else -1,
        ),
    )
