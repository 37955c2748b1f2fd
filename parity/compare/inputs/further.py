"""The inputs that only some layouts have: further lookups, deepstack rows, and what shards carry over."""

from collections.abc import Iterator

import numpy as np

from context_bins.contract.tensors import Array, TensorSpec
from parity.compare.inputs.images import check_deepstack
from parity.compare.inputs.mismatch import Mismatch
from parity.compare.inputs.tolerance import differs
from parity.history.fed import fed_mask, fed_rows, in_group, open_columns
from parity.history.shard_view import ShardView
from parity.history.timeline import UNKNOWN
from qnn_runner.feeds import Step
from qnn_runner.trace import TracedCall


def check_further_inputs(view: ShardView) -> Iterator[Mismatch]:
    for step, call in view.calls():
        yield from _check_lookups(view, step, call)
        yield from check_carried_in(view, step)


def check_carried_in(view: ShardView, step: Step) -> Iterator[Mismatch]:
    call = view.call(step)
    for spec in call.graph.carried_in:
        if spec.name in call.inputs:
            yield from _check_carried(view, step, spec)
    yield from _check_borrowed_masks(view, step)
    yield from check_deepstack(view, step) if call.graph.zeros else ()


def _check_lookups(view: ShardView, step: Step, call: TracedCall) -> Iterator[Mismatch]:
    ids = view.conversation.ids[step.tokens]
    for lookup in call.graph.lookups:
        fed = fed_rows(call, lookup.spec)
        if fed is None or lookup.table is None or lookup.spec == call.graph.entry:
            continue
        is_wrong = ~lookup.table.holds(ids.clip(0), fed[step.rows], lookup.spec) & (ids != UNKNOWN)
        if is_wrong.any():
            token = int(is_wrong.argmax())
            problem = f"does not hold row {ids[token]} of {lookup.table.path.name} for token {step.start + token}"
            yield Mismatch("lookup", view, step, lookup.spec.name, problem)


def carried_value(view: ShardView, step: Step, spec: TensorSpec) -> Array | None:
    """As real values, what the earlier shard had under that name."""
    giver, given = step.pipeline.giver(view.call(step).graph, spec) or (view.graph, spec)
    call = view.conversation.calls.get((step.index, giver.shard))
    tensors = {} if call is None else call.outputs if given in giver.outputs else call.inputs
    return given.decode(tensors[given.name]) if given.name in tensors else None


def _check_borrowed_masks(view: ShardView, step: Step) -> Iterator[Mismatch]:
    """A shard that reads another's cache must open the same slots of it."""
    call = view.call(step)
    given = filter(None, (step.pipeline.giver(call.graph, spec) for spec in call.graph.carried_in))
    shared = {(giver.shard, port.group) for giver, spec in given for port in giver.cache if spec == port.past}
    for shard, group_name in sorted(shared):
        kv_source = view.conversation.calls.get((step.index, shard))
        own, theirs = (fed_mask(in_group(each, group_name)) if each else None for each in (call, kv_source))
        spec = call.graph.by_group[group_name].mask
        if (
            spec
            and own is not None
            and theirs is not None
            and (open_columns(own) != open_columns(theirs))[step.rows].any()
        ):
            yield Mismatch(
                "carried", view, step, spec.name, f"opens other columns than in shard {shard}, whose cache it reads"
            )


def _check_carried(view: ShardView, step: Step, spec: TensorSpec) -> Iterator[Mismatch]:
    call, sent = view.call(step), carried_value(view, step, spec)
    giver, given = step.pipeline.giver(call.graph, spec) or (view.graph, spec)
    if sent is None:
        return
    wrong = differs(spec.decode(call.inputs[spec.name]), sent, spec)
    port = next((port for port in giver.cache if given in (port.past, port.new)), None)
    if port and given == port.new:
        wrong = port.to_rows(wrong)[:, step.rows]
    elif port:  # what lies in a blocked slot does not matter
        mask = fed_mask(in_group(call, port.group))
        slots = np.arange(0) if mask is None else np.flatnonzero(open_columns(mask)[step.rows[0], : -len(mask)])
        wrong = port.to_rows(wrong)[:, slots]
    elif spec.shape[1:2] == (call.graph.width,):
        wrong = wrong[:, step.rows]
    if wrong.any():
        problem = f"is not what shard {giver.shard} has under that name: {wrong.mean():.0%} of its values differ"
        yield Mismatch("carried", view, step, spec.name, problem, port.layer if port else None)
