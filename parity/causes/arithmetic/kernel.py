"""One operator that a backend computes wrongly."""

from collections.abc import Iterator

from parity.causes.registry import Explanation, Proof, explains
from parity.causes.symptoms.outputs import WrongOutputs
from parity.measure import decibels

_FP16_MAX = 65504


@explains(WrongOutputs, "kernel", "backend", order=2)
def one_node(symptom: WrongOutputs) -> Iterator[Explanation]:
    """Direct evidence: the node alone, on the CPU's inputs and within fp16's range, is still wrong."""
    alone = symptom.found.reproduction
    if alone and alone.node and (alone.peak < _FP16_MAX or symptom.ladder.precision.floats == "float32"):
        yield Explanation(
            f"{symptom.ladder.name} computes the node {alone.node} wrongly.",
            "Write that operation another way, or try another QNN release. Send the report's reproduction upstream.",
            Proof(
                f"Run alone on the same inputs, its result is {decibels(alone.error)} dB from ONNX "
                f"Runtime's on the CPU."
            ),
            node=alone.node,
        )
