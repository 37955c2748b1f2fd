"""Inputs that a dump lacks, worked out from its outputs."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from context_bins.contract.graphs import GLOBAL, Graph
from context_bins.contract.tensors import Array
from parity import policy
from parity.history.fed import fed_past, has_past, output_taps, starts_with_attention
from parity.history.loaded import Loaded, opened_before_any_token
from parity.history.offset import fed_offset, first_with_positions
from parity.history.shard_view import ShardView
from parity.history.timeline import UNKNOWN, Conversation
from parity.measure import relative_error
from parity.reference.batch import ROOT, Tap, batch_with_no_past, exit_tap
from parity.reference.forward import as_fed
from parity.reference.model import Reference
from parity.reference.rotary import as_pairs, nearest_positions
from qnn_runner.trace import Trace, TracedCall

_VOCABULARY_ROWS = 512  # a batch
_LOADED_OR_LEFT_OVER = "The rows that step 0 sees may also be left over from another conversation."


def offset_in_keys(reference: Reference, views: Sequence[ShardView]) -> int | None:
    """The constant on all positions, from how far a first layer's keys are turned. None where there are none."""
    for view in views:
        if not view.graph.cache:
            continue
        layer = view.graph.cache[0].layer
        keys, known = view.tap(Tap(layer, "key"))
        needs_no_past = (layer == view.graph.layers.start) | (view.conversation.lineage.parents == ROOT)
        tokens = np.flatnonzero(view.entry_known & known.any(axis=1) & needs_no_past)
        if tokens.size:
            return _offset_of(reference, view, tokens[0], keys[tokens[0]], known[tokens[0]])
    return None


def _offset_of(reference: Reference, view: ShardView, token: int, keys: Array, known: Array) -> int:
    layer = view.graph.cache[0].layer
    rotary = reference.rotary.of(reference.group_name(layer))
    if not reference.rotates_halves:
        return 0
    tables = reference.rotary.tables(view.conversation.positions[[token]])
    batch = batch_with_no_past(view.graph, view.entry[[token]], *tables)
    [unturned] = as_fed(reference, [batch], until=layer)[Tap(layer, "key")]
    seen, made = (as_pairs(rows[known], len(rotary.frequencies)) for rows in (keys, unturned))
    rotation = np.exp(1j * np.angle((seen * made.conj()).sum(axis=0)))[None] * rotary.amplitude
    [offset], _ = nearest_positions(rotary.tables, rotation.real, rotation.imag, view.graph.context)
    left = np.linalg.norm(seen - made * np.exp(1j * offset * rotary.frequencies))
    return int(offset) if left < (1 - policy.OFFSET_GAIN) * np.linalg.norm(seen - made) else 0


def recovered_ids(reference: Reference, trace: Trace) -> dict[int, Array]:
    """By step. The first layer's values, or the embedding, depend on nothing but the id, so they give it away."""
    calls = [call for call in trace if _lacks_ids_but_shows_them(call)]
    if not calls:
        return {}
    table = _vocabulary_rows(reference, calls[0].graph)  # [vocabulary, channels]
    ids = {}
    for call in calls:
        graph = call.graph
        outputs = output_taps(graph, call.outputs, range(graph.width))
        found = _ids_behind(outputs[_telling_tap(graph)], table)
        if (found != UNKNOWN).any():
            ids[call.step] = found
    return ids


def ids_of_values(reference: Reference, graph: Graph, first_values: Array) -> Array:
    return _ids_behind(first_values, _vocabulary_rows(reference, graph))


def _ids_behind(rows: Array, table: Array) -> Array:
    rows = np.nan_to_num(rows.reshape(len(rows), -1), posinf=0, neginf=0)
    nearest = (np.einsum("vc,vc->v", table, table) - 2 * rows @ table.T).argmin(axis=1)
    return np.where(relative_error(rows, table[nearest]) < policy.SAME_TOKEN, nearest, UNKNOWN)


def recognised_past(reference: Reference, opening: Conversation) -> Loaded | None:
    """`opening` is step 0 alone. None unless its host means the open slots as a past: a mask may just be wrong."""
    step = opening.steps[0]
    calls = opening.calls_of(step)
    loaded = opened_before_any_token(step, calls)
    if loaded is None:
        return None
    first = first_with_positions((step, call) for call in calls)
    rotary = reference.rotary.of(first[1].graph.group_name if first else GLOBAL)
    position = fed_offset(*first, 0, rotary.tables) if first else None
    counts_them = position is None or position >= len(loaded.slots)
    call = next(
        (call for call in calls if starts_with_attention(call.graph) and 0 in call.graph.layers and has_past(call)),
        None,
    )
    if call is None or reference.rotary.sliding or not reference.rotates_halves:
        return loaded if counts_them else None
    keys, values = fed_past(call, loaded.slots, layer=0).swapaxes(1, 2)  # each [slots, H, D]
    embedder = replace(call.graph, embeds=True)
    ids = ids_of_values(reference, embedder, values)
    if (ids == UNKNOWN).any():
        return loaded if counts_them and keys.any() and len(loaded.slots) < call.graph.slots else None
    positions = _positions_of(reference, embedder, ids, keys, max(position or 0, call.graph.context))
    order = np.argsort(positions, kind="stable")
    if not counts_them and ids[order[0]] == opening.ids[0]:  # a new conversation, with the last one's rows in sight
        return None
    offset = int(positions.max()) + 1 - len(ids)
    counted = np.arange(len(ids)) + offset
    rope_rows = np.hstack(rotary.tables(counted)) if call.graph.cos else counted[:, None]
    return Loaded(loaded.slots[order], ids[order], offset, rope_rows, None if counts_them else _LOADED_OR_LEFT_OVER)


def _positions_of(reference: Reference, graph: Graph, ids: Array, keys: Array, latest: int) -> Array:
    """By how far each of the first layer's keys is turned."""
    rotary = reference.rotary
    batch = batch_with_no_past(graph, ids, *rotary.tables(np.zeros(len(ids))))
    unturned = as_fed(reference, [batch], until=0)[Tap(0, "key")]
    seen, made = (as_pairs(np.nan_to_num(rows), len(rotary.frequencies)) for rows in (keys, unturned))
    agreement = (seen * made.conj()).sum(axis=1) @ rotary.rotation(-np.arange(latest + 1)).T
    return np.asarray(agreement.real.argmax(axis=1))


def _telling_tap(graph: Graph) -> Tap:
    return Tap(0, "value") if graph.cache else exit_tap(graph)


def _lacks_ids_but_shows_them(call: TracedCall) -> bool:
    graph = call.graph
    if not graph.embeds or graph.entry.name in call.inputs or (graph.layers and not starts_with_attention(graph)):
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
