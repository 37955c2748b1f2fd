"""Logits as distributions over the vocabulary."""

import numpy as np

from context_bins.contract.tensors import Array


def log_softmax(logits: Array) -> Array:
    finite = logits if np.isfinite(logits).all() else np.nan_to_num(logits, nan=0, posinf=1e30, neginf=-1e30)
    shifted = finite.astype(np.float64)
    shifted -= shifted.max(axis=-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))


def kl_divergence(expected: Array, observed: Array) -> Array:
    """KL(reference || shards) in nats, for each row of logits."""
    divergences = []
    for expected_row, observed_row in zip(expected, observed, strict=True):
        p, q = log_softmax(expected_row), log_softmax(observed_row)
        divergences.append(max(float(np.exp(p) @ (p - q)), 0))
    return np.array(divergences)
