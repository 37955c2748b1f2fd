"""This room's entry: the changes that may mend a finding, in the order in which to try them."""

import importlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from context_bins.bundles.bundle import Bundle
from context_bins.findings import Finding
from parity.mending.working_copy import WorkingCopy

Apply = Callable[[Finding, WorkingCopy], None]
Fits = Callable[[Finding, Bundle], object]  # true where it is worth trying

_MODULES = ("configs", "weights", "maths", "attention", "encodings", "binaries")


@dataclass(frozen=True)
class Remedy:
    words: str  # with the finding's values as fields
    fits: Fits
    apply: Apply

    def words_for(self, finding: Finding) -> str:
        return self.words.format_map({name: _in_words(value) for name, value in finding.values.items()})


def _in_words(value: object) -> object:
    if isinstance(value, dict):
        return " and ".join(f"{key} to {json.dumps(each)}" for key, each in value.items())
    return value


_REGISTERED: list[Remedy] = []


def mends(fits: Fits, words: str) -> Callable[[Apply], Apply]:
    def register(apply: Apply) -> Apply:
        _REGISTERED.append(Remedy(words, fits, apply))
        return apply

    return register


def in_a_graph(cause: str | None, *needed_values: str) -> Fits:
    """A finding with that cause, in a bundle whose ONNX graphs are at hand."""

    def fits(finding: Finding, bundle: Bundle) -> bool:
        is_inside = finding.origin in ("graph", "backend", "quantization")
        return is_inside and has_source(bundle) and finding.cause == cause and finding.values.keys() >= {*needed_values}

    return fits


def has_source(bundle: Bundle) -> bool:
    return all(graph.source for graph in bundle.graphs)


def wrong_layers(finding: Finding) -> list[int]:
    first, last = finding.layers or (0, -1)
    return list(finding.values.get("wrong_layers") or range(first, last + 1))


def remedies_for(finding: Finding, bundle: Bundle) -> list[Remedy]:
    return [remedy for remedy in _remedies() if remedy.fits(finding, bundle)]


def planned_changes(findings: list[Finding], bundle: Bundle) -> list[str | None]:
    """For each finding, what `fix` would try first."""
    return [next((each.words_for(finding) for each in remedies_for(finding, bundle)), None) for finding in findings]


@cache
def _remedies() -> list[Remedy]:
    names = [importlib.import_module(f"parity.mending.{name}").__name__ for name in _MODULES]
    return sorted(_REGISTERED, key=lambda remedy: names.index(remedy.apply.__module__))
