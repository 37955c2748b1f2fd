"""The constant that a host adds to every position. Attention only sees differences, so any constant will do."""

from collections.abc import Iterable

from parity.history.fed import fed_rows, has_positions, position_specs
from parity.reference.rotary import Tables, nearest_positions
from qnn_runner.feeds import Step
from qnn_runner.trace import TracedCall


def first_with_positions(calls: Iterable[tuple[Step, TracedCall]]) -> tuple[Step, TracedCall] | None:
    """In the earliest step that has any, a call with both tables if there is one."""
    showing = []
    for step, call in calls:
        if any(spec.name in call.inputs for spec in position_specs(call.graph)):
            showing.append((step, call))
    return min(showing, key=lambda pair: (pair[0].index, not has_positions(pair[1])), default=None)


def fed_offset(step: Step, call: TracedCall, right: int, tables: Tables) -> int | None:
    """From the `right` position of the call's first real row. None if that row is no position at all."""
    graph, row = call.graph, step.rows[:1]
    positions = fed_rows(call, graph.positions)
    if positions is not None:
        return int(positions[row].item()) - right
    cos, sin = (fed_rows(call, spec) for spec in (graph.cos, graph.sin))
    [position], [fits] = nearest_positions(
        tables, None if cos is None else cos[row], None if sin is None else sin[row], graph.context
    )
    return int(position) - right if fits else None
