"""Placing a local error, and climbing the ladder to its origin."""

from dataclasses import dataclass, replace

import numpy as np

from context_bins.compiling import qnn
from context_bins.contract.graphs import Graph
from context_bins.findings import Finding, Origin, QnnRunnerError
from parity.compare.outputs.ladder import Ladder
from parity.compare.outputs.local import Errors, LocalCheck, TapError, output_taps, worst_excess
from parity.history.shard_view import KINDS, tap_specs
from parity.locate.inside import Inside, Reading
from parity.locate.shrinking import Reproduction, shrink
from parity.measure import FACTOR, decibels
from parity.reference.forward import Tap
from parity.reference.noise import Precision
from qnn_runner.backends.htp import HtpBackend
from qnn_runner.backends.ort import OrtBackend
from qnn_runner.backends.protocol import Backend, run_alone
from qnn_runner.feeds import Step

_ONSET = 1.25  # once a fault is certain, errors this far above their floor count as its beginning


@dataclass(frozen=True, eq=False)
class Divergence:
    """A local error in one graph. `check` holds that graph's batches, and `alone` the first failing call."""

    check: LocalCheck
    alone: LocalCheck
    step: Step
    tap: Tap  # the first output that is wrong
    finding: Finding  # the place and origin, with no cause yet
    inside: Inside | None = None
    culprit: Reading | None = None
    reproduction: Reproduction | None = None

    @property
    def graph(self) -> Graph:
        return self.check.batches[0].graph


def first_failure(check: LocalCheck) -> tuple[Step, Tap]:
    """The earliest failing step, and the first output that fails in any step: a weak fault shows on and off."""
    failing = {tap: (error.excess > FACTOR).any(axis=1) for tap, error in check.errors.items()}
    tap = next(tap for tap, rows in failing.items() if rows.any())
    return check.view.conversation.step_of(check.tokens[np.any(list(failing.values()), axis=0)][0]), tap


def place(check: LocalCheck, against: str = "PyTorch") -> tuple[Finding, Tap, Step]:
    """As far as the outputs go: the place, the first wrong output, and the step that shows it best."""
    step, tap = first_failure(check)
    graph, error = check.view.call(step).graph, check.errors[tap]
    row, head = np.unravel_index(error.excess.argmax(), error.excess.shape)
    tensor = tap_specs(graph, tap)[head].name
    evidence = (
        f"On its own inputs, `{tensor}` is {decibels(error.error[row, head])} dB from {against} at token "
        f"{check.tokens[row]}, where the noise floor of {check.precision} is {decibels(error.floor[row, head])} dB."
    )
    layers = _suspect_layers(check.errors, tap, graph)
    ends = (graph.embeds and tap.layer == graph.layers.start) or (graph.predicts and tap.kind == "exit")
    finding = Finding(
        message="",
        step=min(
            step.index, check.view.conversation.step_of(check.tokens[(error.excess > _ONSET).any(axis=1)][0]).index
        ),
        graph=graph.kind,
        context=graph.context if len({each.context for each in check.batching.leeways}) > 1 else None,
        shard=graph.shard,
        layers=layers,
        layer=layers[0] if layers and layers[0] == layers[1] and not (ends and tap.kind == "exit") else None,
        tensor=tensor,
        evidence=(evidence,),
    )
    return finding, tap, check.view.conversation.step_of(check.tokens[row])


def locate(check: LocalCheck, ladder: Ladder) -> Divergence:
    finding, tap, clearest = place(check)
    return _climb(Divergence(check, check.of([check.batching.alone(clearest)]), clearest, tap, finding), ladder)


def _suspect_layers(errors: Errors, tap: Tap, graph: Graph) -> tuple[int, int] | None:
    """Wrong keys or values of layer L leave the start of L and the rest of L - 1. The fault may have begun earlier
    if the outputs before are already above their floor, or too coarse to have shown an error of this size."""
    if not graph.layers:
        return None
    onset, size = tap.layer, errors[tap].error.max()

    def clears(error: TapError) -> bool:
        return bool(error.error.any() and error.excess.max() <= _ONSET and FACTOR * np.median(error.floor) < size)

    while onset > graph.layers.start and not all(clears(errors[Tap(onset - 1, kind)]) for kind in KINDS):
        onset -= 1
    return max(onset - 1, graph.layers.start), min(tap.layer, graph.layers[-1])


