"""This room's entry: the three questions, asked of every call in a history."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from context_bins.contract.tensors import Array
from context_bins.findings import Finding
from context_bins.system.progress import track
from parity import policy
from parity.compare.inputs.batches import Batching, batch_shards
from parity.compare.inputs.choice import check_choice
from parity.compare.inputs.entries import check_entry
from parity.compare.inputs.mismatch import Mismatch
from parity.compare.inputs.positions import check_positions
from parity.compare.outputs.chain import ChainCheck, chain_check, outputs_on_trust, unbatched_outputs
from parity.compare.outputs.dead import first_dead_output
from parity.compare.outputs.drift import Drift, measure_drift, summarize_shard
from parity.compare.outputs.errors import worst_excess
from parity.compare.outputs.ladder import Ladder, hides_its_weights
from parity.compare.outputs.loaded import check_loaded
from parity.compare.outputs.local import LocalCheck
from parity.compare.outputs.quantized import BackendCheck, estimated_check, graph_check, measured_weight_bits
from parity.history.reading import History, Viewed
from parity.history.timeline import Placing
from parity.reference.batch import exit_tap
from parity.reference.model import Reference
from parity.report.data import ShardSummary
from qnn_runner.trace import Trace

Results = Mapping[int, Mapping[int, Mapping[str, Array]]]  # native outputs, by shard and step


@dataclass(frozen=True, eq=False)
class Answers:
    """What one conversation showed."""

    viewed: Viewed
    shards: list[Batching]
    ladder: Ladder  # with the precision that it was judged at
    mismatches: list[Mismatch]  # wrong inputs
    checks: list[LocalCheck]  # against PyTorch, one for each shard that could be put to it
    backend_checks: list[BackendCheck]  # against the same quantized graph on the host
    chain: ChainCheck | None  # for the outputs that those left over
    drift: Drift

    @property
    def wrong_calls(self) -> set[tuple[int, int]]:
        """By step and shard."""
        wrong = {(mismatch.step.index, mismatch.view.graph.shard) for mismatch in self.mismatches}
        for check in (*self.checks, *self.backend_checks):
            wrong |= {(check.step_at(row).index, check.view.graph.shard) for row in check.failing_rows}
        for token in self.chain.failing_tokens if self.chain else ():
            wrong.add((self.viewed.conversation.step_of(token).index, len(self.shards)))
        return wrong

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
            summaries.append(summarize_shard(view, nearest, self.drift))
        return summaries


@dataclass(frozen=True, eq=False)
class Comparison:
    """What one trace showed."""

    history: History
    ladder: Ladder
    conversations: list[Answers]
    dead_output: Finding | None

    @property
    def wrong_calls(self) -> set[tuple[int, int]]:
        return {call for answers in self.conversations for call in answers.wrong_calls}

    @property
    def is_clean(self) -> bool:
        return not self.wrong_calls and self.dead_output is None


def compare(history: History, ladder: Ladder, results: Results | None = None) -> Comparison:
    """With `results`, those outputs are judged in place of the trace's own.

    Where a partial dump can be read in several ways, an innocent reading competes with the likeliest one.
    """
    best = _compare_reading(history, ladder, results)
    tried: set[tuple[int, Placing | None]] = set()
    while best.wrong_calls:
        untried = [rival for rival in _rivals(best) if rival not in tried]
        # Leaving a step unplaced is always tried, since no accusation may rest on a guess.
        rival = next((each for each in untried if len(tried) < policy.MAX_READINGS or each[1] is None), None)
        if rival is None:
            break
        tried.add(rival)
        other = _compare_reading(best.history.with_rival(*rival), ladder, results)
        if _first_wrong_step(other, rival[0]) > _first_wrong_step(best, rival[0]):
            best = other
    return best


def _first_wrong_step(comparison: Comparison, since: int) -> float:
    """A reading is more innocent if it stays right for longer. One wrong input may hide any number of wrong outputs."""
    return min((step for step, _ in comparison.wrong_calls if step >= since), default=math.inf)


def _rivals(comparison: Comparison) -> Iterator[tuple[int, Placing | None]]:
    """Other readings of the steps that lead up to a wrong call: the nearest first, and leaving one unplaced last."""
    wrong_steps = sorted({step for step, _ in comparison.wrong_calls})
    rivals = comparison.history.timeline.rivals
    nearest_first = sorted(rivals, key=lambda index: (index > wrong_steps[0], abs(index - wrong_steps[0])))
    readings = [(index, rival) for index in nearest_first if index <= wrong_steps[-1] for rival in rivals[index]]
    yield from sorted(readings, key=lambda reading: reading[1] is None)


def _compare_reading(history: History, ladder: Ladder, results: Results | None) -> Comparison:
    conversations = []
    for conversation in history.timeline.conversations:
        conversations.append(_answer(history, history.view(conversation), ladder, results))
        ladder = conversations[-1].ladder
    return Comparison(
        history, ladder, conversations, first_dead_output(_judged(history.trace, results), history.timeline)
    )


def _judged(trace: Trace, results: Results | None) -> Trace:
    if results is None:
        return trace
    return [replace(call, outputs=results.get(call.graph.shard, {}).get(call.step, {})) for call in trace]


def _answer(history: History, viewed: Viewed, ladder: Ladder, results: Results | None) -> Answers:
    reference = history.reference
    shards = batch_shards(history.bundle, viewed.views, reference.host_window)
    mismatches = _wrong_inputs(reference, viewed, shards)
    if results is not None:
        shards = [shard.with_outputs(results.get(shard.view.graph.shard, {})) for shard in shards]
        viewed = replace(viewed, views=[shard.view for shard in shards])
    if hides_its_weights(history.bundle) and not ladder.precision.weight_bits:
        # Where nothing shows it, the coarsest is assumed: that can miss a fault, but it invents none.
        bits = measured_weight_bits(reference, shards) or 4
        ladder = replace(ladder, precision=replace(ladder.precision, weight_bits=bits))
    drift = measure_drift(reference, viewed)
    shards = [replace(shard, batches=shard.batches if _is_comparable(shard, viewed, drift) else ()) for shard in shards]
    checks, backend_checks = _local_checks(reference, shards, ladder)
    answers = Answers(viewed, shards, ladder, mismatches, checks, backend_checks, None, drift)
    if answers.wrong_calls:  # then the chain drifts as a matter of course
        return answers
    on_trust = dict(outputs_on_trust(shards))
    wanted = {tap: tokens | on_trust[tap] for tap, tokens in unbatched_outputs(shards)}
    if drift.in_another_basis:
        logits = exit_tap(shards[-1].view.graph)
        wanted = {logits: wanted[logits]}
    return replace(answers, chain=chain_check(reference, viewed, ladder.precision, wanted))


def _wrong_inputs(reference: Reference, viewed: Viewed, shards: Sequence[Batching]) -> list[Mismatch]:
    mismatches: list[Mismatch] = []
    for shard in shards:
        mismatches += check_entry(shard.view, viewed.views)
        mismatches += check_positions(shard.view, viewed.tables, viewed.offset or 0)
        mismatches += shard.mismatches
    return [*mismatches, *check_loaded(reference, viewed), *check_choice(viewed.views[-1])]


def _is_comparable(shard: Batching, viewed: Viewed, drift: Drift) -> bool:
    """By itself. A past that is turned by positions which nothing shows cannot be read with ours."""
    needs_positions = bool(shard.view.graph.cache)
    knows_inputs = viewed.shows_positions or not needs_positions
    return knows_inputs and not drift.in_another_basis and bool(shard.view.has_output.any())


def _local_checks(
    reference: Reference, shards: Sequence[Batching], ladder: Ladder
) -> tuple[list[LocalCheck], list[BackendCheck]]:
    checks, backend_checks = [], []
    for shard in track([shard for shard in shards if shard.batches], "Comparing shards with PyTorch"):
        if ladder.simulates:
            checks.append(graph_check(reference, shard, ladder))
            backend_checks.append(BackendCheck(checks[-1], shard, ladder.precision))
        elif ladder.precision.weight_bits:
            checks.append(estimated_check(reference, shard, ladder.precision))
        else:
            checks.append(LocalCheck(reference, shard, shard.batches, ladder.precision))
        checks[-1].settled()  # now, while a large model still has this shard's weights loaded
    return checks, backend_checks
