"""Outputs whose own inputs are not in the trace, against the whole model run from the first id.

This is blunter than the second question, since noise accumulates and a fault cannot be placed, but it compares
what would otherwise go unread.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from context_bins.contract.graphs import Graph
from context_bins.contract.tensors import Array, TensorSpec
from parity import policy
from parity.compare.inputs.batches import Batching
from parity.compare.inputs.states import gives_its_states, step_before
from parity.compare.logits.replay import can_replay
from parity.compare.logits.rounding import chain_noise
from parity.compare.logits.whole_run import WholeRun, whole_run
from parity.compare.outputs.errors import Errors, TapError, Tolerances, edges, tap_error, within_floors
from parity.compare.outputs.quantized import are_odd_tokens
from parity.history.fed import tap_specs
from parity.history.reading import ConversationView
from parity.history.segments import segments_of
from parity.history.shard_view import ShardView
from parity.history.timeline import UNKNOWN
from parity.measure import is_nearer, relative_error
from parity.reference.batch import Precision, Segment, Tap, Taps, exit_tap, taps_of
from parity.reference.forward import FreeRun, ShardByShard
from parity.reference.model import Patch, Reference
from parity.reference.rotary import as_pairs
from qnn_runner.feeds import Step

Wanted = dict[Tap, Array]  # by output, the tokens that are to be compared: [T]


@dataclass(frozen=True, eq=False)
class ChainCheck:
    reference: Reference
    sequence: ConversationView
    precision: Precision
    ids: Array  # from the first token on
    errors: Errors  # a row for each of those
    whole_run: WholeRun | None = None  # if the logits are all that is compared, and mistakes can be tried on them
    twin_fails_at: int | None = None  # the first token at which the shards are wrong behind our own host too

    first_layer = 0

    @cached_property
    def tolerances(self) -> Tolerances:
        return {tap: policy.FACTOR * error.floor for tap, error in self.errors.items()}

    @property
    def passes(self) -> bool:
        return within_floors(self.errors)

    @cached_property
    def accuses(self) -> bool:
        """The ranges inside quantized graphs cut odd tokens off, and other ones behind each host. With no twin to show
        how far that goes, the run as a whole must be beyond its noise."""
        run = self.whole_run
        if self.passes or run is None or not self.precision.weight_bits:
            return not self.passes
        if run.twin:
            return not are_odd_tokens(self.ids[run.observed.tokens], self.logits.fails[run.observed.tokens])
        return is_nearer(policy.FACTOR * replace(run, weights=()).healthy_noise, run.healthy_errors[:, 0])

    @property
    def passes_sharply(self) -> bool:
        """So that nothing which could cause garbage is left to look for."""
        known = (self.tolerances[tap][error.known] for tap, error in self.errors.items())
        return self.passes and max(tolerance.max(initial=0) for tolerance in known) <= policy.SHARP

    @property
    def failing_tokens(self) -> Array:
        return np.flatnonzero(np.any([error.fails for error in self.errors.values()], axis=0))

    @property
    def logits(self) -> TapError:
        return self.errors[self.logits_tap]

    @property
    def logits_tap(self) -> Tap:
        return exit_tap(self.sequence.views[-1].graph)

    def view_of(self, tap: Tap) -> ShardView:
        return _view_of(self.sequence, tap)

    def trial(self, patches: Sequence[Patch]) -> Taps:
        """What the model gives for the compared outputs when it is patched."""
        return _free_run(self.reference, self.sequence, self.ids, list(self.errors), [*_base(self.whole_run), *patches])


def chain_check(
    reference: Reference, sequence: ConversationView, precision: Precision, wanted: Wanted
) -> ChainCheck | None:
    """None if the ids before those outputs are not known. A guess at missing ids can clear outputs, never accuse."""
    known = sequence.conversation.ids[: sequence.conversation.unbroken]
    guessed = _with_greedy_guesses(reference, sequence.conversation.ids)
    if len(guessed) > len(known):
        check = _check(reference, sequence, precision, wanted, guessed)
        if check and check.passes:
            return check
    logits = exit_tap(sequence.views[-1].graph)
    has_logits_alone = [tap for tap, tokens in wanted.items() if tokens.any()] == [logits] and logits.is_logits
    if not (has_logits_alone and can_replay(reference, sequence)):
        return _check(reference, sequence, precision, wanted, known)
    quick = None if precision.weight_bits else _check(reference, sequence, precision, wanted, known)
    if quick and quick.passes_sharply:
        return quick
    return _check(reference, sequence, precision, wanted, known, whole_run(reference, sequence, precision))


def _with_greedy_guesses(reference: Reference, ids: Array) -> Array:
    gaps = np.flatnonzero(ids == UNKNOWN)
    if not gaps.size or gaps[0] == 0 or not reference.fits_in_memory:
        return ids[:0]
    guessed, run, done = ids.copy(), FreeRun(reference), 0
    for token in gaps.tolist():
        guessed[token] = run.logits(guessed[done:token].tolist())[-1].argmax()
        done = token
    return guessed


def _check(
    reference: Reference,
    sequence: ConversationView,
    precision: Precision,
    wanted: Wanted,
    ids: Array,
    run: WholeRun | None = None,
) -> ChainCheck | None:
    taps = [tap for tap, tokens in wanted.items() if tokens[: len(ids)].any()]
    if not taps:
        return None
    base, twin = _base(run), run.twin_logits if run else None
    expected = _free_run(reference, sequence, ids, taps, base)
    noise = dict.fromkeys(taps, policy.LEAST_FLOOR)
    for seed in range(policy.NOISE_SAMPLES):
        rounding = chain_noise(reference, sequence.bundle, replace(precision, weights_given=twin is not None), seed)
        noisy = _free_run(reference, sequence, ids, taps, [*base, *rounding], seed)
        noise = {tap: max(noise[tap], float(relative_error(noisy[tap], expected[tap]).max())) for tap in taps}
    twin_fails_at = None
    if run and twin is not None:
        [logits] = taps
        noise[logits], twin_fails_at = _with_the_twins_noise(run, twin, expected[logits], noise[logits])
    errors = {tap: _error(reference, sequence, tap, expected[tap], wanted[tap], noise[tap]) for tap in taps}
    return ChainCheck(reference, sequence, precision, ids, errors, run, twin_fails_at)


def _base(run: WholeRun | None) -> Sequence[Patch]:
    """Weights that were only guessed make no floor finer."""
    return run.weights if run and run.twin else ()


def _with_the_twins_noise(run: WholeRun, twin: Array, expected: Array, simulated: float) -> tuple[float, int | None]:
    """An app is not blamed for what the shards do here too. If that is more than rounding, they are judged apart."""
    view, tokens = run.sequence.views[-1], run.observed.tokens
    columns = _given_columns(view)
    twin = twin if columns is None else np.take_along_axis(twin, columns[tokens], axis=1)
    edge = edges([view.graph.exit], len(tokens))
    error = tap_error(twin[:, None], np.ones((len(tokens), 1), bool), expected[tokens], edge, simulated)
    first_wrong = int(tokens[error.fails.argmax()]) if error.fails.any() else None
    return run.precision.kernel_gain * max(simulated, float(error.error.max())), first_wrong


def _free_run(
    reference: Reference,
    sequence: ConversationView,
    ids: Array,
    taps: Sequence[Tap],
    patches: Sequence[Patch],
    noise_seed: int | None = None,
) -> Taps:
    segments = segments_of(sequence, len(ids), reference.host_window)
    run, kept = ShardByShard(reference, ids, patches), Taps()
    for view in sequence.views:
        fed = segments
        if noise_seed is not None:
            run.entry = run.entry if view.graph.embeds else _requantized(run.entry, view.graph.entry, noise_seed)
            fed = [_with_requantized_tables(segment, view.graph, noise_seed) for segment in segments]
        outputs = run.run(view.graph, fed)
        kept |= {tap: _comparable(reference, sequence, tap, rows) for tap, rows in outputs.items() if tap in taps}
        if len(kept) == len(taps):
            break
    return kept


def _with_requantized_tables(segment: Segment, graph: Graph, seed: int) -> Segment:
    cos, sin = _requantized(segment.cos, graph.cos, seed), _requantized(segment.sin, graph.sin, seed + 1)
    return replace(segment, cos=cos, sin=sin)


def _requantized(entry: Array, spec: TensorSpec | None, seed: int) -> Array:
    if spec is None or spec.encoding is None:
        return entry
    moves = np.random.default_rng(seed).uniform(-1.5, 0.5, entry.shape) * spec.encoding.scale  # rounded, then truncated
    return np.asarray((entry + moves).clip(*spec.limits), np.float32)


def _comparable(reference: Reference, sequence: ConversationView, tap: Tap, rows: Array) -> Array:
    """Where nothing shows the host's positions, only the length of each pair of a key's channels is known.
    Of the logits, a dump may hold only the best."""
    columns = _given_columns(sequence.views[-1]) if tap.is_logits else None
    if columns is not None:
        return np.take_along_axis(rows, columns[: len(rows), None], axis=2)
    if tap.kind != "key" or sequence.shows_positions:
        return rows
    if not reference.rotates_halves:
        return np.asarray(np.linalg.norm(rows, axis=-1, keepdims=True))
    pairs = len(reference.rotary.of(reference.group_name(tap.layer)).frequencies)
    length = np.abs(as_pairs(rows, pairs)) / np.sqrt(2)
    return np.concatenate((length, length, rows[..., 2 * pairs :]), axis=-1)


def _given_columns(view: ShardView) -> Array | None:
    """[tokens, as many as every row has], or None if all are given."""
    given = int((~np.isneginf(view.exit)).sum(axis=1).min())
    return np.argsort(-view.exit, axis=1)[:, :given] if 0 < given < view.exit.shape[1] else None


def _error(
    reference: Reference, sequence: ConversationView, tap: Tap, expected: Array, wanted: Array, noise: float
) -> TapError:
    view, count = _view_of(sequence, tap), len(expected)
    values, known = (rows[:count] for rows in view.tap(tap))
    edge = edges(tap_specs(view.graph, tap), count)
    for step, call in view.calls():
        edge[:, step.start : step.tokens.stop] = edges(tap_specs(call.graph, tap), 1)
    return tap_error(_comparable(reference, sequence, tap, values), known & wanted[:count, None], expected, edge, noise)


def _view_of(sequence: ConversationView, tap: Tap) -> ShardView:
    if tap.kind == "exit":
        return next(view for view in sequence.views if exit_tap(view.graph) == tap)
    return next(view for view in sequence.views if tap.layer in view.graph.layers)


def _of_a_free_run(graph: Graph) -> list[Tap]:
    """It does not stop where the calls did, and so has no states."""
    return [tap for tap in taps_of(graph) if not tap.is_state]


def unbatched_outputs(shards: Sequence[Batching]) -> Iterator[tuple[Tap, Array]]:
    """The outputs of calls that cannot be put to the reference by themselves."""
    for shard in shards:
        is_batched = np.zeros(len(shard.view.entry), bool)
        for batch in shard.batches:
            is_batched[batch.tokens] = True
        for tap in _of_a_free_run(shard.view.graph):
            yield tap, shard.view.tap(tap)[1].any(axis=1) & ~is_batched


def _has_vouched_states(view: ShardView, step: Step) -> bool:
    if not (view.graph.states and step.start):
        return True
    before = step_before(view, step)
    return before is not None and gives_its_states(view.call(before))


def outputs_on_trust(shards: Sequence[Batching]) -> Iterator[tuple[Tap, Array]]:
    """Those of calls with a cache or hidden state that nothing vouches for: the outputs it came from are missing."""
    for before, shard in zip((None, *shards), shards, strict=False):
        view = shard.view
        is_on_trust = np.zeros(len(view.entry), bool)
        for step, call in view.calls():
            has_its_entry = before is None or before.view.exit_known[step.tokens].all()
            has_its_past = view.cache_known[..., view.conversation.past(step).tokens].all() and _has_vouched_states(
                view, step
            )
            we_fed_it = call.rows is not None and bool(call.outputs)
            is_on_trust[step.tokens] = not (we_fed_it or (has_its_entry and has_its_past))
        for tap in _of_a_free_run(view.graph):
            yield tap, view.tap(tap)[1].any(axis=1) & is_on_trust
