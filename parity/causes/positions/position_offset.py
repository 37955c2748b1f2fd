"""The right tables, read at the wrong positions."""

from collections.abc import Iterator

from parity.causes.explanation import Explanation
from parity.causes.registry import explains
from parity.causes.symptoms.positions import WrongPositions


@explains(WrongPositions, "position-offset", "host")
def miscounted(symptom: WrongPositions) -> Iterator[Explanation]:
    positions = symptom.positions(symptom.model.tables)
    miscounting = None if positions is None else symptom.miscounting(symptom.model.tables, positions)
    if miscounting:
        yield miscounting
