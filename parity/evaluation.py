"""`eval`: how far the shards are from the reference on a text."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import chain, islice
from typing import Any

import numpy as np

from context_bins.bundles.bundle import Bundle
from context_bins.contract.tensors import Array
from context_bins.findings import REPORT_FORMAT, QnnRunnerError
from context_bins.system.progress import track
from parity.measure import kl_divergence, log_softmax
from parity.reference.forward import FreeRun
from parity.reference.opening import open_reference
from qnn_runner.backends.protocol import Backend
from qnn_runner.scheduler import Scheduler
from qnn_runner.tokenizer import load_tokenizer

MAX_TOKENS = 1_000_000


@dataclass(frozen=True)
class Evaluation:
    """Means over the predicted tokens. Standard errors treat tokens as independent, so they are on the low side."""

    tokens: int
    kl: float
    kl_stderr: float
    top1: float
    top1_stderr: float
    perplexity: float
    perplexity_stderr: float
    reference_perplexity: float
    reference_perplexity_stderr: float

    def missed(self, max_kl: float | None, min_top1: float | None) -> list[str]:
        """Each limit that it does not keep, in words."""
        missed = []
        if max_kl is not None and not self.kl <= max_kl:
            missed.append(f"The mean KL, {self.kl:.4g}, is above {max_kl:g}.")
        if min_top1 is not None and not self.top1 >= min_top1:
            missed.append(f"The share of equal top tokens, {self.top1:.4g}, is below {min_top1:g}.")
        return missed

    def to_json(self) -> dict[str, Any]:
        return {"format": REPORT_FORMAT} | asdict(self)


def evaluate(
    bundle: Bundle, backend: Backend, text: str, limit: int | None = None, *, reference_device: str = "cpu"
) -> Evaluation:
    """Score up to `limit` tokens of the text, cut into windows of the context that each start afresh."""
    start, ids = _tokens(bundle, text, limit)
    size = max(each.slots for each in bundle.pipelines) + 1 - len(start)
    reference, scheduler = open_reference(bundle, reference_device), Scheduler(bundle, backend)
    rows = []
    for first in track(range(0, len(ids), size), "Scoring windows"):
        window = [*start, *ids[first : first + size]]
        if len(window) < 2:
            break
        scheduler.rewind()
        free, done = FreeRun(reference), 0
        for logits in _logits(scheduler, window[:-1], at_once=not reference.fits_in_memory):
            if not np.isfinite(logits).all():
                raise QnnRunnerError("The shards give NaN or infinite logits. `parity` finds where they start.")
            expected = free.logits(window[done : done + len(logits)])
            rows.append(_scores(expected, logits, window[done + 1 : done + 1 + len(logits)]))
            done += len(logits)
    scores = np.concatenate(rows, axis=1)
    kl, top1, loss, reference_loss = map(_mean_and_error, scores)
    return Evaluation(scores.shape[1], *kl, *top1, *_perplexity(*loss), *_perplexity(*reference_loss))


def _logits(scheduler: Scheduler, ids: list[int], at_once: bool) -> Iterator[Array]:
    """Step by step, or `at_once` for a reference that reads its weights again each time it is called."""
    has_last_row_only = scheduler.bundle.pipelines[0].pads_left  # then only decoding scores every token
    prompt = 1 if has_last_row_only else len(ids)
    steps = scheduler.replay(ids[:prompt], ids[prompt:])
    if at_once:
        steps = iter([np.concatenate(list(steps))])
        scheduler.backend.unload()
    return steps


def _tokens(bundle: Bundle, text: str, limit: int | None) -> tuple[list[int], list[int]]:
    """Those that start each window, and the text's. Only as much of it is tokenized as is needed."""
    tokenizer = load_tokenizer(bundle)
    if tokenizer is None:
        raise QnnRunnerError(f"{bundle.folder} has no tokenizer.json. Pass --model MODEL.")
    every = chain.from_iterable(tokenizer.encode_long(text))
    start, ids = tokenizer.encode(""), list(islice(every, min(limit or MAX_TOKENS + 1, MAX_TOKENS + 1)))
    if len(ids) > MAX_TOKENS:
        raise QnnRunnerError(f"The text has over {MAX_TOKENS:,} tokens, which is the limit. Score its start: -n 10000.")
    if len(start) + len(ids) < 2:
        raise QnnRunnerError(f"The text has {len(ids)} token(s), which leaves nothing to predict. Give a longer one.")
    return start, ids


def _scores(expected: Array, observed: Array, targets: list[int]) -> Array:
    losses = [
        [-log_softmax(row)[target] for row, target in zip(rows, targets, strict=True)] for rows in (observed, expected)
    ]
    return np.array([kl_divergence(expected, observed), expected.argmax(axis=1) == observed.argmax(axis=1), *losses])


def _mean_and_error(values: Array) -> tuple[float, float]:
    return float(values.mean()), float(values.std() / math.sqrt(max(len(values) - 1, 1)))


def _perplexity(loss: float, error: float) -> tuple[float, float]:
    perplexity = math.exp(min(loss, 600))
    return perplexity, perplexity * error
