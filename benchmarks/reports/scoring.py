"""Hold a report against a case's truth."""

from dataclasses import dataclass

from context_bins import Finding
from parity import Report

from .build import SHARDS
from .cases import Case, Truth
from .models import LAYERS


@dataclass(frozen=True)
class Score:
    case: Case
    diverged: bool
    placed: bool
    named: bool  # a true cause is confirmed
    false_cause: bool  # any other cause is confirmed


def score(case: Case, report: Report) -> Score:
    diverged = report.verdict == "diverged"
    confirmed = {finding.cause for finding in report.findings if finding.confirmed and finding.cause}
    true_causes = set(case.truth.causes if case.truth else ())
    placed = bool(case.truth and diverged and report.findings) and _is_placed(case, report.findings[0])
    return Score(case, diverged, placed, bool(confirmed & true_causes), bool(confirmed - true_causes))


def _is_placed(case: Case, finding: Finding) -> bool:
    """Tensors can show the origin, and a graph's shard and layers. Logits may leave any of those open."""
    truth = case.truth
    origins = (truth.origin, "unknown") if case.evidence == "logits" else (truth.origin,)
    if finding.origin not in origins:
        return False
    if truth.origin == "host":
        return True
    names_place = finding.shard is not None and (bool(_layers(finding)) or not truth.layers)
    return (names_place or case.evidence == "logits") and _fits_place(truth, finding)


def _fits_place(truth: Truth, finding: Finding) -> bool:
    """Whether nothing that the finding says of the place is wrong."""
    layers = truth.layers or (LAYERS - 1,)
    shards = {layer * SHARDS // LAYERS + 1 for layer in layers}
    return (
        finding.shard in (None, *shards)
        and (not _layers(finding) or any(layer in layers for layer in _layers(finding)))
        and _fits_module(truth, finding.module)
    )


def _layers(finding: Finding) -> list[int]:
    if finding.layer is not None:
        return [finding.layer]
    return list(range(finding.layers[0], finding.layers[1] + 1)) if finding.layers else []


def _fits_module(truth: Truth, module: str | None) -> bool:
    """A module that holds a faulty one is vaguer, but not wrong."""
    if not module or not truth.modules or any(part in module for part in truth.modules):
        return True
    last = module.rpartition(".")[2]
    children = {
        "self_attn": ("q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm"),
        "mlp": ("gate_proj", "up_proj", "down_proj"),
    }
    is_whole_layer = last.isdigit() and bool(truth.layers)
    return is_whole_layer or any(part in child for part in truth.modules for child in children.get(last, ()))
