"""The first question: were a call's ids, hidden state and positions what earlier outputs and the model demand?"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from context_bins.tensors import Array, TensorSpec
from parity.rotary import Rotary
from parity.timeline import UNKNOWN, fed_ids
from parity.view import ShardView, real
from qnn_runner.feeds import Step

Role = Literal["ids", "hidden", "positions", "mask", "cache", "logits"]


@dataclass(frozen=True, eq=False)
class Mismatch:
    """An input of one call that is not what it should be."""

    role: Role
    view: ShardView
    step: Step
    tensor: str
    problem: str
    layer: int | None = None
    slots: Array | None = None  # for a mask or cache: the slot that should hold each earlier token in sight


def check_entry(view: ShardView, before: ShardView | None) -> Iterator[Mismatch]:
    for step, call in view.calls():
        spec, tokens = call.graph.entry, slice(step.start, step.tokens.stop)
        if (ids := fed_ids(call)) is not None and (strays := view.conversation.ids[tokens] == UNKNOWN).any():
            stray = ids[step.rows[int(strays.argmax())]]
            yield Mismatch("ids", view, step, spec.name, f"holds {stray}, which is no token of this vocabulary")
        if before and spec.name in call.inputs and before.exit_known[tokens].all():
            sent, fed = before.exit[tokens], view.entry[tokens]
            if (wrong := differs(fed, sent, spec)).any():
                problem = f"is not what shard {before.graph.shard} gave: {wrong.mean():.0%} of its values differ"
                yield Mismatch("hidden", view, step, spec.name, problem)


def differs(fed: Array, sent: Array, wanted: TensorSpec) -> Array:
    """Where a hand-over changed a value by more than requantizing, rounded or truncated, can."""
    expected = sent.clip(*wanted.limits)
    with np.errstate(invalid="ignore"):
        close = np.abs(fed - expected) <= 1.01 * wanted.step(expected) + 1e-6 * np.abs(expected)
    return np.asarray(~close & np.isfinite(sent))


def position_offset(views: Sequence[ShardView], rotary: Rotary) -> int:
    """The constant that the host adds to every position. Attention only sees differences, so any will do."""
    for view in views:
        for step, call in view.calls():
            if any(spec and spec.name in call.inputs for spec in (call.graph.cos, call.graph.positions)):
                found, fits = rotary.nearest_positions(
                    view.cos[[step.start]], view.sin[[step.start]], call.graph.context
                )
                return int(found[0]) - step.start if fits[0] else 0
    return 0


def table_tolerance(spec: TensorSpec | None, expected: Array, positions: Array) -> Array:
    """One step of the tensor, tables once held in fp16, and angles computed in float32 or float64."""
    step = spec.step(expected) if spec else 0.0
    return np.asarray(1.5 * step + 2.0**-11 * np.abs(expected) + 2e-5 + 4e-7 * np.abs(positions)[:, None])


def check_positions(view: ShardView, rotary: Rotary, offset: int) -> Iterator[Mismatch]:
    for step, call in view.calls():
        graph, positions = call.graph, np.array(step.tokens) + offset
        wanted = [
            (graph.positions, positions[:, None]),
            *zip((graph.cos, graph.sin), rotary.tables(positions), strict=True),
        ]
        for spec, expected in wanted:
            if spec is None or spec.name not in call.inputs:
                continue
            fed = real(spec, call.inputs[spec.name], step)
            wrong = ~(
                np.abs(fed - expected.clip(*spec.limits)) <= np.minimum(table_tolerance(spec, expected, positions), 0.5)
            )
            if wrong.any():
                row, channel = np.argwhere(wrong)[0]
                where = f"token {step.start + row}, channel {channel}"
                problem = f"holds {fed[row, channel]:.6g} for {where}, not {expected[row, channel]:.6g}"
                yield Mismatch("positions", view, step, spec.name, problem)
                break
