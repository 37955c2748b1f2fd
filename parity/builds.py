"""`compare`: two builds of one model on the same tokens. Layers are paired by number, so the cuts may differ."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from context_bins.bundles.bundle import Bundle
from context_bins.contract.tensors import Array
from context_bins.findings import Finding, QnnRunnerError, Verdict, findings_json, verdict_of
from parity import policy
from parity.compare.outputs.targets import hides_its_weights
from parity.history.fed import KINDS
from parity.history.shard_view import any_rotary, view_shards
from parity.history.timeline import read_timeline
from parity.measure import LogitsScore, decibels, relative_error, score_logits
from parity.reference.batch import Tap
from qnn_runner import Backend, Chat, Scheduler
from qnn_runner.templates import DEFAULT_PROMPT
from qnn_runner.trace import Recorder, Trace

_OTHER_BASIS = "The {}s are in another basis in one build, so the angles between tokens were compared in their place."


@dataclass(frozen=True)
class LayerAgreement:
    """Signal to noise in dB, for the median token and the worst head."""

    layer: int
    keys: float
    values: float


@dataclass(frozen=True)
class TwoBuilds:
    """`findings` says where they part. That is a difference, and need not be a fault."""

    findings: list[Finding]
    notes: list[Finding]
    tolerance: float
    ids: list[int]
    layers: list[LayerAgreement]
    logits_agreement: float
    logits: LogitsScore  # of the second build, against the first
    from_pytorch: tuple[LogitsScore, LogitsScore] | None

    @property
    def verdict(self) -> Verdict:
        return verdict_of(self.findings)

    @property
    def nearer(self) -> str | None:
        """To PyTorch: "first" or "second". None if that is not known, or too close to call."""
        if self.from_pytorch is None:
            return None
        first, second = (score.kl + policy.NO_KL for score in self.from_pytorch)
        return (
            "first"
            if first < policy.KEPT_KL_SHARE * second
            else "second"
            if second < policy.KEPT_KL_SHARE * first
            else None
        )

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | findings_json(self.findings, self.notes) | {"nearer": self.nearer}


@dataclass(frozen=True)
class _Outputs:
    cache: dict[Tap, Array]  # [tokens, heads, channels]
    logits: Array
    has_logits: Array  # [tokens]


def compare_bundles(
    first: Bundle,
    second: Bundle,
    backends: tuple[Backend, Backend],
    prompt: str | Sequence[int] = DEFAULT_PROMPT,
    limit: int = 16,
    *,
    raw: bool = False,
    tolerance: float | None = None,
    with_pytorch: bool = False,
    reference_device: str = "cpu",
) -> TwoBuilds:
    """The first build generates, and the second is fed the same tokens. They differ below `tolerance` dB."""
    _require_one_model(first, second)
    recorders = Recorder(backends[0]), Recorder(backends[1])
    chat = Chat(first, recorders[0])
    prompt_ids = chat.prompt_ids(prompt, raw)
    room = max(pipeline.slots for pipeline in second.pipelines) + 2 - len(prompt_ids)
    answer = chat.send(prompt_ids, max(min(limit, room), 1)).ids[:-1]
    recorders[0].release()
    for _ in Scheduler(second, recorders[1]).replay(prompt_ids, answer):
        pass
    recorders[1].release()
    a, b = _outputs(first, recorders[0].trace), _outputs(second, recorders[1].trace)

    layers, notes = _by_layer(a, b)
    in_both, ids = a.has_logits & b.has_logits, [*prompt_ids, *answer]
    logits = a.logits[in_both], b.logits[in_both]
    agreement = _agreement(*(rows[:, None] for rows in logits))
    tolerance = _usual_tolerance((first, second), backends) if tolerance is None else tolerance
    findings = _parting(layers, agreement, tolerance, first.pipelines[0].graphs[-1].layers.stop - 1)
    from_pytorch = None
    if with_pytorch:
        expected = _pytorchs_logits(first, ids, reference_device)[in_both]
        from_pytorch = score_logits(expected, logits[0]), score_logits(expected, logits[1])
    return TwoBuilds(findings, notes, tolerance, ids, layers, agreement, score_logits(*logits), from_pytorch)


def _require_one_model(first: Bundle, second: Bundle) -> None:
    def sizes(bundle: Bundle) -> dict[str, int]:
        ports = [port for graph in bundle.pipelines[0].graphs for port in graph.cache]
        return {
            "layers": bundle.pipelines[0].graphs[-1].layers.stop,
            "logits": bundle.vocabulary,
            "cached channels": sum(len(port.heads) * port.head_size for port in ports),
        }

    for (what, ours), theirs in zip(sizes(first).items(), sizes(second).values(), strict=True):
        if ours != theirs:
            raise QnnRunnerError(
                f"{first.folder} has {ours} {what} and {second.folder} has {theirs}. Give two builds of one model."
            )


def _outputs(bundle: Bundle, trace: Trace) -> _Outputs:
    [conversation] = read_timeline(bundle, trace, {}).conversations
    views = view_shards(conversation, any_rotary(bundle))
    owners = {port.layer: view for view in views for port in view.graph.cache}
    cache = {Tap(layer, kind): view.tap(Tap(layer, kind))[0] for layer, view in owners.items() for kind in KINDS}
    return _Outputs(cache, views[-1].exit, views[-1].exit_known)


def _agreement(first: Array, second: Array) -> float:
    errors = relative_error(second, first)
    return decibels(np.median(errors, axis=0).max())


def _by_layer(a: _Outputs, b: _Outputs) -> tuple[list[LayerAgreement], list[Finding]]:
    found, notes = {tap: _agreement(rows, b.cache[tap]) for tap, rows in a.cache.items()}, []
    for kind in KINDS:
        taps = [tap for tap in found if tap.kind == kind]
        by_angles = {tap: _agreement(_inner_products(a.cache[tap]), _inner_products(b.cache[tap])) for tap in taps}
        is_unrelated = all(found[tap] < decibels(policy.UNRELATED) for tap in taps)
        if is_unrelated and by_angles[taps[0]] > decibels(policy.FIRST_LAYER_NOISE[4]):
            found |= by_angles
            notes.append(Finding(_OTHER_BASIS.format(kind)))
    layers = dict.fromkeys(tap.layer for tap in found)
    return [LayerAgreement(layer, *(found[Tap(layer, kind)] for kind in KINDS)) for layer in layers], notes


def _inner_products(rows: Array) -> Array:
    """[tokens, heads, tokens], which no rotation changes."""
    return np.asarray(np.einsum("thc,uhc->thu", rows, rows[: policy.ENOUGH_TOKENS]))


def _usual_tolerance(bundles: Sequence[Bundle], backends: Sequence[Backend]) -> float:
    has_coarse_edges = any(graph.exit.dtype != "float32" for bundle in bundles for graph in bundle.graphs)
    is_quantized = any(bundle.weight_bits or hides_its_weights(bundle) for bundle in bundles)
    is_float32 = all(backend.precision == "float32" for backend in backends) and not (has_coarse_edges or is_quantized)
    return policy.SAME_DECIBELS["float32" if is_float32 else "float16"]


def _parting(layers: Sequence[LayerAgreement], logits: float, tolerance: float, last: int) -> list[Finding]:
    """A difference may begin above the tolerance and grow. It begins at the last steep fall before it passes that."""
    series = [*(min(each.keys, each.values) for each in layers), logits]
    below = next((index for index, agreement in enumerate(series) if agreement < tolerance), None)
    if below is None:
        return []
    before = [policy.SAME_DECIBELS["float32"], *np.minimum(series, policy.SAME_DECIBELS["float32"])]
    at = next((at for at in range(below, -1, -1) if before[at] - series[at] > policy.STEEP_FALL), 0)
    if at == len(layers):
        message, span = f"The builds part in the last layer, {last}, or in the head.", (last, last)
        evidence = f"All keys and values agree, and the logits agree to only {logits} dB."
        return [Finding(message, layers=span, evidence=(evidence,))]
    here = layers[at]
    is_one_matrix = max(here.keys, here.values) > before[at] - policy.STEEP_FALL > series[at]
    first = here.layer if is_one_matrix or at == 0 else layers[at - 1].layer
    where = f"in layer {first}" if first == here.layer else f"in layer {first}, or at the start of layer {here.layer}"
    evidence = f"Layer {here.layer}'s keys agree to {here.keys} dB and its values to {here.values} dB."
    if at:
        evidence += f" Those of the layer before agree to {series[at - 1]} dB."
    layer = first if first == here.layer else None
    return [Finding(f"The builds part {where}.", layers=(first, here.layer), layer=layer, evidence=(evidence,))]


def _pytorchs_logits(bundle: Bundle, ids: list[int], device: str) -> Array:
    from parity.reference.forward import FreeRun  # PyTorch takes seconds to import
    from parity.reference.opening import open_reference

    return FreeRun(open_reference(bundle, device)).logits(ids)
