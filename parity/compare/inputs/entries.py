"""The first question: were a call's ids, hidden state and positions what earlier outputs and the model demand?"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from context_bins.contract.tensors import Array, TensorSpec
from parity.history.shard_view import ShardView, real
from parity.history.timeline import UNKNOWN, fed_ids
from parity.reference.rotary import Rotary, Tables, nearest_positions
from qnn_runner.feeds import Step

Role = Literal["ids", "hidden", "positions", "mask", "cache", "logits", "poison"]


@dataclass(frozen=True, eq=False)
class Mismatch:
    """An input of one call that is not what it should be."""

    role: Role
    view: ShardView
    step: Step
    tensor: str
    problem: str
    layer: int | None = None
    otherwise: "Mismatch | None" = None  # the cache's fault, if the mask is right after all
    slots: Array | None = None  # for a mask or cache: the slot that should hold each earlier token in sight


def check_entry(view: ShardView, views: Sequence[ShardView]) -> Iterator[Mismatch]:
    for step, call in view.calls():
        spec, tokens = call.graph.entry, slice(step.start, step.tokens.stop)
        if (ids := fed_ids(call)) is not None:
            ids, known = ids[step.rows], view.conversation.ids[tokens]
            if (known == UNKNOWN).any():
                yield Mismatch(
                    "ids", view, step, spec.name, f"holds {ids[known == UNKNOWN][0]}, which is no token's id"
                )
            elif not step.start and len(ids) > 2 and not ids.any():
                yield Mismatch("ids", view, step, spec.name, "holds nothing but zeros")
            elif len(ids) > 5 and ids[::2].all() and not ids[1::2].any():
                yield Mismatch("ids", view, step, spec.name, "has a zero after every id")
        elif spec.name in call.inputs and (
            problem := _hidden_problem(view.entry[tokens], tokens, spec, views[: view.graph.shard - 1])
        ):
            yield Mismatch("hidden", view, step, spec.name, problem)


def _hidden_problem(fed: Array, tokens: slice, spec: TensorSpec, earlier: Sequence[ShardView]) -> str | None:
    if earlier[-1].exit_known[tokens].all():
        wrong = differs(fed, earlier[-1].exit[tokens], spec)
        return (
            f"is not what shard {len(earlier)} gave: {wrong.mean():.0%} of its values differ" if wrong.any() else None
        )
    # The shard before is not in the dump. That is no fault, unless it never ran.
    for view in earlier[:-1]:
        if view.exit_known[tokens].all() and not differs(fed, view.exit[tokens], spec).any():
            return f"is what shard {view.graph.shard} gave"
    return None


def differs(fed: Array, sent: Array, wanted: TensorSpec) -> Array:
    """Where a hand-over changed a value by more than requantizing, rounded or truncated, can."""
    expected = sent.clip(*wanted.limits)
    with np.errstate(invalid="ignore"):
        close = np.abs(fed - expected) <= 1.01 * wanted.step(expected) + 1e-6 * np.abs(expected)
    return np.asarray(~close & np.isfinite(sent))


def position_offset(views: Sequence[ShardView], tables: Tables) -> int | None:
    """The constant that the host adds to every position, or None if its first row is no position at all.
    Attention only sees differences, so any constant will do."""
    for view in views:
        for step, call in view.calls():
            if any(spec and spec.name in call.inputs for spec in (call.graph.cos, call.graph.positions)):
                first = view.cos[[step.start]], view.sin[[step.start]]
                found, fits = nearest_positions(tables, *first, call.graph.context)
                return int(found[0]) - step.start if fits[0] else None
    return None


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
