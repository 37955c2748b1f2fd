"""This room's entry: the changes that may mend a finding, in the order in which to try them."""

import importlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

from context_bins.bundles.bundle import Bundle
from context_bins.contract.graphs import Graph
from context_bins.findings import Finding
from parity.describe.simple_maps import MAY_BE_TRAINED
from parity.repair.working_copy import WorkingCopy

Apply = Callable[[Finding, WorkingCopy], None]
Fits = Callable[[Finding, Bundle], object]  # true where it is worth trying

_OTHER_CHECKPOINT = (
    "{}, so the bundle may be right and the model another one. Nothing is changed. Give the model and adapter that it "
    "was made from, or overwrite its weights with --restore-weights."
)
_MODULES = ("configs", "weights", "maths", "attention", "config_fields", "encodings", "binaries")


@dataclass(frozen=True)
class Remedy:
    words: str  # with the finding's values as fields
    fits: Fits
    apply: Apply
    is_a_guess: bool  # it is tried, but nothing says beforehand that there is anything for it to change

    def words_for(self, finding: Finding) -> str:
        return self.words.format_map({name: _in_words(value) for name, value in finding.values.items()})


def _in_words(value: object) -> object:
    if isinstance(value, dict):
        return " and ".join(f"{key} to {json.dumps(each)}" for key, each in value.items())
    return value


_REGISTERED: list[Remedy] = []


def mends(fits: Fits, words: str, is_a_guess: bool = False) -> Callable[[Apply], Apply]:
    def register(apply: Apply) -> Apply:
        _REGISTERED.append(Remedy(words, fits, apply, is_a_guess))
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


def own_layers(finding: Finding, graph: Graph) -> list[int]:
    """The wrong ones, counted from the graph's first."""
    return [layer - graph.layers.start for layer in wrong_layers(finding)]


def remedies_for(finding: Finding, bundle: Bundle) -> list[Remedy]:
    return [remedy for remedy in _remedies() if remedy.fits(finding, bundle)]


def other_checkpoint(findings: Sequence[Finding], bundle: Bundle) -> str | None:
    """Why the reference may not be the checkpoint that the bundle was made from."""
    adapter = bundle.exported_from.adapter if bundle.exported_from else None
    if adapter and not (bundle.model and bundle.model.adapter):
        return _OTHER_CHECKPOINT.format(f"It was exported with the adapter {adapter.name}")
    if any(finding.values.get("damage") in MAY_BE_TRAINED for finding in findings):
        return _OTHER_CHECKPOINT.format("Its weights differ from the checkpoint's in a way that training could make")
    return None


def planned_changes(findings: list[Finding], bundle: Bundle) -> list[str | None]:
    """For each finding, what `fix` would try first."""
    if other_checkpoint(findings, bundle):
        return [None] * len(findings)
    remedies = [[each for each in remedies_for(finding, bundle) if not each.is_a_guess] for finding in findings]
    return [own[0].words_for(finding) if own else None for finding, own in zip(findings, remedies, strict=True)]


@cache
def _remedies() -> list[Remedy]:
    names = [importlib.import_module(f"parity.repair.{name}").__name__ for name in _MODULES]
    return sorted(_REGISTERED, key=lambda remedy: names.index(remedy.apply.__module__))
