"""This room's entry: every cause, as a hypothesis with a test, and the rule for choosing among those that fit."""

import importlib
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, TypeVar, cast

from context_bins.findings import Finding, Origin
from parity.causes.explanation import Explanation
from parity.report.failures import noting_failure

S = TypeVar("S")
Test = Callable[[S], Iterable[Explanation]]

WITHOUT_PYTORCH = ("cache", "handover", "mask")
ALL_FOLDERS = (*WITHOUT_PYTORCH, "arithmetic", "graph", "positions", "prompt")


@dataclass(frozen=True)
class Cause:
    name: str
    origin: Origin
    symptom: type
    test: Test[Any]
    order: int


_REGISTERED: list[Cause] = []


def explains(symptom: Callable[..., S], name: str, origin: Origin, order: int = 1) -> Callable[[Test[S]], Test[S]]:
    """Register a test of a cause for a class of symptom, abstract or not.

    A cause of a later `order` is tried only if none of an earlier one fits.
    """

    def register(test: Test[S]) -> Test[S]:
        _REGISTERED.append(Cause(name, origin, cast(type, symptom), test, order))
        return test

    return register


@dataclass(frozen=True)
class Tried:
    """What came of testing the causes against one symptom."""

    fitting: list[Explanation]
    notes: list[Finding]  # on the tests that failed to run

    @property
    def best(self) -> Explanation | None:
        """It stays confirmed only if no rival fits as well."""
        if not self.fitting:
            return None
        best = max(self.fitting, key=lambda each: (each.support.strength, each.preferred, each.is_confirmed))
        as_strong = [each for each in self.fitting if each.support.strength == best.support.strength]
        rivals = {each.cause: each for each in as_strong if each.cause != best.cause}
        if not rivals:
            return best
        return best.in_doubt(" ".join(f"{each.cause} fits as well: {each.worded()}" for each in rivals.values()))


@dataclass(frozen=True)
class Catalogue:
    causes: Sequence[Cause]

    def explain(self, symptom: object, ruled_out: Origin | None = None) -> Tried:
        causes = [cause for cause in self.causes if isinstance(symptom, cause.symptom) and cause.origin != ruled_out]
        fitting, notes = list[Explanation](), list[Finding]()
        for order in sorted({cause.order for cause in causes}):
            for tried in (_try(cause, symptom) for cause in causes if cause.order == order):
                fitting += tried.fitting
                notes += tried.notes
            if fitting:
                break
        return Tried(fitting, notes)


def _try(cause: Cause, symptom: object) -> Tried:
    fitting, notes = list[Explanation](), list[Finding]()
    with noting_failure(f"The test for {cause.name}", notes):
        fitting = [replace(each, cause=cause.name, origin=cause.origin) for each in cause.test(symptom)]
    return Tried(fitting, notes)


def all_that_fit(symptom: object) -> list[Finding]:
    """For a symptom with no place, whose causes do not exclude each other."""
    return [explanation.at(Finding("")) for explanation in catalogue().explain(symptom).fitting]


@cache
def catalogue(folders: tuple[str, ...] = ALL_FOLDERS) -> Catalogue:
    """Each module in those folders is imported, so a new cause is listed nowhere."""
    modules = []
    for folder in folders:
        package = importlib.import_module(f"parity.causes.{folder}")
        modules += [module.name for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}.")]
    for module in modules:
        importlib.import_module(module)
    causes = [cause for cause in _REGISTERED if cause.test.__module__ in modules]
    return Catalogue(sorted(causes, key=lambda cause: cause.test.__module__))
