"""`--intermediates`: every module of the first prompt and token call of each shard, against PyTorch."""

from collections.abc import Iterator

from parity.compare.outputs.ladder import Ladder
from parity.compare.outputs.local import LocalCheck
from parity.locate.divergence import on_host
from parity.locate.inside import Inside
from parity.measure import decibels
from parity.report.data import Intermediate


def list_intermediates(check: LocalCheck, ladder: Ladder) -> Iterator[Intermediate]:
    """From the backend that ran, if it is at hand and exposing them leaves its result as it was."""
    firsts = {batch.graph: batch for batch in reversed(check.batches)}
    for graph, batch in reversed(firsts.items()):
        if (source := ladder.on_host(graph).source) is None:
            continue
        step = check.view.conversation.step_of(batch.tokens.start)
        alone = check.of([check.batching.alone(step)])
        inside = Inside(on_host(alone), step, source)
        readings = (
            inside.on_backend(ladder.backend, alone, only_right=False)
            if ladder.backend and not ladder.simulates
            else None
        )
        for reading in readings or inside.on_host:
            yield Intermediate(
                step=step.index,
                shard=graph.shard,
                module=reading.point.module,
                side=reading.point.side,
                tensor=inside.worst_piece(reading).tensor,
                backend=ladder.name if readings else "ort",
                error=decibels(reading.error),
                floor=decibels(reading.floor),
            )
