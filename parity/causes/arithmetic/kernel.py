"""One operator that a backend computes wrongly."""

from collections.abc import Iterator

import numpy as np

from parity.causes.explanation import Explanation
from parity.causes.proof import prove
from parity.causes.registry import explains
from parity.causes.symptoms.outputs import WrongOutputs
from parity.report.words import difference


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
    if proof:
        yield Explanation(
            f"{symptom.targets.name} computes the node {alone.node} wrongly.",
            "Write that operation another way, or try another QNN release. Send the report's reproduction upstream.",
            proof,
            node=alone.node,
        )
