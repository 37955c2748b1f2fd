"""`parity` on Genie: the state that it saved, or one that we have it save."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from android_push import Phone
from android_push.genie import run_on_phone
from context_bins.bundles.bundle import Bundle
from context_bins.bundles.genie import find_genie_config
from context_bins.compiling import qnn
from context_bins.findings import Finding, QnnRunnerError
from context_bins.inspection.inspector import inspect_bundle
from context_bins.model.settings import model_settings
from context_bins.system.child import DEFAULT_TIMEOUT
from parity.compare.comparison import Comparison, compare
from parity.compare.outputs.local import LocalCheck
from parity.compare.outputs.targets import ExecutionTargets
from parity.diagnosis.genie import doubled_bos, missing_shards, stray_tokens, wrong_settings
from parity.diagnosis.prompt import check_prompt
from parity.diagnosis.stages import diagnose
from parity.history.genie_state import StateTrace, cache_type, trace_of
from parity.history.reading import read_history
from parity.mending.remedies import planned_changes
from parity.reference.batch import Precision
from parity.reference.model import Reference
from parity.reference.opening import open_reference
from parity.report.coverage import Gap
from parity.report.data import Report
from parity.summary.assembly import Told, summarize
from parity.summary.by_shard import for_the_real_shards
from parity.summary.genie_words import in_the_configs_words
from qnn_runner.genie.job import make_job
from qnn_runner.genie.local import run_here
from qnn_runner.genie.state import read_state
from qnn_runner.templates import DEFAULT_PROMPT
from qnn_runner.tokenizer import load_tokenizer, require_unicode

_EARLIER_TURNS = Finding(
    "The state holds several turns. All their keys and values were judged, and the last turn's chosen tokens. Steps "
    "are counted as if all before its answer were one prompt."
)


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
    tokenizer = load_tokenizer(bundle)
    if not isinstance(prompt, str) or tokenizer is None:
        raise QnnRunnerError("Genie takes text, and a tokenizer.json to read it with. Give -p or --prompt-file.")
    is_templated = bool(tokenizer.template) and not raw
    text = tokenizer.chat_text([{"role": "user", "content": prompt}]) if is_templated else prompt
    job = make_job(bundle, require_unicode(text), limit)
    if not 0 < len(tokenizer.encode(text)) < bundle.context:
        raise QnnRunnerError(f"The prompt must have from 1 to {bundle.context - 1} tokens, which this context holds.")
    bundle.checkpoint()  # which may be missing, and Genie takes long
    for binary in (graph.binary for graph in bundle.graphs if graph.binary and not phone):
        qnn.require_runnable(binary)
    with tempfile.TemporaryDirectory() as folder:
        with _saying_what_the_files_show(bundle):
            if phone:
                run_on_phone(phone, bundle, job, Path(folder))
            else:
                run_here(job, Path(folder), timeout)
        return check_state(
            bundle, Path(folder), reference_device, ran_here=True, asked=prompt if is_templated else None
        )


@contextmanager
def _saying_what_the_files_show(bundle: Bundle) -> Iterator[None]:
    """Genie seldom says why it failed."""
    try:
        yield
    except QnnRunnerError as error:
        for finding in inspect_bundle(bundle.folder, bundle.options).findings:
            raise QnnRunnerError(
                f"{error} The files show a fault: {finding.message} {finding.fix} `fix --genie` can try that on a copy."
            ) from error
        raise


def check_state(
    bundle: Bundle,
    folder: Path,
    reference_device: str = "cpu",
    *,
    forced_tokens: bool = False,
    ran_here: bool = False,
    asked: str | None = None,
) -> Report:
    """If it `ran_here`, the bundle's config is known to be the one that Genie used. `asked` is the user's message."""
    trace = trace_of(read_state(folder, cache_type(bundle)), bundle)
    reference = open_reference(bundle, reference_device)
    comparison, missing = _compare(trace, reference, trace.state.layers), list[Finding]()
    if trace.state.layers < len(reference.layers):
        missing = [missing_shards(trace, bundle, _check_of(comparison))]
        comparison = _compare(trace, reference, max(missing[0].layer or 0, 1))
    diagnosis = diagnose(comparison, math.inf)
    told = _told_by_the_prompt(trace, bundle, reference, asked)
    if not (diagnosis.faults or missing):
        told = _with_the_config(told, bundle, _check_of(comparison))
    if not (diagnosis.faults or missing or forced_tokens):
        told = _with_the_choices(told, trace, _check_of(comparison), ran_here)
    report = summarize([comparison], diagnosis, replace(told, findings=[*missing, *told.findings]))
    report = for_the_real_shards(report, bundle, _check_of(comparison))
    genie = find_genie_config(bundle.folder)
    findings, notes = (
        [in_the_configs_words(each, genie, bundle) for each in of] for of in (report.findings, report.notes)
    )
    return replace(report, findings=findings, notes=notes, planned_changes=planned_changes(findings, bundle))


def _compare(trace: StateTrace, reference: Reference, layers: int) -> Comparison:
    whole = trace.whole
    targets = ExecutionTargets("Genie", Precision("float16", whole.weight_bits), whole.graphs)
    return compare(read_history(whole, reference, trace.calls(layers)), targets)


def _check_of(comparison: Comparison) -> LocalCheck:
    return comparison.conversations[0].checks[0]


def _told_by_the_prompt(trace: StateTrace, bundle: Bundle, reference: Reference, asked: str | None) -> Told:
    prompt, answer = trace.ids[: trace.prompt_length], trace.ids[trace.prompt_length :]
    genie = find_genie_config(bundle.folder)
    added = genie.settings.bos_id if genie else None
    twice = doubled_bos(trace, [added, model_settings(reference.checkpoint.folder).bos_id])
    typed = prompt[1:] if twice else prompt
    about = check_prompt(
        bundle, reference.checkpoint, typed, answer, None if added is not None and not twice else asked
    )
    turns = [_EARLIER_TURNS] if trace.state.turns > 1 else []
    return Told(prompt, answer, [*twice, *about.findings], [*turns, *about.notes])


def _with_the_config(told: Told, bundle: Bundle, check: LocalCheck) -> Told:
    genie = find_genie_config(bundle.folder)
    if genie is None:
        return told
    about = wrong_settings(genie, bundle, check)
    return replace(told, findings=[*told.findings, *about.findings], notes=[*told.notes, *about.notes])


def _with_the_choices(told: Told, trace: StateTrace, check: LocalCheck, ran_here: bool) -> Told:
    """An app may set another sampler than its config's, so what only that one rules out is no finding."""
    genie = find_genie_config(trace.whole.folder)
    reach = genie.dialog.sampler.reach if genie and genie.dialog.sampler else None
    by_the_config = stray_tokens(trace, check, reach)
    certain = by_the_config if ran_here else stray_tokens(trace, check, None)
    if certain:
        return replace(told, findings=[*told.findings, certain])
    if by_the_config:
        message = f"The config's sampler would not have chosen these tokens. {by_the_config.evidence[0]}"
        return replace(told, gaps=[Gap(message, by_the_config.fix or "")])
    return told
