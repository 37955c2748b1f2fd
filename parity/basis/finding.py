"""This room's entry: the basis that the shards work in.

A recipe and a fault both change a tensor. But a recipe changes every layer, by a map that fits as well as the
precision allows, and the tensors after it are right again.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from context_bins.contract.graphs import Graph, Kind
from context_bins.contract.tensors import Array
from context_bins.model.rotations import spreading_rotation
from parity import policy
from parity.basis.maps import (
    HADAMARD,
    IDENTITY,
    LINEAR,
    Map,
    Rows,
    any_linear,
    best_map,
    faint_hadamard,
    rotation_within,
)
from parity.basis.observing import embedding_rows, head_rows, shared_rows
from parity.basis.rebased import Basis, can_be_rebased, can_map_values
from parity.history.fed import KINDS
from parity.history.reading import History
from parity.measure import is_nearer, lengths
from parity.reference.batch import Tap
from parity.reference.model import Reference


def find_basis(history: History, wrong_steps: Collection[int], noise: float) -> Basis:
    """`noise` is the largest error that a healthy first layer can have at the shards' precision."""
    if not can_be_rebased(history.reference):
        return Basis()
    basis = _found_basis(history, wrong_steps, noise)
    return basis if can_map_values(history.reference) or not basis.values else Basis()


def _found_basis(history: History, wrong_steps: Collection[int], noise: float) -> Basis:
    reference, graphs = history.reference, history.bundle.pipelines[0].graphs
    rows = _gathered(history, wrong_steps, None)
    best = _best_maps(rows)
    keys, values = (_of_the_cache(kind, rows, best, noise) for kind in KINDS)
    left = {tap: each.unmapped.error for tap, each in rows.items() if tap.kind != "exit" or tap.is_logits}
    left |= {Tap(layer, "key"): each.error for layer, each in keys.items()}
    left |= {Tap(layer, "value"): each.error for layer, each in values.items()}
    basis = Basis(_of_the_stream(reference, graphs, rows, best, left, noise), keys, values, noise)
    spoiled = [kind for kind, maps in zip(KINDS, (keys, values), strict=True) if not maps and _is_unrelated(kind, rows)]
    if not (basis.rests_on_the_rows or spoiled) or (basis.hidden and basis.hidden.is_partial):
        return basis
    # Each shard's own input is now understood, and rows that are made from it carry no noise of the shards before.
    undo = np.linalg.inv(basis.hidden.matrices[0]) if basis.hidden else np.eye(reference.config.hidden_size)
    rows = _gathered(history, wrong_steps, undo.astype(np.float32))
    starts = [graph.cache[0].layer for graph in graphs if graph.cache]
    keys, values = (
        _by_a_later_shard(kind, rows, starts, noise) if kind in spoiled else _refitted(kind, maps, rows)
        for kind, maps in zip(KINDS, (keys, values), strict=True)
    )
    return replace(basis, keys=keys, values=values)


def _is_unrelated(kind: Kind, rows: Mapping[Tap, Rows]) -> bool:
    errors = [each.unmapped.error for tap, each in rows.items() if tap.kind == kind]
    return bool(errors) and min(errors) > policy.UNRELATED


def _by_a_later_shard(kind: Kind, rows: Mapping[Tap, Rows], starts: list[int], noise: float) -> dict[int, Map]:
    """Where a fault has spoiled the first layer. A Hadamard matrix that fits another shard's first is no chance."""
    taps = [tap for tap in rows if tap.kind == kind]
    maps = {tap.layer: rows[tap].known(HADAMARD, spreading_rotation(rows[tap].size)) for tap in taps}
    return maps if any(maps[layer].error < noise for layer in starts if layer in maps) else {}


def _gathered(history: History, wrong_steps: Collection[int], undo: Array | None) -> dict[Tap, Rows]:
    rows: dict[Tap, Rows] = {}
    for conversation in history.timeline.conversations:
        for tap, more in shared_rows(history.reference, history.view(conversation), wrong_steps, undo):
            rows[tap] = rows[tap] + more if tap in rows else more
    return rows


