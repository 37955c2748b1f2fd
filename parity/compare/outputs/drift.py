"""The third question, how far the chain has drifted, and the figures of each shard for the report."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from context_bins.contract.tensors import Array
from context_bins.model.logits import kl_divergence
from context_bins.system.progress import track
from parity import policy
from parity.basis.unknown import early_taps, logits_agree, looks_unrelated
from parity.compare.outputs.errors import TapError
from parity.compare.outputs.local import LocalCheck
from parity.history.reading import ConversationView
from parity.history.segments import segments_of
from parity.history.shard_view import ShardView
from parity.measure import LogitsScore, blocks_of, decibels, relative_error, score_logits, take
from parity.reference.batch import Tap, Taps, exit_tap
from parity.reference.forward import ShardByShard
from parity.reference.model import Reference
from parity.reference.result_cache import remembered_free_run
from parity.report.data import ShardSummary, TapSummary


@dataclass(frozen=True)
class Drift:
    """Against PyTorch running freely on the same ids. It is shown, and gives the KL, but never makes a fault."""

    errors: Mapping[tuple[int, Tap], Array]  # by shard and output, for each token; NaN where it is not known
    logits: LogitsScore | None
    best_next: list[int]  # the reference's choice after each token of the main line
    in_another_basis: bool
    filled_logits: Array | None = None  # for a dump with only the best logits: those, and PyTorch's for the rest
    kl_by_token: Mapping[int, float] = field(default_factory=dict)


def measure_drift(reference: Reference, sequence: ConversationView) -> Drift:
    conversation, views = sequence.conversation, sequence.views
    entry = conversation.ids[: conversation.unbroken]
    last_seen = max(view.graph.shard for view in views if any(view.calls()))
    errors: dict[tuple[int, Tap], Array] = {}
    if not len(entry):
        return Drift(errors, None, [], False)
    segments = segments_of(sequence, len(entry), reference.host_window)
    run = ShardByShard(reference, entry)
    for view in track(views[:last_seen], "Running PyTorch on the same ids"):
        free = remembered_free_run(reference, run, view.graph, segments)
        entry = run.entry
        last = _with_all_logits(view, entry)
        errors |= _accumulated(last, free)
    if not last.graph.predicts:
        return Drift(errors, None, [], False)
    known, best_next = last.exit_known[: len(entry)], entry.argmax(axis=1)[conversation.main_line].tolist()
    if not known.any():
        return Drift(errors, None, best_next, False)
    expected, observed = (take(logits, np.flatnonzero(known)) for logits in (entry, last.exit))
    early = [errors[key] for key in early_taps([view.graph for view in views])]
    rotated = any(map(looks_unrelated, early)) and logits_agree(expected, observed, last.graph.exit)
    kl = kl_divergence(expected, observed)
    kl_by_token = dict(zip(np.flatnonzero(known).tolist(), kl.tolist(), strict=True))
    filled_logits = None if last is view else _favouring_the_chosen(view, last.exit, entry)
    return Drift(errors, score_logits(expected, observed, kl), best_next, rotated, filled_logits, kl_by_token)


def _with_all_logits(view: ShardView, expected: Array) -> ShardView:
    if not (view.graph.predicts and any(np.isneginf(view.exit[rows]).any() for rows in blocks_of(view.exit))):
        return view
    logits = view.exit.copy()
    for row, theirs in zip(logits, expected, strict=False):
        is_left_out = np.isneginf(row)
        row[is_left_out] = np.minimum(theirs[is_left_out], row[~is_left_out].min(initial=np.inf))
    return replace(view, exit=logits)


def _favouring_the_chosen(view: ShardView, filled: Array, expected: Array) -> Array:
    """A logit that the dump leaves out may be as far above PyTorch's as those that it gives."""
    logits, conversation = filled.copy(), view.conversation
    for token, parent in enumerate(conversation.lineage.parents[: len(expected)].tolist()):
        is_given, chosen = ~np.isneginf(view.exit[parent]), conversation.ids[token]
        if parent >= 0 and is_given.any() and 0 <= chosen < len(is_given) and not is_given[chosen]:
            given = view.exit[parent, is_given]
            spread = np.sqrt(np.mean((given - expected[parent, is_given]) ** 2))
            logits[parent, chosen] = min(filled[parent, chosen] + policy.FACTOR * spread, given.min())
    return logits


def _accumulated(view: ShardView, free: Taps) -> dict[tuple[int, Tap], Array]:
    found = {}
    for tap, expected in free.items():
        if tap.kind == "key":  # a host that offsets all positions turns every key, and is right to
            continue
        values, known = (rows[: len(expected)] for rows in view.tap(tap))
        errors = np.full(len(view.entry), np.nan)
        errors[: len(expected)] = np.where(known.all(axis=1), relative_error(values, expected).max(axis=1), np.nan)
        found[view.graph.shard, tap] = errors
    return found


def summarize_shard(view: ShardView, check: LocalCheck | None, drift: Drift) -> ShardSummary:
    graph = view.graph
    unknown = np.full(len(view.entry), np.nan)
    outputs = []
    for tap, error in check.errors.items() if check else ():
        if check and error.known.any():
            outputs.append(_summarize_tap(tap, error, check.tokens, drift.errors.get((graph.shard, tap), unknown)))
    worst = min(outputs, key=lambda output: output.local - output.floor, default=None)
    accumulated = drift.errors.get((graph.shard, exit_tap(graph)), unknown)
    return ShardSummary(
        shard=graph.shard,
        layers=(graph.layers[0], graph.layers[-1]) if graph.layers else None,
        diverged=bool(check and check.wrong_tokens.size),
        local=worst.local if worst else None,
        floor=worst.floor if worst else None,
        position=worst.position if worst else None,
        accumulated=None if np.isnan(accumulated).all() else decibels(np.nanmax(accumulated)),
        outputs=outputs,
    )


def _summarize_tap(tap: Tap, error: TapError, tokens: Array, accumulated: Array) -> TapSummary:
    row, head = error.worst_at
    excess = np.full(len(accumulated), np.nan)
    excess[tokens] = np.where(error.known.any(axis=1), error.excess.max(axis=1), np.nan)
    return TapSummary(
        layer=tap.layer,
        kind=tap.kind,
        local=decibels(error.error[row, head]),
        floor=decibels(error.floor[row, head]),
        position=int(tokens[row]),
        excess_by_token=[None if np.isnan(value) else float(f"{value:.3g}") for value in excess],
        accumulated_by_token=[None if np.isnan(value) else decibels(value) for value in accumulated],
    )
