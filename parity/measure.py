"""Errors, always per position and head: one huge value at position 0 would hide everything in a whole tensor."""

import math
from dataclasses import dataclass

import numpy as np

from context_bins.contract.tensors import Array
from context_bins.model.logits import kl_divergence
from parity import policy

_BLOCK = 1 << 20  # values that are worked on at once: a run's logits can take gigabytes


def as_slice(indices: Array) -> Array | slice:
    """If they are one unbroken run. Indexing with a slice copies nothing."""
    is_a_run = len(indices) and indices[0] >= 0 and np.array_equal(indices, np.arange(len(indices)) + indices[0])
    return slice(int(indices[0]), int(indices[-1]) + 1) if is_a_run else indices


def take(rows: Array, indices: Array) -> Array:
    """Not to be written to."""
    return rows[as_slice(indices)]


def blocks_of(rows: Array) -> list[slice]:
    height = max(_BLOCK * len(rows) // max(rows.size, 1), 1)
    return [slice(first, first + height) for first in range(0, max(len(rows), 1), height)]


def lengths(rows: Array) -> Array:
    """In float64. The squares are summed in float32, five times as quickly, unless they leave its range."""
    with np.errstate(all="ignore"):
        squares = np.einsum("...c,...c->...", rows, rows) if rows.dtype == np.float32 else np.inf
    if not np.isfinite(squares).all():
        squares = np.einsum("...c,...c->...", rows, rows, dtype=np.float64)
    return np.asarray(np.sqrt(squares, dtype=np.float64))


def scale_of(expected: Array) -> Array:
    """What errors are relative to: each row's length, but no less than its head's median, so that a row near
    zero (an attention sink's value) does not turn rounding into a large error."""
    length = np.nan_to_num(lengths(expected), posinf=0)
    return np.asarray(np.maximum(length, np.median(length, axis=0)) + 1e-30)


def relative_error(observed: Array, expected: Array, scale: Array | None = None) -> Array:
    """[rows, heads, channels] -> [rows, heads]"""
    if scale is None:
        scale = scale_of(expected)
    with np.errstate(invalid="ignore", over="ignore"):
        error = _distances(observed, expected) / scale
    return np.asarray(np.where(np.isfinite(error), error, policy.NAN_ERROR))


def _distances(observed: Array, expected: Array) -> Array:
    if observed.size <= _BLOCK or observed.shape != expected.shape or observed.ndim < 2:
        return lengths(observed - expected)
    return np.concatenate([lengths(observed[block] - expected[block]) for block in blocks_of(observed)])


def distance(held: Array, right: Array) -> float:
    """The error of a whole weight."""
    with np.errstate(all="ignore"):
        error = float(np.linalg.norm(held - right) / (np.linalg.norm(right) + 1e-30))
    return error if math.isfinite(error) else policy.NAN_ERROR


def lead(errors: Array, rival_errors: Array) -> float:
    """By how many standard errors one explanation is nearer than its rival: the paired test behind every cause.

    Each has one error for each observation (a token, or a row of a weight) that neither was fitted to.
    """
    gains = _logarithms(rival_errors) - _logarithms(errors)
    gains = gains[gains != 0]  # where both say the same, there is nothing to learn
    if not gains.size:
        return 0.0
    # Gains that vary more than chance does are a mistake that acts unevenly. A few cannot show that they vary less.
    variance = min(gains.var(), policy.CHANCE_SPREAD**2) + policy.CHANCE_SPREAD**2 / gains.size
    return float(gains.mean() / np.sqrt(variance / gains.size + policy.SHARED_NOISE**2))


def typical(errors: Array) -> float:
    """The geometric mean, by which explanations are ranked."""
    return float(np.exp(_logarithms(errors).mean())) if np.size(errors) else 1.0


def _logarithms(errors: Array) -> Array:
    return np.asarray(np.log(np.nan_to_num(np.ravel(errors), nan=np.inf).clip(1e-15, 1e15), dtype=np.float64))


def is_nearer(errors: Array, rival_errors: Array) -> bool:
    return lead(errors, rival_errors) > policy.DECISIVE_LEAD


def needed_nats(tried: float) -> float:
    """The lead in log likelihood that each of so many explanations needs: by chance, x nats come once in e^x runs."""
    return math.log(tried / policy.FALSE_ALARM_RATE)


def decibels(error: float) -> float:
    """Signal to noise, up to 200 dB for an exact match."""
    return round(-20 * math.log10(max(error, 1e-10)), 1) + 0.0


def error_of(signal_to_noise: float) -> float:
    return float(10 ** (-signal_to_noise / 20))


@dataclass(frozen=True)
class LogitsScore:
    kl: float
    worst_kl: float
    top1: float
    max_difference: float


def score_logits(expected: Array, observed: Array, kl: Array | None = None) -> LogitsScore:
    """`kl` is each row's, where that has been computed already."""
    kl = kl_divergence(expected, observed) if kl is None else kl
    top1 = np.mean(expected.argmax(axis=-1) == observed.argmax(axis=-1))
    largest = [np.abs(observed[block] - expected[block]).max() for block in blocks_of(expected)]
    difference = np.nan_to_num(np.max(largest), nan=1e38, posinf=1e38)
    return LogitsScore(float(kl.mean()), float(kl.max()), float(top1), float(difference))
