"""Snapdragon chips: QNN's number for each, and its Hexagon version."""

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
    Soc("sm8550", 43, 73),
    Soc("sm8650", 57, 75),
    Soc("sm8750", 69, 79),
    Soc("sm8850", 87, 81),
    Soc("sm8950", 113, 85),
    Soc("sm8975", 103, 85),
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
    return next((soc for soc in SOCS if str(name_or_model).lower() in (soc.name, str(soc.model))), None)


def require_soc(name: str) -> Soc:
    if soc := find_soc(name):
        return soc
    raise QnnRunnerError(f"Unknown SoC {name!r}. Choose one of: {', '.join(soc.name for soc in SOCS)}.")
