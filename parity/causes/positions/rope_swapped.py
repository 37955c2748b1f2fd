"""cos and sin exchanged."""

from collections.abc import Iterator

from parity.causes.explanation import Explanation
from parity.causes.registry import explains
from parity.causes.symptoms.positions import WrongPositions
from parity.causes.symptoms.run import WrongRun
from parity.compare.inputs.ordinary import (
    with_tables,
)

_MESSAGE = "The cos input holds sin, and the sin input holds cos."
_FIX = "Exchange them: bind inputs by name."


@explains(WrongPositions, "rope-swapped", "host")
def in_the_tables(symptom: WrongPositions) -> Iterator[Explanation]:
    if fit := symptom.fit_tables(lambda positions: symptom.model.tables(positions)[::-1]):
        yield Explanation(_MESSAGE, _FIX, fit.proof, also=fit.also)


@explains(WrongRun, "rope-swapped", "host")
def behind_the_logits(run: WrongRun) -> Iterator[Explanation]:
    swapped = with_tables(lambda positions: run.reference.rotary.tables(positions)[::-1])
    if not run.shows("cos") and (proof := run.prove_with(swapped)):
        yield Explanation(_MESSAGE, _FIX, proof, shard=1)
