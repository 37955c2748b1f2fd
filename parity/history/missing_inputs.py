"""Inputs that a dump lacks, worked out from its outputs."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from context_bins.contract.tensors import Array
from parity.compare.inputs.batches import Batching
from parity.compare.outputs.local import output_taps
from parity.history.shard_view import cache_shape
from parity.history.timeline import UNKNOWN
from parity.measure import relative_error
from parity.reference.forward import Batch, Tap, as_fed, causal_mask
from parity.reference.model import Reference
from parity.reference.rotary import nearest_positions
from qnn_runner.trace import Trace, TracedCall

_VOCABULARY_ROWS = 512


def unseen_offset(reference: Reference, shards: Sequence[Batching]) -> int:
    """The constant on all positions, where no table is in the dump: the first token's keys are turned by it."""
    calls = [call for shard in shards for _, call in shard.view.calls()]
    first = next((shard for shard in shards if shard.view.graph.cache and shard.batches), None)
    if first is None or any(
        spec and spec.name in call.inputs for call in calls for spec in (call.graph.cos, call.graph.positions)
    ):
        return 0
    batch, pairs = first.batches[0], len(reference.rotary.frequencies)
    tap = Tap(batch.graph.layers.start, "key")
    seen, made = (
        keys[:, :pairs] + 1j * keys[:, pairs : 2 * pairs]
        for keys in (first.view.tap(tap)[0][batch.tokens[0]], as_fed(reference, [batch], until=tap.layer)[tap][0])
    )
    turn = np.exp(1j * np.angle((seen * made.conj()).sum(axis=0)))[None] * reference.rotary.amplitude
    [offset], _ = nearest_positions(reference.rotary.tables, turn.real, turn.imag, batch.graph.context)
    turned = made * np.exp(1j * offset * reference.rotary.frequencies)
    return int(offset) if np.linalg.norm(seen - turned) < 0.2 * np.linalg.norm(seen - made) else 0


def recovered_ids(reference: Reference, trace: Trace) -> dict[int, Array]:
    """The first layer's values, or the embedding, depend on nothing but the id, so they give it away."""
    calls = [
        call for call in trace if call.graph.embeds and call.graph.entry.name not in call.inputs and _shows_ids(call)
    ]
    if not calls:
        return {}
    table, ids = _vocabulary_rows(reference, calls[0]), {}
    for call in calls:
        rows = np.nan_to_num(_first_rows(call), posinf=0, neginf=0)
        nearest = ((table**2).sum(axis=1) - 2 * rows @ table.T).argmin(axis=1)
        ids[call.step] = np.where(relative_error(rows, table[nearest]) < 0.5, nearest, UNKNOWN)
    return ids


def _shows_ids(call: TracedCall) -> bool:
    graph = call.graph
    needed = [port.new for port in graph.cache if (port.layer, port.kind) == (0, "value")] or [graph.exit]
    return all(spec.name in call.outputs for spec in needed)


def _first_rows(call: TracedCall) -> Array:
    tap = Tap(0, "value" if call.graph.cache else "exit")
    return output_taps(call.graph, call.outputs, range(call.graph.width))[tap].reshape(call.graph.width, -1)


def _vocabulary_rows(reference: Reference, call: TracedCall) -> Array:
    graph, vocabulary, batches = call.graph, np.arange(reference.config.vocab_size), []
    past = np.zeros(cache_shape(graph, 0)[1:], np.float32)
    for ids in np.array_split(vocabulary, -(-len(vocabulary) // _VOCABULARY_ROWS)):
        rows = range(len(ids))
        mask = partial(causal_mask, rows, np.zeros(len(ids), int), 0, None)
        batches.append(
            Batch(graph, rows, rows, ids, *reference.rotary.tables(np.zeros(len(ids))), mask, lambda _: past)
        )
    taps = as_fed(reference, batches, until=0)
    return taps[Tap(0, "value" if graph.cache else "exit")].reshape(len(vocabulary), -1)
