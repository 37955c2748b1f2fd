"""When to stop looking for single faults. That many weights differ is an observation, and confirms nothing."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from context_bins.findings import Finding
from parity import policy
from parity.causes.registry import catalogue
from parity.causes.symptoms.many_weights import ManyWeights
from parity.compare.outputs.local import LocalCheck
from parity.compare.outputs.targets import ExecutionTargets
from parity.diagnosis.faults import Fault, SearchState
from parity.diagnosis.order import when
from parity.history.fed import KINDS


def unless_many_weights_differ(found: SearchState, targets: ExecutionTargets) -> SearchState:
    """A slip, such as a transposed matrix, is a mistake of its own however often it is made."""
    damaged = [fault for fault in _weight_faults(found) if "slip" not in fault.finding.values]
    # In a quantized graph, a matrix that differs by about its rounding shows and cannot be read.
    unread = [fault for fault in found.faults if fault.is_unexplained and fault.finding.module][:1]
    if len(damaged) + len(unread) < policy.MANY_WEIGHTS:
        return found
    names = [fault.finding.values["weight"] for fault in damaged]
    observation = f"The search stopped after these had all been found to differ: {', '.join(names)}."
    are_of_one_kind = len({tuple(name.split(".")[-2:]) for name in names}) == 1
    if are_of_one_kind:
        return replace(found.noting([Finding(observation)]), has_given_up=True)
    return _as_one_fault(found, [*damaged, *unread], observation, targets)


def unless_no_shard_fits(found: SearchState, checks: Sequence[LocalCheck], targets: ExecutionTargets) -> SearchState:
    """Without source no weight can be read. Another checkpoint spoils each shard's very first keys and values."""
    layered = [check for check in checks if check.view.graph.cache]
    unexplained = [fault for fault in found.faults if fault.is_unexplained]
    if found.has_given_up or len(layered) < 2 or not unexplained:
        return found
    first_outputs = [error for check in layered for error in list(check.errors.values())[: len(KINDS)]]
    has_source = any(graph.source for fault in unexplained for graph in fault.graphs)
    if has_source or not all(error.fails.any() for error in first_outputs):
        return found
    if layered[0].precision.weight_bits and np.median(first_outputs[0].error) < policy.FIRST_LAYER_NOISE[4]:
        return found  # another recipe can do that much
    observation = "Every shard differs from its very first keys and values on, and no single mistake reproduces that."
    return _as_one_fault(found, unexplained, observation, targets)


def _weight_faults(found: SearchState) -> list[Fault]:
    return [fault for fault in found.faults if "weight" in fault.finding.values]


def _as_one_fault(
    found: SearchState, faults: Sequence[Fault], observation: str, targets: ExecutionTargets
) -> SearchState:
    first = min(faults, key=lambda fault: when(fault.finding))
    explanation = catalogue().explain(ManyWeights(observation, first.finding.values)).best
    if explanation is None:
        return found
    whole = Fault(explanation.at(first.finding), graphs=tuple(targets.graphs))
    return replace(found.replacing(first, whole).without(*faults), has_given_up=True)
