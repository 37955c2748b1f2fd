"""A basis that was not found, or cannot be put into the model: hidden states unlike PyTorch's, and the same logits."""

from collections.abc import Sequence

import numpy as np

from context_bins.contract.graphs import Graph
from context_bins.contract.tensors import Array, TensorSpec
from parity import policy
from parity.measure import error_of, relative_error
from parity.reference.batch import Tap, exit_tap


def early_taps(graphs: Sequence[Graph]) -> list[tuple[int, Tap]]:
    """The first hidden state and the first values, each with its shard: where a rotation shows first."""
    layered = next(graph for graph in graphs if graph.cache)
    return [(graphs[0].shard, exit_tap(graphs[0])), (layered.shard, Tap(layered.cache[0].layer, "value"))]


def looks_unrelated(errors: Array) -> bool:
    """`errors` are by token, and NaN where they are not known."""
    known = errors[~np.isnan(errors)]
    return bool(known.size and known.min() > error_of(policy.UNRELATED_DECIBELS))


def logits_agree(expected: Array, observed: Array, spec: TensorSpec) -> bool:
    allowed = policy.ROTATED_QUANTIZED_ERROR if spec.encoding else policy.ROTATED_FLOAT_ERROR
    centred = [rows - rows.mean(axis=1, keepdims=True) for rows in (observed, expected)]
    return bool(np.median(relative_error(*centred)) < allowed)
