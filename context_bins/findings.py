"""What every package reports with: findings, and the one error type."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

Origin = Literal["prompt", "host", "graph", "quantization", "backend", "unknown"]
Verdict = Literal["match", "degraded", "diverged", "inconclusive"]

REPORT_FORMAT = 1


class QnnRunnerError(Exception):
    """The job could not be done. The message names the cause and the fix."""


@dataclass(frozen=True)
class Finding:
    """A place, an origin, a cause, the evidence and the fix. What is not known is None."""

    message: str
    origin: Origin = "unknown"
    cause: str | None = None
    confirmed: bool = False
    step: int | None = None
    graph: str | None = None
    shard: int | None = None
    layers: tuple[int, int] | None = None
    layer: int | None = None
    module: str | None = None
    head: int | None = None
    node: str | None = None
    tensor: str | None = None
    device: str | None = None
    fix: str | None = None
    evidence: tuple[str, ...] = ()
    values: Mapping[str, Any] = field(default_factory=dict)  # what was recovered from the tensors, such as theta
    context: int | None = None  # of the graph, where a bundle has several

    @property
    def cause_in_words(self) -> str:
        return f"{self.cause}, {'confirmed' if self.confirmed else 'not confirmed'}" if self.cause else "unknown"

    @property
    def place(self) -> str:
        open_layers = "{} to {}".format(*self.layers) if self.layers and self.layer is None else None
        parts = {
            "on {}": self.device,
            "step {}": self.step,
            "{} graph": self.graph,
            "context {}": self.context,
            "shard {}": self.shard,
            "layers {}": open_layers,
            "layer {}": self.layer,
            "module {}": self.module,
            "head {}": self.head,
            "node {}": self.node,
            "tensor {}": self.tensor,
        }
        return ", ".join(form.format(value) for form, value in parts.items() if value is not None)


def verdict_of(findings: Sequence[Finding]) -> Verdict:
    """As far as findings go. Whether a run with none has earned `match` depends on what was compared."""
    if not findings:
        return "match"
    return "degraded" if all(finding.origin == "quantization" for finding in findings) else "diverged"


def findings_json(findings: Sequence[Finding], notes: Sequence[Finding]) -> dict[str, Any]:
    """The keys that every report starts with."""
    return {
        "format": REPORT_FORMAT,
        "verdict": verdict_of(findings),
        "findings": [asdict(finding) for finding in findings],
        "notes": [asdict(note) for note in notes],
    }
