"""Were a call's recurrent states those that the token before it has left?"""

from collections.abc import Iterator

import numpy as np

from context_bins.contract.graphs import StatePort
from context_bins.contract.tensors import Array, TensorSpec
from parity import policy
from parity.compare.inputs.mismatch import Mismatch
from parity.compare.inputs.tolerance import code_step
from parity.history.lineage import ROOT
from parity.history.shard_view import ShardView
from qnn_runner.feeds import Step
from qnn_runner.trace import TracedCall


def check_states(view: ShardView) -> Iterator[Mismatch]:
    for step, call in view.calls():
        wrong = wrong_states(view, step)
        if wrong:
            parent, first = view.conversation.link(step).parent, wrong[0]
            right = "zero, as at the start of a conversation" if parent == ROOT else f"what token {parent} has left"
            problem = f"is not {right}; {len(wrong)} of the shard's {len(call.graph.states)} states are wrong"
            yield Mismatch("state", view, step, first.past.name, problem, first.layer)


def wrong_states(view: ShardView, step: Step) -> list[StatePort]:
    call = view.call(step)
    fed = {port: state for port in call.graph.states if (state := fed_state(call, port)) is not None}
    return [port for port, state in fed.items() if _is_wrong(view, step, port, state)]


def _is_wrong(view: ShardView, step: Step, port: StatePort, fed: Array) -> bool:
    right = right_state(view, step, port)
    if right is not None:
        return not is_same_state(fed, right, port.past)
    # No call has left a state after a token in its middle. The one from its end has tokens too many.
    after = _step_with_the_parent(view, step)
    too_late = given_state(view, after, port) if after else None
    return too_late is not None and is_same_state(fed, too_late, port.past)


def is_same_state(fed: Array, given: Array, spec: TensorSpec) -> bool:
    """As far as requantizing, or a buffer of fp16, leave it so."""
    expected = given.clip(*spec.limits)
    allowed = (
        policy.REQUANTIZING_STEPS * code_step(spec) + policy.FP16_TRUNCATION * np.abs(expected) + policy.FP16_LEAST
    )
    with np.errstate(invalid="ignore"):
        return bool(((np.abs(fed - expected) <= allowed) | ~np.isfinite(given)).all())


def fed_state(call: TracedCall, port: StatePort) -> Array | None:
    return port.past.decode(call.inputs[port.past.name]) if port.past.name in call.inputs else None


def given_state(view: ShardView, step: Step, port: StatePort) -> Array | None:
    """As that step's call gave it. `port` may be of any of the shard's graphs."""
    call = view.conversation.calls.get((step.index, view.graph.shard))
    own = (each.new for each in call.graph.states if (each.layer, each.kind) == (port.layer, port.kind)) if call else ()
    spec = next(iter(own), None)
    return spec.decode(call.outputs[spec.name]) if call and spec and spec.name in call.outputs else None


def right_state(view: ShardView, step: Step, port: StatePort) -> Array | None:
    """What the step should be fed, if the trace shows that."""
    if view.conversation.link(step).parent == ROOT:
        return np.zeros(port.past.shape, np.float32)
    before = step_before(view, step)
    return given_state(view, before, port) if before else None


def shows_its_states(view: ShardView, step: Step) -> bool:
    """Whether the trace has each one as it was fed, or must have been."""
    call = view.call(step)
    unfed = [port for port in call.graph.states if port.past.name not in call.inputs]
    if not unfed or view.conversation.link(step).parent == ROOT:
        return True
    before = step_before(view, step)
    return before is not None and gives_its_states(view.call(before))


def gives_its_states(call: TracedCall) -> bool:
    return all(port.new.name in call.outputs for port in call.graph.states)


def known_state(view: ShardView, step: Step, port: StatePort) -> Array:
    fed = fed_state(view.call(step), port)
    return np.asarray(right_state(view, step, port) if fed is None else fed)


def step_before(view: ShardView, step: Step) -> Step | None:
    """The one that ends with the token which this one follows."""
    before = _step_with_the_parent(view, step)
    return before if before and before.tokens[-1] == view.conversation.link(step).parent else None


def _step_with_the_parent(view: ShardView, step: Step) -> Step | None:
    conversation, parent = view.conversation, view.conversation.link(step).parent
    before = conversation.step_of(parent)
    return before if parent in before.tokens and (before.index, view.graph.shard) in conversation.calls else None
