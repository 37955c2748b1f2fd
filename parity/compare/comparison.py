"""This room's entry: the three questions, asked of every call in a history."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from context_bins.bundles.bundle import Bundle
from context_bins.contract.tensors import Array
from context_bins.findings import Finding
from context_bins.system.progress import track
from parity import policy
from parity.basis.finding import find_basis
from parity.basis.rebased import Rebased, basis_of, floats_for
from parity.compare.inputs.batches import Batching, batch_shards
from parity.compare.inputs.choice import check_choice
from parity.compare.inputs.entries import check_entry
from parity.compare.inputs.mismatch import Mismatch
from parity.compare.inputs.positions import check_positions
from parity.compare.outputs.chain import ChainCheck, chain_check, outputs_on_trust, unbatched_outputs
from parity.compare.outputs.dead import first_dead_output
from parity.compare.outputs.directions import Block, weigh_blocks
from parity.compare.outputs.drift import Drift, measure_drift, summarize_shard
from parity.compare.outputs.errors import worst_excess
from parity.compare.outputs.loaded import check_loaded
from parity.compare.outputs.local import LocalCheck
from parity.compare.outputs.quantized import BackendCheck, estimated_check, graph_check, measured_weight_bits
from parity.compare.outputs.quantized_weights import own_weights
from parity.compare.outputs.targets import ExecutionTargets, hides_its_weights
from parity.history.reading import ConversationView, History
from parity.history.timeline import Placing
from parity.reference.batch import Precision, exit_tap
from parity.reference.model import Reference
from parity.report.data import ShardSummary
from qnn_runner.trace import Trace

OutputsByShardAndStep = Mapping[int, Mapping[int, Mapping[str, Array]]]  # native, by name


@dataclass(frozen=True, eq=False)
class ConversationResult:
    """What one conversation showed."""

    sequence: ConversationView
    shards: list[Batching]
    targets: ExecutionTargets  # with the precision that it was judged at
    mismatches: list[Mismatch]  # wrong inputs
    checks: list[LocalCheck]  # against PyTorch, one for each shard that could be put to it
    backend_checks: list[BackendCheck]  # against the same quantized graph on the host
    blocks: Mapping[int, list[Block]]  # by shard, where the noise of its weights is only estimated
    chain: ChainCheck | None  # for the outputs that those left over
    drift: Drift

    @property
    def wrong_calls(self) -> set[tuple[int, int]]:
        """By step and shard."""
        step_of = self.sequence.conversation.step_of
        wrong = {(mismatch.step.index, mismatch.view.graph.shard) for mismatch in self.mismatches}
        for check in (*self.checks, *self.backend_checks):
            wrong |= {(step_of(token).index, check.view.graph.shard) for token in check.wrong_tokens}
        for check in (check for check in self.checks if self.first_deviant(check.view.graph.shard)):
            wrong.add((check.step_at(0).index, check.view.graph.shard))
        for token in self.chain.failing_tokens if self.chain else ():
            wrong.add((step_of(token).index, len(self.shards)))
        return wrong

    def has_failed(self, check: LocalCheck) -> bool:
        return bool(check.wrong_tokens.size or self.first_deviant(check.view.graph.shard))

    def first_deviant(self, shard: int) -> Block | None:
        """Those after it deviate as a matter of course, and one beside it may be dragged along a little."""
        deviant = [block for block in self.blocks.get(shard, ()) if block.is_deviant]
        in_the_first_layer = [block for block in deviant if block.layer == deviant[0].layer]
        furthest = max((abs(block.share - 1) for block in in_the_first_layer), default=0)
        return next((block for block in in_the_first_layer if abs(block.share - 1) > furthest / 2), None)

    @property
    def kl(self) -> float:
        return self.drift.logits.kl if self.drift.logits else 0.0

    @property
    def summaries(self) -> list[ShardSummary]:
        """Each by the check that is nearest to failing."""
        summaries = []
        for view in (shard.view for shard in self.shards if any(shard.view.calls())):
            own = [check for check in (*self.checks, *self.backend_checks) if check.view.graph is view.graph]
            nearest = max(own, key=lambda check: worst_excess(check.errors), default=None)
            summary = summarize_shard(view, nearest, self.drift)
            summaries.append(replace(summary, diverged=True) if self.first_deviant(summary.shard) else summary)
        return summaries


@dataclass(frozen=True, eq=False)
class Comparison:
    """What one trace showed."""

    history: History
    targets: ExecutionTargets
    conversations: list[ConversationResult]
    dead_output: Finding | None

    @property
    def wrong_calls(self) -> set[tuple[int, int]]:
        return {call for checked in self.conversations for call in checked.wrong_calls}

    @property
    def is_clean(self) -> bool:
        return not self.wrong_calls and self.dead_output is None


def compare(history: History, targets: ExecutionTargets, results: OutputsByShardAndStep | None = None) -> Comparison:
    """With `results`, those outputs are judged in place of the trace's own.

    Where a partial dump can be read in several ways, an innocent reading competes with the likeliest one.
    """
    history = in_the_shards_basis(history, targets)
    best = _compare_reading(history, targets, results)
    tried: set[tuple[int, Placing | None]] = set()
    while best.wrong_calls:
        untried = [rival for rival in _rivals(best) if rival not in tried]
        # Leaving a step unplaced is always tried, since no accusation may rest on a guess.
        rival = next((each for each in untried if len(tried) < policy.MAX_READINGS or each[1] is None), None)
        if rival is None:
            break
        tried.add(rival)
        other = _compare_reading(best.history.with_rival(*rival), targets, results)
        if _is_more_innocent(other, best, since=rival[0]):
            best = other
    return best


def in_the_shards_basis(history: History, targets: ExecutionTargets) -> History:
    """With a reference that works in the basis which the trace shows."""
    noise = _first_layer_noise(history.bundle, targets.precision)
    basis = find_basis(history, set(), noise)
    # A cache that was fed wrongly spoils the rows after it, and a map that is fitted to them.
    wrong_steps = _steps_with_a_wrong_past(history) if basis.is_fitted else set()
    if wrong_steps:
        basis = find_basis(history, wrong_steps, noise)
    if not basis.maps:
        return history
    known = basis_of(history.reference).hidden
    return replace(history, reference=Rebased(history.reference, replace(basis, hidden=known or basis.hidden)))


def _first_layer_noise(bundle: Bundle, precision: Precision) -> float:
    if precision.weight_bits is None:
        return policy.FIRST_LAYER_NOISE[4 if hides_its_weights(bundle) else None]
    return policy.FIRST_LAYER_NOISE[4 if precision.weight_bits < 8 else 8]


def _steps_with_a_wrong_past(history: History) -> set[int]:
    steps = set()
    for sequence in map(history.view, history.timeline.conversations):
        for shard in batch_shards(history.bundle, sequence.views, history.reference.mask_windows):
            steps |= {each.step.index for each in (*shard.mismatches, *check_entry(shard.view, sequence.views))}
    return steps


def _is_more_innocent(one: Comparison, other: Comparison, since: int) -> bool:
    """It stays right for longer, and accuses no further step. Counting calls would not do: one wrong input may hide
    any number of wrong outputs."""
    ones, others = ({step for step, _ in each.wrong_calls if step >= since} for each in (one, other))
    return ones < others and min(others) not in ones


def _rivals(comparison: Comparison) -> Iterator[tuple[int, Placing | None]]:
    """Other readings of the steps that lead up to a wrong call: the nearest first, and leaving one unplaced last."""
    wrong_steps = sorted({step for step, _ in comparison.wrong_calls})
    rivals = comparison.history.timeline.rivals
    nearest_first = sorted(rivals, key=lambda index: (index > wrong_steps[0], abs(index - wrong_steps[0])))
    readings = [(index, rival) for index in nearest_first if index <= wrong_steps[-1] for rival in rivals[index]]
    yield from sorted(readings, key=lambda reading: reading[1] is None)


def _compare_reading(history: History, targets: ExecutionTargets, results: OutputsByShardAndStep | None) -> Comparison:
    conversations = []
    for conversation in history.timeline.conversations:
        conversations.append(_answer(history, history.view(conversation), targets, results))
        targets = conversations[-1].targets
    views = [view for checked in conversations for view in checked.sequence.views]
    dead_output = first_dead_output(_judged(history.trace, results), history.timeline, views)
    return Comparison(history, targets, conversations, dead_output)


def _judged(trace: Trace, results: OutputsByShardAndStep | None) -> Trace:
    if results is None:
        return trace
    return [replace(call, outputs=results.get(call.graph.shard, {}).get(call.step, {})) for call in trace]


def _answer(
    history: History, sequence: ConversationView, targets: ExecutionTargets, results: OutputsByShardAndStep | None
) -> ConversationResult:
    reference = history.reference
    shards = batch_shards(history.bundle, sequence.views, reference.mask_windows)
    mismatches = _wrong_inputs(reference, sequence, shards)
    if results is not None:
        shards = [shard.with_outputs(results.get(shard.view.graph.shard, {})) for shard in shards]
        sequence = replace(sequence, views=[shard.view for shard in shards])
    if hides_its_weights(history.bundle) and not targets.precision.weight_bits:
        # Where nothing shows it, the coarsest is assumed: that can miss a fault, but it invents none.
        bits = measured_weight_bits(reference, shards) or 4
        targets = replace(targets, precision=replace(targets.precision, weight_bits=bits))
    drift = measure_drift(reference, sequence)
    shards = [
        replace(shard, batches=shard.batches if _is_comparable(shard, sequence, drift) else ()) for shard in shards
    ]
    if basis_of(reference).is_partial and mismatches:
        shards = [_before(mismatches, shard) for shard in shards]
    checks, backend_checks, blocks = _local_checks(reference, shards, targets)
    checked = ConversationResult(sequence, shards, targets, mismatches, checks, backend_checks, blocks, None, drift)
    if checked.wrong_calls:  # then the chain drifts as a matter of course
        return checked
    on_trust = dict(outputs_on_trust(shards))
    wanted = {tap: tokens | on_trust[tap] for tap, tokens in unbatched_outputs(shards)}
    if drift.in_another_basis:
        logits = exit_tap(shards[-1].view.graph)
        wanted = {logits: wanted[logits]}
    return replace(checked, chain=chain_check(reference, sequence, _allowing_for_a_fit(reference, targets), wanted))


def _wrong_inputs(reference: Reference, sequence: ConversationView, shards: Sequence[Batching]) -> list[Mismatch]:
    mismatches: list[Mismatch] = []
    for shard in shards:
        mismatches += check_entry(shard.view, sequence.views)
        mismatches += check_positions(shard.view, sequence.tables, sequence.offset or 0)
        mismatches += shard.mismatches
    return [*mismatches, *check_loaded(reference, sequence), *check_choice(sequence.views[-1])]


def _is_comparable(shard: Batching, sequence: ConversationView, drift: Drift) -> bool:
    """By itself. A past that is turned by positions which nothing shows cannot be read with ours."""
    needs_positions = bool(shard.view.graph.layers)
    knows_inputs = sequence.shows_positions or not needs_positions
    return knows_inputs and not drift.in_another_basis and bool(shard.view.has_output.any())


def _before(mismatches: Sequence[Mismatch], shard: Batching) -> Batching:
    """A basis that holds only for the rows it was fitted to says nothing of those after a wrong input."""
    first_wrong = min(mismatch.step.start for mismatch in mismatches)
    steps = [step for step in shard.steps_of(shard.batches) if step.start < first_wrong]
    return replace(shard, batches=[shard.merged([step]) for step in steps])


def _allowing_for_a_fit(reference: Reference, targets: ExecutionTargets) -> Precision:
    return replace(targets.precision, floats=floats_for(reference, targets.precision.floats))


def _local_checks(
    reference: Reference, shards: Sequence[Batching], targets: ExecutionTargets
) -> tuple[list[LocalCheck], list[BackendCheck], dict[int, list[Block]]]:
    checks, backend_checks, blocks = list[LocalCheck](), list[BackendCheck](), dict[int, list[Block]]()
    precision = _allowing_for_a_fit(reference, targets)
    for shard in track([shard for shard in shards if shard.batches], "Comparing shards with PyTorch"):
        if targets.simulates:
            check = graph_check(reference, shard, targets)
            backend_checks.append(BackendCheck(check, shard, targets))
        elif precision.weight_bits:
            read = [own_weights(reference, shard.view.graph)] if shard.view.graph.source else []
            check = estimated_check(reference, shard, precision, read)
        else:
            check = LocalCheck(reference, shard, shard.batches, precision)
        checks.append(check)
        # Both now, while a large model still has this shard's weights loaded.
        passes = not check.wrong_tokens.size
        if check.precision.weight_bits:
            blocks[shard.view.graph.shard] = weigh_blocks(check)
            passes = passes and not any(block.is_deviant for block in blocks[shard.view.graph.shard])
        if not passes and basis_of(reference).may_be_spoiled_by_a_fault:
            break
    return checks, backend_checks, blocks
