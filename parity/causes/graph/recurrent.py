"""Mistakes with a recurrent state that show in the outputs alone."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from context_bins.contract.graphs import StateKind
from parity.causes.explanation import Explanation
from parity.causes.registry import explains
from parity.causes.state.fed import CARRY
from parity.causes.symptoms.outputs import WrongOutputs
from parity.reference.layers import Past, past_of
from parity.reference.model import Patch

_DROPPED: dict[str, tuple[StateKind, ...]] = {
    "the recurrent layers start": ("conv", "recurrent"),
    "the convolutions start": ("conv",),
    "the scans start": ("recurrent",),
}


def _with_each_past(symptom: WrongOutputs, layers: Collection[int], change: Callable[[Past], None]) -> Patch:
    def patch(name: str, stage: nn.Module, _: ExitStack) -> None:
        if symptom.reference.layer_of(name) in layers:
            stage.register_forward_pre_hook(lambda _, __, given: change(past_of(given)), with_kwargs=True)

    return patch


@explains(WrongOutputs, "state-dropped", "host")
def dropped_unseen(symptom: WrongOutputs) -> Iterator[Explanation]:
    """Where the trace does not show the state inputs."""
    call = symptom.found.check.view.call(symptom.found.step)
    unseen = {port.kind for port in call.graph.states if port.past.name not in call.inputs}
    for words, kinds in _DROPPED.items() if unseen else ():
        patch = _with_each_past(symptom, range(len(symptom.reference.layers)), partial(_drop, kinds))
        if proof := symptom.prove(patch):
            yield Explanation(f"The state is not carried: in every call, {words} from zero.", CARRY, proof, patch=patch)
            return


def _drop(kinds: Collection[StateKind], past: Past) -> None:
    past.states = {kind: state for kind, state in past.states.items() if kind not in kinds}


@explains(WrongOutputs, "conv-window", "graph")
def window_off_by_one(symptom: WrongOutputs) -> Iterator[Explanation]:
    reference, suspects = symptom.reference, symptom.suspects
    recurrent = [layer for layer, call in enumerate(reference.calls) if call.recurs]
    scopes = [recurrent, *([layer] for layer in suspects.layers if layer in recurrent)] if recurrent else []
    for words, mistake in _WINDOWS.items():
        for layers in scopes:
            patch = _with_each_past(symptom, layers, partial(_with_window, mistake))
            if proof := symptom.prove(patch):
                yield Explanation(
                    f"The convolution's window is off by one: {words}.",
                    "Convolve the state and the new rows side by side, and keep the columns up to the last real row.",
                    proof,
                    patch=patch,
                )


Window = Callable[[Tensor, int], tuple[Tensor, Tensor]]  # [1, C, state + rows], state -> what is convolved, and kept


def _delayed(columns: Tensor) -> Tensor:
    return torch.cat((torch.zeros_like(columns[..., :1]), columns[..., :-1]), dim=-1)


def _with_an_older_past(joined: Tensor, size: int) -> Tensor:
    return torch.cat((_delayed(joined[..., :size]), joined[..., size:]), dim=-1)


_WINDOWS: dict[str, Window] = {
    "the state that it keeps ends a row early": lambda joined, size: (joined, joined[..., -size - 1 : -1]),
    "it reads its state a column early": lambda joined, size: (_with_an_older_past(joined, size), joined[..., -size:]),
    "each row gets the result of the row before": lambda joined, size: (_delayed(joined), joined[..., -size:]),
}


def _with_window(mistake: Window, past: Past) -> None:
    right = past.update_conv_state

    def update(rows: Tensor, *given: Any, **keywords: Any) -> Tensor:
        joined = right(rows, *given, **keywords)
        convolved, past.new_states["conv"] = mistake(joined, joined.shape[-1] - rows.shape[-1])
        return convolved

    vars(past)["update_conv_state"] = update
