"""`eval`: how far the shards are from the reference on a text."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import chain, islice
from statistics import NormalDist
from typing import Any

import numpy as np

from context_bins.bundles.bundle import Bundle
from context_bins.contract.graphs import Pipeline
from context_bins.contract.tensors import Array
from context_bins.findings import REPORT_FORMAT, Finding, QnnRunnerError
from context_bins.model.logits import kl_divergence, log_softmax
from context_bins.results.bundle_rows import binaries_left_out, bundle_rows
from context_bins.results.table import GraphId, Row, Subject, Table
from context_bins.system.progress import track
from parity import policy
from parity.compare.rows import cache_row
from parity.reference.batch import BATCH_ROWS
from parity.reference.forward import FreeRun
from parity.reference.model import Reference
from parity.reference.opening import open_reference
from qnn_runner.backends.protocol import Backend
from qnn_runner.feeds import plan_steps
from qnn_runner.scheduler import Scheduler
from qnn_runner.tokenizer import load_tokenizer

MAX_TOKENS = 1_000_000
_TOKENS_FOR_OTHER_GRAPHS = 31  # after their first call


@dataclass(frozen=True)
class OtherGraphs:
    """One pipeline alone on the text's start, less the usual graphs on the same tokens."""

    label: str
    tokens: int
    kl_difference: float
    kl_difference_stderr: float
    top1_difference: float
    top1_difference_stderr: float


_THE_USUAL_GRAPHS = OtherGraphs("", 0, 0.0, 0.0, 0.0, 0.0)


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
    other_graphs: Sequence[OtherGraphs] = ()
    graph_rows: Table = field(default_factory=Table)  # which graphs were scored, before any limit is put on them

    def table(self, max_kl: float | None, min_top1: float | None) -> Table:
        """The whole text's figures against the limits. If they keep them, so must each other pipeline."""
        rows = [*self._against_limits(_THE_USUAL_GRAPHS, max_kl, min_top1)]
        if not rows:
            return self.graph_rows.with_rows([Row.left_out(Subject("loss"), "no limit on the KL or the top tokens")])
        if all(row.status == "passed" for row in rows):
            rows += [row for each in self.other_graphs for row in self._against_limits(each, max_kl, min_top1)]
        return self.graph_rows.with_rows(rows)

    def _against_limits(self, graphs: OtherGraphs, max_kl: float | None, min_top1: float | None) -> Iterator[Row]:
        through = f" through {graphs.label}" if graphs.label else ""
        if max_kl is not None:
            kl, slack = self.kl + graphs.kl_difference, _slack(graphs.kl_difference_stderr, max_kl)
            row = Row.measured(Subject("loss", f"in KL{through}"), kl, max_kl + slack)
            yield _told(row, f"The mean KL{through}, {kl:.4g}, is above {max_kl:g}.")
        if min_top1 is not None:
            top1, slack = (
                max(self.top1 + graphs.top1_difference, 0),
                _slack(graphs.top1_difference_stderr, 1 - min_top1),
            )
            row = Row.measured(Subject("loss", f"in top tokens{through}"), 1 - top1, 1 - min_top1 + slack)
            yield _told(row, f"The share of equal top tokens{through}, {top1:.4g}, is below {min_top1:g}.")

    def missed(self, max_kl: float | None, min_top1: float | None) -> list[str]:
        """Each limit that it does not keep, in words."""
        return [finding.message for finding in self.table(max_kl, min_top1).findings]

    def to_json(self) -> dict[str, Any]:
        figures = asdict(replace(self, graph_rows=Table()))
        del figures["graph_rows"]
        return {"format": REPORT_FORMAT} | figures


def _slack(standard_error: float, limit: float) -> float:
    """Graphs that give their last row's logits alone have few tokens, whose spread must not excuse any loss."""
    return min(NormalDist().inv_cdf(1 - policy.FALSE_ALARM_RATE) * standard_error, limit)


def _told(row: Row, message: str) -> Row:
    return replace(row, findings=(Finding(message, "quantization"),)) if row.status == "failed" else row


