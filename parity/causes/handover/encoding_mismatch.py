"""Bytes passed between tensors of different scale or zero point."""

from collections.abc import Iterator

import numpy as np

from context_bins.contract.tensors import TensorSpec
from parity.causes.fitting import fit_line
from parity.causes.registry import Explanation, Proof, explains
from parity.causes.symptoms.cache import WrongCache
from parity.causes.symptoms.inputs import WrongHidden
from parity.causes.symptoms.positions import WrongPositions

_FIX = "Decode with the sender's scale and zero point, and encode again with the receiver's: `inspect` lists them."


@explains(WrongHidden, "encoding-mismatch")
def hidden_state(symptom: WrongHidden) -> Iterator[Explanation]:
    lines: dict[TensorSpec, tuple[float, float]] = {}
    for mismatch in symptom.sample:
        if (handed := symptom.handed_over(mismatch, symptom.view.graph.shard - 1)) is None or not handed[2].encoding:
            return
        fed, sent, spec = handed
        slope, intercept = lines.setdefault(spec, fit_line(sent, fed, (fed > spec.limits[0]) & (fed < spec.limits[1])))
        tolerance = 2 * spec.step(fed) + 1e-4 * np.abs(fed)
        if not (np.abs((slope * sent + intercept).clip(*spec.limits) - fed) <= tolerance).all() or np.ptp(
            fed
        ) < 20 * np.max(tolerance):
            return
    spec, line = next(iter(lines.items()))
    yield _explanation(
        spec, line, Proof(f"That line, fitted to half the values, gives all of them in {symptom.sample_in_words}.")
    )


@explains(WrongCache, "encoding-mismatch")
def cache(symptom: WrongCache) -> Iterator[Explanation]:
    proof = symptom.prove_routes(lambda route: route.source == route.target and not route.transposed)
    if proof and (line := symptom.routes[0].line):
        yield _explanation(symptom.heads[0].spec, line, proof)


@explains(WrongPositions, "encoding-mismatch", order=2)
def tables(symptom: WrongPositions) -> Iterator[Explanation]:
    right, spec = np.stack(symptom.model.tables(symptom.tokens + (symptom.offset or 0))), symptom.call.graph.cos
    if spec and spec.encoding:
        fed = np.stack(symptom.fed)
        slope, intercept = fit_line(right, fed, (fed > spec.limits[0]) & (fed < spec.limits[1]))
        made = (slope * right + intercept).clip(*spec.limits)
        if np.abs(made - fed).max() <= 3 * spec.encoding.scale < np.ptp(fed) / 20:
            yield _explanation(
                spec, (slope, intercept), Proof("That line, fitted to half the values, gives both tables.")
            )


def _explanation(spec: TensorSpec, line: tuple[float, float], proof: Proof) -> Explanation:
    slope, intercept = line
    values = {"slope": slope, "intercept": intercept}
    used = ""
    if spec.encoding and slope:
        scale, zero = spec.encoding.scale / slope, round(spec.encoding.zero_point + intercept / spec.encoding.scale)
        values |= {"scale": scale, "zero_point": zero}
        used = f" Its codes were written for scale {scale:.4g} and zero point {zero}, but it is {spec.describe()}."
    return Explanation(
        f"`{spec.name}` receives {slope:.4g} x the right value {intercept:+.4g}.{used}", _FIX, proof, values
    )
