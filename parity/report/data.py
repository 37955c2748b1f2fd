"""The result of a comparison. The terminal, JSON and HTML all show this same data."""

import importlib.metadata
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

from context_bins.findings import Finding, Verdict
from context_bins.results.table import Row, Subject, SubjectKind, Table
from context_bins.system.words import numbered
from parity import policy
from parity.measure import LogitsScore, error_of
from parity.report.reproduction import Reproduction

REPRODUCTION = "reproduction"  # the folder beside report.json

_LIBRARIES = ("qnn-runner", "torch", "transformers", "onnxruntime", "onnxruntime-qnn")

KEEP_8BIT = "keep-8bit.txt"  # beside a report: the modules that lose most at 4 bits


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
class RepairTrial:
    findings: list[int]  # indices; earlier repairs stay in place
    action: str
    before: Outcome
    after: Outcome

    @property
    def helped(self) -> bool:
        """Measured better, by the worst error or by the KL. It proves no cause: the right tensor cures every fault."""
        before, after = self.before, self.after
        gain = None if before.error is None or after.error is None else after.error - before.error
        if gain is not None and error_of(gain) ** 2 <= policy.HELPFUL_KL_SHARE:  # a KL goes with its square
            return True
        if before.kl is None or after.kl is None:
            return False
        return before.kl > policy.FLOAT32_KL and after.kl <= policy.HELPFUL_KL_SHARE * before.kl

    @property
    def headline(self) -> str:
        which = numbered("finding", [index + 1 for index in self.findings])
        return f"A trial without {which} {'is better' if self.helped else 'is no better'}"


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
class ShownPicture:
    """Small PNG files, in base64."""

    fed: str  # as the model takes the encoder's input
    right: str | None


class Prefix(NamedTuple):
    """A token with all those before it, in one pipeline. Two runs are comparable wherever these are equal."""

    width: int
    context: int
    ids_hash: int


@dataclass(frozen=True)
class Report:
    """What `parity` found. `findings` has the first cause first, and the harmless ones last."""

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
    repairs: list[RepairTrial] = field(default_factory=list)
    ranking: list[Recovery] = field(default_factory=list)
    devices: list[DeviceSummary] = field(default_factory=list)
    checks: list[ExtraCheck] = field(default_factory=list)
    intermediates: list[Intermediate] = field(default_factory=list)
    command: str | None = None
    versions: Mapping[str, str] = field(default_factory=lambda: library_versions())
    reproduction: Reproduction | None = None
    coverage: Table = field(default_factory=Table)  # the table, under its released name
    planned_changes: list[str | None] = field(default_factory=list)  # for each finding, what `fix` would try first
    kl_by_prefix: Mapping[Prefix, float] = field(default_factory=dict, repr=False)  # of every run. Not in the JSON
    unaccounted_kl: float | None = None  # where the findings account for the smaller part of a KL that is too high
    bundle: str | None = None  # its folder, and the model's name
    model: str | None = None
    pictures: list[ShownPicture] = field(default_factory=list, repr=False)  # not in the JSON

    @property
    def table(self) -> Table:
        """For a report that a program has put together without one, its findings stand in."""
        return self.coverage if self.coverage.rows else table_of(self.findings)

    @property
    def verdict(self) -> Verdict:
        return self.table.verdict

    @property
    def outcome(self) -> Outcome:
        """As it is before any repair."""
        error = self.shards[-1].accumulated if self.shards else None
        return Outcome(error, self.logits.kl if self.logits else None, self.generated)

    def to_json(self) -> dict[str, Any]:
        head = self.table.to_json(self.findings, self.notes)
        body = asdict(replace(self, reproduction=None, coverage=Table(), kl_by_prefix={}))
        del body["kl_by_prefix"], body["pictures"]
        body["reproduction"] = REPRODUCTION if self.reproduction else None
        body["repairs"] = [asdict(repair) | {"helped": repair.helped} for repair in self.repairs]
        return head | {"ids": self.generated.ids, "text": self.generated.text} | body | head


def table_of(findings: list[Finding]) -> Table:
    kinds: list[SubjectKind] = ["loss" if each.origin == "quantization" else "run" for each in findings]
    return Table().with_rows(Row(Subject(kind), "failed") for kind in kinds)


def library_versions() -> dict[str, str]:
    found = {}
    for name in _LIBRARIES:
        for distribution in importlib.metadata.distributions(name=name):
            found[name] = distribution.version
    return found
