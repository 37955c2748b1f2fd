"""Were a call's ids tokens, and its hidden state what the shard before gave?"""

from collections.abc import Iterator, Sequence

import numpy as np

from parity.compare.inputs.further import check_further_inputs
from parity.compare.inputs.images import check_image_rows
from parity.compare.inputs.mismatch import Mismatch
from parity.compare.inputs.tolerance import differs
from parity.history.fed import fed_ids
from parity.history.shard_view import ShardView
from parity.history.timeline import UNKNOWN
from qnn_runner.feeds import Step


def check_entry(view: ShardView, views: Sequence[ShardView]) -> Iterator[Mismatch]:
    yield from check_further_inputs(view)
    if view.graph.embeds:
        yield from _check_ids(view)
        yield from check_image_rows(view)
        return
    for step, call in view.calls():
        spec = call.graph.entry
        problem = _hidden_problem(view, step, views[: view.graph.shard - 1]) if spec.name in call.inputs else None
        if problem:
            yield Mismatch("hidden", view, step, spec.name, problem)


def _check_ids(view: ShardView) -> Iterator[Mismatch]:
    """Any ids of the vocabulary may be meant, 5, 0, 5, 0 too. That pattern is a fault only where it spills into the
    padding, which no prompt does."""
    interleaved = interleaved_steps(view)
    spills = any(not has_even_padding(view, step) for step in interleaved)
    for step, call in view.calls():
        ids = fed_ids(call)
        if ids is None:
            continue
        strays = ids[step.rows][view.conversation.ids[step.tokens] == UNKNOWN]
        lookup = call.graph.entry_lookup
        if strays.size and lookup and lookup.table:
            problem = f"holds {len(strays)} row(s) that are not in {lookup.table.path.name}"
            problem += ", nor among the encoder's" if call.graph.images else ""
            yield Mismatch("lookup", view, step, lookup.spec.name, problem)
        elif strays.size:
            yield Mismatch("ids", view, step, call.graph.entry.name, f"holds {strays[0]}, which is no token's id")
        elif spills and step in interleaved:
            yield Mismatch("ids", view, step, call.graph.entry.name, "has a zero after every id")


def interleaved_steps(view: ShardView) -> list[Step]:
    """Those in which a zero follows every id, as when int64 is written into an int32 tensor."""
    steps = []
    for step, call in view.calls():
        ids = None if call.graph.entry_lookup else fed_ids(call)
        if ids is not None and len(ids) > 1 and np.count_nonzero(ids[::2]) > 1 and not ids[1::2].any():
            steps.append(step)
    return steps


def has_even_padding(view: ShardView, step: Step) -> bool:
    pads = np.delete(np.asarray(fed_ids(view.call(step))), step.rows)
    return len(set(pads)) <= 1


def _hidden_problem(view: ShardView, step: Step, earlier: Sequence[ShardView]) -> str | None:
    spec, fed, before = view.call(step).graph.entry, view.entry[step.tokens], earlier[-1]
    if before.exit_known[step.tokens].all():
        wrong = differs(fed, before.exit[step.tokens], spec)
        if not wrong.any():
            return None
        return f"is not what shard {before.graph.shard} gave: {wrong.mean():.0%} of its values differ"
    # The shard before is not in the dump. That is no fault, unless it never ran.
    for other in earlier[:-1]:
        if other.exit_known[step.tokens].all() and not differs(fed, other.exit[step.tokens], spec).any():
            return f"is what shard {other.graph.shard} gave"
    return None
