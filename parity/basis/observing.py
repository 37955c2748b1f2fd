"""Rows that both the shards and PyTorch have made, from which a basis can be found."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from context_bins.contract.graphs import Graph
from context_bins.contract.tensors import Array
from context_bins.editing.stored import Use
from context_bins.system.progress import track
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
    for view in track(sequence.views[:last_seen], "Running PyTorch to find the shards' basis"):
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
    is_right = np.abs(np.hstack((cos - segment.cos, sin - segment.sin))).max(initial=0) < policy.SAME_POSITION
    return segment if is_right else replace(segment, cos=cos, sin=sin)


def embedding_rows(reference: Reference, graph: Graph) -> Rows | None:
    """Rows from all over the embedding table, as the bundle's own table or the first shard's ONNX source holds it."""
    right = reference.weight(f"{reference.embedding}.weight")
    ids = _all_over(right)
    lookup = graph.entry_lookup
    if lookup and lookup.table:
        with reference.stage(reference.embedding) as stage:
            return Rows.of(call_stage(stage, ids)[:, None], lookup.table.rows(ids)[:, None])
    held = _by_token(graph, "table", right.shape)
    return None if held is None else Rows.of(right[ids, None], held[ids, None])


def head_rows(reference: Reference, graph: Graph) -> Rows | None:
    """The same of the head, with the last norm's gain folded into it."""
    right = reference.weight(f"{reference.head}.weight")
    ids, held = _all_over(right), _by_token(graph, "matrix", right.shape)
    gain = reference.weight(f"{reference.final_norm}.weight")
    return None if held is None else Rows.of(right[ids, None] * gain, held[ids, None])


def _all_over(table: Array) -> Array:
    return np.unique(np.linspace(0, len(table) - 1, _TABLE_ROWS * table.shape[1]).astype(int))


def _by_token(graph: Graph, use: Use, shape: tuple[int, ...]) -> Array | None:
    """The constant that has a row for each token: the first table, or the last matrix."""
    weights = [each for each in program_of(graph).weights() if each.use == use] if graph.source else []
    wide = [each for each in weights if shape[1] in each.storage.shape and max(each.storage.shape) >= shape[0]]
    constants = (each.read() for each in (wide if use == "table" else wide[-1:]))
    return next((each for each in constants if each.shape[1] == shape[1] and len(each) >= shape[0]), None)
