"""Asking the three questions of every call in a trace."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from context_bins.bundles.bundle import Bundle
from context_bins.contract.graphs import Pipeline
from context_bins.contract.tensors import Array
from context_bins.findings import Finding, QnnRunnerError
from context_bins.model.settings import Rope, model_settings
from context_bins.system.progress import track
from parity.causes.symptoms.positions import WrongPositions
from parity.compare.coverage import unchecked
from parity.compare.inputs.attention import leeway
from parity.compare.inputs.batches import Batching, read_shards
from parity.compare.inputs.choice import check_choice
from parity.compare.inputs.entries import check_entry, check_positions, position_offset
from parity.compare.outputs.drift import in_another_basis, logits_score, summarize
from parity.compare.outputs.ladder import Ladder
from parity.compare.outputs.local import LocalCheck, cache_steps, worst_excess
from parity.compare.outputs.quantized import BackendCheck, estimated_check, graph_check, measured_weight_bits
from parity.diagnosis.search import Diagnosis
from parity.diagnosis.wrong_inputs import SYMPTOMS, explain_mismatches
from parity.history.missing_inputs import unseen_offset
from parity.history.timeline import Conversation, conversations
from parity.locate.clipping import find_clipping
from parity.measure import LogitsScore, relative_error
from parity.reference.forward import FreeRun, Tap, Taps
from parity.reference.model import Reference
from parity.reference.noise import cache_rounding, rounding
from parity.reference.result_cache import remembered_free_run
from parity.report.data import ShardSummary
from qnn_runner.trace import Trace

Results = Mapping[tuple[int, int], Mapping[str, Array]]  # native outputs, by step and shard

_OTHER_BASIS = (
    "The logits agree with PyTorch although the hidden states do not at all, so the shards work in a rotated basis "
    "(as SpinQuant makes them). Only the inputs and the logits were judged."
)


@dataclass
class Judgement:
    """What one conversation showed."""

    conversation: Conversation
    has_fault: bool = False
    shards: list[ShardSummary] = field(default_factory=list)
    logits: LogitsScore | None = None
    best_next: list[int] = field(default_factory=list)  # the reference's choice after each token
    notes: list[Finding] = field(default_factory=list)
    checks: list[LocalCheck] = field(default_factory=list)
    placed: list[Finding] = field(default_factory=list)  # where a backend differs from the quantized graph
    clipping: Finding | None = None
    in_another_basis: bool = False


class Judge:
    """Judges any number of traces of one bundle, and gathers their findings."""

    def __init__(self, bundle: Bundle, reference: Reference, ladder: Ladder) -> None:
        self.bundle, self.reference, self.ladder = bundle, reference, ladder
        self.diagnosis = Diagnosis(ladder)
        self.pipelines_seen: set[Pipeline] = set()

    def trace(
        self, trace: Trace, known_ids: Mapping[int, Array] | None = None, results: Results | None = None
    ) -> list[Judgement]:
        """With `results`, those outputs are judged in place of the trace's own."""
        return [self._conversation(each, results) for each in conversations(self.bundle, trace, known_ids or {})]

    def accumulated_floor(self, ids: Sequence[int]) -> float:
        """How far rounding alone, inside the graphs and at their edges, takes the logits."""
        graphs, reference = self.bundle.pipelines[0].graphs, self.reference
        steps = {
            name: each
            for graph in graphs
            for name, each in cache_steps(reference, leeway(graph, [graph]), graph).items()
        }
        precision = (
            self.ladder.precision
            if graphs[0].exit.dtype == "float32"
            else replace(self.ladder.precision, floats="float16")
        )
        noisy = FreeRun(reference, [cache_rounding(steps, new_rows=True), rounding(precision)]).through(graphs, ids)
        return float(relative_error(noisy, FreeRun(reference).through(graphs, ids)).max())

    def _conversation(self, conversation: Conversation, results: Results | None) -> Judgement:
        self.pipelines_seen |= {step.pipeline for step in conversation.steps}
        shards = read_shards(self.bundle, conversation, self.reference.rotary, self.reference.host_window)
        if offset := unseen_offset(self.reference, shards):
            shards = read_shards(
                self.bundle, conversation, replace(self.reference.rotary, offset=offset), self.reference.host_window
            )
        result, host = Judgement(conversation, notes=list(unchecked(shards))), self._wrong_inputs(shards)
        for index, shard in enumerate(shards if results else ()):
            shards[index] = shard.with_outputs(
                {step: each for (step, number), each in (results or {}).items() if number == index + 1}
            )
        self._settle_precision(shards, result)
        last_seen = max(shard.view.graph.shard for shard in shards if any(shard.view.calls()))
        entry = conversation.ids[: conversation.unbroken]
        for shard in track(shards[:last_seen], "Comparing shards with PyTorch"):
            view, shown = shard.view, self._check(shard, result) if shard.batches else None
            free = remembered_free_run(self.reference, view.graph, entry) if len(entry) else Taps()
            entry = free[Tap(view.graph.layers.stop, "exit")][:, 0] if free else entry
            if any(view.calls()):
                result.shards.append(summarize(view, shown, free))
            if free and view.graph.predicts:
                result.logits, result.best_next = logits_score(view, free), entry.argmax(axis=1).tolist()
                result.in_another_basis = in_another_basis(result.shards, view, free)
        if result.in_another_basis:
            result.checks, result.shards = [], [replace(shard, diverged=False) for shard in result.shards]
            result.clipping = None
            result.notes.append(Finding(_OTHER_BASIS))
        result.has_fault = bool(host or result.placed) or not all(check.passes for check in result.checks)
        self.diagnosis.add([*host, *result.placed[:1]], result.checks)
        return result

    def _check(self, shard: Batching, result: Judgement) -> LocalCheck:
        """Add the shard's checks to the result, and give the one that is nearest to failing."""
        precision = self.ladder.precision
        if self.ladder.simulates:
            check = graph_check(self.reference, shard, self.ladder)
        elif precision.weight_bits:
            check = estimated_check(self.reference, shard, precision)
        else:
            check = LocalCheck(self.reference, shard, shard.batches, precision)
        result.checks.append(check)
        if shard.view.graph.exit.encoding and not result.clipping:
            result.clipping = find_clipping(check, shard, self.ladder.simulates)
        if not self.ladder.simulates:
            return check
        backend = BackendCheck(check, shard, precision)
        result.placed += [] if backend.passes else [backend.finding(self.ladder.name)]
        return max(check, backend, key=lambda each: worst_excess(each.errors))

    def _settle_precision(self, shards: list[Batching], result: Judgement) -> None:
        """Binaries with quantized edges that do not say what is inside them."""
        graphs, ladder = self.bundle.graphs, self.ladder
        unstated = (
            self.bundle.precision is None and not ladder.precision.weight_bits and not all(g.source for g in graphs)
        )
        if (
            unstated
            and any(graph.exit.encoding for graph in graphs)
            and (bits := measured_weight_bits(self.reference, shards))
        ):
            self.ladder = self.diagnosis.ladder = replace(ladder, precision=replace(ladder.precision, weight_bits=bits))
            message = (
                f"Nothing says how the binaries are quantized. Their first values fit {self.ladder.precision}, so "
                f"that is assumed."
            )
            result.notes.append(Finding(message, fix="State it with --precision."))

    def _wrong_inputs(self, shards: list[Batching]) -> list[Finding]:
        views, rotary = [shard.view for shard in shards], self.reference.rotary
        offset = position_offset(views, rotary.tables)
        mismatches = [
            *(
                each
                for view in views
                for each in (*check_entry(view, views), *check_positions(view, rotary, offset or 0))
            ),
            *(each for shard in shards for each in shard.mismatches),
            *check_choice(views[-1]),
        ]
        rope = model_settings(self.reference.checkpoint.folder).rope or Rope()
        positions = partial(WrongPositions, model=rotary, rope=rope, offset=offset)
        return explain_mismatches(mismatches, shards, {"positions": positions, **SYMPTOMS})


