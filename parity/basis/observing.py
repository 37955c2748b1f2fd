"""Rows that both the shards and PyTorch have made, from which a basis can be found."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from context_bins.contract.graphs import Graph
from context_bins.contract.tensors import Array
from parity import policy
from parity.basis.maps import Rows
from parity.history.reading import ConversationView
from parity.history.segments import segments_of
from parity.history.shard_view import ShardView
from parity.reference.batch import Segment, Tap
from parity.reference.forward import ShardByShard
from parity.reference.layers import call_stage
from parity.reference.model import Reference
from parity.reference.result_cache import remembered_free_run
from qnn_runner.programs import program_of

_MOST_ROWS = 512  # of a trace, beyond the hidden size
_LOGITS_ROWS = 32
_TABLE_ROWS = 4  # times the hidden size


def shared_rows(
    reference: Reference, sequence: ConversationView, wrong_steps: Collection[int], undo: Array | None
) -> Iterator[tuple[Tap, Rows]]:
    """In execution order, for the tokens before the first wrong input. If that is in step 0, its tokens must do.

    With `undo`, which takes a hidden state to PyTorch's basis, each shard starts from what it was really fed.
    """
    conversation = sequence.conversation
    first_wrong = next((step for step in conversation.steps if step.index in wrong_steps), None)
    count = conversation.unbroken
    if not count:
        return
    usable = min(count, first_wrong.start or first_wrong.tokens.stop) if first_wrong else count
    segments = segments_of(sequence, count, reference.host_window)
    last_seen = max(view.graph.shard for view in sequence.views if any(view.calls()))
    run = ShardByShard(reference, conversation.ids[:count])
    for view in sequence.views[:last_seen]:
        if undo is not None and not view.graph.embeds and view.entry_known[:count].all():
            run.entry = view.entry[:count] @ undo
        free = remembered_free_run(reference, run, view.graph, [_as_fed(view, each) for each in segments])
        for tap, expected in free.items():
            values, known = view.tap(tap)
            tokens = np.flatnonzero(known[:usable].all(axis=1))[
                : _LOGITS_ROWS if tap.is_logits else _MOST_ROWS + expected.shape[2]
            ]
            if (
                tokens.size
                and not np.isneginf(values[tokens]).any()
                and (tap.kind != "key" or sequence.shows_positions)
            ):
                yield tap, Rows.of(expected[tokens], values[tokens])


def _as_fed(view: ShardView, segment: Segment) -> Segment:
    """With the host's tables where they are wrong."""
    cos, sin = np.nan_to_num(view.cos[segment.tokens]), np.nan_to_num(view.sin[segment.tokens])
    is_right = np.abs(np.hstack((cos - segment.cos, sin - segment.sin))).max() < policy.SAME_POSITION
    return segment if is_right else replace(segment, cos=cos, sin=sin)


def embedding_rows(reference: Reference, graph: Graph) -> Rows | None:
    """Rows from all over the embedding table, as the bundle's own table or the first shard's ONNX source holds it."""
    right = reference.weight(f"{reference.embedding}.weight")
    ids = np.unique(np.linspace(0, len(right) - 1, _TABLE_ROWS * right.shape[1]).astype(int))
    lookup = graph.entry_lookup
    if lookup and lookup.table:
        with reference.stage(reference.embedding) as stage:
            return Rows.of(call_stage(stage, ids)[:, None], lookup.table.rows(ids)[:, None])
    weights = program_of(graph).weights() if graph.source else []
    tables = (weight.read() for weight in weights if weight.use == "table" and right.shape[1] in weight.storage.shape)
    held = next((table for table in tables if table.shape[1] == right.shape[1] and len(table) >= len(right)), None)
    return None if held is None else Rows.of(right[ids, None], held[ids, None])
