"""The rows of a trace's calls: their inputs, outputs and blocks, and what the trace leaves out or open."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from context_bins.results.table import GraphId, Row, Subject
from context_bins.system.words import numbered
from parity.checks.contest import Contests
from parity.compare.comparison import Comparison, ConversationResult
from parity.compare.outputs.chain import ChainCheck, outputs_on_trust
from parity.compare.outputs.dead_layers import hidden_layers, layers_reached
from parity.compare.outputs.local import LocalCheck
from parity.compare.rows import OutputErrors, expected_rows, output_rows
from parity.history.fed import fed_ids


def call_rows(comparison: Comparison, run: str) -> Iterator[Row]:
    for checked in comparison.conversations:
        yield from _output_rows(checked, run)
        yield from _input_rows(checked, run)
        yield from _block_rows(checked, run)
        yield from _limits(checked)
    if dead := comparison.dead_output:
        step = run, dead.step or 0
        call = next(call for call in comparison.history.trace if (call.step, call.graph.shard) == (step[1], dead.shard))
        graph = GraphId.of(call.graph.part_with(0))
        yield Row(Subject("output", dead.tensor or "", graph, step), "failed")


def _output_rows(checked: ConversationResult, run: str) -> Iterator[Row]:
    """Where quantized graphs ran again here, the trace is held against those, and they against PyTorch."""
    for view in checked.sequence.views:
        for row in expected_rows(view, run):
            is_meant = not checked.drift.in_another_basis or (view.graph.predicts and row.subject.name == "result")
            yield row if is_meant else Row.left_out(row.subject, "logits only")
    for check in checked.backend_checks or checked.checks:
        yield from (row for output in check.outputs for row in output_rows(output, run))
    for check in checked.checks if checked.backend_checks else ():
        on_the_host = (row for output in check.outputs for row in output_rows(output, run))
        for row in (row for row in on_the_host if row.subject.kind == "output"):
            yield replace(row, subject=row.subject._replace(name=f"{row.subject.name} on the host"))
    if chain := checked.chain:
        for tap, error in chain.errors.items():
            tokens, tolerance = np.arange(len(chain.ids)), chain.tolerances[tap]
            output = OutputErrors(chain.view_of(tap), tap, tokens, error.known, error.error, tolerance, True)
            for row in output_rows(output, run):
                is_in_doubt = row.status == "failed" and not chain.accuses  # the contest has a row for that
                yield Row.left_out(row.subject) if is_in_doubt else row


def _input_rows(checked: ConversationResult, run: str) -> Iterator[Row]:
    wrong = {(mismatch.step.index, mismatch.view.graph.shard) for mismatch in checked.mismatches}
    for view in checked.sequence.views:
        for step in view.conversation.steps:
            graph = step.pipeline.graphs[view.graph.shard - 1]
            call = view.conversation.calls.get((step.index, graph.shard))
            subject = Subject("input", graph=GraphId.of(graph), step=(run, step.index))
            if (step.index, graph.shard) in wrong:
                yield Row(subject, "failed")
            elif call and call.inputs:
                yield Row(subject, "passed")


def _block_rows(checked: ConversationResult, run: str) -> Iterator[Row]:
    step = checked.sequence.conversation.steps[0]
    for shard, blocks in checked.blocks.items():
        graph = step.pipeline.graphs[shard - 1]
        for block in blocks:
            if block.is_deviant:
                owner = graph.part_with(block.layer)
                yield Row(Subject("block", block.module, GraphId.of(owner), (run, step.index)), "failed")
            elif not block.is_sharpness:
                yield Row(Subject("block", block.module), "left out" if block.is_below_noise else "passed")


def _limits(checked: ConversationResult) -> Iterator[Row]:
    reached = len(checked.chain.ids) if checked.chain else 0
    has_inputs_on_trust = any(tokens[reached:].any() for _, tokens in outputs_on_trust(checked.shards))
    limits = {
        "the cache that was loaded checked for gross faults only": checked.sequence.conversation.loaded is not None,
        "the best logits only": checked.drift.filled_logits is not None,
        "some caches or hidden states taken as they were fed": has_inputs_on_trust,
    }
    yield from (Row.left_out(Subject("run", words), words) for words, applies in limits.items() if applies)


def open_questions(comparison: Comparison, run: str, unchecked: Sequence[Row]) -> Iterator[Row]:
    """Of a trace with no fault. `unchecked` are the outputs that no check has reached."""
    history = comparison.history
    left_over = {call.step for call in history.trace if call.outputs and call.step in history.timeline.unplaced}
    left_over |= {row.subject.step[1] for row in unchecked if row.subject.step and row.subject.step[0] == run}
    for checked in comparison.conversations:
        last = checked.sequence.conversation.steps[-1]
        if last.index in history.chosen and last.pipeline.width > 1:
            yield Row.blocked(
                Subject("input", "padding", step=(run, last.index)),
                f"Step {last.index} is right only if some of its rows are padding, and nothing says that they are.",
                "Dump its mask, or the next step.",
            )
        if _starts_with_zeros(checked):
            yield Row.blocked(
                Subject("tokens", "of zeros"),
                "Every id of the prompt is 0. That is what int32 ids become when they are read as float32.",
                "Check how the ids are written, and dump a run with a real prompt.",
            )
    if left_over:
        yield Row.blocked(
            Subject("run", run),
            f"Outputs of {numbered('step', left_over)} could not be compared, because their inputs are not all known.",
            "Dump those steps with all their inputs, the mask and the cache too, or the ids of every step from 0 on.",
        )


def _starts_with_zeros(checked: ConversationResult) -> bool:
    """In a dump. Our own runs feed what they were asked to."""
    for step, call in checked.sequence.views[0].calls():
        ids = fed_ids(call)
        if step.start == 0 and call.rows is None and ids is not None and len(step.rows) > 2:
            return not ids[step.rows].any()
    return False


def layer_rows(conversations: Sequence[ConversationResult], contests: Contests, has_source: bool) -> Iterator[Row]:
    """One conversation in which a dead layer would show is enough, by the size of the error or by its direction."""
    blocks = [block for checked in conversations for of_a_shard in checked.blocks.values() for block in of_a_shard]
    vouched = {block.layer for block in blocks if not (block.is_sharpness or block.is_below_noise)}
    vouched |= {layer for contest in contests.values() for layer in contest.live_layers}
    reached: set[int] = set()
    for checked in conversations:
        checks: list[LocalCheck | ChainCheck] = [*checked.checks, *checked.backend_checks]
        checks += [checked.chain] if checked.chain else []
        layers = {layer for check in checks for layer in layers_reached(check)}
        undecided = [check for check in checks if not vouched.issuperset(layers_reached(check))]
        reached |= layers
        vouched |= layers.difference(*(layers if check in contests else hidden_layers(check) for check in undecided))

    yield from (Row(Subject("layer", layer), "passed") for layer in sorted(reached & vouched))
    or_source = "" if has_source else ", or the ONNX source"
    for layer in (hidden := sorted(reached - vouched)):
        yield Row.blocked(
            Subject("layer", layer),
            f"Rounding hides too much to vouch for {numbered('layer', hidden)}: one that did nothing would pass.",
            f"Feed more tokens, and supply each call's inputs and outputs{or_source}.",
        )
