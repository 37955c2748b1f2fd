"""The right tables, read at the wrong positions."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from parity.causes.explanation import Explanation
from parity.causes.registry import explains
from parity.causes.symptoms.host import UnseenHost, suppose
from parity.causes.symptoms.positions import COUNT_FIX, WrongPositions
from parity.compare.logits.hosts import (
    HostCall,
    Mistake,
    when_decoding,
)

_USUAL_ERRORS = sorted(range(-8, 33), key=abs)


@explains(WrongPositions, "position-offset", "host")
def miscounted(symptom: WrongPositions) -> Iterator[Explanation]:
    positions = symptom.positions(symptom.model.tables)
    miscounting = None if positions is None else symptom.miscounting(symptom.model.tables, positions)
    if miscounting:
        yield miscounting


@explains(UnseenHost, "position-offset", "host")
def behind_the_logits(host: UnseenHost) -> Iterator[Explanation]:
    pads = sum(step.pipeline.width - len(step.rows) for step in host.steps)
    mistakes: dict[str, Mistake] = {
        "Each call's positions start again at 0": partial(_moved, lambda call: -call.step.start),
        "Decoding starts again at position 0": when_decoding(
            partial(_moved, lambda call: (call.decoded or 0) - call.step.start)
        ),
        "The position is stuck while decoding": when_decoding(partial(_moved, lambda call: -(call.decoded or 0))),
        "The position is stuck at the prompt's last": when_decoding(
            partial(_moved, lambda call: -1 - (call.decoded or 0))
        ),
        "The position is 0 while decoding": when_decoding(partial(_moved, lambda call: -call.step.start)),
    }
    for error in filter(None, dict.fromkeys((pads, *_USUAL_ERRORS))):
        mistakes[f"While decoding, positions are off by {error:+}"] = when_decoding(partial(_moved_by, error))
    for words, mistake in () if host.shows("cos") or host.shows("positions") else mistakes.items():
        yield from suppose(mistake, f"{words}.", COUNT_FIX)


def _moved(by: Callable[[HostCall], int], call: HostCall) -> HostCall:
    return _moved_by(by(call), call)


def _moved_by(error: int, call: HostCall) -> HostCall:
    return replace(call, positions=call.positions + error) if error else call
