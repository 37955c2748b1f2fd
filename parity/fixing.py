"""`fix`: a repaired copy of a bundle, with only those changes that were measured to help."""

import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from context_bins.bundles.bundle import Bundle
from context_bins.bundles.socs import require_soc
from context_bins.editing.copying import copy_folder, restore_modes, update_checksums
from context_bins.editing.workspace import Workspace
from context_bins.findings import BEST_FIRST, Finding, QnnRunnerError, Verdict
from context_bins.inspection.inspector import inspect_bundle
from context_bins.results.bundle_rows import OWN_CONFIG, UNOPENED_BINARIES
from context_bins.results.table import Gap, Row, Subject, Table
from context_bins.system.child import DEFAULT_TIMEOUT
from context_bins.system.output import staged
from context_bins.system.progress import log
from context_bins.system.words import listed
from parity.repair.configs import take_the_models_config
from parity.repair.measuring import Assessment, is_worse
from parity.repair.remedies import has_source
from parity.repair.search import Change, RepairSearch
from parity.repair.working_copy import Compiling, WorkingCopy
from parity.report.data import Report
from parity.runs import check_run
from qnn_runner import HtpBackend, OrtBackend
from qnn_runner.templates import DEFAULT_PROMPT
from qnn_runner.tokenizer import load_tokenizer

Prompt = str | Sequence[int]
Check = Callable[[Bundle, Prompt], Report]

_OTHER_PROMPTS = (
    "Name three rivers, and the seas that they flow into.",
    "How does a bicycle's brake work? Be brief.",
    "Name a river.",
    "Add 7 and 5.",
    "Hi",
    "?",
)
_NOT_HERE = "It did not show when the bundle was run here, so no change could be measured. Try --backend htp or adb."
_OTHER_PROMPT_ONLY = "It showed only on the prompt that was kept for the last check. Run `fix` on that prompt."
_TAKEN_BACK = "Together, the changes made the bundle worse on another prompt, and all were taken back."
_NOT_COMPILED = "Nothing says which graphs those files hold, or for which chip, so they could not be compiled again."


@dataclass(frozen=True)
class Unmended:
    finding: Finding
    reason: str


@dataclass(frozen=True)
class Fixed:
    """`verdict` is the copy's: the worse of those on the given prompt and on another one."""

    folder: Path
    verdict: Verdict
    changes: list[Change]
    unmended: list[Unmended]
    report: Report | None  # on the prompt that nothing was repaired on
    problem: str | None  # why the copy could not be run
    gaps: list[Gap]  # what could not be shown
    copy_table: Table = field(default_factory=Table)  # that the verdict comes from
    notes: list[Finding] = field(default_factory=list)

    @property
    def table(self) -> Table:
        """Of the whole job. A fault in an app fails it too, though the copy is right."""
        if self.verdict != "match":
            return self.copy_table
        left = [each.finding for each in self.unmended]
        return self.copy_table.with_rows([Row.with_findings(Subject("run", "that the dump is of"), left)])

    def with_rows(self, rows: Iterable[Row]) -> "Fixed":
        """Such as what a dump has left open."""
        table = self.copy_table.with_rows(rows)
        return replace(self, verdict=table.verdict, gaps=[*table.gaps], copy_table=table)

    def to_json(self) -> dict[str, Any]:
        body = asdict(replace(self, report=None, copy_table=Table()))
        del body["copy_table"]
        head = self.copy_table.to_json([each.finding for each in self.unmended], self.notes)
        return body | head | {"folder": str(self.folder), "report": self.report and self.report.to_json()}


def fix_bundle(
    bundle: Bundle,
    out: str | Path,
    prompt: Prompt = DEFAULT_PROMPT,
    *,
    check: Check | None = None,
    seen_elsewhere: Sequence[Finding] = (),
    soc: str | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    restore_weights: bool = False,
) -> Fixed:
    """Write a repaired copy to `out`. The bundle itself is never written to.

    `check` judges a bundle on a prompt: by default `check_run`, on `ort` or for binaries on `htp`. `seen_elsewhere`
    are the findings of a dump. `soc` is the chip of binaries that do not say. With `restore_weights`, the checkpoint
    is known to be the right one, so even weights that training could have changed are overwritten.
    """
    assess = partial(_assessed, check or _on_the_usual_backend)
    inputs = [*bundle.input_folders, bundle.checkpoint().folder]
    with staged(Path(out), "fix", inputs) as stage, tempfile.TemporaryDirectory(prefix=".", dir=stage) as scratch:
        first = assess(prompt, bundle)
        if first.problem and not (first.findings or seen_elsewhere):
            raise QnnRunnerError(first.problem)
        copy_folder(bundle.folder, stage)
        compiling = Compiling(require_soc(soc).model if soc else None, timeout)
        copy = WorkingCopy(bundle, Workspace(stage, Path(scratch)), compiling, restore_weights)

        search = RepairSearch(copy)
        own, other = _mend(search, copy, assess, prompt, first, seen_elsewhere)
        unmended = _unmended(search, bundle, first, own, seen_elsewhere) or _on_the_other_prompt(search, other)
        table = max(own.table, other.table, key=lambda each: BEST_FIRST.index(each.verdict))
        if copy.stale_binaries:
            unmended.append(Unmended(_on_stale_binaries(copy.stale_binaries), _NOT_COMPILED))
            table = table.with_rows([Row.with_findings(UNOPENED_BINARIES, [unmended[-1].finding])])

        are_graphs_mended = any(change.finding.origin == "graph" for change in search.changes) and not table.faults
        notes = take_the_models_config(copy) if are_graphs_mended else []
        if not search.doubt and (search.changes or not table.faults):
            copy.name_the_model()
        notes += update_checksums(bundle.folder, stage, copy.workspace.changed_since(0))
        notes += [Finding(search.doubt)] if search.doubt and not unmended else []
        restore_modes(bundle.folder, stage)
    return Fixed(
        Path(out), table.verdict, search.changes, unmended, other.report, other.problem, [*table.gaps], table, notes
    )


