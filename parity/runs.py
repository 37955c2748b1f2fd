"""`parity` on a run of our own scheduler."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from context_bins.bundle import Bundle
from context_bins.findings import Finding, QnnRunnerError
from context_bins.progress import log
from parity import texts
from parity.degradation import with_loss
from parity.forward import FreeRun
from parity.intermediates import list_intermediates
from parity.judge import Judge, Judgement, open_reference
from parity.ladder import ladder_for_run
from parity.prompts import against_habits, against_text, past_the_stop, true_tokenizer
from parity.repair import repair_run
from parity.report import Outcome, Report
from parity.thorough import extra_runs
from qnn_runner.backends.protocol import Backend
from qnn_runner.chat import Chat, stop_ids
from qnn_runner.scheduler import Scheduler
from qnn_runner.tokenizer import load_tokenizer
from qnn_runner.trace import Recorder

DEFAULT_PROMPT = "What is gravity?"
MAX_KL = 0.2

# Nanoseconds for each weight on the emulator, measured with SmolLM2-135M: to compile, for a call, for a row.
_EMULATOR_COSTS = (130, 16, 2)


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
) -> Report:
    """Generate up to `limit` tokens and compare every call with PyTorch, or only `shard`, fed from PyTorch."""
    if shard is not None and not 1 <= shard <= bundle.shards:
        raise QnnRunnerError(f"There is no shard {shard}. Choose --shard from 1 to {bundle.shards}.")
    if shard and thorough:
        raise QnnRunnerError("--thorough runs the whole pipeline. Leave --shard out.")
    recorder = Recorder(backend)
    chat = Chat(bundle, recorder)
    prompt_ids = chat.prompt_ids(prompt, raw)
    prefill = Scheduler(bundle, backend).plan(prompt_ids, [])
    judge = Judge(bundle, open_reference(bundle), ladder_for_run(bundle, backend))
    if backend.emulated:
        _estimate(judge, [step.pipeline.width for step in prefill] + [1] * (limit - 1), shard)
    if shard is None:
        reply = chat.send(prompt_ids, limit)
        backend.unload()
        ids, judged = reply.ids, judge.trace(recorder.trace)[0]
        if reply.stop != "eos":
            limited = f"the limit of {limit} tokens" if reply.stop == "length" else "the end of the context"
            judged.notes.append(Finding(f"Generation stopped at {limited}.", "prompt", "length-limit", True))
    else:
        ids = texts.greedy_ids(judge.reference, bundle, prompt_ids, limit, chat.stop_ids)
        judged = _one_shard(judge, recorder, shard, prompt_ids, ids[:-1])
    wrong_prompt, notes = check_prompt(judge, prompt_ids, ids, prompt if isinstance(prompt, str) and not raw else None)
    judged.notes += notes
    own_faults = judge.diagnosis.faults
    checks = extra_runs(judge, backend) if thorough else []
    report = replace(build_report(judge, judged, prompt_ids, ids, max_kl, intermediates), checks=checks)
    report = replace(report, findings=[*report.findings, *wrong_prompt])
    if shard is None and own_faults:
        before = outcome(report)
        return replace(
            report, repairs=repair_run(bundle, backend, judge.reference, own_faults, prompt_ids, limit, before)
        )
    return report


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


def _one_shard(
    judge: Judge, recorder: Recorder, shard: int, prompt: Sequence[int], continuation: Sequence[int]
) -> Judgement:
    scheduler = Scheduler(judge.bundle, recorder)
    steps, ids = scheduler.plan(prompt, continuation), np.array(scheduler.ids)
    entry = FreeRun(judge.reference).through(steps[0].pipeline.graphs[: shard - 1], scheduler.ids)
    scheduler.replay_shard(shard, steps, [entry[step.tokens] for step in steps])
    judged = judge.trace(recorder.trace, {step.index: step.padded(ids[step.tokens]) for step in steps})[0]
    judged.notes = [Finding(f"Only shard {shard} ran. Its inputs and the generated tokens are PyTorch's.")]
    return judged


def _estimate(judge: Judge, widths: Sequence[int], shard: int | None) -> None:
    checkpoint, bundle = judge.reference.checkpoint, judge.bundle
    weights = sum(math.prod(checkpoint.shape(name)) for name in checkpoint.names) / (bundle.shards if shard else 1)
    to_compile, call, row = (cost * weights / 1e9 for cost in _EMULATOR_COSTS)
    if (seconds := sum(call + row * width for width in widths)) > 10:
        compiling = (
            "" if bundle.graphs[0].binary else f", after about {2 * to_compile:.0f} s of compiling unless it is cached"
        )
        log.info("The emulator needs about %.0f s for this run%s. -n and --shard shorten it.", seconds, compiling)


def build_report(
    judge: Judge, judged: Judgement, prompt: list[int], ids: list[int], max_kl: float, inner: bool
) -> Report:
    bundle, tokenizer = judge.bundle, load_tokenizer(judge.bundle)
    stops = stop_ids(bundle, tokenizer)
    findings, notes, ranking = with_loss(judge, judged, max_kl)
    expected = texts.reference_ids(judge.reference, bundle, prompt, ids, judged.best_next, stops)
    return Report(
        findings=findings,
        notes=[*bundle.notes, *judged.notes, *judge.diagnosis.notes.values(), *notes],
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
