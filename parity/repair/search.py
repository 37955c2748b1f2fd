"""The search of `fix`: try a remedy, check again, and in the end keep only what has brought the copy nearer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from context_bins.bundles.bundle import Bundle
from context_bins.findings import Finding, QnnRunnerError, Verdict
from context_bins.system.progress import log
from parity import measure
from parity.repair.measuring import Assessment, identity, is_nearer, is_progress, paired_kl
from parity.repair.remedies import Remedy, has_source, other_checkpoint, remedies_for
from parity.repair.working_copy import NO_SOURCE, WorkingCopy

Assess = Callable[[Bundle], Assessment]  # on one prompt

_MOST_CHANGES = 64
_IN_THE_APP = "It is in the app that feeds the graphs, and not in the bundle."
_NOT_NEARER = "This was tried, and taken back since the copy was not measurably nearer to PyTorch: {}"


@dataclass(frozen=True)
class Change:
    description: str
    finding: Finding  # that it mends
    files: list[str]
    before: Verdict
    after: Verdict
    kl_before: float | None  # this and the next are over the same tokens
    kl_after: float | None


@dataclass(frozen=True)
class _Step:
    change: Change
    remedy: Remedy
    mark: int  # of the workspace, before it
    after: Assessment


class RepairSearch:
    def __init__(self, copy: WorkingCopy) -> None:
        self._copy = copy
        self._steps: list[_Step] = []
        self._failures: dict[object, dict[Remedy, str | None]] = {}  # by finding. None where it changed nothing
        self.doubt: str | None = None  # why the checkpoint may not be the bundle's. Nothing is changed then
        self.is_for_an_app = False  # a change was made for a fault that only a dump showed

    @property
    def changes(self) -> list[Change]:
        return [step.change for step in self._steps]

    def mend(self, assess: Assess, start: Assessment, seen_elsewhere: Sequence[Finding] = ()) -> Assessment:
        """Gives the copy as it is in the end.

        With two gross faults, mending the first need not lower the KL. So changes go on for as long as findings go
        away, and those after the point that was nearest to PyTorch are then taken back.
        """
        first_step, now = len(self._steps), start
        self._watch([*start.findings, *seen_elsewhere])
        for finding in seen_elsewhere:
            if finding.origin in ("host", "prompt") and not now.has(finding):
                after = self._mend_one(finding, assess, now)
                self.is_for_an_app |= after is not None
                now = after or now
        while len(self._steps) < _MOST_CHANGES:
            attempts = (self._mend_one(finding, assess, now) for finding in now.findings)
            if (after := next(filter(None, attempts), None)) is None:
                break
            now = after
        if self.doubt:
            self.take_back(0, self.doubt)
            return start

        best, kept = start, first_step
        for count, step in enumerate(self._steps[first_step:], first_step + 1):
            if is_nearer(best, step.after, self.is_for_an_app) and not _may_be_chance(best, step.after):
                best, kept = step.after, count
        self.take_back(kept, _NOT_NEARER)
        return best

    def take_back(self, kept: int, reason: str) -> None:
        """All but the first so many changes. The reason may have a place for the change's words."""
        while len(self._steps) > kept:
            step = self._steps.pop()
            self._copy.workspace.go_back_to(step.mark)
            self._failures[identity(step.change.finding)][step.remedy] = reason.replace("{}", step.change.description)

    def has_tried(self, finding: Finding) -> bool:
        return identity(finding) in self._failures

    def why_not_mended(self, finding: Finding) -> str:
        if self.doubt:
            return self.doubt
        if failures := [*filter(None, self._failures.get(identity(finding), {}).values())]:
            return " ".join(dict.fromkeys(failures))
        if finding.origin in ("host", "prompt"):
            return _IN_THE_APP
        return "No change to the files is known that mends it." if has_source(self._copy.original) else NO_SOURCE

    def _watch(self, findings: Sequence[Finding]) -> None:
        if not self._copy.restores_any_weight:
            self.doubt = self.doubt or other_checkpoint(findings, self._copy.original)

    def _mend_one(self, finding: Finding, assess: Assess, before: Assessment) -> Assessment | None:
        failures = self._failures.setdefault(identity(finding), {})
        for remedy in remedies_for(finding, self._copy.original):
            if not (self.doubt or remedy in failures) and (after := self._try(remedy, finding, assess, before)):
                return after
        return None

    def _try(self, remedy: Remedy, finding: Finding, assess: Assess, before: Assessment) -> Assessment | None:
        copy, words = self._copy, remedy.words_for(finding)
        mark = copy.workspace.mark()
        copy.ids = [*before.report.prompt_ids, *before.report.generated.ids] if before.report else []
        log.debug("Trying: %s", words)
        try:
            after = assess(copy.open()) if copy.apply(partial(remedy.apply, finding, copy)) else None
            failure = (after.problem or f"This was tried, and did not help: {words}") if after else None
        except QnnRunnerError as error:
            after, failure = None, str(error)
        if after is None or not is_progress(finding, before, after):
            copy.workspace.go_back_to(mark)
            self._failures[identity(finding)][remedy] = failure
            return None

        self._watch(after.findings)  # which the mended fault may have hidden
        files = sorted(path.relative_to(copy.folder).as_posix() for path in copy.workspace.changed_since(mark))
        kls = paired_kl(before, after) or (before.kl, after.kl)
        self._steps.append(
            _Step(Change(words, finding, files, before.verdict, after.verdict, *kls), remedy, mark, after)
        )
        return after


def _may_be_chance(before: Assessment, after: Assessment) -> bool:
    """While the graphs are still not the model, any change moves the KL a little. So it must fall token by token."""
    is_still_wrong = any(each.origin == "graph" and each.cause in (None, "weights-differ") for each in after.findings)
    if not (is_still_wrong and before.report and after.report):
        return False
    old, new = before.report.kl_by_prefix, after.report.kl_by_prefix
    shared = [prefix for prefix in old if prefix in new]
    return not measure.is_nearer(*(np.array([kl[prefix] for prefix in shared]) for kl in (new, old)))
