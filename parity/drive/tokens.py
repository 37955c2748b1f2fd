"""This room's entry: a trace of the shards on tokens that they generate, or that are given to them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from context_bins.bundles.bundle import Bundle
from context_bins.contract.graphs import Pipeline
from context_bins.contract.tensors import Array
from context_bins.findings import Finding, QnnRunnerError
from context_bins.system.progress import about, log
from qnn_runner.backends.fit import Fit
from qnn_runner.backends.protocol import Backend
from qnn_runner.chat import Chat, stop_ids
from qnn_runner.scheduler import Scheduler
from qnn_runner.tokenizer import load_tokenizer, sample_prose
from qnn_runner.trace import Recorder, Trace

# Nanoseconds for each weight. On the emulator, measured with SmolLM2-135M: to compile, for a call, for a row.
_EMULATOR_COSTS = (130, 16, 2)
# To read and compare a model that does not fit, measured with Llama 2 7B's shape on two cores: once, and for a row.
_FROM_DISK_COSTS = (20, 0.1)
_WORTH_ANNOUNCING = 10  # seconds


@dataclass(frozen=True)
class TokenPlan:
    prompt: list[int]
    given: list[int] | None  # the tokens after it; None where they are to be generated
    limit: int = 0  # of generated tokens
    pipelines: Sequence[Pipeline] = ()  # that given tokens go through, in place of those that fit best
    earlier: tuple[Sequence[int], Sequence[int]] | None = None  # a turn that is fed first: its prompt, and its answer


@dataclass(frozen=True)
class RecordedRun:
    trace: Trace
    prompt: list[int]
    ids: list[int]  # the generated ones
    notes: Sequence[Finding] = ()
    cut_off_by: str | None = None  # the limit that ended generation, in words
    known_ids: dict[int, Array] = field(default_factory=dict)  # by step, those that no call shows


def plan_tokens(
    bundle: Bundle, prompt: list[int], continuation: str | Sequence[int] | None, fit: Fit, limit: int
) -> TokenPlan:
    """Each generated token would read a model that does not fit from disk, so that gets given ones instead."""
    limit = min(limit, bundle.context + 1)
    if continuation is None and fit is not Fit.FROM_DISK:
        return TokenPlan(prompt, None, limit)
    given = (
        prose_ids(bundle, limit - 1, add_special=False)
        if continuation is None
        else _continuation_ids(bundle, continuation)
    )
    return TokenPlan(prompt, given[: max(bundle.context - len(prompt), 0)], limit)


def _continuation_ids(bundle: Bundle, continuation: str | Sequence[int]) -> list[int]:
    if not isinstance(continuation, str):
        return [*map(int, continuation)]
    tokenizer = load_tokenizer(bundle)
    if tokenizer is None:
        raise QnnRunnerError(f"{bundle.folder} has no tokenizer.json to read --continuation with. Pass --model MODEL.")
    return tokenizer.encode(continuation, add_special=False)


def prose_ids(bundle: Bundle, count: int, add_special: bool = True) -> list[int]:
    """Prose, or random ones if there is no tokenizer."""
    tokenizer = load_tokenizer(bundle)
    if tokenizer is None:
        return [*map(int, np.random.default_rng(0).integers(bundle.vocabulary, size=count))]
    return [*map(int, np.resize(tokenizer.encode(sample_prose(), add_special), count))]


def drive(bundle: Bundle, backend: Backend, plan: TokenPlan) -> RecordedRun:
    recorder = Recorder(backend)
    recorded = _generate(bundle, recorder, plan) if plan.given is None else _replay(bundle, recorder, plan)
    recorder.release()
    return recorded


def _generate(bundle: Bundle, recorder: Recorder, plan: TokenPlan) -> RecordedRun:
    reply = Chat(bundle, recorder).send(plan.prompt, plan.limit)
    limit = f"the limit of {plan.limit} tokens" if reply.stop == "length" else "the end of the context"
    return RecordedRun(recorder.trace, plan.prompt, reply.ids, cut_off_by=None if reply.stop == "eos" else limit)


def _replay(bundle: Bundle, recorder: Recorder, plan: TokenPlan) -> RecordedRun:
    """What the shards would have generated is known for as long as it is the continuation, and one token further."""
    prompt, continuation = plan.prompt, plan.given or []
    scheduler = Scheduler(bundle, recorder, plan.pipelines)
    for _ in scheduler.replay(*plan.earlier) if plan.earlier else ():
        pass
    steps = scheduler.replay(prompt, continuation, by_shard=True)
    choices = [int(logits[-1].argmax()) for logits in steps][-len(continuation) - 1 :]
    stops = stop_ids(bundle, load_tokenizer(bundle))
    pairs = enumerate(zip(choices, continuation, strict=False))
    agreed = next((at for at, (chosen, given) in pairs if chosen != given or chosen in stops), len(continuation))
    note = Finding(
        f"{len(continuation)} given token(s) were replayed shard by shard, and all are judged. The text shown ends "
        "where the shards' own choice first differs from them."
    )
    return RecordedRun(recorder.trace, prompt, choices[: agreed + 1], [note] if continuation else [])


def announce(bundle: Bundle, backend: Backend, plan: TokenPlan, weights: float) -> None:
    """Say beforehand what a long run will take."""
    scheduler = Scheduler(bundle, backend)
    widths = [step.pipeline.width for step in scheduler.plan(plan.prompt, plan.given or [])]
    generated = plan.limit - 1 if plan.given is None else 0
    calls, rows = len(widths) + generated, sum(widths) + generated
    if backend.emulated:
        to_compile, call, row = (cost * weights / 1e9 for cost in _EMULATOR_COSTS)
        seconds = call * calls + row * rows
        compiling = (
            "" if bundle.graphs[0].binary else f", after {about(2 * to_compile)} of compiling unless it is cached"
        )
        if seconds > _WORTH_ANNOUNCING:
            log.info("The emulator needs %s for this run%s. -n and --shard shorten it.", about(seconds), compiling)
    elif scheduler.fit is Fit.FROM_DISK:
        once, row = (cost * weights / 1e9 for cost in _FROM_DISK_COSTS)
        log.info(
            "The shards do not fit in memory together, so --continuation, or else some prose, is replayed shard by "
            "shard. That takes %s on two cores.",
            about(once + row * rows),
        )
    elif scheduler.fit is Fit.IN_TURN:
        log.info("To save memory, one graph is loaded at a time.")
