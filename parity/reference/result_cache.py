"""The reference's results, kept on disk under the hash of all that went into them."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np
import torch
import transformers

from context_bins import decoder
from context_bins.contract.graphs import Graph
from context_bins.system import cache as disk
from parity.reference.batch import Batch, Segment, Tap, Taps, with_earlier
from parity.reference.forward import ShardByShard
from parity.reference.model import Reference

MIN_WEIGHTS = 10_000_000  # a smaller model is run again in less time than a file takes
_LARGEST_OUTPUT = 100_000_000  # bytes. The logits of a long run take as long to store as to make

# A free run is needed twice, for the basis and for the drift. It waits here in between, with the hash of its inputs.
_waiting: WeakKeyDictionary[Reference, dict[Graph, tuple[str, Taps]]] = WeakKeyDictionary()


def remembered_free_run(reference: Reference, run: ShardByShard, graph: Graph, segments: Sequence[Segment]) -> Taps:
    facts = [
        fact for each in segments for fact in (each.tokens, each.ids, each.cos, each.sin, each.seen, each.rotation)
    ]
    inputs = _digest(["free", run.entry, *facts, *run.shared.values()])
    waiting = _waiting.setdefault(reference, {})
    earlier_inputs, taps = waiting.pop(graph, (None, Taps()))
    if earlier_inputs != inputs:
        taps = _remembered(reference, graph, [inputs], partial(run.run, graph, segments))
        waiting[graph] = inputs, taps
    return run.take(graph, taps)


def remembered(
    reference: Reference, batches: Sequence[Batch], described: Sequence[object], compute: Callable[[], Taps]
) -> Taps:
    """`described` must hold all that the result depends on beside the batches, as arrays or things with a full repr."""
    return _remembered(reference, batches[0].graph, _inputs(reference, batches, described), compute)


def _inputs(reference: Reference, batches: Sequence[Batch], described: Sequence[object]) -> Iterator[object]:
    calls = (reference.calls[layer] for layer in batches[0].graph.layers)
    kv_sources = {call.kv_source for call in calls if call.kv_source is not None}
    yield from ("as fed", len(described), *described)
    yield [batch.tokens for batch in batches]
    for batch in with_earlier(batches):
        yield from (batch.real, batch.counted, batch.entry, batch.ids, batch.cos, batch.sin)
        yield from map(batch.mask, batch.graph.by_group if batch.graph.groups else ())
        for layer in sorted({port.layer for port in batch.graph.cache} | kv_sources):
            past = batch.past(layer)
            yield from () if past is None else past
        for port in batch.graph.states:
            yield from (port.new, (batch.states(port.layer) or {}).get(port.kind))


def _remembered(reference: Reference, graph: Graph, facts: Iterable[object], compute: Callable[[], Taps]) -> Taps:
    if reference.weights < MIN_WEIGHTS:
        return compute()
    key = _digest((_software(), *reference.identity, *reference.stages_of(graph), *graph.by_group), facts)
    path = disk.entry_path("reference", key)
    taps = _load(path)
    if taps is None:
        taps = compute()
        with suppress(OSError):  # a full disk must not cost the result
            if all(rows.nbytes <= _LARGEST_OUTPUT for rows in taps.values()):
                _store(path, taps)
    return taps


def _store(path: Path, taps: Taps) -> None:
    with disk.writing(path) as scratch, scratch.open("wb") as file:
        np.savez(file, allow_pickle=False, **{json.dumps([len(taps), *tap]): rows for tap, rows in taps.items()})


def _load(path: Path) -> Taps | None:
    """An .npz file has checksums, but its list of arrays has none. So each name holds the number of arrays too.

    What reading a damaged file raises depends on where the damage is.
    """
    with suppress(Exception), path.open("rb") as file, np.load(file) as arrays:
        os.utime(path)  # counts as used
        [count] = {json.loads(name)[0] for name in arrays.files}
        if count == len(arrays.files):
            return {Tap(*json.loads(name)[1:]): arrays[name] for name in arrays.files}
    return None


def _digest(*groups: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for fact in (fact for group in groups for fact in group):
        if isinstance(fact, np.ndarray):
            digest.update(f"{fact.dtype}{fact.shape}".encode())
            digest.update(np.ascontiguousarray(fact).data)
        else:
            digest.update(f"{fact!r}\n".encode())
    return digest.hexdigest()


@cache
def _software() -> str:
    """Results depend on other rooms too, such as the policy's numbers and the patches that `compare` chooses."""
    folders = Path(__file__).parents[1], Path(decoder.__file__).parent
    sources = [path.read_bytes() for folder in folders for path in sorted(folder.rglob("*.py"))]
    return _digest([torch.__version__, transformers.__version__, np.__version__, *sources])