def evaluate(
    bundle: Bundle, backend: Backend, text: str, limit: int | None = None, *, reference_device: str = "cpu"
) -> Evaluation:
    """Score up to `limit` tokens of the text, cut into windows of the context that each start afresh.

    The text's start also goes through each other pipeline of the bundle alone, such as the token graphs.
    """
    start, ids = _tokens(bundle, text, limit)
    size = max(each.slots for each in bundle.pipelines) + 1 - len(start)
    windows = [[*start, *ids[first : first + size]] for first in range(0, len(ids), size)]
    windows = [window for window in windows if len(window) > 1]
    reference = open_reference(bundle, reference_device)
    # Where the prompt graphs give their last row's logits alone, only decoding scores every token.
    usual = [each for each in bundle.pipelines if not each.pads_left] or list(bundle.pipelines)
    by_window = [_scored(bundle, backend, reference, usual, window) for window in track(windows, "Scoring windows")]
    if not all(scores.is_finite for scores in by_window):
        raise QnnRunnerError("The shards give NaN or infinite logits. `parity` finds where they start.")

    first = by_window[0]
    rows = [*bundle_rows(bundle), *binaries_left_out(bundle, backend.runs_binaries), *_graph_rows(first)]
    others = []
    for pipeline in track(
        [each for each in bundle.pipelines if each is not first.pipeline], "Scoring the other graphs"
    ):
        room = pipeline.slots - pipeline.slots % pipeline.width + pipeline.width  # in whole calls
        count = min(pipeline.width + _TOKENS_FOR_OTHER_GRAPHS, room)
        own = _scored(bundle, backend, reference, [pipeline], windows[0][: count + 1])
        rows += _graph_rows(own)
        if own.is_finite:
            others.append(_paired(own, first))

    values = np.concatenate([scores.values for scores in by_window], axis=1)
    kl, top1, loss, reference_loss = map(_mean_and_error, values)
    figures = (*kl, *top1, *_perplexity(*loss), *_perplexity(*reference_loss))
    return Evaluation(values.shape[1], *figures, others, Table().with_rows(rows))


@dataclass(frozen=True, eq=False)
class _Scores:
    pipeline: Pipeline  # of the first step
    tokens: list[int]  # the places of those that have logits
    values: Array  # [4, tokens]: the KL, whether the top token is PyTorch's, the loss, and PyTorch's loss
    is_finite: bool


def _scored(
    bundle: Bundle, backend: Backend, reference: Reference, pipelines: Sequence[Pipeline], window: list[int]
) -> _Scores:
    fed = window[:-1]
    steps = plan_steps(pipelines, 0, 0, len(fed), 0)
    by_step: Iterable[Array] = Scheduler(bundle, backend, pipelines).replay(fed, [])
    if not reference.fits_in_memory:  # it would read its weights again for each step, so it takes them all at once
        by_step = list(by_step)
        backend.unload()
    expected_rows = _reference_rows(reference, fed)
    tokens, values, is_finite = list[int](), [], True
    for step, logits in zip(steps, by_step, strict=True):
        expected = np.array([*islice(expected_rows, len(step.rows))])[-len(logits) :]
        tokens += step.tokens[-len(logits) :]
        values.append(_scores(expected, logits, [window[token + 1] for token in tokens[-len(logits) :]]))
        is_finite = is_finite and bool(np.isfinite(logits).all())
    return _Scores(steps[0].pipeline, tokens, np.concatenate(values, axis=1), is_finite)


def _reference_rows(reference: Reference, ids: list[int]) -> Iterator[Array]:
    run, size = FreeRun(reference), BATCH_ROWS if reference.fits_in_memory else len(ids)
    for first in range(0, len(ids), size):
        yield from run.logits(ids[first : first + size])


def _graph_rows(scores: _Scores) -> list[Row]:
    dead = Finding(f"The logits of {scores.pipeline.label} hold NaN or infinity. `parity` finds where that starts.")
    rows = [Row(Subject("graph", graph=GraphId.of(graph)), "passed") for graph in scores.pipeline.graphs]
    rows += [cache_row(graph, scores.tokens[-1] >= graph.width) for graph in scores.pipeline.graphs]
    return [*rows, Row.with_findings(Subject("run", scores.pipeline.label), [] if scores.is_finite else [dead])]


def _paired(own: _Scores, usual: _Scores) -> OtherGraphs:
    shared = np.intersect1d(own.tokens, usual.tokens)
    ours, theirs = (each.values[:2, np.searchsorted(each.tokens, shared)] for each in (own, usual))
    kl, top1 = map(_mean_and_error, ours - theirs) if shared.size else ((0.0, 0.0), (0.0, 0.0))
    return OtherGraphs(own.pipeline.label, len(shared), *kl, *top1)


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
