"""Snapdragon chips: QNN's number for each, and its Hexagon version."""

import re
from dataclasses import dataclass

from context_bins.findings import QnnRunnerError

DEFAULT_SOC = "sm8650"


@dataclass(frozen=True)
class Soc:
    name: str
    model: int
    hexagon: int


SOCS = (
    Soc("sm8350", 30, 68),
    Soc("sm8450", 36, 69),
    Soc("sm8475", 42, 69),
    Soc("sm8550", 43, 73),
    Soc("sm8635", 68, 73),
    Soc("sm8650", 57, 75),
    Soc("sm8750", 69, 79),
    Soc("sm8850", 87, 81),
    Soc("sm8950", 113, 85),
    Soc("sm8975", 103, 85),
    Soc("sm7675", 70, 73),
    Soc("sm7750", 86, 73),
    Soc("sc8380xp", 60, 73),
    Soc("sc8340xp", 60, 73),
    Soc("sc8480xp", 88, 81),
    Soc("qcs6490", 93, 68),
    Soc("qcs8275", 82, 75),
    Soc("qcs8550", 43, 73),
    Soc("qcs9075", 77, 73),
    Soc("qcm6690", 78, 73),
    Soc("sa7255p", 67, 75),
    Soc("sa8255p", 52, 73),
    Soc("sa8295p", 39, 68),
    Soc("sa8650p", 52, 73),
    Soc("sa8775p", 52, 73),
)


def find_soc(name_or_model: str | int | None) -> Soc | None:
    """SM8650-AB and SM8650P are an sm8650."""
    given = str(name_or_model).lower()
    spellings = given, re.sub(r"(-\w+|p)$", "", given)
    return next((soc for each in spellings for soc in SOCS if each in (soc.name, str(soc.model))), None)


def require_soc(name: str) -> Soc:
    """A known one, or any other as its QNN soc_model and its Hexagon version, such as 57:v75."""
    if stated := re.fullmatch(r"(\d{1,4}):v?(\d\d)", name.lower()):
        return Soc(name, int(stated[1]), int(stated[2]))
    if soc := find_soc(name):
        return soc
    raise QnnRunnerError(
        f"The chip {name!r} is not known. Give --soc with its QNN soc_model and Hexagon version, such as 57:v75, or "
        f"with one of: {', '.join(soc.name for soc in SOCS)}."
    )