def _best_maps(rows: Mapping[Tap, Rows]) -> dict[Tap, Map]:
    """A map of the hidden state is large, so only the first cut gets one."""
    fitted = [tap for tap in rows if tap.kind != "exit"] + _cuts(rows)[:1]
    best = {tap: best_map(rows[tap], keeps_angles=tap.kind == "exit") for tap in fitted}
    return best | {tap: each.unmapped for tap, each in rows.items() if tap.is_logits}


def _refitted(kind: Kind, maps: Mapping[int, Map], rows: Mapping[Tap, Rows]) -> dict[int, Map]:
    refitted = dict(maps)
    for layer in (layer for layer, each in maps.items() if each.is_fitted and each.kind != LINEAR):
        own = rows[Tap(layer, kind)]
        refitted[layer] = _like(refitted[min(maps)], own, best_map(own))
    return refitted


def _cuts(rows: Mapping[Tap, Rows]) -> list[Tap]:
    return [tap for tap in rows if tap.kind == "exit" and not tap.is_logits]


def _of_the_cache(kind: Kind, rows: Mapping[Tap, Rows], best: Mapping[Tap, Map], noise: float) -> dict[int, Map]:
    taps = [tap for tap in rows if tap.kind == kind]
    if not taps:
        return {}
    first = best[taps[0]]
    changed = [tap for tap in taps if rows[tap].unmapped.error > policy.LEAST_RECIPE]
    if taps[0] in changed and len(changed) > len(taps) / 2:
        gain = rows[taps[0]].unmapped.error / max(first.error, policy.LEAST_FLOOR)
        if first.error < noise and gain > (policy.GAIN if first.is_free else policy.SIMPLE_MAP_GAIN):
            if not first.looks_like_a_slip or _heals(taps[0], rows, best, first.error):
                return {tap.layer: _like(first, rows[tap], best[tap]) for tap in taps}
        elif first.error > noise and _has_a_free_map(taps, rows, best, noise):
            maps = {tap.layer: any_linear(rows[tap], _later_error(taps[0], best)) for tap in taps}
            return {layer: each for layer, each in maps.items() if each.is_sound}
    # A single layer may have been rescaled, to keep it in fp16's range. Only float can tell that from a slip.
    alone = [tap for tap in changed if best[tap].error < policy.EXACT_MAP and _heals(tap, rows, best, 0)]
    return {tap.layer: best[tap] for tap in alone}


def _like(first: Map, rows: Rows, own: Map) -> Map:
    """A later layer is noisier, and may be faulty. It gets a map of its own only if the first layer's was fitted."""
    same = rows.known(first.kind, first.matrices)
    if (
        first.kind == HADAMARD
        or own.kind == IDENTITY
        or same.error <= (policy.FREE_MAP_GAIN if own.is_free else policy.SIMPLE_MAP_GAIN) * own.error
    ):
        return replace(same, is_fitted=first.is_fitted, is_partial=first.is_partial)
    return own


def _later_error(tap: Tap, best: Mapping[Tap, Map]) -> float:
    """The least error of anything that depends on that tensor."""
    later = [each.error for other, each in best.items() if other.layer > tap.layer]
    return min(later, default=np.inf)


def _heals(tap: Tap, rows: Mapping[Tap, Rows], best: Mapping[Tap, Map], own_error: float) -> bool:
    allowed = max(policy.GAIN * own_error, policy.EXACT_MAP)
    return _later_error(tap, best) < min(allowed, rows[tap].unmapped.error)


def _has_a_free_map(taps: list[Tap], rows: Mapping[Tap, Rows], best: Mapping[Tap, Map], noise: float) -> bool:
    """Any matrix fits so few rows, so only what comes after them speaks for it."""
    is_unrelated = all(rows[tap].unmapped.error > policy.UNRELATED for tap in taps)
    return is_unrelated and _later_error(taps[0], best) < noise


