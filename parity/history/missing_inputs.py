"""Inputs that a dump lacks, worked out from its outputs."""

from collections.abc import Sequence

import numpy as np

from context_bins.contract.graphs import Graph
from context_bins.contract.tensors import Array
from parity import policy
from parity.history.fed import output_taps
from parity.history.shard_view import ShardView
from parity.history.timeline import UNKNOWN
from parity.measure import relative_error
from parity.reference.batch import Tap, batch_with_no_past, exit_tap
from parity.reference.forward import as_fed
from parity.reference.model import Reference
from parity.reference.rotary import as_pairs, nearest_positions
from qnn_runner.trace import Trace, TracedCall

_VOCABULARY_ROWS = 512  # a batch


def offset_in_keys(reference: Reference, views: Sequence[ShardView]) -> int | None:
    """The constant on all positions, from how far a first layer's keys are turned. None where there are none."""
    for view in views:
        if not view.graph.cache:
            continue
        keys, known = view.tap(Tap(view.graph.layers.start, "key"))
        tokens = np.flatnonzero(view.entry_known & known.any(axis=1))
        if tokens.size:
            return _offset_of(reference, view, tokens[0], keys[tokens[0]], known[tokens[0]])
    return None


def _offset_of(reference: Reference, view: ShardView, token: int, keys: Array, known: Array) -> int:
    rotary, layer = reference.rotary, view.graph.layers.start
    batch = batch_with_no_past(view.graph, view.entry[[token]], *rotary.tables(np.array([token])))
    [unturned] = as_fed(reference, [batch], until=layer)[Tap(layer, "key")]
    seen, made = (as_pairs(rows[known], len(rotary.frequencies)) for rows in (keys, unturned))
    turn = np.exp(1j * np.angle((seen * made.conj()).sum(axis=0)))[None] * rotary.amplitude
    [offset], _ = nearest_positions(rotary.tables, turn.real, turn.imag, view.graph.context)
    left = np.linalg.norm(seen - made * np.exp(1j * offset * rotary.frequencies))
    return int(offset) if left < (1 - policy.OFFSET_GAIN) * np.linalg.norm(seen - made) else 0


def recovered_ids(reference: Reference, trace: Trace) -> dict[int, Array]:
    """By step. The first layer's values, or the embedding, depend on nothing but the id, so they give it away."""
    calls = [call for call in trace if _lacks_ids_but_shows_them(call)]
    if not calls:
        return {}
    table = _vocabulary_rows(reference, calls[0].graph)  # [vocabulary, channels]
    squares = (table**2).sum(axis=1)
    ids = {}
    for call in calls:
        graph = call.graph
        outputs = output_taps(graph, call.outputs, range(graph.width))
        rows = np.nan_to_num(outputs[_telling_tap(graph)].reshape(graph.width, -1), posinf=0, neginf=0)
        nearest = (squares - 2 * rows @ table.T).argmin(axis=1)
        found = relative_error(rows, table[nearest]) < policy.SAME_TOKEN
        if found.any():
            ids[call.step] = np.where(found, nearest, UNKNOWN)
    return ids


def _telling_tap(graph: Graph) -> Tap:
    return Tap(0, "value") if graph.cache else exit_tap(graph)


def _lacks_ids_but_shows_them(call: TracedCall) -> bool:
    graph = call.graph
    if not graph.embeds or graph.entry.name in call.inputs:
        return False
    needed = [port.new for port in graph.cache if (port.layer, port.kind) == (0, "value")] or [graph.exit]
    return all(spec.name in call.outputs for spec in needed)


def _vocabulary_rows(reference: Reference, graph: Graph) -> Array:
    vocabulary, rows = reference.config.vocab_size, []
    for first in range(0, vocabulary, _VOCABULARY_ROWS):
        ids = np.arange(first, min(first + _VOCABULARY_ROWS, vocabulary))
        batch = batch_with_no_past(graph, ids, *reference.rotary.tables(np.zeros(len(ids))))
        rows.append(as_fed(reference, [batch], until=0)[_telling_tap(graph)].reshape(len(ids), -1))
    return np.concatenate(rows)