def _mend(
    search: RepairSearch,
    copy: WorkingCopy,
    assess: Callable[[Prompt, Bundle], Assessment],
    prompt: Prompt,
    first: Assessment,
    seen_elsewhere: Sequence[Finding],
) -> tuple[Assessment, Assessment]:
    """The copy on the user's prompt, and on one that nothing was repaired on."""
    own = search.mend(partial(assess, prompt), first, seen_elsewhere)

    log.debug("Checking the copy on another prompt")
    fresh, spare = _other_prompts(copy.original, prompt)
    changes = search.changes
    other = search.mend(partial(assess, fresh), assess(fresh, copy.open()))
    if search.changes != changes:
        fresh, own, other = spare, assess(prompt, copy.open()), assess(spare, copy.open())

    if search.changes:
        original = assess(fresh, copy.original)
        if any(is_worse(*pair, search.is_for_an_app) for pair in ((first, own), (original, other))):
            search.take_back(0, _TAKEN_BACK)
            return first, original
    return own, other


def _unmended(
    search: RepairSearch, bundle: Bundle, first: Assessment, last: Assessment, seen_elsewhere: Sequence[Finding]
) -> list[Unmended]:
    left = [Unmended(finding, search.why_not_mended(finding)) for finding in last.findings]
    told = {finding.cause for finding in (*first.findings, *(change.finding for change in search.changes))}
    for finding in (finding for finding in seen_elsewhere if finding.cause not in told):
        is_outside = finding.origin in ("host", "prompt") or not has_source(bundle)
        left.append(Unmended(finding, search.why_not_mended(finding) if is_outside or search.doubt else _NOT_HERE))
    return left


def _on_the_other_prompt(search: RepairSearch, other: Assessment) -> list[Unmended]:
    return [
        Unmended(finding, search.why_not_mended(finding) if search.has_tried(finding) else _OTHER_PROMPT_ONLY)
        for finding in other.findings
    ]


def _on_stale_binaries(names: list[str]) -> Finding:
    return Finding(
        f"The ONNX graphs were changed, and the binaries that a runtime would load were not: {listed(names)}.",
        "graph",
        fix="Compile the copy's graphs again, with `qnn-runner compile` or as you did before, and replace those files.",
    )


def _on_the_usual_backend(bundle: Bundle, prompt: Prompt) -> Report:
    with HtpBackend() if bundle.graphs[0].binary else OrtBackend() as backend:
        return check_run(bundle, backend, prompt, repairs=False)


def _assessed(check: Check, prompt: Prompt, bundle: Bundle) -> Assessment:
    """A wrong config may keep it from running at all."""
    inspection = inspect_bundle(bundle.folder, replace(bundle.options, model=bundle.checkpoint().folder))
    # config.json only tells what the graphs were made from, and running them shows what they are.
    rows = (row for subject, row in inspection.table.rows.items() if subject != OWN_CONFIG)
    inspection = replace(inspection, table=Table().with_rows(rows))
    try:
        return Assessment(inspection, check(bundle, prompt))
    except QnnRunnerError as error:
        return Assessment(inspection, None, str(error))


def _other_prompts(bundle: Bundle, prompt: Prompt) -> Sequence[Prompt]:
    """Two, that leave a quarter of the context for an answer if any do."""
    tokenizer = load_tokenizer(bundle)
    if tokenizer is None:
        random = np.random.default_rng(len(prompt))
        return [*random.integers(bundle.vocabulary, size=(2, min(bundle.context // 2, 24))).tolist()]
    texts = [text for text in _OTHER_PROMPTS if text != prompt]
    template = len(tokenizer.encode_chat([{"role": "user", "content": ""}]))
    fitting = [text for text in texts[:-2] if template + len(tokenizer.encode(text)) <= bundle.context * 3 // 4]
    return [*fitting, *texts[-2:]][:2]
