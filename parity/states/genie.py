"""`parity` on Genie: the state that it saved, or one that we have it save."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from android_push import Phone
from android_push.genie import require_sdk, run_on_phone
from context_bins.bundles.bundle import Bundle
from context_bins.bundles.genie import GenieConfig, find_genie_configs
from context_bins.compiling import qnn
from context_bins.findings import Finding, QnnRunnerError
from context_bins.inspection.inspector import inspect_bundle
from context_bins.results.table import Row, Subject, Table
from context_bins.system.child import DEFAULT_TIMEOUT
from context_bins.system.words import listed
from parity.checks.genie import check_choices, check_configs, check_state_prompt, check_stop_ids, missing_shards
from parity.checks.result import CheckResult
from parity.checks.sampling import CHOICES
from parity.compare.comparison import Comparison, ConversationResult
from parity.compare.outputs.local import LocalCheck
from parity.evidence import Recording
from parity.history.saved_state import cache_form, saved_layers, trace_of
from parity.pipeline import judge
from parity.reference.opening import open_reference
from parity.repair.remedies import remedies_for
from parity.report.data import Report
from parity.states.evidence import StateEvidence, check_of
from parity.summary.genie_words import in_the_configs_words
from qnn_runner.genie.job import config_to_run, make_job
from qnn_runner.genie.local import run_here
from qnn_runner.genie.state import read_state
from qnn_runner.templates import DEFAULT_PROMPT
from qnn_runner.tokenizer import Tokenizer, load_tokenizer, require_unicode

_SPECULATION = Row.left_out(Subject("run", "of speculative decoding"), "the prompt only, and no speculative decoding")
_EARLIER_TURNS = Finding(
    "The state holds several turns. All their keys and values were judged, and the last turn's chosen tokens. Steps "
    "are counted as if all before its answer were one prompt."
)


@dataclass(frozen=True)
class _Question:
    """What we had Genie answer."""

    text: str
    message: str | None = None  # the user's, if the ids are meant to be the template's for it
    notes: tuple[Finding, ...] = ()


def check_genie(
    bundle: Bundle,
    prompt: str | Sequence[int] = DEFAULT_PROMPT,
    limit: int = 16,
    *,
    raw: bool = False,
    phone: Phone | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    reference_device: str = "cpu",
) -> Report:
    """Run the bundle under Genie with its own config, here or on a phone, and check the state that Genie saves."""
    if not isinstance(prompt, str):
        raise QnnRunnerError("Genie takes text, and no ids. Give -p or --prompt-file.")
    cache_form(bundle)  # all that can be refused comes first, since Genie takes long
    genie, tokenizer = config_to_run(bundle), load_tokenizer(bundle)
    if tokenizer is None:
        raise QnnRunnerError(f"Genie takes text, and {bundle.folder} has no tokenizer.json. Copy the model's there.")
    is_templated = bool(tokenizer.template) and not raw
    question = _in_the_template(prompt, tokenizer, genie) if is_templated else _Question(prompt)
    job = make_job(genie, require_unicode(question.text), limit)
    length = len(tokenizer.encode(question.text, add_special=False)) + (genie.settings.bos_id is not None)
    if not (question.text and length < bundle.context):
        raise QnnRunnerError(f"The prompt must have from 1 to {bundle.context - 1} tokens, which this context holds.")
    if phone:
        require_sdk(phone.sdk, bundle)
    bundle.checkpoint()
    for binary in (graph.binary for graph in bundle.graphs if graph.binary and not phone):
        qnn.require_runnable(binary)
    with tempfile.TemporaryDirectory() as folder:
        with _saying_what_the_files_show(bundle):
            if phone:
                run_on_phone(phone, bundle, job, Path(folder))
            else:
                run_here(job, Path(folder), timeout)
        return judge(GenieEvidence(bundle, Path(folder), reference_device, question=question), max_kl=None)


def _in_the_template(message: str, tokenizer: Tokenizer, genie: GenieConfig) -> _Question:
    """Genie adds the config's BOS to any text, so the template's own is left out."""
    text, added = tokenizer.chat_text([{"role": "user", "content": message}]), genie.settings.bos_id
    if added is None:
        return _Question(text, message)
    if tokenizer.encode(text, add_special=False)[:1] != [added]:  # a BOS before a template without one may be meant
        return _Question(text)
    bos = tokenizer.decode([added], special=True)
    note = Finding(
        f"{genie.path.name} has Genie add {bos}, so the chat template's own was left out of the prompt.",
        fix=f"Leave it out of your app's prompts too, or set `{genie.keys['bos-token']}` to -1.",
    )
    return _Question(text.removeprefix(bos), message, (note,))


def _which_config_ran(bundle: Bundle) -> list[Finding]:
    first, *others = find_genie_configs(bundle.folder).own
    if not (rivals := [each.path.name for each in others if each.root == first.root]):
        return []
    message = f"Genie ran with {first.path.name}, and not with {listed(rivals)}."
    return [Finding(message, fix="To run another, give it the name genie_config.json.")]


@contextmanager
def _saying_what_the_files_show(bundle: Bundle) -> Iterator[None]:
    """Genie seldom says why it failed."""
    try:
        yield
    except QnnRunnerError as error:
        for finding in inspect_bundle(bundle.folder, bundle.options).findings:
            offer = " `fix --genie` can try that on a copy." if remedies_for(finding, bundle) else ""
            raise QnnRunnerError(f"{error} The files show a fault: {finding.message} {finding.fix}{offer}") from error
        raise


class GenieEvidence(StateEvidence):
    """With a `question` we ran Genie ourselves, and so know which config it used."""

    def __init__(
        self,
        bundle: Bundle,
        folder: Path,
        reference_device: str,
        *,
        forced_tokens: bool = False,
        question: _Question | None = None,
    ) -> None:
        trace = trace_of(read_state(folder, cache_form(bundle)), bundle)
        super().__init__("Genie", bundle, open_reference(bundle, reference_device), trace)
        self._forced_tokens, self._question = forced_tokens, question
        self._missing: list[Finding] = []  # shards that Genie did not run

    def record_instead(self, first: Comparison) -> Recording | None:
        """Only the layers before a missing shard can be judged."""
        if self._trace.state.layers >= len(saved_layers(self.bundle)):
            return None
        self._missing = [missing_shards(self._trace, self.bundle, check_of(first))]
        return self._first_layers(max(self._missing[0].layer or 0, 1))

    def _check_the_rest(self, check: LocalCheck, table: Table) -> CheckResult:
        trace, question = self._trace, self._question
        rows = [Row.with_findings(Subject("file", "of each shard"), self._missing)]
        results = CheckResult(rows, [_EARLIER_TURNS] if trace.state.turns > 1 else [])
        if trace.state.is_speculative:
            results += CheckResult([_SPECULATION])
        if question:
            results += CheckResult(notes=[*_which_config_ran(self.bundle), *question.notes])
        results += check_state_prompt(trace, self.bundle, self._reference, question.message if question else None)
        if table.faults or self._missing:  # which explain whatever else is wrong, but for where an answer ends
            return results + check_stop_ids(self.bundle)
        results += check_configs(self.bundle, check)
        if self._forced_tokens:
            return results + CheckResult([Row.left_out(CHOICES, "not the choice of tokens")])
        return results + CheckResult([check_choices(trace, check, ran_here=question is not None)])

    def prompt_and_answer(self, shown: ConversationResult | None) -> tuple[Sequence[int], Sequence[int]]:
        return self._trace.ids[: self._trace.prompt_length], self._trace.ids[self._trace.prompt_length :]

    def reworded(self, report: Report, comparisons: Mapping[str, Comparison]) -> Report:
        report = super().reworded(report, comparisons)
        worded = partial(in_the_configs_words, bundle=self.bundle)
        return replace(report, findings=[*map(worded, report.findings)], notes=[*map(worded, report.notes)])
