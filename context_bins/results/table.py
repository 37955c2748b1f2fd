"""Everything that could be wrong, a row each. `match` is earned here and nowhere else.

A job starts with its rows unchecked. A check records what it compared, with the error and the tolerance that it really
applied. Nothing overrules a failed row, and a row that no check reached stands in the way of `match`.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, get_args

from context_bins.contract.graphs import Graph
from context_bins.findings import REPORT_FORMAT, Finding, Verdict
from context_bins.system.words import counted, listed, numbered, percent

# "left out" is unchecked too, but because of the user's flags or evidence. It narrows the scope, and blocks nothing.
Status = Literal["unchecked", "left out", "passed", "failed"]  # of two results for one subject, the later here counts
SubjectKind = Literal[
    "graph",  # follows from its calls
    "call",  # whether a graph's result in one step was compared: itself, or through a later shard's
    "input",  # all those of one call
    "output",  # one layer's keys or values, or the result, of one call
    "layer",  # whether it would show if it did nothing
    "block",  # an attention or MLP module, judged by the direction of the error
    "loss",  # the distance from PyTorch that is left where nothing is broken
    "tokens",  # the prompt, the choice of each next token, and the end
    "run",  # two runs that must agree, or a part of the evidence as a whole
    "config",
    "file",
]


class GraphId(NamedTuple):
    shard: int
    width: int
    context: int
    build: str = ""  # where two bundles are compared, which of them

    @classmethod
    def of(cls, graph: Graph, build: str = "") -> "GraphId":
        return cls(graph.shard, graph.width, graph.context, build)

    @property
    def kind(self) -> str:
        return "token" if self.width == 1 else "prompt"


class Subject(NamedTuple):
    """What a row is about."""

    kind: SubjectKind
    name: str | int = ""
    graph: GraphId | None = None
    step: tuple[str, int] | None = None  # the run's name, and the step in it


@dataclass(frozen=True)
class Gap:
    """Something that stands in the way of `match`, and what to supply."""

    message: str
    fix: str


@dataclass(frozen=True, slots=True)
class Row:
    subject: Subject
    status: Status = "unchecked"
    error: float | None = None
    tolerance: float | None = None  # with every allowance
    tokens: int = 0
    findings: tuple[Finding, ...] = ()  # of a failed row, where its check can say by itself what is wrong
    gap: Gap | None = None  # of an unchecked row, where the reason is known
    limit: str | None = None  # of a row that is left out, the words for the scope

    @classmethod
    def measured(cls, subject: Subject, error: float, tolerance: float) -> "Row":
        return cls(subject, "passed" if error <= tolerance else "failed", error, tolerance)

    @classmethod
    def with_findings(cls, subject: Subject, findings: Iterable[Finding]) -> "Row":
        """Passed if there are none."""
        found = tuple(findings)
        return cls(subject, "failed" if found else "passed", findings=found)

    @classmethod
    def left_out(cls, subject: Subject, limit: str | None = None) -> "Row":
        return cls(subject, "left out", limit=limit)

    @classmethod
    def blocked(cls, subject: Subject, message: str, fix: str) -> "Row":
        return cls(subject, gap=Gap(message, fix))

    @property
    def is_checked(self) -> bool:
        return self.status in ("passed", "failed")

    @property
    def sensitivity(self) -> float:
        """A fault may point against the error that is there already, and so has to exceed both."""
        return (self.tolerance or 0) + (self.error or 0)

    def in_words(self) -> str:
        kind, name, graph, step = self.subject
        words = f"{kind} {name}".strip().capitalize()
        if graph:
            words += f" of shard {graph.shard} ({graph.kind}, context {graph.context})"
        return f"{words} in step {step[1]}" if step else words

    def as_finding(self) -> Finding:
        """All that a failed row says by itself."""
        _, _, graph, step = self.subject
        figures = ""
        if self.error is not None and self.tolerance is not None:
            figures = f": its error is {self.error:.3g}, and the tolerance {self.tolerance:.3g}"
        return Finding(
            f"{self.in_words()} fails its check{figures}.",
            "quantization" if self.subject.kind == "loss" else "unknown",
            step=step[1] if step else None,
            graph=graph.kind if graph else None,
            shard=graph.shard if graph else None,
        )


@dataclass(frozen=True)
class Table:
    rows: Mapping[Subject, Row] = field(default_factory=dict, repr=False)

    def with_rows(self, results: Iterable[Row]) -> "Table":
        """With these rows too. Of several for one subject, a failure counts, or else the blunter pass."""
        rows = dict(self.rows)
        for result in results:
            for row in (result, *_of_its_graph(result)):
                rows[row.subject] = max(rows.get(row.subject, row), row, key=_weight)
        return Table(rows)

    def having(self, *statuses: Status, kind: SubjectKind | None = None) -> list[Row]:
        of_the_kind = (row for row in self.rows.values() if kind in (None, row.subject.kind))
        return [row for row in of_the_kind if row.status in statuses]

    @cached_property
    def faults(self) -> list[Row]:
        return [row for row in self.having("failed") if row.subject.kind != "loss"]

    @cached_property
    def verdict(self) -> Verdict:
        if self.faults:
            return "diverged"
        if self.having("failed"):
            return "degraded"
        return "match" if self.having("passed") and not self.having("unchecked") else "inconclusive"

    @property
    def exit_status(self) -> int:
        return 0 if self.verdict == "match" else 1

    @property
    def findings(self) -> list[Finding]:
        """Those that the checks gave by themselves."""
        return [finding for row in self.having("failed") for finding in row.findings]

    @property
    def gaps(self) -> tuple[Gap, ...]:
        unchecked = self.having("unchecked")
        gaps = tuple(dict.fromkeys(row.gap for row in unchecked if row.gap))
        if gaps or not unchecked or self.faults:  # what follows a fault is left unchecked as a matter of course
            return gaps
        more = f", nor {counted(len(unchecked) - 1, 'further item')}" if len(unchecked) > 1 else ""
        return (Gap(f"{unchecked[0].in_words()} was not checked{more}.", "Supply each call's inputs and outputs."),)

    @property
    def shard_count(self) -> int:
        return max((subject.graph.shard for subject in self.rows if subject.graph), default=0)

    @property
    def shards(self) -> tuple[int, ...]:
        """Those whose results were compared."""
        return tuple(sorted({graph.shard for graph, row in self.graphs.items() if row.is_checked}))

    @cached_property
    def graphs(self) -> dict[GraphId, Row]:
        return {subject.graph: row for subject, row in self.rows.items() if subject.kind == "graph" and subject.graph}

    @property
    def steps(self) -> int:
        return len(self._tokens_by_step)

    @property
    def tokens(self) -> int:
        return sum(self._tokens_by_step.values())

    @cached_property
    def _tokens_by_step(self) -> dict[object, int]:
        return {row.subject.step: row.tokens for row in self.having("passed", "failed", kind="call")}

    @property
    def sensitivity(self) -> float | None:
        """The smallest error that would have shown in every output that passed."""
        return max((row.sensitivity for row in self.having("passed", kind="output")), default=None)

    @property
    def faint_layers(self) -> tuple[int, ...]:
        """Those that could be dead without showing."""
        return tuple(int(row.subject.name) for row in self.having("unchecked", kind="layer"))

    @property
    def weighed_blocks(self) -> int:
        return len(self.having(*get_args(Status), kind="block"))

    @property
    def faint_blocks(self) -> tuple[str, ...]:
        """Those that could be missing without showing."""
        return () if self.faults else tuple(str(row.subject.name) for row in self.having("left out", kind="block"))

    @property
    def limits(self) -> tuple[str, ...]:
        """What was left out, in words."""
        limits = [*_unchecked_graphs(self.graphs, self.shards)]
        if self.faint_blocks:
            limits.append(f"{counted(len(self.faint_blocks), 'block')} too faint to vouch for")
        return tuple(dict.fromkeys([*limits, *(row.limit for row in self.having("left out") if row.limit)]))

    @property
    def scope(self) -> str:
        """How far the verdict reaches."""
        steps = [counted(self.steps, "step")] if self.steps else []
        extent = ", ".join([*self._shards_in_words(), *steps, *self.limits])
        if not self.shards or self.sensitivity is None:
            return extent
        by_direction = ", or a block that is missing from all of a shard's graphs," if self.weighed_blocks else ""
        return f"{extent}; a fault above {percent(self.sensitivity, round_up=True)}{by_direction} would have shown"

    def _shards_in_words(self) -> list[str]:
        if not self.shards:
            return ["no shard's result was compared"] if self.graphs else []
        if len(self.shards) < self.shard_count:
            return [f"{numbered('shard', self.shards)} of {self.shard_count}"]
        return ["the one shard" if self.shard_count == 1 else f"all {self.shard_count} shards"]

    def to_json(self, findings: Sequence[Finding], notes: Sequence[Finding]) -> dict[str, Any]:
        """The keys that every report starts with."""
        facts = ("scope", "shard_count", "shards", "steps", "tokens", "sensitivity")
        blind_spots = ("faint_layers", "weighed_blocks", "faint_blocks", "limits")
        coverage = {name: getattr(self, name) for name in (*facts, *blind_spots)}
        coverage["gaps"] = [asdict(gap) for gap in self.gaps]
        coverage["graphs"] = [_graph_json(graph, row) for graph, row in self.graphs.items()]
        return {
            "format": REPORT_FORMAT,
            "verdict": self.verdict,
            "findings": [asdict(finding) for finding in findings],
            "notes": [asdict(note) for note in notes],
            "coverage": coverage,
        }


def _weight(row: Row) -> tuple[int, bool, float]:
    return get_args(Status).index(row.status), row.gap is not None, row.sensitivity


def _of_its_graph(row: Row) -> list[Row]:
    """A graph passes by its calls, and fails by any of its outputs."""
    is_a_result = row.subject.kind == "call" and row.is_checked
    is_a_wrong_output = row.subject.kind == "output" and row.status == "failed"
    if not (is_a_result or is_a_wrong_output):
        return []
    return [replace(row, subject=Subject("graph", graph=row.subject.graph), findings=())]


def _unchecked_graphs(graphs: Mapping[GraphId, Row], shards: Sequence[int]) -> Iterator[str]:
    """Of the shards that were compared at all, by pipeline."""
    by_pipeline: dict[GraphId, list[int]] = {}
    for graph in (graph for graph, row in graphs.items() if graph.shard in shards and not row.is_checked):
        by_pipeline.setdefault(graph._replace(shard=0), []).append(graph.shard)
    names = []
    for pipeline, unchecked in by_pipeline.items():
        alike = [graph for graph in graphs if (graph.kind, graph.build) == (pipeline.kind, pipeline.build)]
        sizes = {
            f"chunk {pipeline.width}": len({graph.width for graph in alike}) > 1,
            f"context {pipeline.context}": len({graph.context for graph in alike}) > 1,
            numbered("shard", unchecked): len(unchecked) < len(shards),
            pipeline.build: bool(pipeline.build),
        }
        names.append(" of ".join([f"the {pipeline.kind} graphs", *(size for size in sizes if sizes[size])]))
    if names:
        yield f"not {listed(names, 'or')}"


def _graph_json(graph: GraphId, row: Row) -> dict[str, Any]:
    which = {"shard": graph.shard, "graph": graph.kind, "chunk": graph.width, "context": graph.context}
    return which | ({"build": graph.build} if graph.build else {}) | {"status": row.status}
