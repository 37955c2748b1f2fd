"""Causes as hypotheses with tests, and the rule for when one counts as confirmed."""

import importlib
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, TypeVar

from context_bins.contract.graphs import Edit
from context_bins.findings import Finding, Origin
from parity.reference.model import Tweak

S = TypeVar("S")


@dataclass(frozen=True)
class Proof:
    """That a mistake reproduces what was observed. Of several proofs, only the strongest compete."""

    evidence: str
    strength: tuple[float, ...] = ()
    also: tuple["Explanation", ...] = ()  # further mistakes without which it does not


@dataclass(frozen=True)
class Explanation:
    message: str
    fix: str
    proof: Proof
    values: Mapping[str, Any] = field(default_factory=dict)
    certain: bool = True  # False where a mistake that is not in the catalogue would look the same
    preferred: bool = False  # among rivals that cannot be told apart
    module: str | None = None
    node: str | None = None
    tweak: Tweak | None = None  # makes the reference commit the mistake
    edit: Edit | None = None  # cures the ONNX graphs of it
    cause: str = ""
    origin: Origin = "unknown"


@dataclass(frozen=True)
class _Cause:
    name: str
    origin: Origin
    symptom: type
    test: Callable[[Any], Iterable[Explanation]]
    order: int


_CAUSES: list[_Cause] = []


def explains(
    symptom: type[S], name: str, origin: Origin = "host", order: int = 1
) -> Callable[[Callable[[S], Iterable[Explanation]]], Callable[[S], Iterable[Explanation]]]:
    """Register a test of a cause. A cause of a later `order` is tried only if none of an earlier one fits."""

    def register(test: Callable[[S], Iterable[Explanation]]) -> Callable[[S], Iterable[Explanation]]:
        _CAUSES.append(_Cause(name, origin, symptom, test, order))
        return test

    return register


@cache
def _catalogue() -> list[_Cause]:
    package = importlib.import_module("parity.causes")
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
    return _CAUSES


def explain(symptom: object) -> Explanation | None:
    """The cause that reproduces the symptom. It stays certain only if no rival does so as well."""
    causes = [cause for cause in _catalogue() if isinstance(symptom, cause.symptom)]
    for order in sorted({cause.order for cause in causes}):
        tried = (cause for cause in causes if cause.order == order)
        if found := [replace(each, cause=c.name, origin=c.origin) for c in tried for each in c.test(symptom)]:
            return _strongest(found)
    return None


def _strongest(found: list[Explanation]) -> Explanation:
    best = max(found, key=lambda each: (each.proof.strength, each.preferred, each.certain))
    rivals = {
        each.cause: each for each in found if each.proof.strength == best.proof.strength and each.cause != best.cause
    }
    if not rivals:
        return best
    others = " ".join(f"{each.cause} fits as well: {each.message}" for each in rivals.values())
    return replace(best, certain=False, proof=replace(best.proof, evidence=f"{best.proof.evidence} {others}"))


def with_cause(place: Finding, explanation: Explanation) -> Finding:
    return replace(
        place,
        message=explanation.message,
        origin=explanation.origin,
        cause=explanation.cause,
        confirmed=explanation.certain,
        module=explanation.module or place.module,
        node=explanation.node or place.node,
        fix=explanation.fix,
        evidence=(*place.evidence, explanation.proof.evidence),
        values=explanation.values,
    )
