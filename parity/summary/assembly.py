"""This room's entry: comparisons and their diagnosis as one report."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from context_bins.findings import Finding
from parity.compare.comparison import Comparison, SequenceChecks
from parity.compare.coverage import measure_coverage
from parity.diagnosis.stages import Diagnosis
from parity.history.omissions import unused_graphs
from parity.locate.intermediates import list_intermediates
from parity.report.coverage import Gap
from parity.report.data import Report
from parity.summary.notes import notes_on_assumptions
from parity.summary.texts import generation, reference_ids
from qnn_runner.chat import stop_ids
from qnn_runner.tokenizer import load_tokenizer


@dataclass(frozen=True)
class Told:
    """What only the entry point knows."""

    prompt: Sequence[int]
    generated: Sequence[int]
    findings: Sequence[Finding] = ()  # that come after the diagnosis's
    notes: Sequence[Finding] = ()
    gaps: Sequence[Gap] = ()


def most_telling(comparison: Comparison, diagnosis: Diagnosis) -> SequenceChecks | None:
    """The conversation that the report shows: that of the first finding, or else the one that drifted furthest."""
    first_step = diagnosis.findings[0].step if diagnosis.findings else None

    def interest(checked: SequenceChecks) -> tuple[bool, float]:
        return any(step.index == first_step for step in checked.sequence.conversation.steps), checked.kl

    return max(comparison.conversations, key=interest, default=None)


def summarize(comparisons: Sequence[Comparison], diagnosis: Diagnosis, told: Told) -> Report:
    """The first comparison is that of the user's own tokens."""
    main = comparisons[0]
    bundle, reference, shown = main.history.bundle, main.history.reference, most_telling(main, diagnosis)
    tokenizer = load_tokenizer(bundle)
    stops = stop_ids(bundle, tokenizer)
    expected = reference_ids(reference, told.prompt, told.generated, shown.drift.best_next, stops) if shown else []
    used = {call.graph for comparison in comparisons for call in comparison.history.trace}
    notes = [*bundle.notes, *notes_on_assumptions(main), *told.notes, *unused_graphs(bundle, used), *diagnosis.notes]
    return Report(
        findings=[*diagnosis.findings, *told.findings],
        notes=notes,
        coverage=measure_coverage(comparisons, [*told.gaps, *diagnosis.losses.gaps], bool(diagnosis.faults)),
        ranking=list(diagnosis.losses.ranking),
        backend=main.targets.name,
        precision=str(main.targets.precision),
        shards=shown.summaries if shown else [],
        logits=shown.drift.logits if shown else None,
        prompt_ids=list(told.prompt),
        prompt=tokenizer.decode(told.prompt, special=True) if tokenizer else None,
        generated=generation(told.generated, tokenizer, stops),
        reference=generation(expected, tokenizer, stops) if expected else None,
        reproduction=next((fault.reproduction for fault in diagnosis.faults if fault.reproduction), None),
    )


def with_intermediates(report: Report, checked: SequenceChecks | None) -> Report:
    checks = checked.checks if checked else []
    rows = [row for check in checks if checked for row in list_intermediates(check, checked.targets)]
    return replace(report, intermediates=rows)
