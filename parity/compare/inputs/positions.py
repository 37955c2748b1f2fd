"""Were a call's cos and sin tables, or its position ids, the model's for those tokens?"""

from collections.abc import Iterator

import numpy as np

from context_bins.contract.tensors import Array, TensorSpec
from parity import policy
from parity.compare.inputs.mismatch import Mismatch
from parity.history.fed import fed_rows
from parity.history.shard_view import ShardView


def check_positions(view: ShardView, tables: tuple[Array, Array], offset: int) -> Iterator[Mismatch]:
    """`tables` are the right cos and sin of every token."""
    for group in view.by_group:
        columns = view.rotary.columns(group.graph.group_name)
        yield from _check_group(group, (tables[0][:, columns], tables[1][:, columns]), offset)


def _check_group(view: ShardView, tables: tuple[Array, Array], offset: int) -> Iterator[Mismatch]:
    for step, call in view.calls():
        graph, positions = call.graph, view.conversation.positions[step.tokens] + offset
        cos, sin = (table[step.tokens] for table in tables)
        for spec, expected in ((graph.positions, positions[:, None]), (graph.cos, cos), (graph.sin, sin)):
            padded = fed_rows(call, spec)
            if spec is None or padded is None:
                continue
            fed = padded[step.rows]
            wrong = ~table_fits(fed, expected, spec, positions)
            if wrong.any():
                row, channel = np.argwhere(wrong)[0]
                where = f"token {step.start + row}, channel {channel}"
                problem = f"holds {fed[row, channel]:.6g} for {where}, not {expected[row, channel]:.6g}"
                yield Mismatch("positions", view, step, spec.name, problem)
                break


def table_fits(fed: Array, expected: Array, spec: TensorSpec | None, positions: Array) -> Array:
    """Within a step of the tensor, of tables once held in fp16, and of angles computed in float32 or float64."""
    step = spec.step(expected) if spec else 0.0
    stored = policy.TABLE_STEPS * step + policy.FP16_ROUNDING * np.abs(expected)
    computed = policy.TABLE_SLACK + policy.TABLE_SLACK_PER_POSITION * np.abs(positions).reshape(len(positions), -1)
    allowed = np.minimum(stored + computed, policy.MAX_TABLE_SLACK)
    return np.asarray(np.abs(fed - (expected.clip(*spec.limits) if spec else expected)) <= allowed)
