"""A report on all the shards taken for one, told again for the real ones."""

from collections.abc import Sequence
from dataclasses import replace

from context_bins.bundles.bundle import Bundle
from context_bins.contract.graphs import Graph
from context_bins.findings import Finding
from parity.compare.outputs.local import LocalCheck
from parity.report.data import Report, ShardSummary

_LOOK_INSIDE = (
    "Run `parity` on the bundle without {0}, on the same device. If that matches, the fault is in {0} or its "
    "config. If not, it looks inside that shard."
)


def for_the_real_shards(report: Report, bundle: Bundle, check: LocalCheck, runtime: str) -> Report:
    graphs = bundle.pipelines[0].graphs
    findings = [_placed(finding, graphs, runtime) for finding in report.findings]
    if check.wrong_tokens.size and findings:
        findings[0] = _with_its_first_token(findings[0], check)
    guilty = {finding.shard for finding in findings if finding.origin != "prompt"}
    shards = [_summary(graph, report.shards, graph.shard in guilty) for graph in graphs if graph.layers]
    return replace(report, findings=findings, shards=shards)


def _placed(finding: Finding, graphs: Sequence[Graph], runtime: str) -> Finding:
    """Where two layers straddle a cut, in the shard of the first."""
    first = finding.layers[0] if finding.layers else 0
    shard = next(graph.shard for graph in graphs if first in graph.layers)
    return replace(
        finding,
        shard=shard if finding.layers else finding.shard,
        fix=_LOOK_INSIDE.format(runtime) if finding.tensor and not finding.cause else finding.fix,
    )


def _with_its_first_token(finding: Finding, check: LocalCheck) -> Finding:
    _, tap = check.first_failure
    token = int(check.tokens[check.errors[tap].fails.argmax()])
    evidence = f"The first rows that are clearly wrong are layer {tap.layer}'s {tap.kind}s, from token {token} on."
    values = {**finding.values, "first_wrong_layer": tap.layer, "first_wrong_token": token}
    return replace(finding, evidence=(evidence, *finding.evidence), values=values)


def _summary(graph: Graph, whole: Sequence[ShardSummary], is_guilty: bool) -> ShardSummary:
    outputs = [output for each in whole for output in each.outputs if output.layer in graph.layers]
    worst = min(outputs, key=lambda output: output.local - output.floor, default=None)
    local, floor, position = (worst.local, worst.floor, worst.position) if worst else (None, None, None)
    return ShardSummary(
        graph.shard, (graph.layers[0], graph.layers[-1]), is_guilty, local, floor, position, None, outputs
    )
