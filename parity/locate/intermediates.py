"""`--intermediates`: every module of the first prompt and token call of each shard, against PyTorch."""

from collections.abc import Iterator

from parity.compare.comparison import ConversationResult
from parity.compare.outputs.local import LocalCheck
from parity.compare.outputs.targets import ExecutionTargets
from parity.locate.inside import InnerTensors
from parity.measure import decibels
from parity.report.data import Intermediate
from qnn_runner.programs import program_of


def list_intermediates(checked: ConversationResult) -> list[Intermediate]:
    return [each for check in checked.checks for each in _of_one_shard(check, checked.targets)]


def _of_one_shard(check: LocalCheck, targets: ExecutionTargets) -> Iterator[Intermediate]:
    """From the backend that ran, if it is at hand and exposing them leaves its result as it was."""
    for graph in check.graphs:
        if graph.source is None:
            continue
        step = check.step_at(check.rows_of(graph).argmax().item())
        alone = check.of([check.batching.alone(step)])
        inside = InnerTensors(alone.on_host(), step, program_of(targets.on_host(graph)))
        on_backend = None
        if targets.backend and not targets.simulates:
            on_backend = inside.on_backend(targets.backend, alone, inside.on_host)
        for reading in on_backend or inside.on_host:
            yield Intermediate(
                step=step.index,
                shard=graph.shard,
                module=reading.point.module,
                side=reading.point.side,
                tensor=inside.worst_piece(reading).tensor,
                backend=targets.name if on_backend else "ort",
                error=decibels(reading.error),
                floor=decibels(reading.floor),
            )
