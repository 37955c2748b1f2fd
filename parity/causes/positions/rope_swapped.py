"""cos and sin exchanged."""

from collections.abc import Iterator

from parity.causes.explanation import Explanation
from parity.causes.registry import explains
from parity.causes.symptoms.positions import WrongPositions


@explains(WrongPositions, "rope-swapped", "host")
def in_the_tables(symptom: WrongPositions) -> Iterator[Explanation]:
    if fit := symptom.fit_tables(lambda positions: symptom.model.tables(positions)[::-1]):
        message = "The cos input holds sin, and the sin input holds cos."
        yield Explanation(message, "Exchange them: bind inputs by name.", fit.proof, also=fit.also)
