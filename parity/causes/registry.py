"""This room's entry: every cause, as a hypothesis with a test, and the rule for choosing among those that fit."""

import importlib
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, TypeVar, cast

from context_bins.findings import Finding, Origin
from context_bins.system.words import listed
from parity.causes.explanation import Explanation
from parity.measure import is_nearer
from parity.report.failures import noting_failure

S = TypeVar("S")
Test = Callable[[S], Iterable[Explanation]]

WITHOUT_PYTORCH = ("cache", "handover", "mask", "state")
ALL_FOLDERS = (*WITHOUT_PYTORCH, "arithmetic", "graph", "image", "positions", "prompt")
_SHOWN_BY = {
    "arithmetic": "the same call on another backend",
    "cache": "the cache inputs of each step",
    "graph": "the graph's source",
    "handover": "the hidden state that each shard is fed",
    "image": "a picture with more colours and no symmetry",
    "mask": "the mask of each step",
    "positions": "the cos and sin tables of each step",
    "state": "the state inputs and outputs of each step",
    "prompt": "the ids and logits of a longer run",
}


@dataclass(frozen=True)
class Cause:
    name: str
    origin: Origin
    symptom: type
    test: Test[Any]
    order: int

    @property
    def shown_by(self) -> str:
        """What would show the mistake itself."""
        folder = self.test.__module__.split(".")[-2]
        return _SHOWN_BY.get("graph" if self.origin == "graph" else folder, "")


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

    @cached_property
    def best(self) -> Explanation | None:
        """It stays confirmed only if it beats every other cause."""
        if not self.fitting:
            return None
        strongest = max(each.support.strength for each in self.fitting)
        as_strong = [each for each in self.fitting if each.support.strength == strongest]
        unbeaten = [each for each in as_strong if not any(_beats(other, each) for other in as_strong)] or as_strong
        best = max(unbeaten, key=lambda each: (each.preferred, each.is_confirmed))
        rivals = {each.cause: each for each in reversed(unbeaten) if each.cause != best.cause}
        return _tied(best, list(rivals.values())[::-1]) if rivals else best


def _beats(one: Explanation, other: Explanation) -> bool:
    """On the observations that neither was fitted to, which come last."""
    ours, theirs = one.support.errors, other.support.errors
    if ours is None or theirs is None:
        return False
    count = min(len(ours), len(theirs))
    return is_nearer(ours[-count:], theirs[-count:])


def _tied(best: Explanation, rivals: Sequence[Explanation]) -> Explanation:
    sentences = [f"{each.cause} fits as well: {each.worded()}" for each in rivals]
    if telling := list(dict.fromkeys(each.shown_by for each in (best, *rivals) if each.shown_by)):
        sentences.append(f"To part them, look at {listed(telling)}.")
    origin = best.origin if all(each.origin == best.origin for each in rivals) else "unknown"
    values = {**best.values, "tied_with": [each.cause for each in rivals]}
    return replace(best.in_doubt(" ".join(sentences)), origin=origin, values=values)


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
        found = cause.test(symptom)
        fitting = [replace(each, cause=cause.name, origin=cause.origin, shown_by=cause.shown_by) for each in found]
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
