"""What the comparisons covered, and what stands in the way of `match`."""

from collections.abc import Iterator, Sequence

import numpy as np

from context_bins.contract.graphs import Graph
from parity.compare.comparison import Comparison, SequenceChecks
from parity.compare.outputs.chain import outputs_on_trust, unbatched_outputs
from parity.compare.outputs.directions import Block
from parity.compare.outputs.sensitivity import Sensitivity, chain_sensitivity, local_sensitivity
from parity.history.fed import fed_ids
from parity.reference.batch import Tap, exit_tap
from parity.report.coverage import Coverage, Gap
from parity.report.words import counted, numbered

_NOTHING = Gap(
    "No shard's result could be compared with PyTorch.",
    "Dump the outputs too, with the ids from step 0 on or with all of each call's inputs.",
)


def measure_coverage(comparisons: Sequence[Comparison], known_gaps: Sequence[Gap], has_fault: bool) -> Coverage:
    """`known_gaps` are the caller's, such as files that were not read."""
    conversations = [checked for comparison in comparisons for checked in comparison.conversations]
    results = [_compared_results(checked) for checked in conversations]
    shards = sorted({shard for compared in results for _, shard in compared})
    steps = [{step for step, _ in compared} for compared in results]
    sensitivities = [_sensitivities(checked) for checked in conversations]
    # A fault stands whatever was covered, and what follows from it is left uncompared as a matter of course.
    faint = [] if has_fault else _faint_layers(sensitivities, _weighed(conversations))
    gaps = [] if has_fault else list(_gaps(comparisons, shards, faint))
    faint_blocks = [] if has_fault else _faint_blocks(conversations)
    limits = [f"{counted(len(faint_blocks), 'block')} too faint to vouch for"] if faint_blocks else []
    if sum(map(len, results)) < len(shards) * sum(map(len, steps)):
        limits.append("not each shard in each step")
    if any(checked.drift.in_another_basis for checked in conversations):
        limits.append("logits only")
    if any(checked.sequence.conversation.loaded for checked in conversations):
        limits.append("the cache that was loaded checked for gross faults only")
    if any(checked.drift.filled_logits is not None for checked in conversations):
        limits.append("the best logits only")
    if any(map(_has_inputs_on_trust, conversations)):
        limits.append("some caches or hidden states taken as they were fed")
    return Coverage(
        shard_count=comparisons[0].history.bundle.shards,
        shards=tuple(shards),
        steps=sum(map(len, steps)),
        tokens=sum(map(_tokens_in, conversations, steps)),
        sensitivity=max((each.smallest_fault for found in sensitivities for each in found), default=None),
        faint_layers=tuple(faint),
        weighed_blocks=len({block.module for block in _blocks(conversations)}),
        faint_blocks=tuple(faint_blocks),
        limits=tuple(limits),
        gaps=(*known_gaps, *gaps),
    )


def _compared_results(checked: SequenceChecks) -> set[tuple[int, int]]:
    """The calls, by step and shard, whose result was compared: itself, or through a later shard's outputs."""
    conversation, compared = checked.sequence.conversation, set()
    for check in checked.backend_checks or checked.checks:
        graph = check.view.graph
        # A graph that has no result to show goes by its last keys and values.
        shown = [error for error in check.errors.values() if error.known.any() and graph.exit not in graph.outputs]
        rows = np.flatnonzero((shown or [check.errors[exit_tap(graph)]])[-1].known.any(axis=1)).tolist()
        compared |= {(check.step_at(row).index, graph.shard) for row in rows}
    for tap, error in checked.chain.errors.items() if checked.chain else ():
        before = [view.graph.shard for view in checked.sequence.views if _leads_to(view.graph, tap)]
        steps = {conversation.step_of(token).index for token in np.flatnonzero(error.known.any(axis=1)).tolist()}
        compared |= {(step, shard) for step in steps for shard in before}
    return compared


def _leads_to(graph: Graph, tap: Tap) -> bool:
    return exit_tap(graph) == tap or (graph.layers.stop <= tap.layer and not graph.predicts)


def _has_inputs_on_trust(checked: SequenceChecks) -> bool:
    reached = len(checked.chain.ids) if checked.chain else 0
    return any(tokens[reached:].any() for _, tokens in outputs_on_trust(checked.shards))


