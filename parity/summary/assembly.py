"""This room's entry: the table, the comparisons and their diagnosis as one report."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

from context_bins.findings import Finding, distinct
from context_bins.results.table import Table
from parity.compare.comparison import Comparison, ConversationResult
from parity.diagnosis.stages import Diagnosis
from parity.report.data import Prefix, Report, ShardSummary
from parity.report.failures import noting_failure
from parity.summary.notes import notes_on_assumptions
from parity.summary.texts import generation, reference_ids
from qnn_runner.chat import stop_ids
from qnn_runner.tokenizer import load_tokenizer


def conversation_to_show(comparison: Comparison, diagnosis: Diagnosis) -> ConversationResult | None:
    """The conversation that the report shows: that of the first finding, or else the one that drifted furthest."""
    first_step = diagnosis.findings[0].step if diagnosis.findings else None

    def interest(checked: ConversationResult) -> tuple[bool, float]:
        return any(step.index == first_step for step in checked.sequence.conversation.steps), checked.kl

    return max(comparison.conversations, key=interest, default=None)


def summarize(
    table: Table,
    comparisons: Mapping[str, Comparison],
    diagnosis: Diagnosis,
    shown: ConversationResult | None,
    prompt: Sequence[int],
    generated: Sequence[int],
    notes: Sequence[Finding],
) -> Report:
    """The first comparison is that of the user's own tokens."""
    main = next(iter(comparisons.values()))
    bundle, reference = main.history.bundle, main.history.reference
    tokenizer = load_tokenizer(bundle)
    stops = stop_ids(bundle, tokenizer)
    notes, expected = [*bundle.notes, *notes_on_assumptions(main), *notes, *diagnosis.notes], []
    with noting_failure("Generating PyTorch's own answer", notes):
        expected = reference_ids(reference, prompt, generated, shown.drift.best_next, stops) if shown else []
    return Report(
        findings=diagnosis.findings,
        notes=distinct(notes),
        coverage=table,
        bundle=bundle.folder.resolve().name,
        model=Path(name).name if Path(name := reference.checkpoint.ref.name).is_absolute() else name,
        ranking=list(diagnosis.ranking),
        backend=main.targets.name,
        precision=str(main.targets.precision),
        shards=_summaries(shown, comparisons.values()) if shown else [],
        logits=shown.drift.logits if shown else None,
        prompt_ids=list(prompt),
        prompt=tokenizer.decode(bundle.images.as_text(prompt) if bundle.images else prompt, special=True)
        if tokenizer
        else None,
        generated=generation(generated, tokenizer, stops),
        reference=generation(expected, tokenizer, stops) if expected else None,
        reproduction=next((fault.reproduction for fault in diagnosis.faults if fault.reproduction), None),
        kl_by_prefix=dict(each for comparison in comparisons.values() for each in _kl_by_prefix(comparison)),
    )


def _summaries(shown: ConversationResult, comparisons: Iterable[Comparison]) -> list[ShardSummary]:
    """The figures are of the conversation that is shown. A shard has diverged if it has in any."""
    others = [checked for each in comparisons for checked in each.conversations if checked.wrong_calls]
    diverged = {summary.shard for checked in others for summary in checked.summaries if summary.diverged}
    return [replace(summary, diverged=summary.shard in diverged) for summary in shown.summaries]


def _kl_by_prefix(comparison: Comparison) -> Iterator[tuple[Prefix, float]]:
    for checked in comparison.conversations:
        conversation = checked.sequence.conversation
        hashes = list(accumulate(conversation.ids.tolist(), lambda before, token: hash((before, token))))
        for token, kl in checked.drift.kl_by_token.items():
            pipeline = conversation.step_of(token).pipeline
            yield Prefix(pipeline.width, pipeline.context, hashes[token]), kl
