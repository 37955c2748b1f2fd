"""From a run of our own scheduler to its report: compare, run more where that is needed, diagnose, repair."""

import math
from dataclasses import dataclass, replace
from functools import partial

from context_bins.bundles.bundle import Bundle
from context_bins.bundles.genie import find_genie_config
from context_bins.findings import Finding
from parity import policy
from parity.basis.rebased import Basis, Rebased, basis_of
from parity.causes.symptoms.prompt import Ending
from parity.compare.comparison import Comparison, compare
from parity.compare.invariants import check_invariants, extra_check
from parity.compare.outputs.targets import targets_for_run
from parity.diagnosis.prompt import all_that_fit, check_prompt
from parity.diagnosis.stages import diagnose
from parity.drive import further_runs, tokens
from parity.drive.further_runs import Turns
from parity.drive.one_shard import one_shard
from parity.drive.tokens import RecordedRun, TokenPlan
from parity.history.reading import read_history
from parity.mending.remedies import planned_changes
from parity.reference.model import Reference
from parity.repair.rerun import repair_run
from parity.report.data import Report
from parity.summary.assembly import Told, summarize, with_intermediates
from parity.summary.genie_words import in_the_configs_words
from qnn_runner.backends.fit import Fit
from qnn_runner.backends.protocol import Backend
from qnn_runner.scheduler import Scheduler

_NO_REPAIR = Finding("No repair was tried: it would read the model from disk again for every token.")


@dataclass(frozen=True)
class Asked:
    """The arguments of `check_run`."""

    plan: TokenPlan
    text: str | None  # that the prompt's ids were made of
    shard: int | None
    max_kl: float
    thorough: bool
    intermediates: bool
    repairs: bool


def judge_run(
    bundle: Bundle, backend: Backend, reference: Reference, asked: Asked, recorded: RecordedRun | None
) -> Report:
    """`recorded` is the run, if it has been made already."""
    plan, shard = asked.plan, asked.shard
    recorded, comparison = _run_and_compare(bundle, backend, reference, shard, plan, recorded)
    if shard and shard > 1 and not comparison.is_clean:
        # PyTorch fed the shard in its own basis. The first shard shows whether the stream is in another.
        stream = basis_of(_run_and_compare(bundle, backend, reference, 1, plan)[1].history.reference).hidden
        if stream and not stream.is_partial:
            recorded, comparison = _run_and_compare(bundle, backend, Rebased(reference, Basis(stream)), shard, plan)
    runs = further_runs.thorough_runs(bundle) if asked.thorough else {}
    if not shard and _needs_more_tokens(comparison):
        runs |= further_runs.run_on_prose(bundle)
    further = _compare_further_runs(comparison, reference, backend, runs)
    # One shard's KL is not the bundle's, which is what the limit is for.
    diagnosis = diagnose(comparison, math.inf if shard else asked.max_kl, further)
    told = told_by(recorded, bundle, reference, asked.text)
    report = summarize([comparison, *further.values()], diagnosis, told)
    genie = find_genie_config(bundle.folder)
    if genie and genie.settings.rope == bundle.settings.rope:  # our own host took RoPE from there
        report = replace(report, findings=[in_the_configs_words(each, genie, bundle) for each in report.findings])
    if asked.thorough:
        report = _with_extra_checks(report, comparison, further, backend)
    if asked.intermediates:
        report = with_intermediates(report, comparison.conversations[0])
    report = replace(report, planned_changes=planned_changes(report.findings, bundle))
    can_be_repaired = diagnosis.faults and not basis_of(comparison.history.reference).rests_on_the_rows
    if shard or comparison.is_clean or not (asked.repairs and can_be_repaired):
        return report
    if Scheduler(bundle, backend).fit is Fit.FROM_DISK:
        return replace(report, notes=[*report.notes, _NO_REPAIR])
    drive = partial(tokens.drive, plan=plan)
    return replace(
        report,
        repairs=repair_run(bundle, backend, comparison.history.reference, diagnosis.faults, drive, report.outcome),
    )


def told_by(recorded: RecordedRun, bundle: Bundle, reference: Reference, text: str | None) -> Told:
    """`text` is what the prompt's ids were made of."""
    prompt = check_prompt(bundle, reference.checkpoint, recorded.prompt, recorded.ids, text)
    ending = Ending(
        f"Generation stopped at {recorded.cut_off_by}.",
        fix="",
        evidence="The last token is no stop token.",
        model_was_done=recorded.cut_off_by is None,
    )
    return Told(recorded.prompt, recorded.ids, prompt.findings, [*recorded.notes, *all_that_fit(ending), *prompt.notes])


def _run_and_compare(
    bundle: Bundle,
    backend: Backend,
    reference: Reference,
    shard: int | None,
    plan: TokenPlan,
    recorded: RecordedRun | None = None,
) -> tuple[RecordedRun, Comparison]:
    if recorded is None:
        recorded = one_shard(bundle, backend, reference, shard, plan) if shard else tokens.drive(bundle, backend, plan)
    history = read_history(bundle, reference, recorded.trace, recorded.known_ids)
    return recorded, compare(history, targets_for_run(bundle, backend))


def _needs_more_tokens(comparison: Comparison) -> bool:
    """No fault has shown, and a longer run could vouch for more."""
    [checked] = comparison.conversations
    has_faint_blocks = any(block.is_below_noise for blocks in checked.blocks.values() for block in blocks)
    is_short = len(checked.sequence.conversation.ids) < min(policy.ENOUGH_TOKENS, comparison.history.bundle.context) / 2
    return comparison.is_clean and is_short and has_faint_blocks


def _compare_further_runs(
    main: Comparison, reference: Reference, backend: Backend, runs: dict[str, Turns]
) -> dict[str, Comparison]:
    bundle = main.history.bundle
    traces = further_runs.traces(bundle, backend, runs)
    return {name: compare(read_history(bundle, reference, trace), main.targets) for name, trace in traces}


def _with_extra_checks(report: Report, main: Comparison, further: dict[str, Comparison], backend: Backend) -> Report:
    invariants = check_invariants(main, further_runs.invariants(main.history.bundle, backend))
    checks = [extra_check(name, comparison) for name, comparison in further.items()]
    checks += [invariant.check for invariant in invariants]
    broken = [invariant.finding for invariant in invariants if not invariant.check.passed]
    # A fault that has been found breaks them as a matter of course.
    findings = report.findings if report.verdict == "diverged" else [*broken[:1], *report.findings]
    return replace(report, checks=checks, findings=findings)
