"""report.html: one file, with no scripts and nothing to fetch."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib.resources import files
from pathlib import Path

import jinja2
import numpy as np
from markupsafe import Markup, escape

from context_bins.system.files import write_json
from context_bins.system.text import spelled_out
from parity import policy
from parity.report.data import KEEP_8BIT, REPRODUCTION, Report, TapSummary
from parity.report.failures import TRACEBACKS, tracebacks_in
from parity.report.words import COLUMNS, ORIGINS, cost_in_words, unaccounted_in_words

_COLUMNS = 96  # beyond this, a cell stands for the worst of several tokens
_MOST_TICKS = 10
_LOCAL_BANDS = (1, policy.FACTOR, 10, 100)  # times the noise floor
_ACCUMULATED_BANDS = (60, 40, 20, 10)  # dB
_FIRST_WRONG_BAND = 2
_STATUSES = {"passed": "✓ right", "failed": "✗ wrong", "unchecked": "not checked", "left out": "not checked"}


@dataclass(frozen=True)
class _Cell:
    band: int | None  # 0 is best
    title: str


@dataclass(frozen=True)
class _HeatRow:
    label: str
    shard: int
    cells: list[_Cell]
    stage: str = ""  # "begins" for the first wrong row, and "follows" for those that take its error over


def render_page(report: Report) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["with_code"] = _with_code
    environment.globals.update(ORIGINS=ORIGINS, cost_in_words=cost_in_words, unaccounted_in_words=unaccounted_in_words)
    template = environment.from_string((files("parity.report") / "page.html").read_text(encoding="utf-8"))
    theirs = report.reference.ids if report.reference else []
    pairs = enumerate(zip(report.generated.ids, theirs, strict=False))
    tokens = max((len(tap.excess_by_token) for shard in report.shards for tap in shard.outputs), default=0)
    local = _heat(report, lambda tap: tap.excess_by_token, _LOCAL_BANDS, 1, "{:.3g} times what rounding explains")
    accumulated = _heat(report, lambda tap: tap.accumulated_by_token, _ACCUMULATED_BANDS, -1, "{:.0f} dB")
    page = template.render(
        report=report,
        style=(files("parity.report") / "page.css").read_text(encoding="utf-8"),
        first_difference=next((index for index, (a, b) in pairs if a != b), None),
        guilty={finding.shard for finding in report.findings},
        factor=policy.FACTOR,
        local=_with_beginnings(local, _FIRST_WRONG_BAND, by_shard=True),
        accumulated=_with_beginnings(accumulated, _FIRST_WRONG_BAND, by_shard=False)
        if report.findings
        else accumulated,
        graphs=_graphs(report),
        STATUSES=_STATUSES,
        ticks=_ticks(tokens) if tokens else [],
        columns=COLUMNS,
    )
    return spelled_out(page)


def _graphs(report: Report) -> dict[str, dict[int, str]]:
    """For each pipeline, each shard's status."""
    pipelines: dict[str, dict[int, str]] = {}
    for graph, row in report.table.graphs.items():
        label = f"{graph.kind}, {graph.width} token(s) a call, context {graph.context}"
        pipelines.setdefault(label, {})[graph.shard] = row.status
    return pipelines


def _with_beginnings(rows: Sequence[_HeatRow], band: int, by_shard: bool) -> list[_HeatRow]:
    """Each shard is judged on its own inputs, so `by_shard` an error begins anew in each."""
    marked, begun = [], set[int]()
    for row in rows:
        scope, is_wrong = row.shard * by_shard, any((cell.band or 0) >= band for cell in row.cells)
        marked.append(replace(row, stage="follows" if scope in begun else "begins" if is_wrong else ""))
        begun |= {scope} if is_wrong else set()
    return marked


def _with_code(text: str) -> Markup:
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))


def _columns(tokens: int) -> list[list[int]]:
    return [part.tolist() for part in np.array_split(np.arange(tokens), min(tokens, _COLUMNS))]


def _ticks(tokens: int) -> list[int | None]:
    """For each column, a round number among its tokens, or None."""
    steps = (round_number * 10**power for power in range(6) for round_number in (1, 2, 5))
    step = next(step for step in steps if tokens <= _MOST_TICKS * step)
    return [next((token for token in column if token % step == 0), None) for column in _columns(tokens)]


def _heat(
    report: Report, values: Callable[[TapSummary], list[float | None]], bands: Sequence[float], worse: int, unit: str
) -> list[_HeatRow]:
    """A row for each layer's cache outputs and for each shard's exit. `worse` is the sign of a worse value."""
    rows: dict[tuple[int, str], list[list[float | None]]] = {}
    for shard in report.shards:
        for tap in shard.outputs:
            label = f"shard {shard.shard} out" if tap.kind == "exit" else f"layer {tap.layer}"
            rows.setdefault((shard.shard, label), []).append(values(tap))

    def cell(tokens: Sequence[int], series: list[list[float | None]], label: str) -> _Cell:
        known = [value for each in series for token in tokens if (value := each[token]) is not None]
        if not known:
            return _Cell(None, f"{label}, token {tokens[0]}: not checked")
        worst = max(known, key=lambda value: worse * value)
        return _Cell(
            sum(worse * worst > worse * band for band in bands), f"{label}, token {tokens[0]}: {unit.format(worst)}"
        )

    return [
        _HeatRow(label, shard, [cell(part, series, label) for part in _columns(len(series[0]))])
        for (shard, label), series in rows.items()
    ]


def write_report(report: Report, folder: str | Path) -> None:
    """report.json, report.html, and any reproduction, list of modules and tracebacks, into an existing folder."""
    folder = Path(folder)
    write_json(folder / "report.json", report.to_json())
    (folder / "report.html").write_text(render_page(report), encoding="utf-8", errors="backslashreplace")
    if tracebacks := tracebacks_in(report.notes):
        (folder / TRACEBACKS).write_text(tracebacks, encoding="utf-8", errors="backslashreplace")
    if kept := [name for finding in report.findings for name in finding.values.get("keep_8bit", ())]:
        (folder / KEEP_8BIT).write_text("\n".join([*kept, ""]), encoding="utf-8")
    if report.reproduction:
        report.reproduction.write(folder / REPRODUCTION, report.versions, report.backend)
