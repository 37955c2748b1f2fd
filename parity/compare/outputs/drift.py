"""The third question, how far the chain has drifted, and the figures of each shard for the report."""

import numpy as np

from context_bins.contract.tensors import Array
from parity.compare.outputs.local import LocalCheck, TapError
from parity.history.shard_view import ShardView
from parity.measure import LogitsScore, decibels, relative_error, score_logits
from parity.reference.forward import Tap, Taps
from parity.report.data import ShardSummary, TapSummary


def drift(view: ShardView, tap: Tap, free: Taps) -> Array:
    """Accumulated error by token; NaN where it is not known."""
    errors = np.full(len(view.entry), np.nan)
    # A host that offsets all positions turns every key, and is right to.
    if tap in free and tap.kind != "key":
        values, known = (rows[: len(free[tap])] for rows in view.tap(tap))
        errors[: len(values)] = np.where(known.all(axis=1), relative_error(values, free[tap]).max(axis=1), np.nan)
    return errors


def logits_score(view: ShardView, free: Taps) -> LogitsScore | None:
    expected = free.get(Tap(view.graph.layers.stop, "exit"))
    if expected is None or not view.graph.predicts or not (known := view.exit_known[: len(expected)]).any():
        return None
    return score_logits(expected[known, 0], view.exit[: len(expected)][known])


def in_another_basis(shards: list[ShardSummary], last: ShardView, free: Taps) -> bool:
    """The first layer's values or the first hidden state are unrelated to PyTorch's, yet the logits are right."""
    early = [
        tap.accumulated_by_token
        for tap in shards[0].outputs
        if (tap.layer, tap.kind) == (0, "value") or tap.kind == "exit"
    ]
    unrelated = any(None not in series and max(value or 0 for value in series) < 3 for series in early)
    expected = free[Tap(last.graph.layers.stop, "exit")][:, 0]
    if not unrelated or not (known := last.exit_known[: len(expected)]).any():
        return False
    ours, theirs = (
        rows[known] - rows[known].mean(axis=1, keepdims=True) for rows in (last.exit[: len(expected)], expected)
    )
    return bool(np.median(relative_error(ours, theirs)) < (0.3 if last.graph.exit.encoding else 0.02))


def summarize(view: ShardView, check: LocalCheck | None, free: Taps) -> ShardSummary:
    graph = view.graph
    seen = {tap: error for tap, error in check.errors.items() if view.tap(tap)[1].any()} if check else {}
    outputs = [_tap(view, tap, error, check.tokens, free) for tap, error in seen.items()] if check else []
    worst = min(outputs, key=lambda output: output.local - output.floor, default=None)
    accumulated = drift(view, Tap(graph.layers.stop, "exit"), free)
    return ShardSummary(
        shard=graph.shard,
        layers=(graph.layers[0], graph.layers[-1]) if graph.layers else None,
        diverged=bool(check and not check.passes),
        local=worst.local if worst else None,
        floor=worst.floor if worst else None,
        position=worst.position if worst else None,
        accumulated=None if np.isnan(accumulated).all() else decibels(np.nanmax(accumulated)),
        outputs=outputs,
    )


def _tap(view: ShardView, tap: Tap, error: TapError, tokens: Array, free: Taps) -> TapSummary:
    row, head = np.unravel_index(error.excess.argmax(), error.excess.shape)
    excess = np.full(len(view.entry), np.nan)
    excess[tokens] = np.where(view.tap(tap)[1][tokens].any(axis=1), error.excess.max(axis=1), np.nan)
    return TapSummary(
        layer=tap.layer,
        kind=tap.kind,
        local=decibels(error.error[row, head]),
        floor=decibels(error.floor[row, head]),
        position=int(tokens[row]),
        excess_by_token=[None if np.isnan(value) else float(f"{value:.3g}") for value in excess],
        accumulated_by_token=[None if np.isnan(value) else decibels(value) for value in drift(view, tap, free)],
    )
