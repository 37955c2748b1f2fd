"""Bytes passed between tensors of different scale or zero point."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from context_bins.contract.tensors import Array, TensorSpec
from parity import policy
from parity.causes.explanation import Explanation
from parity.causes.fitting import fit_line
from parity.causes.proof import Proof
from parity.causes.registry import explains
from parity.causes.symptoms.cache import WrongCache
from parity.causes.symptoms.host import CacheScope, UnseenHost, suppose, suppose_values
from parity.causes.symptoms.inputs import WrongHidden
from parity.causes.symptoms.positions import WrongPositions
from parity.compare.inputs.mismatch import Mismatch
from parity.compare.logits.hosts import HostCall, in_shard, with_past

Line = tuple[float, float]  # slope, intercept

_USUAL_SLOPES = (0.55, 0.8, 1.25, 1.8)
_FIX = "Decode with the sender's scale and zero point, and encode again with the receiver's: `inspect` lists them."


@explains(WrongHidden, "encoding-mismatch", "host")
def hidden_state(symptom: WrongHidden) -> Iterator[Explanation]:
    lines: dict[TensorSpec, Line] = {}  # each graph's is fitted in its first call

    def follows_a_line(mismatch: Mismatch) -> bool:
        handover = symptom.handover(mismatch, symptom.view.graph.shard - 1)
        if handover is None or not handover.spec.encoding:
            return False
        spec, fed = handover.spec, handover.fed
        line = lines.setdefault(spec, fit_line(handover.sent, fed, spec.limits))
        allowed = policy.LINE_HIDDEN_STEPS * spec.step(fed) + policy.LINE_SLACK * np.abs(fed)
        return gives_line(line, handover.sent, fed, spec, allowed)

    if proof := symptom.prove_each("That line, fitted to half the values, gives all of them", follows_a_line):
        yield explanation_for_line(*next(iter(lines.items())), proof)


@explains(WrongCache, "encoding-mismatch", "host")
def cache(symptom: WrongCache) -> Iterator[Explanation]:
    proof = symptom.prove_routes(lambda route: route.source == route.target and not route.transposed)
    if proof and symptom.routes[0].line:
        yield explanation_for_line(symptom.heads[0].spec, symptom.routes[0].line, proof)


@explains(WrongPositions, "encoding-mismatch", "host", order=2)
def tables(symptom: WrongPositions) -> Iterator[Explanation]:
    spec = symptom.call.graph.cos
    if spec is None or spec.encoding is None:
        return
    right, fed = np.stack(symptom.model.tables(symptom.right + (symptom.offset or 0))), np.stack(symptom.fed)
    line = fit_line(right, fed, spec.limits)
    fits = gives_line(line, right, fed, spec, policy.LINE_TABLE_STEPS * spec.encoding.scale)
    if proof := symptom.prove("That line, fitted to half the values, gives both tables.", fits):
        yield explanation_for_line(spec, line, proof)


def gives_line(line: Line, sent: Array, fed: Array, spec: TensorSpec, allowed: Array | float) -> bool:
    slope, intercept = line
    made = (slope * sent + intercept).clip(*spec.limits)
    varies = np.ptp(fed) >= policy.LINE_SPAN * np.max(allowed)
    return bool(varies and (np.abs(made - fed) <= allowed).all())


def explanation_for_line(spec: TensorSpec, line: Line, proof: Proof) -> Explanation:
    slope, intercept = line
    message = f"`{spec.name}` receives {slope:.4g} x the right value {intercept:+.4g}."
    values = {"slope": slope, "intercept": intercept}
    if spec.encoding and slope:
        scale = spec.encoding.scale / slope
        zero = round(spec.encoding.zero_point + intercept / spec.encoding.scale)
        values |= {"scale": scale, "zero_point": zero}
        message += f" Its codes were written for scale {scale:.4g} and zero point {zero}, but it is {spec.describe()}."
    return Explanation(message, _FIX, proof, values)


@explains(UnseenHost, "encoding-mismatch", "host")
def behind_the_logits(host: UnseenHost) -> Iterator[Explanation]:
    message = "The hidden state's bytes are passed on as they are, between different encodings."
    for shard in (None, *range(2, len(host.graphs) + 1)):
        yield from suppose(in_shard(shard, _with_the_senders_bytes), message, _FIX, shard=shard or 2)
    if host.has_a_quantized_cache:
        for scope in host.cache_scopes:
            yield from suppose_values(partial(_scaled_cache, scope), _USUAL_SLOPES)


def _scaled_cache(scope: CacheScope, slope: float) -> Explanation:
    scaled = with_past(lambda past: past * np.float32(slope))
    return scope.supposing(scaled, f"the rows are {slope:.3g} x the right ones", _FIX, values={"slope": slope})


def _with_the_senders_bytes(call: HostCall) -> HostCall:
    graph = call.graph
    sender = call.step.pipeline.graphs[graph.shard - 2].exit
    if graph.embeds or sender.dtype != graph.entry.dtype or sender.encoding == graph.entry.encoding:
        return call
    return replace(call, entry=graph.entry.decode(sender.encode(call.entry)))
