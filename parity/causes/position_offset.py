"""The right tables, read at the wrong positions."""

from collections.abc import Iterator

from parity.explanations import Explanation, explains
from parity.symptoms.positions import WrongPositions


@explains(WrongPositions, "position-offset")
def miscounted(symptom: WrongPositions) -> Iterator[Explanation]:
    positions = symptom.positions(symptom.model.tables)
    if positions is not None and not symptom.counts_rightly(positions):
        yield symptom.miscounting(positions)
