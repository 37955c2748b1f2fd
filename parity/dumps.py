"""`parity --dump`: the same three questions, asked of tensors that somebody's app wrote down."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from context_bins.bundle import Bundle
from context_bins.findings import Finding, QnnRunnerError
from context_bins.tensors import Array
from parity.forward import Batch, Tap, as_fed, causal_mask
from parity.judge import Judge, Judgement, open_reference
from parity.ladder import ladder_for_dump
from parity.local import output_taps
from parity.measure import decibels, relative_error
from parity.reference import Reference
from parity.report import Outcome, Repair, Report
from parity.runs import MAX_KL, build_report, check_prompt, outcome
from parity.timeline import UNKNOWN
from parity.view import cache_shape
from qnn_runner.dump_reader import read_dump
from qnn_runner.trace import Trace, TracedCall

_VOCABULARY_ROWS = 512
_IN_THE_REFERENCE = (
    "A dump cannot be run again, so the repair ran in the reference: the text after is PyTorch's, and the error "
    "after is what these findings leave unexplained."
)


def check_dump(bundle: Bundle, folder: str | Path, *, max_kl: float = MAX_KL, intermediates: bool = False) -> Report:
    """Check a dump against PyTorch. It needs no backend and no prompt."""
    dump = read_dump(Path(folder), bundle)
    judge = Judge(bundle, open_reference(bundle), ladder_for_dump(bundle, dump.trace))
    recovered = _recovered_ids(judge.reference, dump.trace)
    judgements = judge.trace(dump.trace, recovered)
    if not judgements:
        raise QnnRunnerError(f"{folder} has neither step 0 nor a mask that says how far it has come. Add one of them.")
    judged = _most_telling(judgements, judge)
    judged.notes = [*dump.notes, *_distinct(judgements)]
    if recovered:
        judged.notes.append(
            Finding(
                f"The ids of {len(recovered)} step(s) are not in the dump, and were recovered from shard 1's outputs."
            )
        )
    if any(call.float_ids for call in dump.trace):
        judged.notes.append(Finding("The dump holds the ids as floats. They were read as whole numbers."))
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


def _recovered_ids(reference: Reference, trace: Trace) -> dict[int, Array]:
    """The first layer's values, or the embedding, depend on nothing but the id, so they give it away."""
    calls = [
        call for call in trace if call.graph.embeds and call.graph.entry.name not in call.inputs and _shows_ids(call)
    ]
    if not calls:
        return {}
    table, ids = _vocabulary_rows(reference, calls[0]), {}
    for call in calls:
        rows = np.nan_to_num(_first_rows(call), posinf=0, neginf=0)
        nearest = ((table**2).sum(axis=1) - 2 * rows @ table.T).argmin(axis=1)
        ids[call.step] = np.where(relative_error(rows, table[nearest]) < 0.5, nearest, UNKNOWN)
    return ids


def _shows_ids(call: TracedCall) -> bool:
    graph = call.graph
    needed = [port.new for port in graph.cache if (port.layer, port.kind) == (0, "value")] or [graph.exit]
    return all(spec.name in call.outputs for spec in needed)


def _first_rows(call: TracedCall) -> Array:
    tap = Tap(0, "value" if call.graph.cache else "exit")
    return output_taps(call.graph, call.outputs, range(call.graph.width))[tap].reshape(call.graph.width, -1)


def _vocabulary_rows(reference: Reference, call: TracedCall) -> Array:
    graph, vocabulary, batches = call.graph, np.arange(reference.config.vocab_size), []
    past = np.zeros(cache_shape(graph, 0)[1:], np.float32)
    for ids in np.array_split(vocabulary, -(-len(vocabulary) // _VOCABULARY_ROWS)):
        rows = range(len(ids))
        mask = partial(causal_mask, rows, np.zeros(len(ids), int), 0, None)
        batches.append(
            Batch(graph, rows, rows, ids, *reference.rotary.tables(np.zeros(len(ids))), mask, lambda _: past)
        )
    taps = as_fed(reference, batches, until=0)
    return taps[Tap(0, "value" if graph.cache else "exit")].reshape(len(vocabulary), -1)
