"""This room's entry: placing a local error, and running its call elsewhere to find its origin."""

from dataclasses import dataclass, replace

import numpy as np

from context_bins.compiling import qnn
from context_bins.contract.graphs import Graph, kept_inputs
from context_bins.findings import Finding, Origin, QnnRunnerError
from parity import policy
from parity.compare.outputs.errors import Errors, TapError, within_floors
from parity.compare.outputs.local import LocalCheck
from parity.compare.outputs.targets import ExecutionTargets
from parity.history.fed import output_taps, tap_specs
from parity.locate.inside import InnerError, InnerTensors
from parity.locate.shrinking import shrink
from parity.reference.batch import Tap
from parity.report.reproduction import Reproduction
from parity.report.words import difference
from qnn_runner.backends.htp import HtpBackend
from qnn_runner.backends.ort import OrtBackend
from qnn_runner.backends.protocol import Backend, run_alone
from qnn_runner.feeds import Step
from qnn_runner.programs import program_of

_NO_SOURCE = "There is no ONNX source, so the graph and the backend cannot be told apart, nor a module named."
_WRONG_ON_HOST = "ONNX Runtime on the CPU is wrong on the same inputs too, so the fault is in the graph."
_RIGHT_ON_HOST = "ONNX Runtime on the CPU is right on the same inputs"


@dataclass(frozen=True, eq=False)
class Divergence:
    """A local error in one graph. `check` holds that graph's batches, and `alone` the call that shows it best."""

    check: LocalCheck
    alone: LocalCheck
    step: Step
    tap: Tap  # the first output that is wrong
    finding: Finding  # the place and origin, with no cause yet
    cleared: Origin | None = None  # the origin that running the graph on the host has ruled out
    inside: InnerTensors | None = None
    culprit: InnerError | None = None
    has_sound_inputs: bool = False  # no matrix gives the culprit, and none in its module was passed over as rescaled
    reproduction: Reproduction | None = None

    @property
    def graph(self) -> Graph:
        return self.check.batches[0].graph

    def noting(self, evidence: str, origin: Origin | None = None) -> "Divergence":
        finding = replace(
            self.finding, origin=origin or self.finding.origin, evidence=(*self.finding.evidence, evidence)
        )
        return replace(self, finding=finding)


def locate(check: LocalCheck, targets: ExecutionTargets) -> Divergence:
    """`check` fails, and holds the batches of one graph."""
    finding, tap, clearest = place(check)
    return _with_origin(Divergence(check, check.of_step(clearest), clearest, tap, finding), targets)


def place(check: LocalCheck, against: str = "PyTorch") -> tuple[Finding, Tap, Step]:
    """As far as the outputs go: the place, the first wrong output, and the step that shows it best."""
    step, tap = check.first_failure
    graph, error = check.view.call(step).graph, check.errors[tap]
    row, head = error.worst_at
    spec = tap_specs(graph, tap)[head]
    tensor, rounding = spec.name, f"{check.precision}{' and to its own steps' if spec.encoding else ''}"
    evidence = (
        f"Given the same inputs, `{tensor}` differs from {against} by {difference(error.error[row, head])} at token "
        f"{check.tokens[row]}. Rounding to {rounding} explains {difference(error.floor[row, head])}."
    )
    onset = check.step_at(np.flatnonzero((error.excess > policy.ONSET).any(axis=1))[0])
    layers = _suspect_layers(check.errors, tap, graph)
    may_be_the_head = graph.predicts and tap.kind == "exit"
    has_several_contexts = len({each.context for each in check.batching.tolerances}) > 1
    finding = Finding(
        message="",
        step=min(step.index, onset.index),
        graph=graph.kind,
        context=graph.context if has_several_contexts else None,
        shard=graph.shard,
        layers=layers,
        layer=layers[0] if layers and layers[0] == layers[1] and not may_be_the_head else None,
        tensor=tensor,
        evidence=(evidence,),
    )
    return finding, tap, check.step_at(row)


def _suspect_layers(errors: Errors, tap: Tap, graph: Graph) -> tuple[int, int] | None:
    """Wrong outputs of layer L leave the start of L and the rest of L - 1. The fault may have begun earlier
    if the outputs before are already above their floor, or too coarse to have shown an error of this size."""
    if not graph.layers:
        return None
    size = errors[tap].error.max()

    def clears(error: TapError) -> bool:
        is_fine_enough = policy.FACTOR * np.median(error.floor) < size
        return bool(error.known.any() and error.excess.max() <= policy.ONSET and is_fine_enough)

    def is_cleared(layer: int) -> bool:
        own = [error for tap, error in errors.items() if tap.layer == layer and tap.kind != "exit"]
        return bool(own) and all(map(clears, own))

    onset = tap.layer
    while onset > graph.layers.start and not is_cleared(onset - 1):
        onset -= 1
    return max(onset - 1, graph.layers.start), min(tap.layer, graph.layers[-1])