def _climb(found: Divergence, ladder: Ladder) -> Divergence:
    graph, alone = ladder.on_host(found.graph), found.alone
    if graph.source is None:
        missing = "There is no ONNX source, so the graph and the backend cannot be told apart, nor a module named."
        return _noting(found, "unknown", missing)
    host = alone if ladder.simulates else on_host(alone)
    inside = Inside(host, found.step, graph.source, None if found.tap.kind == "exit" else found.tap.layer)
    if _fails_on(OrtBackend(), graph, host, found.step):
        found = _noting(
            found, "graph", "ONNX Runtime on the CPU is wrong on the same inputs too, so the fault is in the graph."
        )
        return _narrowed(found, inside, inside.on_host)
    right = "ONNX Runtime on the CPU is right on the same inputs"
    if not all_inputs_seen(found):
        return _noting(
            found,
            "unknown",
            f"{right}, taking those that the dump lacks to be right. One of them or the backend is wrong.",
        )
    found = _noting(found, "backend", f"{right}, so the fault is in what ran the graph: {ladder.name}.")
    if ladder.backend is None:
        return _noting(found, "backend", "No other rung was tried, and nothing inside that backend could be seen.")
    if ladder.precision.floats == "float16" and not ladder.backend.emulated:
        found = _noting(found, "backend", _emulators_word(found))
    return _narrowed_on(ladder.backend, found, inside)


def _emulators_word(found: Divergence) -> str:
    """The rung between the CPU and a device."""
    if not (qnn.available() and qnn.is_emulated()):
        return "The HTP emulator is not on this machine, so that rung was left out."
    try:
        fails = _fails_on(HtpBackend(), found.graph, found.alone, found.step)
    except QnnRunnerError as error:
        return f"The HTP emulator could not run it, so that rung was left out: {error}"
    return "The HTP emulator is wrong too, so it is not the device alone." if fails else "The HTP emulator is right."


def on_host(check: LocalCheck) -> LocalCheck:
    return LocalCheck(check.reference, check.batching, check.batches, Precision(), check.base)


def _fails_on(backend: Backend, graph: Graph, check: LocalCheck, step: Step) -> bool:
    check.reference.make_room()
    with backend:
        observed = output_taps(graph, run_alone(backend, graph, check.batching.full_inputs(step)), step.rows)
    return worst_excess(check.settled(observed)) > FACTOR


def all_inputs_seen(found: Divergence) -> bool:
    call = found.check.view.call(found.step)
    needed = [
        spec for spec in call.graph.inputs if found.step.start or spec not in (port.past for port in call.graph.cache)
    ]
    return all(spec.name in call.inputs for spec in needed)


def _narrowed_on(backend: Backend, found: Divergence, inside: Inside) -> Divergence:
    found = replace(found, inside=inside)
    try:
        readings = inside.on_backend(backend, found.alone, found.finding.layers[0] if found.finding.layers else 0)
        if readings is None:
            return _noting(found, "backend", "Exposing inner tensors made the fault go away, so no module is named.")
        found = _noting(found, "backend", "The fault stayed in place when inner tensors were exposed.")
        found = _narrowed(found, inside, readings)
        return replace(found, reproduction=shrink(inside, readings, found.culprit, backend) if found.culprit else None)
    except QnnRunnerError as error:
        return _noting(found, "backend", f"A changed graph could not be run there, so the search ends: {error}")


def _narrowed(found: Divergence, inside: Inside, readings: list[Reading]) -> Divergence:
    if (culprit := inside.first_wrong(readings)) is None:
        return replace(found, inside=inside)
    module = inside.module_of(culprit)
    layer = layer_of(module, found.check)
    evidence = (
        f"Inside, the first wrong tensor is the {culprit.point.side}put of {culprit.point.module}: "
        f"{decibels(culprit.error)} dB against a floor of {decibels(culprit.floor)} dB."
    )
    finding = replace(
        found.finding,
        layers=None if layer is None else (layer, layer),
        layer=layer,
        module=module,
        head=inside.head_of(culprit),
        node=inside.node_of(culprit),
        evidence=(*found.finding.evidence, evidence),
    )
    return replace(found, finding=finding, inside=inside, culprit=culprit)


def layer_of(module: str, check: LocalCheck) -> int | None:
    return next(
        (index for index, name in enumerate(check.reference.layers) if f"{module}.".startswith(f"{name}.")), None
    )


def _noting(found: Divergence, origin: Origin, evidence: str) -> Divergence:
    return replace(found, finding=replace(found.finding, origin=origin, evidence=(*found.finding.evidence, evidence)))
