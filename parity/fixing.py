"""`fix`: a repaired copy of a bundle, with only those changes that were measured to help."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from context_bins.bundles.bundle import Bundle
from context_bins.bundles.socs import require_soc
from context_bins.editing.workspace import Workspace
from context_bins.findings import REPORT_FORMAT, Finding, QnnRunnerError, Verdict
from context_bins.inspection.inspector import inspect_bundle
from context_bins.system.child import DEFAULT_TIMEOUT
from context_bins.system.output import staged
from context_bins.system.progress import log
from parity.mending.measuring import Checked, has_helped, identity
from parity.mending.remedies import Remedy, has_source, remedies_for
from parity.mending.working_copy import NO_SOURCE, Compiling, WorkingCopy, copy_folder
from parity.report.coverage import Gap
from parity.report.data import Report
from parity.runs import check_run
from qnn_runner import HtpBackend, OrtBackend
from qnn_runner.templates import DEFAULT_PROMPT
from qnn_runner.tokenizer import load_tokenizer

Prompt = str | Sequence[int]
Check = Callable[[Bundle, Prompt], Report]

_MOST_CHANGES = 64
_OTHER_PROMPTS = (
    "Name three rivers, and the seas that they flow into.",
    "How does a bicycle's brake work? Be brief.",
    "Name a river.",
    "Add 7 and 5.",
    "Hi",
    "?",
)
_IN_THE_APP = "It is in the app that feeds the graphs, and not in the bundle."
_NOT_HERE = "It did not show when the bundle was run here, so no change could be measured. Try --backend htp or adb."
_OTHER_PROMPT_ONLY = "It showed only on the prompt that was kept for the last check. Run `fix` on that prompt."
_TAKEN_BACK = "Together, the changes made the bundle worse on another prompt, and all were taken back."


@dataclass(frozen=True)
class Change:
    description: str
    finding: Finding  # that it mends
    files: list[str]
    before: Verdict
    after: Verdict
    kl_before: float | None
    kl_after: float | None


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
    gaps: list[Gap]  # what could not be shown, on either prompt

    def to_json(self) -> dict[str, Any]:
        head = {"format": REPORT_FORMAT, "folder": str(self.folder), "report": self.report and self.report.to_json()}
        return asdict(replace(self, report=None)) | head


def fix_bundle(
    bundle: Bundle,
    out: str | Path,
    prompt: Prompt = DEFAULT_PROMPT,
    *,
    check: Check | None = None,
    seen_elsewhere: Sequence[Finding] = (),
    soc: str | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> Fixed:
    """Write a repaired copy to `out`. The bundle itself is never written to.

    `check` judges a bundle on a prompt: by default `check_run`, on `ort` or for binaries on `htp`. `seen_elsewhere`
    are the findings of a dump. `soc` is the chip of binaries that do not say.
    """
    judge = partial(_checked, check or _on_the_usual_backend)
    inputs = [bundle.folder, bundle.checkpoint().folder, *{g.source.path.parent for g in bundle.graphs if g.source}]
    with staged(Path(out), "fix", inputs) as stage, tempfile.TemporaryDirectory(prefix=".", dir=stage) as scratch:
        first = judge(bundle, prompt)
        if first.problem and not (first.static or seen_elsewhere):
            raise QnnRunnerError(first.problem)
        copy_folder(bundle.folder, stage)
        compiling = Compiling(require_soc(soc).model if soc else None, timeout)
        copy = WorkingCopy(bundle, Workspace(stage, Path(scratch)), compiling)
        mending = _Mending(copy, judge, prompt, first)
        mending.mend(seen_elsewhere)
        other_prompt, other = mending.check_afresh(_other_prompts(bundle, prompt))
        if mending.changes and other.verdict != "match" and other.is_worse_than(before := judge(bundle, other_prompt)):
            mending.take_all_back()
            other = before
        unmended = mending.unmended(seen_elsewhere, other)
    verdicts = [mending.now.verdict, other.verdict]
    worst = max(verdicts, key=("match", "inconclusive", "degraded", "diverged").index)
    gaps = [gap for checked in (mending.now, other) if checked.report for gap in checked.report.coverage.gaps]
    return Fixed(Path(out), worst, mending.changes, unmended, other.report, other.problem, gaps)


def _on_the_usual_backend(bundle: Bundle, prompt: Prompt) -> Report:
    with HtpBackend() if bundle.graphs[0].binary else OrtBackend() as backend:
        return check_run(bundle, backend, prompt, repairs=False)


def _checked(check: Check, bundle: Bundle, prompt: Prompt) -> Checked:
    """A wrong config may keep it from running at all."""
    static = inspect_bundle(bundle.folder, replace(bundle.options, model=bundle.checkpoint().folder)).findings
    try:
        return Checked(static, check(bundle, prompt))
    except QnnRunnerError as error:
        return Checked(static, None, str(error))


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


class _Mending:
    """The search: try a remedy, check again, and keep it or take it back."""

    def __init__(
        self, copy: WorkingCopy, judge: Callable[[Bundle, Prompt], Checked], prompt: Prompt, first: Checked
    ) -> None:
        self._copy, self._judge, self._prompt, self._first = copy, judge, prompt, first
        self._start, self.now = copy.workspace.mark(), first
        self.changes: list[Change] = []
        self._failures: dict[object, dict[Remedy, str | None]] = {}  # by finding. None where it changed nothing

    def mend(self, seen_elsewhere: Sequence[Finding] = ()) -> None:
        for finding in seen_elsewhere:
            if finding.origin in ("host", "prompt") and not self.now.has(finding):
                self._mend_one(finding)
        while len(self.changes) < _MOST_CHANGES and any(map(self._mend_one, self.now.findings)):
            pass

    def check_afresh(self, prompts: Sequence[Prompt]) -> tuple[Prompt, Checked]:
        """On a prompt that nothing was repaired on. What the first of the two shows is mended too."""
        log.debug("Checking the copy on another prompt")
        own_prompt, own, changes = self._prompt, self.now, len(self.changes)
        self._prompt = prompts[0]
        self.now = fresh = self._check()
        self.mend()
        self._prompt, self.now = own_prompt, own
        if len(self.changes) == changes:
            return prompts[0], fresh
        self.now = self._check()
        return prompts[1], self._judge(self._copy.open(), prompts[1])

    def _check(self) -> Checked:
        return self._judge(self._copy.open(), self._prompt)

    def take_all_back(self) -> None:
        self._copy.workspace.go_back_to(self._start)
        self._failures = {
            identity(change.finding): dict.fromkeys(self._remedies(change.finding), _TAKEN_BACK)
            for change in self.changes
        }
        self.changes, self.now = [], self._first

    def unmended(self, seen_elsewhere: Sequence[Finding], on_another_prompt: Checked) -> list[Unmended]:
        left = [Unmended(finding, self._reason(finding)) for finding in self.now.findings]
        told = {finding.cause for finding in (*self._first.findings, *(change.finding for change in self.changes))}
        for finding in (finding for finding in seen_elsewhere if finding.cause not in told):
            is_outside = finding.origin in ("host", "prompt") or not has_source(self._copy.original)
            left.append(Unmended(finding, self._reason(finding) if is_outside else _NOT_HERE))
        return left or [
            Unmended(finding, self._reason(finding) if identity(finding) in self._failures else _OTHER_PROMPT_ONLY)
            for finding in on_another_prompt.findings
        ]

    def _mend_one(self, finding: Finding) -> bool:
        failures = self._failures.setdefault(identity(finding), {})
        return any(self._try(remedy, finding) for remedy in self._remedies(finding) if remedy not in failures)

    def _remedies(self, finding: Finding) -> list[Remedy]:
        return remedies_for(finding, self._copy.original)

    def _try(self, remedy: Remedy, finding: Finding) -> bool:
        copy, before, words = self._copy, self.now, remedy.words_for(finding)
        mark = copy.workspace.mark()
        copy.ids = [*before.report.prompt_ids, *before.report.generated.ids] if before.report else []
        log.debug("Trying: %s", words)
        try:
            after = self._check() if copy.apply(partial(remedy.apply, finding, copy)) else None
            failure = (after.problem or f"This was tried, and did not help: {words}") if after else None
        except QnnRunnerError as error:
            after, failure = None, str(error)
        if after is None or not has_helped(finding, before, after):
            copy.workspace.go_back_to(mark)
            self._failures[identity(finding)][remedy] = failure
            return False
        files = sorted(path.relative_to(copy.folder).as_posix() for path in copy.workspace.changed_since(mark))
        self.changes.append(Change(words, finding, files, before.verdict, after.verdict, before.kl, after.kl))
        self.now = after
        return True

    def _reason(self, finding: Finding) -> str:
        if failures := [*filter(None, self._failures.get(identity(finding), {}).values())]:
            return " ".join(dict.fromkeys(failures))
        if finding.origin in ("host", "prompt"):
            return _IN_THE_APP
        return "No change to the files is known that mends it." if has_source(self._copy.original) else NO_SOURCE
