"""What a host does wrong between one call's state outputs and the next call's inputs."""

from collections.abc import Iterator

import numpy as np

from context_bins.contract.graphs import StatePort
from context_bins.contract.tensors import Array
from parity import policy
from parity.causes.explanation import Explanation
from parity.causes.fitting import fit_line
from parity.causes.handover.encoding_mismatch import explanation_for_line, gives_line
from parity.causes.registry import explains
from parity.causes.state.symptoms import CountedPadding, FedState, WrongState
from parity.compare.inputs.states import fed_state, given_state, right_state
from parity.history.lineage import ROOT

CARRY = "After every call, copy each state output into the state input of the graph that runs next."
_CLEAR = "Fill every state input with the encoded zero when a conversation starts."
_REWIND = "A state cannot be cut back. Restore a copy from the end of an earlier step, or start again from zero."


@explains(WrongState, "state-dropped", "host")
def dropped(symptom: WrongState) -> Iterator[Explanation]:
    def is_empty(state: FedState) -> bool:
        zero_bytes = state.port.past.decode(np.zeros(state.fed.shape, state.port.past.dtype))
        return not _opens(symptom, state) and (not state.fed.any() or np.array_equal(state.fed, zero_bytes))

    if proof := symptom.prove_states("The input is empty, and the call before gave a state", is_empty):
        first = symptom.states[0]
        yield Explanation(
            f"The state is not carried: {first.port} is empty after token {first.step.start - 1}.", CARRY, proof
        )


@explains(WrongState, "state-stale", "host", order=2)
def stale(symptom: WrongState) -> Iterator[Explanation]:
    first = symptom.states[0]
    if proof := symptom.prove_states(
        "The input holds values before any token", lambda each: _is_left_over(symptom, each)
    ):
        yield Explanation(f"The state is not cleared: a conversation starts with {first.port} filled.", _CLEAR, proof)
    if proof := symptom.prove_states("The input is a state from another step", lambda each: _is_old(symptom, each)):
        goes_back = symptom.view.conversation.link(first.step).parent < first.step.start - 1
        mistake = "is not taken back with the tokens" if goes_back else "is not updated"
        yield Explanation(
            f"The state {mistake}: {first.port} is another step's.", _REWIND if goes_back else CARRY, proof
        )


def _opens(symptom: WrongState, state: FedState) -> bool:
    return symptom.view.conversation.link(state.step).parent == ROOT


def _is_left_over(symptom: WrongState, state: FedState) -> bool:
    return _opens(symptom, state) and bool(np.ptp(state.fed))


def _is_old(symptom: WrongState, state: FedState) -> bool:
    """It is what another step gave, or what its graph was fed before."""
    for step, call in symptom.view.calls():
        if step.index < state.step.index:
            was_fed = fed_state(call, state.port) if state.port in call.graph.states else None
            if state.is_(given_state(symptom.view, step, state.port)) or state.is_(was_fed):
                return True
    return False


@explains(WrongState, "state-order", "host")
def mixed_up(symptom: WrongState) -> Iterator[Explanation]:
    sources: dict[str, str] = {}

    def is_another_layers(state: FedState) -> bool:
        source = next((port for port, values in _of_other_layers(symptom, state) if state.is_(values)), None)
        return source is not None and sources.setdefault(str(state.port), str(source)) == str(source)

    if proof := symptom.prove_states("The input is exactly another layer's output", is_another_layers):
        target, source = next(iter(sources.items()))
        yield Explanation(
            f"The states are mixed up: the input for {target} holds {source}.",
            "Pair each state output with its input by name. Names sort as text (10 before 2), and the layers with "
            "keys and values leave gaps in the numbers.",
            proof,
            {"routes": sources},
        )


def _of_other_layers(symptom: WrongState, state: FedState) -> Iterator[tuple[StatePort, Array]]:
    for view in (shard.view for shard in symptom.shards):
        for port in (port for port in view.graph.states if port.layer != state.port.layer):
            values = right_state(view, state.step, port)
            if values is not None and values.any():
                yield port, values


@explains(WrongState, "conv-window", "host")
def moved_along(symptom: WrongState) -> Iterator[Explanation]:
    for shift, (kept, taken) in {-1: (slice(1, None), slice(-1)), 1: (slice(-1), slice(1, None))}.items():

        def is_moved(state: FedState, kept: slice = kept, taken: slice = taken) -> bool:
            if state.port.kind != "conv" or state.right is None or not state.right[..., taken].any():
                return False
            moved = state.fed.copy()
            moved[..., kept] = state.right[..., taken]
            return state.is_(moved)

        if proof := symptom.prove_states("The input is the output, moved by one column", is_moved):
            yield Explanation(
                f"The convolution's window is off by one: {symptom.states[0].port} is moved a column "
                f"{'later' if shift < 0 else 'earlier'}.",
                "Copy the state whole. The graph has moved the window on already.",
                proof,
                {"shift": shift},
            )


@explains(WrongState, "encoding-mismatch", "host", order=3)
def other_encoding(symptom: WrongState) -> Iterator[Explanation]:
    first = symptom.states[0]

    def line_of(state: FedState) -> tuple[float, float]:
        if state.right is None or not state.right.any():
            return 1.0, float(state.fed.flat[0])
        return fit_line(state.right.ravel(), state.fed.ravel(), state.port.past.limits)

    def follows_a_line(state: FedState) -> bool:
        spec = state.port.past
        if state.right is None or spec.encoding is None:
            return False
        if not state.right.any():
            return bool(np.all(spec.encode(state.fed) == 0))
        return gives_line(line_of(state), state.right, state.fed, spec, policy.LINE_HIDDEN_STEPS * spec.encoding.scale)

    if proof := symptom.prove_states("A line, fitted to half the values, gives all of them", follows_a_line):
        yield explanation_for_line(first.port.past, line_of(first), proof)


@explains(CountedPadding, "state-padding", "host")
def marked_as_real(symptom: CountedPadding) -> Iterator[Explanation]:
    if symptom.sees_itself:
        yield Explanation(
            "Pad rows go into the recurrent state, and the mask marks them as real: each sees itself.",
            "Block a pad row's own column in the mask, and open the first real row's for it.",
            symptom.proof,
        )


@explains(CountedPadding, "state-padding", "graph")
def despite_the_mask(symptom: CountedPadding) -> Iterator[Explanation]:
    if not symptom.sees_itself:
        yield Explanation(
            "Pad rows go into the recurrent state, although the mask blocks them.",
            "Export the graph so that a row whose own column is blocked leaves the states alone.",
            symptom.proof,
        )
