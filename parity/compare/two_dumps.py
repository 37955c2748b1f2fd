"""One conversation in two dumps, tensor against tensor. There is no reference here, and no PyTorch."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from context_bins.contract.tensors import Array, TensorSpec
from parity import policy
from parity.history.fed import has_positions, tap_specs
from parity.history.shard_view import ShardView
from parity.measure import relative_error, scale_of
from parity.reference.batch import Tap, taps_of
from parity.reference.rotary import rotated


@dataclass(frozen=True)
class Pair:
    """One tensor in both dumps. The arrays are [tokens, heads]."""

    view: ShardView  # of the first dump
    tap: Tap | None  # None for an input
    specs: list[TensorSpec]  # by head
    known: Array  # in both
    error: Array  # 0 where it is not known
    requantizing: Array  # the error that rounding to the tensor's own encoding can make
    is_in_one_alone: bool = False  # for some token


def pair_up(first: ShardView, second: ShardView, count: int) -> Iterator[Pair]:
    """A shard's tables and outputs for the first so many tokens, in execution order."""
    for ours, theirs in zip(first.by_group, second.by_group, strict=True):
        yield from _of_a_group(ours, theirs, count, has_exit=ours is first.by_group[-1])


def _of_a_group(first: ShardView, second: ShardView, count: int, has_exit: bool) -> Iterator[Pair]:
    graph = first.graph
    has_tables = _has_tables(first)[:count] & _has_tables(second)[:count]
    rotations = _rotations(first)[:count], _rotations(second)[:count]
    shift = _offset_between(rotations[0][has_tables], rotations[1][has_tables])
    for spec, part in ((graph.cos or graph.positions, np.real), (graph.sin, np.imag)):
        if spec:
            tables = _with_ones(part(rotations[0])), _with_ones(part(rotations[1] * shift))
            yield _pair(first, None, [spec], *tables, has_tables[:, None])
    for tap in taps_of(graph)[: None if has_exit else -1]:
        ours, in_first = (rows[:count] for rows in first.tap(tap))
        theirs, in_second = (rows[:count] for rows in second.tap(tap))
        if tap.kind == "key" and graph.cos:
            theirs = rotated(theirs, shift)
        pair = _pair(first, tap, tap_specs(graph, tap), ours, theirs, in_first & in_second)
        yield replace(pair, is_in_one_alone=bool((in_first != in_second).any()))


def _pair(view: ShardView, tap: Tap | None, specs: list[TensorSpec], first: Array, second: Array, known: Array) -> Pair:
    steps = np.array([spec.encoding.scale if spec.encoding else 0 for spec in specs])
    requantizing = policy.DIFF_STEPS * steps * np.sqrt(first.shape[-1]) / scale_of(first)
    return Pair(view, tap, specs, known, np.where(known, relative_error(second, first), 0), requantizing)


def _has_tables(view: ShardView) -> Array:
    fed = np.zeros(len(view.entry), bool)
    for step, call in view.calls():
        fed[step.tokens] = has_positions(call)
    return fed


def _rotations(view: ShardView) -> Array:
    return np.asarray(view.cos + 1j * view.sin + 1e-30)


def _offset_between(first: Array, second: Array) -> Array:
    """One host may add a constant to all positions, which turns every table and key alike. An offset hardly turns
    the slowest pair, whereas exchanging cos and sin turns it by a right angle."""
    shift = first[0] / second[0] if len(first) else np.ones(first.shape[1])
    is_offset = np.isfinite(shift).all() and abs(shift[-1] - 1) < 1
    return np.asarray(shift / np.abs(shift) if is_offset else np.ones_like(shift))


def _with_ones(table: Array) -> Array:
    """[tokens, pairs] -> [tokens, 1, pairs + 1]. The ones make the error absolute where a table is near zero."""
    return np.append(table, np.ones((len(table), 1)), axis=1)[:, None]
