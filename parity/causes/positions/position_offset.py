"""The right tables, read at the wrong positions."""

from collections.abc import Iterator

from parity.causes.registry import Explanation, explains
from parity.causes.symptoms.positions import WrongPositions


@explains(WrongPositions, "position-offset")
def miscounted(symptom: WrongPositions) -> Iterator[Explanation]:
    positions = symptom.positions(symptom.model.tables)
    if positions is not None and not symptom.counts_rightly(positions):
        yield symptom.miscounting(positions)
