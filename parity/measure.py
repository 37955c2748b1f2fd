"""Errors, always per position and head: one huge value at position 0 would hide everything in a whole tensor."""

import math
from dataclasses import dataclass

import numpy as np

from context_bins.contract.tensors import Array

FACTOR = 2.5  # an error counts as a divergence above this many times its noise floor
_TOTAL = 10.0  # the error given to a row that holds NaN or infinity


def lengths(rows: Array) -> Array:
    return np.asarray(np.sqrt(np.einsum("...c,...c->...", rows, rows, dtype=np.float64)))


def scale_of(expected: Array) -> Array:
    """What errors are relative to: each row's length, but no less than its head's median, so that a row near
    zero (an attention sink's value) does not turn rounding into a large error."""
    length = np.nan_to_num(lengths(expected), posinf=0)
    return np.asarray(np.maximum(length, np.median(length, axis=0)) + 1e-30)


def relative_error(observed: Array, expected: Array, scale: Array | None = None) -> Array:
    """[rows, heads, channels] -> [rows, heads]"""
    with np.errstate(invalid="ignore", over="ignore"):
        error = lengths(observed - expected) / (scale_of(expected) if scale is None else scale)
    return np.asarray(np.where(np.isfinite(error), error, _TOTAL))


def decibels(error: float) -> float:
    """Signal to noise, up to 200 dB for an exact match."""
    return round(-20 * math.log10(max(error, 1e-10)), 1) + 0.0


def log_softmax(logits: Array) -> Array:
    shifted = np.nan_to_num(logits, nan=0, posinf=1e30, neginf=-1e30).astype(np.float64)
    shifted -= shifted.max(axis=-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))


def kl_divergence(expected: Array, observed: Array) -> Array:
    """KL(reference || shards) in nats, for each row of logits."""
    pairs = ((log_softmax(a), log_softmax(b)) for a, b in zip(expected, observed, strict=True))
    return np.array([max(float(np.exp(p) @ (p - q)), 0) for p, q in pairs])


@dataclass(frozen=True)
class LogitsScore:
    kl: float
    worst_kl: float
    top1: float
    max_difference: float


def score_logits(expected: Array, observed: Array) -> LogitsScore:
    kl = kl_divergence(expected, observed)
    top1 = np.mean(expected.argmax(axis=-1) == observed.argmax(axis=-1))
    difference = np.nan_to_num(np.abs(observed - expected).max(), nan=1e38, posinf=1e38)
    return LogitsScore(float(kl.mean()), float(kl.max()), float(top1), float(difference))
