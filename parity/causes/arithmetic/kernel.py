"""One operator that a backend computes wrongly."""

from collections.abc import Iterator

import numpy as np

from context_bins.editing.softplus import OPERATOR
from parity.causes.explanation import Explanation
from parity.causes.proof import Proof, prove
from parity.causes.registry import explains
from parity.causes.symptoms.outputs import WrongOutputs
from parity.compare.outputs.errors import within_floors
from parity.history.fed import output_taps
from parity.report.reproduction import Reproduction, RightRange
from parity.report.words import difference
from qnn_runner.backends.protocol import run_alone
from qnn_runner.programs import program_of

_REWRITE = "Write that operation another way, or try another QNN release. Send the report's reproduction upstream."


@explains(WrongOutputs, "kernel", "backend", order=2)
def one_node(symptom: WrongOutputs) -> Iterator[Explanation]:
    """The node alone, on the CPU's inputs and within the precision's range, is still wrong."""
    alone = symptom.found.reproduction
    if alone is None or alone.node is None:
        return
    proof = prove(
        f"Run alone on the same inputs, its result is off ONNX Runtime's on the CPU by {difference(alone.error)}.",
        mistake_fits=alone.peak < float(np.finfo(symptom.targets.precision.floats).max),
        healthy_fits=alone.error <= alone.limit,
    )
    if proof and alone.right_range:
        yield _outside_a_range(symptom.targets.name, alone, alone.right_range, proof)
    elif proof:
        yield Explanation(
            f"{symptom.targets.name} computes the node {alone.node} wrongly.",
            _REWRITE,
            proof,
            {"operator": alone.operator},
            node=alone.node,
        )


@explains(WrongOutputs, "kernel", "backend", order=3)
def coarse_softplus(symptom: WrongOutputs) -> Iterator[Explanation]:
    """Too fine an error to show in any one module, but a recurrent state sums it up."""
    found, backend = symptom.found, symptom.targets.backend
    if backend is None or found.graph.source is None or OPERATOR not in found.graph.source.operators:
        return
    rewritten = program_of(found.graph).with_softplus_written_out()
    outputs = run_alone(backend, rewritten, found.alone.batching.full_inputs(found.step))
    proof = prove(
        f"With each {OPERATOR} written as plain arithmetic, the same call is right on {symptom.targets.name}.",
        mistake_fits=within_floors(found.alone.settled(output_taps(found.graph, outputs, found.step.rows))),
        healthy_fits=found.alone.passes,
    )
    if proof:
        message = f"{symptom.targets.name} computes {OPERATOR} too coarsely for this model."
        yield Explanation(message, "Write it as plain arithmetic.", proof, {"operator": OPERATOR})


def _outside_a_range(backend: str, alone: Reproduction, right: RightRange, proof: Proof) -> Explanation:
    node, operator = alone.node, alone.operator
    values: dict[str, object] = {"operator": operator, "right_from": right.low, "right_to": right.high}
    fix = _REWRITE
    if right.clamp:
        values["clamp"] = list(right.clamp)
        fix = f"Clamp the input of each {operator} {_ends('at', 'at', *right.clamp)}. That changes no result."
    message = f"{backend} computes the node {node} wrongly for inputs {_ends('below', 'above', right.low, right.high)}."
    return Explanation(message, fix, proof, values, node=node)


def _ends(low_word: str, high_word: str, low: float | None, high: float | None) -> str:
    return " and ".join(f"{word} {end:.4g}" for word, end in ((low_word, low), (high_word, high)) if end is not None)