def _tokens_in(checked: SequenceChecks, steps: set[int]) -> int:
    return sum(len(step.rows) for step in checked.sequence.conversation.steps if step.index in steps)


def _sensitivities(checked: SequenceChecks) -> list[Sensitivity]:
    local = [local_sensitivity(check) for check in (*checked.checks, *checked.backend_checks)]
    return [*local, chain_sensitivity(checked.chain)] if checked.chain else local


def _blocks(conversations: Sequence[SequenceChecks]) -> list[Block]:
    weighed = [block for checked in conversations for blocks in checked.blocks.values() for block in blocks]
    return [block for block in weighed if not block.is_sharpness]


def _weighed(conversations: Sequence[SequenceChecks]) -> set[int]:
    """The layers that would have shown by their direction."""
    return {block.layer for block in _blocks(conversations) if not block.is_below_noise}


def _faint_blocks(conversations: Sequence[SequenceChecks]) -> list[str]:
    blocks = _blocks(conversations)
    clear = {block.module for block in blocks if not block.is_below_noise}
    return list(dict.fromkeys(block.module for block in blocks if block.module not in clear))


def _faint_layers(by_conversation: Sequence[Sequence[Sensitivity]], weighed: set[int]) -> list[int]:
    """One conversation in which a dead layer would show is enough."""
    tested, vouched = set[int](), set(weighed)
    for sensitivities in by_conversation:
        layers = {layer for each in sensitivities for layer in each.layers}
        tested |= layers
        open_questions = [each for each in sensitivities if not set(each.layers) <= vouched]
        vouched |= layers.difference(*(each.faint_layers() for each in open_questions))
    return sorted(tested - vouched)


def _gaps(comparisons: Sequence[Comparison], shards: Sequence[int], faint: Sequence[int]) -> Iterator[Gap]:
    if not shards:
        yield _NOTHING
        return
    for comparison in comparisons:
        yield from _gaps_of(comparison)
    if faint:
        has_source = all(graph.source for graph in comparisons[0].history.bundle.graphs)
        or_source = "" if has_source else ", or the ONNX source"
        yield Gap(
            f"Rounding hides too much to vouch for {numbered('layer', faint)}: one that did nothing would pass.",
            f"Feed more tokens, and supply each call's inputs and outputs{or_source}.",
        )


def _gaps_of(comparison: Comparison) -> Iterator[Gap]:
    history = comparison.history
    left_over = {call.step for call in history.trace if call.outputs and call.step in history.timeline.unplaced}
    for checked in comparison.conversations:
        left_over |= _steps_left_over(checked)
        last = checked.sequence.conversation.steps[-1]
        if last.index in history.chosen and last.pipeline.width > 1:
            yield Gap(
                f"Step {last.index} is right only if some of its rows are padding, and nothing says that they are.",
                "Dump its mask, or the next step.",
            )
        if _starts_with_zeros(checked):
            yield Gap(
                "Every id of the prompt is 0. That is what int32 ids become when they are read as float32.",
                "Check how the ids are written, and dump a run with a real prompt.",
            )
    if left_over:
        yield Gap(
            f"Outputs of {numbered('step', left_over)} could not be compared, because their inputs are not all known.",
            "Dump those steps with all their inputs, the mask and the cache too, or the ids of every step from 0 on.",
        )


def _steps_left_over(checked: SequenceChecks) -> set[int]:
    """In another basis, the scope says that only the logits were meant to be compared."""
    reached = len(checked.chain.ids) if checked.chain else 0
    logits = exit_tap(checked.shards[-1].view.graph)
    tokens: set[int] = set()
    for tap, is_unbatched in unbatched_outputs(checked.shards):
        if tap == logits or not checked.drift.in_another_basis:
            tokens.update(token for token in np.flatnonzero(is_unbatched).tolist() if token >= reached)
    return {checked.sequence.conversation.step_of(token).index for token in tokens}


def _starts_with_zeros(checked: SequenceChecks) -> bool:
    """In a dump. Our own runs feed what they were asked to."""
    for step, call in checked.sequence.views[0].calls():
        ids = fed_ids(call)
        if step.start == 0 and call.rows is None and ids is not None and len(step.rows) > 2:
            return not ids[step.rows].any()
    return False
