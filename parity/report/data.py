"""The result of a comparison. The terminal, JSON and HTML all show this same data."""

import importlib.metadata
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from context_bins.findings import Finding, Verdict, findings_json, verdict_of
from parity.locate.shrinking import Reproduction
from parity.measure import LogitsScore

REPRODUCTION = "reproduction"  # the folder beside report.json

_LIBRARIES = ("qnn-runner", "torch", "transformers", "onnxruntime", "onnxruntime-qnn")


@dataclass(frozen=True)
class TapSummary:
    """One output of a shard. Figures are dB at its worst head; the lists have an entry for each token."""

    layer: int
    kind: str
    local: float
    floor: float
    position: int
    excess_by_token: list[float | None]  # local error over the floor
    accumulated_by_token: list[float | None]


@dataclass(frozen=True)
class ShardSummary:
    """`local`, `floor` and `position` belong to the output that is furthest above its floor."""

    shard: int
    layers: tuple[int, int] | None
    diverged: bool
    local: float | None
    floor: float | None
    position: int | None
    accumulated: float | None
    outputs: list[TapSummary]


@dataclass(frozen=True)
class DeviceSummary:
    name: str
    verdict: Verdict
    local: Mapping[int, float | None]  # dB, by shard


@dataclass(frozen=True)
class Generation:
    ids: list[int]
    text: str | None
    pieces: list[str] | None  # the text, cut at tokens


@dataclass(frozen=True)
class Outcome:
    error: float | None  # dB at the worst position
    kl: float | None
    generated: Generation | None


@dataclass(frozen=True)
class Repair:
    findings: list[int]  # indices; earlier repairs stay in place
    action: str
    before: Outcome
    after: Outcome


@dataclass(frozen=True)
class Recovery:
    """How much KL comes back when one class of tensors, shard or module is float again."""

    kind: str
    name: str
    recovered: float


@dataclass(frozen=True)
class ExtraCheck:
    name: str
    passed: bool
    error: float


@dataclass(frozen=True)
class Intermediate:
    step: int
    shard: int
    module: str
    side: str
    tensor: str
    backend: str
    error: float
    floor: float


@dataclass(frozen=True)
class Report:
    """What `parity` found. `findings` has the first cause first."""

    findings: list[Finding]
    notes: list[Finding]
    backend: str
    precision: str
    shards: list[ShardSummary]
    logits: LogitsScore | None
    prompt_ids: list[int]
    prompt: str | None
    generated: Generation
    reference: Generation | None
    repairs: list[Repair] = field(default_factory=list)
    ranking: list[Recovery] = field(default_factory=list)
    devices: list[DeviceSummary] = field(default_factory=list)
    checks: list[ExtraCheck] = field(default_factory=list)
    intermediates: list[Intermediate] = field(default_factory=list)
    command: str | None = None
    versions: Mapping[str, str] = field(default_factory=lambda: _versions())
    reproduction: Reproduction | None = None

    @property
    def verdict(self) -> Verdict:
        return verdict_of(self.findings)

    def to_json(self) -> dict[str, Any]:
        head, body = findings_json(self.findings, self.notes), asdict(replace(self, reproduction=None))
        body["reproduction"] = self.reproduction and REPRODUCTION
        return head | {"ids": self.generated.ids, "text": self.generated.text} | body | head


def _versions() -> dict[str, str]:
    found = {}
    for name in _LIBRARIES:
        for distribution in importlib.metadata.distributions(name=name):
            found[name] = distribution.version
    return found
