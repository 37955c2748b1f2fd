"""cos and sin exchanged."""

from collections.abc import Iterator

from parity.causes.explanation import Explanation
from parity.causes.registry import explains
from parity.causes.symptoms.host import UnseenHost, suppose
from parity.causes.symptoms.positions import WrongPositions
from parity.compare.logits.hosts import (
    with_tables,
)

_MESSAGE = "The cos input holds sin, and the sin input holds cos."
_FIX = "Exchange them: bind inputs by name."


@explains(WrongPositions, "rope-swapped", "host")
def in_the_tables(symptom: WrongPositions) -> Iterator[Explanation]:
    if fit := symptom.fit_tables(lambda positions: symptom.model.tables(positions)[::-1]):
        yield Explanation(_MESSAGE, _FIX, fit.proof, also=fit.also)


@explains(UnseenHost, "rope-swapped", "host")
def behind_the_logits(host: UnseenHost) -> Iterator[Explanation]:
    if not host.shows("cos"):
        yield from suppose(with_tables(lambda positions: host.reference.rotary.tables(positions)[::-1]), _MESSAGE, _FIX)
