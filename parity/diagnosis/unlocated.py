"""Wrong outputs that cannot be looked into: each is placed as far as the outputs go."""

from collections.abc import Iterator
from dataclasses import replace

from context_bins.findings import Finding, QnnRunnerError
from context_bins.system.progress import log
from parity.causes.registry import catalogue
from parity.causes.symptoms.run import WrongRun
from parity.compare.comparison import ConversationResult
from parity.compare.outputs.chain import ChainCheck
from parity.compare.outputs.quantized import BackendCheck
from parity.compare.outputs.replay import Replay
from parity.compare.outputs.targets import ExecutionTargets
from parity.history.fed import tap_specs
from parity.history.timeline import Conversation
from parity.locate.divergence import all_inputs_seen, place
from parity.locate.inside_quantized import narrowed_on
from parity.report.words import difference


def unlocated_findings(checked: ConversationResult) -> Iterator[Finding]:
    failing = [check for check in checked.backend_checks if not check.passes]
    if failing:
        yield _against_the_graph(failing[0], checked.targets)
    if checked.chain and not checked.chain.passes:
        yield from _of_the_whole_run(checked.chain)


def _of_the_whole_run(check: ChainCheck) -> Iterator[Finding]:
    """Each trial runs the whole model, behind a host that only appends."""
    place, conversation = _against_the_whole_model(check), check.sequence.conversation
    has_wrong_logits = check.logits_tap in check.errors and check.logits.fails.any()
    is_plain = conversation.only_appends(conversation.steps[-1]) and _has_every_step(conversation)
    shares_keys = any(call.kv_source is not None for call in check.reference.calls)
    is_simple = check.reference.rotary.sliding is None and not shares_keys
    if not (has_wrong_logits and is_plain and is_simple and check.reference.fits_in_memory):
        yield place
        return
    log.info("Only the logits can say why, so each known mistake is now made in PyTorch, over the whole run.")
    explanation = catalogue().explain(WrongRun(check, Replay(check.reference, check.sequence))).best
    if explanation is None:
        yield replace(place, evidence=(*place.evidence, "No known mistake reproduces it."))
        return
    finding = explanation.at(replace(place, shard=None, tensor=None))
    yield replace(finding, message=explanation.worded("in every layer" if explanation.layers else None))


def _has_every_step(conversation: Conversation) -> bool:
    return sum(len(step.rows) for step in conversation.steps) == len(conversation.ids)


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
        fix="Dump every shard's inputs and outputs, from step 0 on.",
        evidence=(evidence,),
    )
