"""Wrong outputs that cannot be looked into: each is placed as far as the outputs go."""

from dataclasses import replace

import numpy as np

from context_bins.findings import Finding, QnnRunnerError
from parity.checks.contest import Contest, Contests
from parity.compare.comparison import ConversationResult
from parity.compare.outputs.chain import ChainCheck
from parity.compare.outputs.quantized import BackendCheck
from parity.compare.outputs.targets import ExecutionTargets
from parity.diagnosis.whole_run import explain_whole_run
from parity.history.fed import tap_specs
from parity.locate.divergence import all_inputs_seen, place
from parity.locate.inside_quantized import narrowed_on
from parity.measure import typical
from parity.report.words import difference

_DUMP_MORE = "Dump every shard's inputs and outputs, from step 0 on."
_TWIN_IS_RIGHT = (
    "Run here behind our own host, the same shards are right. So the fault is in the app, or in what it ran."
)


def unlocated_findings(checked: ConversationResult, contests: Contests) -> tuple[list[Finding], list[Finding]]:
    """Findings and notes."""
    failing = [check for check in checked.backend_checks if not check.passes]
    findings = [_against_the_graph(failing[0], checked.targets)] if failing else []
    chain = checked.chain
    contest = contests.get(chain) if chain else None
    if chain is None or not (chain.accuses or (contest and contest.shows_a_fault)):
        return findings, []
    if contest is None:
        return [*findings, _against_the_whole_model(chain)], []
    place = _against_the_whole_model(chain) if chain.accuses else _within_the_floor(contest)
    if contest.run.twin and chain.twin_fails_at is None:
        place = replace(place, evidence=(*place.evidence, _TWIN_IS_RIGHT))
    finding, notes = explain_whole_run(contest, place)
    return [*findings, finding], [*contest.notes, *notes]


def _within_the_floor(contest: Contest) -> Finding:
    """No single token is out of bounds, so it is placed where the nearest mistake first acts, or at the start."""
    run = contest.run
    errors = min(contest.finishers.values(), key=lambda each: typical(each[:, 0]), default=run.healthy_errors)
    first = int(np.argmax(errors[:, 0] != run.healthy_errors[:, 0])) if contest.best_lead > contest.twins_lead else 0
    step = run.sequence.conversation.step_of(int(run.observed.tokens[first]))
    message = "Over the whole run, the logits are not those of a healthy host."
    return Finding(message, step=step.index, graph=step.pipeline.graphs[-1].kind, fix=_DUMP_MORE)


def _against_the_graph(check: BackendCheck, targets: ExecutionTargets) -> Finding:
    finding, _, step = place(check, "the same graph on ONNX Runtime")
    backend = targets.name
    finding = replace(
        finding,
        message=f"Shard {finding.shard} gives other results ({backend}) than the same quantized graph on the host.",
        origin="backend" if all_inputs_seen(check, step) else "unknown",
        fix="Check that what ran was compiled from this graph and is whole, and try another QNN release.",
    )
    try:
        return narrowed_on(targets.backend, check, targets, step, finding) if targets.backend else finding
    except QnnRunnerError as error:
        return replace(finding, evidence=(*finding.evidence, f"A changed graph could not be run there: {error}"))


def _against_the_whole_model(check: ChainCheck) -> Finding:
    token = int(check.failing_tokens[0])
    tap, error = next((tap, error) for tap, error in check.errors.items() if error.fails[token])
    view, head = check.view_of(tap), int(error.excess[token].argmax())
    step = view.conversation.step_of(token)
    graph = view.call(step).graph
    tensor = tap_specs(graph, tap)[head].name
    evidence = (
        f"At token {token} it differs from PyTorch by {difference(error.error[token, head])}. "
        f"Rounding to {check.precision} explains {difference(error.floor[token, head])}."
    )
    return Finding(
        f"`{tensor}` of shard {graph.shard} is not what PyTorch gives for the same ids. The fault is there or earlier.",
        step=step.index,
        graph=graph.kind,
        shard=graph.shard,
        tensor=tensor,
        fix=_DUMP_MORE,
        evidence=(evidence,),
    )
