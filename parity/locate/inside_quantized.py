"""Inside a quantized graph on a backend: the first tensor that is not what the same graph gives on the host."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from context_bins.contract.tensors import Array, TensorSpec
from context_bins.findings import Finding
from parity import policy
from parity.compare.outputs.errors import within_floors
from parity.compare.outputs.quantized import BackendCheck, rerun
from parity.compare.outputs.targets import ExecutionTargets
from parity.history.fed import output_taps
from parity.locate.inside import InnerError, InnerTensors
from parity.locate.pairing import join
from parity.measure import relative_error
from qnn_runner.backends.protocol import Backend, run_alone
from qnn_runner.feeds import Step
from qnn_runner.programs import program_of


def narrowed_on(
    backend: Backend, check: BackendCheck, targets: ExecutionTargets, step: Step, place: Finding
) -> Finding:
    """The modules are found in the graph's float twin, whose tensors have the same names."""
    graph = check.view.call(step).graph
    twin, alone = targets.on_host(graph), check.in_pytorch.of([check.in_pytorch.batching.alone(step)])
    if graph.source is None or place.layers is None:
        return place
    inside = InnerTensors(alone, step, program_of(twin))
    program = program_of(graph)
    inner = program.activations() - inside.inputs.keys()
    in_the_twin = inside.right_from(place.layers[0])
    readings = _after_their_quantizers(in_the_twin, program.dequantized_names())
    names = sorted({piece.tensor for reading in readings for piece in reading.cover} & inner)
    exposed = program.exposing([TensorSpec(name, inside.values[name].shape, "float32") for name in names])
    on_backend = run_alone(backend, exposed, inside.inputs)
    of_the_step = BackendCheck(alone, replace(check.batching, batches=alone.batches), check.targets)
    if within_floors(of_the_step.settled(output_taps(graph, on_backend, step.rows))):
        return replace(place, evidence=(*place.evidence, "Exposing inner tensors made the fault go away."))
    on_host, *moved = (rerun(check.batching, [step], lambda _: exposed, seed)[step.index] for seed in (None, 1, 2))

    def rows(reading: InnerError, values: Mapping[str, Array]) -> Array:
        return join(reading.cover, values, graph.width, inside.rows)

    for reading in (each for each in readings if all(piece.tensor in names for piece in each.cover)):
        right = rows(reading, on_host)
        floor = max(relative_error(rows(reading, each), right).max() for each in (*moved, inside.values))
        error = relative_error(rows(reading, on_backend), right).max()
        if error > policy.FACTOR * check.precision.kernel_gain * max(floor, policy.FP16_ROUNDING):
            found = inside.placed(place, replace(reading, error=float(error), floor=float(floor)))
            at = readings.index(reading)
            return replace(found, node=inside.only_node_between(in_the_twin[:at], in_the_twin[at].cover[0].tensor))
    return place


def _after_their_quantizers(readings: Sequence[InnerError], after: Mapping[str, str]) -> list[InnerError]:
    """A backend fuses a node with the quantizer after it, so only what comes out of that can be exposed."""
    return [
        replace(each, cover=tuple(replace(piece, tensor=after.get(piece.tensor, piece.tensor)) for piece in each.cover))
        for each in readings
    ]
