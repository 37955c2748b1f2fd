"""`parity` on backends too slow to generate: the host makes every call's inputs, and they run them all at once."""

from collections.abc import Sequence
from dataclasses import replace

from context_bins.bundles.bundle import Bundle
from context_bins.findings import Finding
from parity.compare.comparison import Judge, Results, open_reference
from parity.compare.outputs.ladder import ladder_for_run
from parity.repair.rerun import WithPyTorch
from parity.report.data import DeviceSummary, Report
from parity.runs import DEFAULT_PROMPT, MAX_KL, build_report, check_prompt, check_shard
from qnn_runner.backends.ort import OrtBackend
from qnn_runner.backends.protocol import Backend, Call, Slice
from qnn_runner.chat import Chat
from qnn_runner.trace import Recorder, Trace

_NOTE = (
    "The tokens and every call's inputs were computed on the host. Each shard is judged on those, so a device's "
    "errors do not accumulate from shard to shard or token to token."
)


def check_hosted(
    bundle: Bundle,
    backends: Sequence[Backend],
    prompt: str | Sequence[int] = DEFAULT_PROMPT,
    limit: int = 16,
    *,
    raw: bool = False,
    shard: int | None = None,
    max_kl: float = MAX_KL,
    reference_device: str = "cpu",
) -> Report:
    """One report with a column for each backend. Its details are those of the first that has a finding."""
    check_shard(bundle, shard)
    reference, without_source = (
        open_reference(bundle, reference_device),
        {graph.shard for graph in bundle.graphs if not graph.source},
    )
    with Recorder(WithPyTorch(OrtBackend(), reference, without_source)) as host:
        reply = Chat(bundle, host).send(prompt, limit, raw=raw)
    chosen = [call for call in host.trace if shard in (None, call.graph.shard)]
    started, reports = [_start(backend, chosen) for backend in backends], []
    for backend, calls in zip(backends, started, strict=True):
        judge = Judge(bundle, reference, replace(ladder_for_run(bundle, backend), backend=None))
        [judged] = judge.trace(host.trace, results=_finish(backend, calls))
        reports.append(build_report(judge, judged, reply.prompt_ids, reply.ids, max_kl, False))
    wrong_prompt, notes = check_prompt(
        judge, reply.prompt_ids, reply.ids, prompt if isinstance(prompt, str) and not raw else None
    )
    main = next((report for report in reports if report.findings), reports[0])
    findings = [replace(finding, device=report.backend) for report in reports for finding in report.findings]
    devices = [
        DeviceSummary(report.backend, report.verdict, {each.shard: each.local for each in report.shards})
        for report in reports
    ]
    return replace(
        main, findings=[*findings, *wrong_prompt], notes=[Finding(_NOTE), *main.notes, *notes], devices=devices
    )


def _start(backend: Backend, trace: Trace) -> list[Call]:
    """Each call gets buffers of its own, so none waits for another."""
    calls = []
    for traced in sorted(trace, key=lambda call: (call.graph.shard, call.graph.width, call.graph.context)):
        graph = traced.graph
        buffers = {spec.name: f"{traced.step} {graph.shard} {spec.name}" for spec in (*graph.inputs, *graph.outputs)}
        for spec in (*graph.inputs, *graph.outputs):
            backend.allocate(buffers[spec.name], spec)
        for name, values in traced.inputs.items():
            backend.write(Slice(buffers[name]), values)
        calls.append(Call(graph, buffers, traced.step))
    backend.run(calls)
    return calls


def _finish(backend: Backend, calls: Sequence[Call]) -> Results:
    return {
        (call.step, call.graph.shard): {
            spec.name: backend.read(Slice(call.buffers[spec.name])) for spec in call.graph.outputs
        }
        for call in calls
    }
