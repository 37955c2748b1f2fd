"""A recurrent state that was fed wrongly, or that pad rows have gone into."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from context_bins.contract.graphs import StatePort
from context_bins.contract.tensors import Array
from context_bins.system.words import numbered
from parity.causes.proof import Proof, prove
from parity.causes.symptoms.inputs import WrongInput
from parity.compare.inputs.states import fed_state, is_same_state, right_state, wrong_states
from parity.compare.outputs.errors import where_it_failed
from parity.history.fed import fed_mask, open_columns
from parity.measure import is_nearer
from parity.reference.batch import Batch
from qnn_runner.feeds import Step

if TYPE_CHECKING:  # `diff` loads these causes, and no PyTorch
    from parity.compare.outputs.local import LocalCheck


@dataclass(frozen=True, eq=False)
class FedState:
    """One wrong state input of one call."""

    step: Step
    port: StatePort
    fed: Array
    right: Array | None  # None where no call has left one

    def is_(self, state: Array | None) -> bool:
        return state is not None and state.shape == self.fed.shape and is_same_state(self.fed, state, self.port.past)


class WrongState(WrongInput):
    @cached_property
    def states(self) -> list[FedState]:
        return [state for mismatch in self.sample for state in self._states_of(mismatch.step)]

    def prove_states(self, claim: str, fits: Callable[[FedState], bool]) -> Proof | None:
        steps = numbered("step", [mismatch.step.index for mismatch in self.sample])
        return self.prove(f"{claim}, in every wrong state of {steps}.", [*map(fits, self.states)])

    def _states_of(self, step: Step) -> Iterator[FedState]:
        for port in wrong_states(self.view, step):
            fed = np.asarray(fed_state(self.view.call(step), port))
            yield FedState(step, port, fed, right_state(self.view, step, port))


@dataclass(frozen=True)
class CountedPadding:
    """The states are those of a call's pad rows too."""

    step: Step
    sees_itself: bool  # each pad row, in the mask
    proof: Proof


def counting_the_padding(check: "LocalCheck", step: Step) -> Batch:
    return replace(check.batching.alone(step), counted=range(step.pipeline.width))


def find_counted_padding(check: "LocalCheck") -> CountedPadding | None:
    step, _ = check.first_failure
    call = check.view.call(step)
    if not call.graph.states or len(step.rows) == call.graph.width or not check.batching.is_complete(step):
        return None
    healthy, counting = check.of_step(step), check.of([counting_the_padding(check, step)])
    cured = list(healthy.errors)[: counting.progress]
    if counting.progress <= healthy.progress:
        return None
    errors, healthy_errors, _ = where_it_failed(healthy.errors, counting.errors, cured)
    extent = "every output" if counting.passes else f"the outputs up to layer {cured[-1].layer}"
    proof = prove(
        f"PyTorch reproduces {extent} when it takes the pad rows for tokens.",
        mistake_fits=True,
        healthy_fits=not is_nearer(errors, healthy_errors),
    )
    own_entries = np.diagonal(open_columns(np.asarray(fed_mask(call)))[:, call.graph.slots :])
    return CountedPadding(step, bool(own_entries.all()), proof) if proof else None
