"""`parity` on backends too slow to generate: the host makes every call's inputs, and they run them all at once."""

import math
from collections.abc import Sequence
from dataclasses import replace

from context_bins.bundles.bundle import Bundle
from context_bins.findings import Finding
from context_bins.system.progress import log
from parity import policy
from parity.compare.comparison import Comparison, compare
from parity.compare.outputs.targets import ExecutionTargets, targets_for_run
from parity.diagnosis.prompt import check_prompt
from parity.diagnosis.stages import diagnose
from parity.drive.all_at_once import collect, submit
from parity.drive.tokens import TokenPlan, drive
from parity.history.reading import read_history
from parity.reference.model import Reference
from parity.reference.opening import open_reference
from parity.repair.stand_in import WithPyTorch
from parity.report.data import DeviceSummary, Report
from parity.runs import check_shard
from parity.summary.assembly import Told, summarize
from qnn_runner.backends.ort import OrtBackend
from qnn_runner.backends.protocol import Backend
from qnn_runner.chat import Chat
from qnn_runner.templates import DEFAULT_PROMPT
from qnn_runner.trace import Recorder

_FED_BY_THE_HOST = Finding(
    "The tokens and every call's inputs were computed on the host. Each shard is judged on those, so a device's "
    "errors do not accumulate from shard to shard or token to token."
)
_FED_BY_THE_DEVICE = Finding(
    "On inputs from PyTorch, the first step differed, as it also does for healthy shards with rotated weights. So the "
    "shards ran again on each other's results, for the prompt and one token, and only that run is judged."
)


def check_hosted(
    bundle: Bundle,
    backends: Sequence[Backend],
    prompt: str | Sequence[int] = DEFAULT_PROMPT,
    limit: int = 16,
    *,
    raw: bool = False,
    shard: int | None = None,
    max_kl: float = policy.MAX_KL,
    reference_device: str = "cpu",
) -> Report:
    """One report with a column for each backend. Its details are those of the first that is no `match`."""
    check_shard(bundle, shard)
    reference = open_reference(bundle, reference_device)
    without_source = {graph.shard for graph in bundle.graphs if not graph.source}
    with Recorder(WithPyTorch(OrtBackend(), reference, without_source)) as host:
        reply = Chat(bundle, host).send(prompt, limit, raw=raw)
    chosen = [call for call in host.trace if shard in (None, call.graph.shard)]
    submitted = [submit(backend, chosen) for backend in backends]
    history = read_history(bundle, reference, host.trace)
    reports = []
    for backend, calls in zip(backends, submitted, strict=True):
        # Looking inside a graph there would take a job for each look.
        targets = replace(targets_for_run(bundle, backend), backend=None)
        comparison = compare(history, targets, collect(backend, calls))
        told = Told(reply.prompt_ids, reply.ids, notes=[_FED_BY_THE_HOST])
        if without_source and _may_be_another_basis(comparison):
            comparison, told = _fed_by_the_device(bundle, backend, reference, targets, told, shard)
        diagnosis = diagnose(comparison, math.inf if shard else max_kl)
        reports.append(summarize([comparison], diagnosis, told))
    text = prompt if isinstance(prompt, str) and not raw else None
    about_the_prompt = check_prompt(bundle, reference.checkpoint, reply.prompt_ids, reply.ids, text)
    report = _side_by_side(reports)
    return replace(
        report, findings=[*report.findings, *about_the_prompt.findings], notes=[*report.notes, *about_the_prompt.notes]
    )


def _may_be_another_basis(comparison: Comparison) -> bool:
    """That shows in the first step. Only the shards themselves can then make inputs that suit them."""
    looks_rotated = any(checked.drift.in_another_basis for checked in comparison.conversations)
    return looks_rotated or any(step == 0 for step, _ in comparison.wrong_calls)


def _fed_by_the_device(
    bundle: Bundle, backend: Backend, reference: Reference, targets: ExecutionTargets, told: Told, shard: int | None
) -> tuple[Comparison, Told]:
    """The prompt and one token, with each call waiting for the one before."""
    log.info("To rule out rotated weights, the shards now run on %s one after another.", backend.name)
    has_room = len(told.prompt) < bundle.context
    recorded = drive(
        bundle, backend, TokenPlan(list(told.prompt), list(told.generated[:1]) if has_room else [], limit=2)
    )
    outputs = {call.step: call.outputs for call in recorded.trace if call.graph.shard == shard}
    history = read_history(bundle, reference, recorded.trace)
    comparison = compare(history, targets, {shard: outputs} if shard else None)
    return comparison, Told(recorded.prompt, recorded.ids, notes=[_FED_BY_THE_DEVICE])


def _side_by_side(reports: Sequence[Report]) -> Report:
    main = min(reports, key=lambda report: (not report.findings, report.verdict == "match"))
    findings = [replace(finding, device=report.backend) for report in reports for finding in report.findings]
    devices = [
        DeviceSummary(report.backend, report.verdict, {each.shard: each.local for each in report.shards})
        for report in reports
    ]
    return replace(main, findings=findings, devices=devices)
