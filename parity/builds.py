"""`compare`: two builds of one model on the same tokens. Layers are paired by number, so the cuts may differ."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from context_bins.bundles.bundle import Bundle
from context_bins.contract.tensors import Array
from context_bins.findings import Finding, QnnRunnerError, Verdict
from context_bins.results.bundle_rows import binaries_left_out, bundle_rows
from context_bins.results.table import Row, Subject, Table
from parity import policy
from parity.compare.outputs.targets import hides_its_weights
from parity.compare.two_builds import Agreement, BuildRun, against, kinds_in_another_basis
from parity.drive.further_runs import other_graphs, runs_are_cheap
from parity.drive.tokens import TokenPlan, drive
from parity.history.fed import KINDS
from parity.measure import LogitsScore, error_of, score_logits, take
from parity.reference.batch import Precision, Tap
from qnn_runner import Backend, Chat
from qnn_runner.templates import DEFAULT_PROMPT
from qnn_runner.trace import Trace

_OTHER_BASIS = "The {}s are in another basis in one build, so the angles between tokens were compared in their place."


@dataclass(frozen=True)
class LayerAgreement:
    """Signal to noise in dB, for the median token, the worst head and the worst graph."""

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
    table: Table = field(default_factory=Table)

    @property
    def verdict(self) -> Verdict:
        return self.table.verdict

    @property
    def nearer(self) -> str | None:
        """To PyTorch: "first" or "second". None if that is not known, or too close to call."""
        if self.from_pytorch is None:
            return None
        first, second = (score.kl + policy.NO_KL for score in self.from_pytorch)
        if first < policy.KEPT_KL_SHARE * second:
            return "first"
        return "second" if second < policy.KEPT_KL_SHARE * first else None

    def to_json(self) -> dict[str, Any]:
        figures = asdict(replace(self, table=Table()))
        del figures["table"]
        return figures | self.table.to_json(self.findings, self.notes) | {"nearer": self.nearer}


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
    """The first build generates, and the second is fed the same tokens. They differ below `tolerance` dB.

    Graphs that those tokens do not reach get a short run of their own, which is held against the other build's.
    """
    _require_one_model(first, second)
    tolerance = _usual_tolerance((first, second), backends) if tolerance is None else tolerance
    prompt_ids = Chat(first, backends[0]).prompt_ids(prompt, raw)
    room = max(pipeline.slots for pipeline in second.pipelines) + 2 - len(prompt_ids)
    generated = drive(first, backends[0], TokenPlan(prompt_ids, None, max(min(limit, room), 1)))
    replayed = drive(second, backends[1], TokenPlan(prompt_ids, generated.ids[:-1]))
    ids = [*prompt_ids, *generated.ids[:-1]]
    runs_of_first = _every_run("the first build", first, backends[0], generated.trace, ids)
    runs_of_second = _every_run("the second build", second, backends[1], replayed.trace, ids)

    a, b = runs_of_first[0], runs_of_second[0]
    rotated = kinds_in_another_basis(a, b)
    pairs = [(run, b) for run in runs_of_first] + [(run, a) for run in runs_of_second]
    compared = [against(run, other, rotated) for run, other in pairs]
    table = Table()
    for run, backend in zip((a, b), backends, strict=True):
        table = table.with_rows(
            [*bundle_rows(run.bundle, run.build), *binaries_left_out(run.bundle, backend.runs_binaries)]
        )
    table = table.with_rows(row for each in compared for row in each.rows(error_of(tolerance)))
    table = table.with_rows(Row.left_out(Subject("output", kind), f"{kind}s by their angles only") for kind in rotated)

    # The main runs are compared from both sides, so that the table has each build's graphs. One side tells the story.
    del compared[len(runs_of_first)]
    by_graphs = [agreement for each in compared for agreement in each.agreements(np.median)]
    by_tokens = [agreement for each in compared for agreement in each.agreements(np.max)]
    findings = _parting([*by_graphs, *by_tokens], tolerance, first) if table.faults else []
    notes = [Finding(_OTHER_BASIS.format(kind)) for kind in rotated]
    layers, logits_agreement = _worst_of(by_graphs)
    between, from_pytorch = _logits_scores(a, b, ids, reference_device if with_pytorch else None)
    return TwoBuilds(findings, notes, tolerance, ids, layers, logits_agreement, between, from_pytorch, table)


def _every_run(build: str, bundle: Bundle, backend: Backend, main: Trace, ids: list[int]) -> list[BuildRun]:
    """The main one first."""
    plans = other_graphs(bundle, main, runs_are_cheap(bundle, backend), ids)
    traces = {"": main} | {name: drive(bundle, backend, plan).trace for name, plan in plans.items()}
    return [BuildRun.read(build, name, bundle, trace) for name, trace in traces.items()]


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


def _usual_tolerance(bundles: Sequence[Bundle], backends: Sequence[Backend]) -> float:
    has_coarse_edges = any(graph.exit.dtype != "float32" for bundle in bundles for graph in bundle.graphs)
    is_quantized = any(bundle.weight_bits or hides_its_weights(bundle) for bundle in bundles)
    precisions = (Precision.of(bundle, backend.precision) for bundle, backend in zip(bundles, backends, strict=True))
    is_float32 = all(each.floats == "float32" for each in precisions) and not (has_coarse_edges or is_quantized)
    return policy.SAME_DECIBELS["float32" if is_float32 else "float16"]


def _worst_of(agreements: Sequence[Agreement]) -> tuple[list[LayerAgreement], float]:
    """By layer, and of the logits."""
    layers = []
    for layer in agreements[0].layers:
        keys, values = (min(each.cache[Tap(layer, kind)] for each in agreements) for kind in KINDS)
        layers.append(LayerAgreement(layer, keys, values))
    return layers, min(each.logits for each in agreements)


def _parting(agreements: Sequence[Agreement], tolerance: float, bundle: Bundle) -> list[Finding]:
    """In the first graphs that differ."""
    last_layer = bundle.pipelines[0].graphs[-1].layers.stop - 1
    for agreement in agreements:
        for finding in _where_they_part(*_worst_of([agreement]), tolerance, last_layer):
            pipeline = agreement.pipeline
            seen = f"That is with {pipeline.label} of {agreement.build}."
            kind = pipeline.graphs[0].kind
            return [replace(finding, evidence=(*finding.evidence, seen), graph=kind, context=pipeline.context)]
    return [Finding(f"The builds agree to less than {tolerance:g} dB.")]


def _where_they_part(layers: Sequence[LayerAgreement], logits: float, tolerance: float, last: int) -> list[Finding]:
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


def _logits_scores(
    a: BuildRun, b: BuildRun, ids: list[int], reference_device: str | None
) -> tuple[LogitsScore, tuple[LogitsScore, LogitsScore] | None]:
    """Of the second against the first; and with a device, of each against PyTorch."""
    in_both = np.flatnonzero(a.views[-1].exit_known & b.views[-1].exit_known)
    first, second = (take(run.views[-1].exit, in_both) for run in (a, b))
    if reference_device is None:
        return score_logits(first, second), None
    expected = take(_pytorchs_logits(a.bundle, ids, reference_device), in_both)
    return score_logits(first, second), (score_logits(expected, first), score_logits(expected, second))


def _pytorchs_logits(bundle: Bundle, ids: list[int], device: str) -> Array:
    from parity.reference.forward import FreeRun  # PyTorch takes seconds to import
    from parity.reference.opening import open_reference

    return FreeRun(open_reference(bundle, device)).logits(ids)
