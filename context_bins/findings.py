"""What every package reports with: findings, and the one error type."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Origin = Literal["prompt", "host", "graph", "quantization", "backend", "unknown"]
Verdict = Literal["match", "degraded", "diverged", "inconclusive"]

BEST_FIRST: tuple[Verdict, ...] = ("match", "inconclusive", "degraded", "diverged")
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
    between: tuple[str, str] | None = None  # the modules on either side, where the place is a residual add

    @property
    def causes(self) -> list[str]:
        """Its own, and the rivals that the evidence cannot part from it."""
        return list(dict.fromkeys([self.cause, *self.values.get("tied_with", ())])) if self.cause else []

    @property
    def cause_in_words(self) -> str:
        if len(self.causes) > 1:
            return f"{' or '.join(self.causes)}: they fit alike, so none is confirmed"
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
            "module {}": None if self.between else self.module,
            "the residual add between {0[0]} and {0[1]}": self.between,
            "head {}": self.head,
            "node {}": self.node,
            "tensor {}": self.tensor,
        }
        return ", ".join(form.format(value) for form, value in parts.items() if value is not None)


def distinct(findings: Iterable[Finding]) -> list[Finding]:
    kept: list[Finding] = []
    for finding in findings:
        if finding not in kept:
            kept.append(finding)
    return kept
