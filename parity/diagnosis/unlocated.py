"""Wrong outputs that cannot be looked into: each is placed as far as the outputs go, and has no cause."""

from collections.abc import Iterator
from dataclasses import replace

from context_bins.findings import Finding
from parity.compare.comparison import Answers
from parity.compare.outputs.chain import ChainCheck
from parity.compare.outputs.quantized import BackendCheck
from parity.history.fed import tap_specs
from parity.locate.divergence import all_inputs_seen, place
from parity.measure import decibels


def unlocated_findings(answers: Answers) -> Iterator[Finding]:
    failing = [check for check in answers.backend_checks if not check.passes]
    if failing:
        yield _against_the_graph(failing[0], answers.ladder.name)
    if answers.chain and not answers.chain.passes:
        yield _against_the_whole_model(answers.chain)


def _against_the_graph(check: BackendCheck, backend: str) -> Finding:
    finding, _, step = place(check, "the same graph on ONNX Runtime")
    return replace(
        finding,
        message=f"Shard {finding.shard} gives other results ({backend}) than the same quantized graph on the host.",
        origin="backend" if all_inputs_seen(check, step) else "unknown",
        fix="Check that what ran was compiled from this graph and is whole, and try another QNN release.",
    )


def _against_the_whole_model(check: ChainCheck) -> Finding:
    token = int(check.failing_tokens[0])
    tap, error = next((tap, error) for tap, error in check.errors.items() if error.fails[token])
    view, head = check.view_of(tap), int(error.excess[token].argmax())
    step = view.conversation.step_of(token)
    graph = view.call(step).graph
    tensor = tap_specs(graph, tap)[head].name
    evidence = (
        f"At token {token} it is {decibels(error.error[token, head])} dB from PyTorch, where the noise floor of "
        f"{check.precision} is {decibels(error.floor[token, head])} dB."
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