def _with_origin(found: Divergence, targets: ExecutionTargets) -> Divergence:
    graph = targets.on_host(found.graph)
    if graph.source is None:
        return found if graph.parts else found.noting(_NO_SOURCE)
    host = found.alone if targets.simulates else found.alone.on_host()
    inside = InnerTensors(host, found.step, program_of(graph), None if found.tap.kind == "exit" else found.tap.layer)
    if _fails_on(OrtBackend(), graph, host, found.step):
        found = replace(found, cleared="backend").noting(_WRONG_ON_HOST, "graph")
        return _narrowed(found, inside, inside.on_host)
    found = replace(found, cleared="graph")
    if not all_inputs_seen(found.check, found.step):
        assumed = "taking those that the dump lacks to be right. One of them or the backend is wrong."
        return found.noting(f"{_RIGHT_ON_HOST}, {assumed}", "unknown")
    found = found.noting(f"{_RIGHT_ON_HOST}, so the fault is in what ran the graph: {targets.name}.", "backend")
    if targets.backend is None:
        return found.noting("Nothing inside that backend could be seen from here.")
    if targets.precision.floats == "float16" and not targets.backend.emulated:
        found = found.noting(_emulators_word(found))
    return _narrowed_on(targets.backend, found, inside)


def _emulators_word(found: Divergence) -> str:
    """It lies between the CPU and a device."""
    if not (qnn.available() and qnn.is_emulated()):
        return "The HTP emulator is not on this machine, so it could not be tried too."
    try:
        fails = _fails_on(HtpBackend(), found.graph, found.alone, found.step)
    except QnnRunnerError as error:
        return f"The HTP emulator could not run it, so it could not be tried too: {error}"
    return "The HTP emulator is wrong too, so it is not the device alone." if fails else "The HTP emulator is right."


def _fails_on(backend: Backend, graph: Graph, check: LocalCheck, step: Step) -> bool:
    check.reference.make_room()
    with backend:
        outputs = run_alone(backend, graph, check.batching.full_inputs(step))
    return not within_floors(check.settled(output_taps(graph, outputs, step.rows)))


def all_inputs_seen(check: LocalCheck, step: Step) -> bool:
    """The first call of a conversation has no use for its cache inputs."""
    call = check.view.call(step)
    unused = [] if step.start else kept_inputs(call.graph)
    return all(spec.name in call.inputs for spec in call.graph.inputs if spec not in unused)


def _narrowed_on(backend: Backend, found: Divergence, inside: InnerTensors) -> Divergence:
    found = replace(found, inside=inside)
    first_layer = found.finding.layers[0] if found.finding.layers else 0
    try:
        readings = inside.on_backend(backend, found.alone, inside.right_from(first_layer))
        if readings is None:
            return found.noting("Exposing inner tensors made the fault go away, so no module is named.")
        found = _narrowed(
            found.noting("The graph was built again with its inner tensors as outputs, and the fault stayed."),
            inside,
            readings,
        )
        return replace(found, reproduction=shrink(inside, readings, found.culprit, backend) if found.culprit else None)
    except QnnRunnerError as error:
        return found.noting(f"A changed graph could not be run there, so the search ends: {error}")


def _narrowed(found: Divergence, inside: InnerTensors, readings: list[InnerError]) -> Divergence:
    found, reference = replace(found, inside=inside), found.check.reference
    culprit = inside.first_wrong(readings)
    if culprit is None:
        head_is_right = any(reading.point.module == reference.head for reading in readings)
        if head_is_right and found.tap.kind == "exit":
            found = replace(found, finding=replace(found.finding, layers=None, layer=None))
            return found.noting(f"Inside, all is right up to and including {reference.head}: the fault is after it.")
        return found
    finding = inside.placed(found.finding, culprit, inside.wrong_sum(culprit, readings))
    finding = replace(finding, head=inside.head_of(culprit), node=inside.node_of(culprit, readings))
    before = readings[: readings.index(culprit)]
    passed_over = any(each.is_wrong and each.point.module.startswith(f"{finding.module}.") for each in before)
    is_sound = not (passed_over or inside.is_a_product(culprit))
    return replace(found, finding=finding, culprit=culprit, has_sound_inputs=is_sound)
