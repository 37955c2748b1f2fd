"""`parity` on a run of our own scheduler."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from context_bins.bundles.bundle import Bundle
from context_bins.findings import Finding, QnnRunnerError
from parity.compare.comparison import Judge, Judgement, open_reference
from parity.compare.coverage import unused_graphs
from parity.compare.outputs.ladder import ladder_for_run
from parity.compare.prompts import against_habits, against_text, past_the_stop, true_tokenizer
from parity.diagnosis.loss import with_loss
from parity.drive import texts, tokens
from parity.drive.thorough import extra_runs
from parity.locate.intermediates import list_intermediates
from parity.repair.rerun import repair_run
from parity.report.data import Outcome, Report
from qnn_runner.backends.fit import Fit
from qnn_runner.backends.protocol import Backend
from qnn_runner.chat import Chat, stop_ids
from qnn_runner.scheduler import Scheduler
from qnn_runner.tokenizer import load_tokenizer
from qnn_runner.trace import Recorder

DEFAULT_PROMPT = "What is gravity?"
MAX_KL = 0.2

_NO_REPAIR = Finding("No repair was tried: it would read the model from disk again for every token.")


def check_run(
    bundle: Bundle,
    backend: Backend,
    prompt: str | Sequence[int] = DEFAULT_PROMPT,
    limit: int = 16,
    *,
    raw: bool = False,
    shard: int | None = None,
    max_kl: float = MAX_KL,
    thorough: bool = False,
    intermediates: bool = False,
    continuation: str | Sequence[int] | None = None,
    reference_device: str = "cpu",
) -> Report:
    """Generate up to `limit` tokens and compare every call with PyTorch, or only `shard`, fed from PyTorch.

    A `continuation` is replayed after the prompt in place of generating. So is some prose, where the shards would
    have to be read from disk for every token.
    """
    check_shard(bundle, shard)
    if shard and thorough:
        raise QnnRunnerError("--thorough runs the whole pipeline. Leave --shard out.")
    prompt_ids, planner = Chat(bundle, backend).prompt_ids(prompt, raw), Scheduler(bundle, backend)
    given = tokens.continuation_ids(bundle, continuation, planner.fit, limit)
    given = given and given[: max(bundle.context - len(prompt_ids), 0)]
    widths = [step.pipeline.width for step in planner.plan(prompt_ids, given or [])] + [1] * (limit - 1) * (
        given is None
    )
    judge = Judge(bundle, open_reference(bundle, reference_device), ladder_for_run(bundle, backend))
    tokens.announce(bundle, backend, planner.fit, judge.reference.weights / (bundle.shards if shard else 1), widths)
    ids, judged = _judged_run(judge, backend, prompt_ids, given, limit, shard)
    wrong_prompt, notes = check_prompt(judge, prompt_ids, ids, prompt if isinstance(prompt, str) and not raw else None)
    judged.notes += notes
    to_repair = [] if shard else judge.diagnosis.faults
    checks = extra_runs(judge, backend) if thorough else []
    report = build_report(judge, judged, prompt_ids, ids, max_kl, intermediates)
    report = replace(report, findings=[*report.findings, *wrong_prompt], checks=checks)
    if to_repair and planner.fit is Fit.FROM_DISK:
        return replace(report, notes=[*report.notes, _NO_REPAIR])
    drive = partial(tokens.drive, prompt=prompt_ids, given=given, limit=limit)
    return replace(report, repairs=repair_run(bundle, backend, judge.reference, to_repair, drive, outcome(report)))


def check_shard(bundle: Bundle, shard: int | None) -> None:
    if shard is not None and not 1 <= shard <= bundle.shards:
        raise QnnRunnerError(f"There is no shard {shard}. Choose --shard from 1 to {bundle.shards}.")


def _judged_run(
    judge: Judge, backend: Backend, prompt: list[int], given: list[int] | None, limit: int, shard: int | None
) -> tuple[list[int], Judgement]:
    bundle, recorder = judge.bundle, Recorder(backend)
    if shard:
        driven = tokens.one_shard(bundle, recorder, judge.reference, shard, prompt, given, limit)
    else:
        driven = tokens.drive(bundle, recorder, prompt, given, limit)
    recorder.release()
    judged = judge.trace(recorder.trace, driven.known_ids)[0]
    judged.notes = driven.notes if shard else [*judged.notes, *driven.notes]
    return driven.ids, judged


def check_prompt(
    judge: Judge, prompt: list[int], generated: list[int], text: str | None
) -> tuple[list[Finding], list[Finding]]:
    """Findings and notes. Ids that were given as they are may be meant, so there it is all notes."""
    bundle, ours = judge.bundle, load_tokenizer(judge.bundle)
    if not prompt or (theirs := true_tokenizer(judge.reference.checkpoint)) is None:
        return [], []
    if ours and (bundle.options.template or not theirs.template):
        theirs = replace(theirs, template=ours.template)
    went_on = list(past_the_stop(theirs.stop_ids, generated))
    return (
        ([], [*against_habits(theirs, prompt), *went_on])
        if text is None
        else ([*against_text(theirs, text, prompt), *went_on], [])
    )


def outcome(report: Report) -> Outcome:
    return Outcome(report.shards[-1].accumulated, report.logits.kl if report.logits else None, report.generated)


def build_report(
    judge: Judge, judged: Judgement, prompt: list[int], ids: list[int], max_kl: float, inner: bool
) -> Report:
    bundle, tokenizer = judge.bundle, load_tokenizer(judge.bundle)
    stops = stop_ids(bundle, tokenizer)
    findings, notes, ranking = with_loss(judge, judged, max_kl)
    expected = texts.reference_ids(judge.reference, bundle, prompt, ids, judged.best_next, stops)
    return Report(
        findings=findings,
        notes=[
            *bundle.notes,
            *judged.notes,
            *unused_graphs(bundle, judge.pipelines_seen),
            *judge.diagnosis.notes.values(),
            *notes,
        ],
        ranking=ranking,
        backend=judge.ladder.name,
        precision=str(judge.ladder.precision),
        shards=judged.shards,
        logits=judged.logits,
        prompt_ids=prompt,
        prompt=tokenizer.decode(prompt, special=True) if tokenizer else None,
        generated=texts.generation(ids, tokenizer, stops),
        reference=texts.generation(expected, tokenizer, stops) if expected else None,
        intermediates=[row for check in judged.checks if inner for row in list_intermediates(check, judge.ladder)],
        reproduction=next((fault.reproduction for fault in judge.diagnosis.faults if fault.reproduction), None),
    )
