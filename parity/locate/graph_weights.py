"""What a graph holds in place of one module's parameters."""

from collections.abc import Iterator

import numpy as np
from torch import nn

from context_bins.contract.tensors import Array
from parity import policy
from parity.compare.weights.held import HeldWeight
from parity.compare.weights.weight_map import WeightMap, all_alike
from parity.locate.inside import InnerTensors
from parity.locate.pairing import Piece
from parity.locate.probes import Point
from parity.measure import relative_error
from qnn_runner.programs import Weight


def differing_weights(inside: InnerTensors, module: str) -> Iterator[HeldWeight]:
    """Candidates for each parameter that the graph does not hold as the checkpoint does, the nearest first."""
    reference, weights = inside.check.reference, inside.program.weights()
    skeleton = reference.skeleton(module)
    for name, parameter in skeleton.named_parameters(prefix=module, recurse=False):
        if isinstance(skeleton, nn.Linear) and parameter.ndim == 2:
            candidates = _matrix_of(inside, module, weights)
        else:
            candidates = all_alike(reference, name, weights)
        if candidates and candidates[0].difference > policy.LEAST_FLOOR:
            yield from candidates


def _matrix_of(inside: InnerTensors, module: str, weights: list[Weight]) -> list[HeldWeight]:
    """Among the matrices that read this module's input, so that one from another layer does not pass for its own."""
    fed = inside.expected[Point(module, "in")]
    inputs = {point.module: rows for point, rows in inside.expected.items() if point.side == "in"}
    siblings = [f"{name}.weight" for name, rows in inputs.items() if np.array_equal(rows, fed)]
    reading = [weight for weight in weights if weight.use == "matrix" and _holds(inside, weight.input, fed)]
    weight_map = WeightMap(inside.check.reference, inside.batch.graph, reading, siblings)
    return [weight_map.held(f"{module}.weight")] if weight_map.has(f"{module}.weight") else []


def _holds(inside: InnerTensors, tensor: str, fed: Array) -> bool:
    values, width = inside.values, inside.batch.graph.width
    if tensor not in values or values[tensor].size != width * fed.shape[1]:
        return False
    pieces = [Piece(tensor, axis) for axis, size in enumerate(values[tensor].shape) if size == width]
    errors = (relative_error(piece.rows(values, width, inside.rows), fed) for piece in pieces)
    return any(np.median(error) < policy.SAME_INPUT for error in errors)