def _of_the_stream(
    reference: Reference,
    graphs: Sequence[Graph],
    rows: Mapping[Tap, Rows],
    best: Mapping[Tap, Map],
    left: Mapping[Tap, float],
    noise: float,
) -> Map | None:
    """`left` is the error of the other outputs, in their bases."""
    cuts = _cuts(rows)
    if cuts and rows[cuts[0]].unmapped.error < policy.LEAST_RECIPE:
        return None
    table = embedding_rows(reference, graphs[0])
    if table:
        return _read_off(table, rows, cuts, left, noise) or _despite_the_table(reference, graphs[-1], table, left)
    if not cuts:
        return None
    if best[cuts[0]].kind == IDENTITY:
        return faint_hadamard(rows[cuts[0]])
    found, unmapped = best[cuts[0]], rows[cuts[0]].unmapped.error
    after = min((error for tap, error in left.items() if tap.layer >= cuts[0].layer), default=np.inf)
    heals = after < min(unmapped / policy.FREE_MAP_GAIN, max(policy.GAIN * found.error, policy.EXACT_MAP))
    is_recognised = HADAMARD in found.kind and found.error < unmapped / policy.SIMPLE_MAP_GAIN
    if not (
        heals or is_recognised or (found.error < min(noise, unmapped / policy.GAIN) and not found.looks_like_a_slip)
    ):
        return faint_hadamard(rows[cuts[0]])
    joined = rows[cuts[0]]
    for tap in cuts[1:] if found.is_fitted else ():
        with_more = best_map(joined + rows[tap], keeps_angles=True)
        if with_more.kind == IDENTITY or with_more.error > max(policy.GAIN * found.error, policy.EXACT_MAP):
            break
        joined, found = joined + rows[tap], with_more
    return found


def _read_off(
    table: Rows, rows: Mapping[Tap, Rows], cuts: list[Tap], left: Mapping[Tap, float], noise: float
) -> Map | None:
    """A scaled table alone is a mistake in the embedding, unless the later layers go along with it."""
    found = best_map(table, keeps_angles=True)
    if found.kind == IDENTITY or found.error > policy.EXACT_TABLE:
        return None
    factor = float(np.linalg.norm(found.matrices) / np.sqrt(table.size))
    if found.looks_like_a_slip:
        later = [error for tap, error in left.items() if tap.layer > 0]
        carries_on = any(_has_the_factor(rows[tap], factor) for tap in cuts[:1] if tap.layer > 0)
        if min(later, default=np.inf) > noise and not carries_on:
            return None
    return replace(found, is_fitted=bool(abs(factor - 1) > policy.EXACT_MAP))


def _despite_the_table(reference: Reference, last: Graph, table: Rows, left: Mapping[Tap, float]) -> Map | None:
    """Where the table itself is damaged, the head shows the rotation. So does a table that has gained only factors."""
    if max(table.unmapped.error, min(left.values(), default=0)) < policy.UNRELATED:
        return None
    for rows in (head_rows(reference, last) if last.predicts else None, rotation_within(table)):
        found = best_map(rows, keeps_angles=True) if rows else table.unmapped
        if found.kind != IDENTITY and found.error < policy.EXACT_TABLE and not found.looks_like_a_slip:
            return replace(found, matrices=found.matrices / np.linalg.norm(found.matrices[0, 0]), is_fitted=False)
    return None


def _has_the_factor(rows: Rows, factor: float) -> bool:
    """By the rows' lengths, which a fault on the way changes little: they are nearer to it than to half of it."""
    ratios = np.log(lengths(rows.theirs) + 1e-30) - np.log(lengths(rows.ours) + 1e-30)
    return is_nearer(np.abs(ratios - np.log(factor)), np.abs(ratios - np.log(factor) / 2))