def open_reference(bundle: Bundle, device: str = "cpu") -> Reference:
    """The bundle's model, refused if it is not even of the shards' shape."""
    reference = Reference(bundle.checkpoint(), bundle.context, device)
    config, graphs = reference.config, bundle.pipelines[0].graphs
    layered = next(graph for graph in graphs if graph.cache)
    sizes = {
        "layers": (graphs[-1].layers.stop, config.num_hidden_layers),
        "logits": (bundle.vocabulary, config.vocab_size),
        "cache heads": (
            layered.cache[-1].heads.stop,
            getattr(config, "num_key_value_heads", config.num_attention_heads),
        ),
        "channels a head": (
            layered.cache[0].head_size,
            getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        ),
        "hidden channels": (graphs[-1].entry.shape[-1] if len(graphs) > 1 else config.hidden_size, config.hidden_size),
        "RoPE pairs": (
            layered.cos.shape[-1] if layered.cos else len(reference.rotary.frequencies),
            len(reference.rotary.frequencies),
        ),
    }
    for what, (have, wanted) in sizes.items():
        if have != wanted:
            raise QnnRunnerError(
                f"The shards have {have} {what} and {reference.checkpoint.ref.name} has {wanted}. "
                "Give the model that they were made from with --model, and check that no shard is missing."
            )
    return reference
