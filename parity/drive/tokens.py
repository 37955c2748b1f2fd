"""The tokens that a run is judged on: those that the shards generate, or ones that are given to them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from context_bins.bundles.bundle import Bundle
from context_bins.contract.tensors import Array
from context_bins.findings import Finding, QnnRunnerError
from context_bins.system.progress import about, log
from parity.drive import texts
from parity.reference.forward import FreeRun
from parity.reference.model import Reference
from qnn_runner.backends.fit import Fit
from qnn_runner.backends.protocol import Backend
from qnn_runner.chat import Chat, stop_ids
from qnn_runner.scheduler import Scheduler
from qnn_runner.tokenizer import load_tokenizer, sample_prose

# Nanoseconds for each weight. On the emulator, measured with SmolLM2-135M: to compile, for a call, for a row.
_EMULATOR_COSTS = (130, 16, 2)
# To read and compare a model that does not fit, measured with Llama 2 7B's shape on two cores: once, and for a row.
_FROM_DISK_COSTS = (20, 0.1)


@dataclass(frozen=True)
class Driven:
    """`ids` are the generated ones. `known_ids` are, by step, those that no call shows."""

    ids: list[int]
    notes: list[Finding]
    known_ids: dict[int, Array] = field(default_factory=dict)


def drive(bundle: Bundle, backend: Backend, prompt: list[int], given: list[int] | None, limit: int) -> Driven:
    return _generate(bundle, backend, prompt, limit) if given is None else _replay(bundle, backend, prompt, given)


def _generate(bundle: Bundle, backend: Backend, prompt: list[int], limit: int) -> Driven:
    reply = Chat(bundle, backend).send(prompt, limit)
    limited = f"the limit of {limit} tokens" if reply.stop == "length" else "the end of the context"
    note = Finding(f"Generation stopped at {limited}.", "prompt", "length-limit", True)
    return Driven(reply.ids, [note] * (reply.stop != "eos"))


def _replay(bundle: Bundle, backend: Backend, prompt: list[int], continuation: list[int]) -> Driven:
    """What the shards would have generated is known for as long as it is the continuation, and one token further."""
    steps = Scheduler(bundle, backend).replay(prompt, continuation, by_shard=True)
    choices = [int(logits[-1].argmax()) for logits in steps][-len(continuation) - 1 :]
    stops = stop_ids(bundle, load_tokenizer(bundle))
    pairs = enumerate(zip(choices, continuation, strict=False))
    agreed = next((at for at, (chosen, given) in pairs if chosen != given or chosen in stops), len(continuation))
    message = (
        f"{len(continuation)} given token(s) were replayed shard by shard, and all are judged. The text shown ends "
        "where the shards' own choice first differs from them."
    )
    return Driven(choices[: agreed + 1], [Finding(message)] if continuation else [])


def one_shard(
    bundle: Bundle,
    backend: Backend,
    reference: Reference,
    shard: int,
    prompt: list[int],
    given: list[int] | None,
    limit: int,
) -> Driven:
    """The shard is fed from PyTorch, which also generates the tokens unless they are given."""
    stops = stop_ids(bundle, load_tokenizer(bundle))
    generated = texts.greedy_ids(reference, bundle, prompt, limit, stops) if given is None else []
    scheduler = Scheduler(bundle, backend)
    steps, ids = scheduler.plan(prompt, given or generated[:-1]), np.array(scheduler.ids)
    entry = FreeRun(reference).through(steps[0].pipeline.graphs[: shard - 1], scheduler.ids)
    scheduler.replay_shard(shard, steps, [entry[step.tokens] for step in steps])
    note = Finding(f"Only shard {shard} ran. Its inputs{' and the generated tokens' * bool(generated)} are PyTorch's.")
    return Driven(generated, [note], {step.index: step.padded(ids[step.tokens]) for step in steps})


def continuation_ids(bundle: Bundle, given: str | Sequence[int] | None, fit: Fit, limit: int) -> list[int] | None:
    """None where tokens are to be generated. Each one would read a model that does not fit from disk, so that gets
    prose in place of `limit` generated tokens, or random ones if it has no tokenizer."""
    tokenizer = load_tokenizer(bundle)
    if isinstance(given, str) and tokenizer is None:
        raise QnnRunnerError(f"{bundle.folder} has no tokenizer.json to read --continuation with. Pass --model MODEL.")
    if given is not None:
        return (
            tokenizer.encode(given, add_special=False) if isinstance(given, str) and tokenizer else [*map(int, given)]
        )
    if fit is not Fit.FROM_DISK:
        return None
    if tokenizer is None:
        return [*map(int, np.random.default_rng(0).integers(bundle.vocabulary, size=limit - 1))]
    return [*map(int, np.resize(tokenizer.encode(sample_prose(), add_special=False), limit - 1))]


def announce(bundle: Bundle, backend: Backend, fit: Fit, weights: float, widths: Sequence[int]) -> None:
    """Say beforehand what a long run will take. `widths` has the rows of each step."""
    if backend.emulated:
        to_compile, call, row = (cost * weights / 1e9 for cost in _EMULATOR_COSTS)
        if (seconds := sum(call + row * width for width in widths)) > 10:
            compiling = (
                "" if bundle.graphs[0].binary else f", after {about(2 * to_compile)} of compiling unless it is cached"
            )
            log.info("The emulator needs %s for this run%s. -n and --shard shorten it.", about(seconds), compiling)
    elif fit is Fit.FROM_DISK:
        once, row = (cost * weights / 1e9 for cost in _FROM_DISK_COSTS)
        log.info(
            "The shards do not fit in memory together, so --continuation, or else some prose, is replayed "
            "shard by shard. That "
            "takes %s on two cores.",
            about(once + row * sum(widths)),
        )
    elif fit is Fit.IN_TURN:
        log.info("To save memory, one graph is loaded at a time.")
