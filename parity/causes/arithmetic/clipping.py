"""Values beyond the range that calibration gave their tensor."""

from collections.abc import Iterator
from dataclasses import asdict

import numpy as np

from parity import policy
from parity.causes.explanation import Explanation
from parity.causes.proof import Proof, prove
from parity.causes.registry import explains
from parity.locate.clipping import Clipped, ClippedInside, ClippedOutput, as_users_know_it
from parity.measure import relative_error
from parity.reference.batch import Taps
from parity.report.words import difference

_FIX = (
    "Calibrate on whole conversations like this one: the first token, decoding with a filled cache, and each language."
)
_TRIED_ALONE = 8


@explains(ClippedInside, "clipping", "quantization")
def inside_the_graph(symptom: ClippedInside) -> Iterator[Explanation]:
    """The float graph, with those limits and no rounding at all, gives the quantized graph's error."""
    quantized, unlimited = symptom.quantized(), symptom.with_limits([])
    error = _worst(quantized, unlimited)
    left = _worst(quantized, symptom.with_limits(symptom.quantizers))
    proof = prove(
        f"{len(symptom.clipped)} tensor(s) of the graph are clipped. With their limits alone, and no rounding, the "
        f"float graph's difference from the quantized one falls from {difference(error)} to {difference(left)}.",
        mistake_fits=error >= policy.FACTOR * left,
        healthy_fits=error < policy.NOTABLE_CLIPPING,
    )
    if proof:
        yield _explanation(_first_that_matters(symptom, unlimited), proof)


def _first_that_matters(symptom: ClippedInside, unlimited: Taps) -> Clipped:
    """By its own limits alone. If none does notable harm so, the one that does most."""
    harm: dict[Clipped, float] = {}
    for clipped in symptom.clipped[:_TRIED_ALONE]:
        own_limits = [each for each in symptom.quantizers if each.tensor == clipped.tensor]
        harm[clipped] = _worst(symptom.with_limits(own_limits), unlimited)
        if harm[clipped] > policy.NOTABLE_CLIPPING:
            break
    return max(harm, key=harm.__getitem__)


def _worst(taps: Taps, expected: Taps) -> float:
    return max(float(relative_error(taps[tap], rows).max()) for tap, rows in expected.items())


@explains(ClippedOutput, "clipping", "quantization")
def at_an_output(symptom: ClippedOutput) -> Iterator[Explanation]:
    """An output sits at its limit just where PyTorch's value lies beyond it."""
    proof = prove(
        f"The codes are piled at the limits, where {symptom.limits.size} value(s) lie beyond them.",
        mistake_fits=np.median(np.abs(symptom.observed - symptom.limits)) == 0,  # noise moves a few inside
        healthy_fits=symptom.clipped.loss <= policy.NOTABLE_CLIPPING,
    )
    if proof:
        yield _explanation(symptom.clipped, proof)


def _explanation(clipped: Clipped, proof: Proof) -> Explanation:
    tensor = as_users_know_it(clipped.tensor)
    return Explanation(
        f"`{tensor}` reaches {clipped.peak:.4g}, but its encoding ends at {clipped.low:.4g} and {clipped.high:.4g}: "
        f"{clipped.loss:.0%} of a token's values is cut off.",
        _FIX,
        proof,
        {key: value for key, value in asdict(clipped).items() if key != "tensor"},
        tensor=tensor,
    )
