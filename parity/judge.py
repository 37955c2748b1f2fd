"""Asking the three questions of every call in a trace."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from context_bins.bundle import Bundle
from context_bins.findings import Finding, QnnRunnerError
from context_bins.progress import track
from context_bins.tensors import Array
from parity.batches import read_shards
from parity.coverage import unchecked
from parity.diagnosis import Diagnosis
from parity.forward import FreeRun, Tap, Taps
from parity.inputs import Mismatch, check_entry, check_positions, position_offset
from parity.ladder import Ladder
from parity.local import LocalCheck
from parity.measure import LogitsScore
from parity.reference import Reference
from parity.report import ShardSummary
from parity.summary import logits_score, summarize
from parity.timeline import Conversation, conversations
from parity.view import ShardView
from qnn_runner.trace import Trace


@dataclass
class Judgement:
    """What one conversation showed."""

    conversation: Conversation
    shards: list[ShardSummary] = field(default_factory=list)
    logits: LogitsScore | None = None
    best_next: list[int] = field(default_factory=list)  # the reference's choice after each token
    notes: list[Finding] = field(default_factory=list)


class Judge:
    """Judges any number of traces of one bundle, and gathers their findings."""

    def __init__(self, bundle: Bundle, reference: Reference, ladder: Ladder) -> None:
        self.bundle, self.reference, self.ladder = bundle, reference, ladder
        self.diagnosis = Diagnosis(ladder)

    def trace(self, trace: Trace, known_ids: Mapping[int, Array] | None = None) -> list[Judgement]:
        return [self._conversation(each) for each in conversations(self.bundle, trace, known_ids or {})]

    def _conversation(self, conversation: Conversation) -> Judgement:
        batchings = read_shards(self.bundle, conversation, self.reference.rotary, self.reference.host_window)
        views, result = [each.view for each in batchings], Judgement(conversation, notes=list(unchecked(batchings)))
        mismatches = [*self._mismatches(views), *(m for each in batchings for m in each.mismatches)]
        self.diagnosis.add_mismatches(mismatches, batchings, self.reference.rotary)
        last_seen = max(view.graph.shard for view in views if any(view.calls()))
        entry = conversation.ids[: conversation.unbroken]
        for batching in track(batchings[:last_seen], "Comparing shards with PyTorch"):
            view = batching.view
            check = (
                LocalCheck(self.reference, batching, batching.batches, self.ladder.precision)
                if batching.batches
                else None
            )
            free = FreeRun(self.reference).shard(view.graph, entry) if len(entry) else Taps()
            entry = free[Tap(view.graph.layers.stop, "exit")][:, 0] if free else entry
            if check:
                self.diagnosis.add_check(check)
            if any(view.calls()):
                result.shards.append(summarize(view, check, free))
            if free and view.graph.predicts:
                result.logits, result.best_next = logits_score(view, free), entry.argmax(axis=1).tolist()
        return result

    def _mismatches(self, views: Sequence[ShardView]) -> Iterator[Mismatch]:
        offset = position_offset(views, self.reference.rotary)
        for view, before in zip(views, (None, *views), strict=False):
            yield from check_entry(view, before)
            yield from check_positions(view, self.reference.rotary, offset)


def open_reference(bundle: Bundle) -> Reference:
    """The bundle's model, refused if it is not even of the shards' shape."""
    reference = Reference(bundle.checkpoint(), bundle.context)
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
