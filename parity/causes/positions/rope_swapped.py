"""cos and sin exchanged."""

from collections.abc import Iterator

from parity.causes.registry import Explanation, explains
from parity.causes.symptoms.positions import WrongPositions


@explains(WrongPositions, "rope-swapped")
def in_the_tables(symptom: WrongPositions) -> Iterator[Explanation]:
    if proof := symptom.prove(lambda positions: symptom.model.tables(positions)[::-1]):
        yield Explanation(
            "The cos input holds sin, and the sin input holds cos.", "Exchange them: bind inputs by name.", proof
        )
