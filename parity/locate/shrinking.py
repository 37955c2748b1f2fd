"""Cutting a graph down to the smallest part that a backend still gets wrong."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from context_bins.contract.graphs import Graph
from context_bins.contract.tensors import Array, TensorSpec
from parity import policy
from parity.locate.inside import InnerError, InnerTensors
from parity.locate.right_range import find_right_range
from parity.measure import relative_error, scale_of
from parity.report.reproduction import Reproduction
from qnn_runner.backends.protocol import Backend, run_alone
from qnn_runner.programs import Node, program_of


def shrink(
    inside: InnerTensors, readings: Sequence[InnerError], culprit: InnerError, backend: Backend
) -> Reproduction | None:
    """The culprit's module alone, on the CPU's inputs; and then its first wrong node alone, if that still fails."""
    right = {piece.tensor for reading in readings[: readings.index(culprit)] for piece in reading.cover}
    output = inside.worst_piece(culprit).tensor
    region = _Region(inside, output, (right | inside.inputs.keys()) - {output}, policy.FACTOR * culprit.floor)
    whole = region.test(region.nodes, backend)
    if whole is None or whole.node:
        return whole
    node = region.first_wrong_node(backend, whole.error)
    alone = region.test([node], backend) if node else None
    return alone or whole


class _Region:
    def __init__(self, inside: InnerTensors, output: str, given: set[str], limit: float) -> None:
        self._program, self._limit = inside.program, limit
        nodes, activations = self._program.nodes_behind([output], given), self._program.activations()
        self.nodes = [node for node in nodes if node.outputs[0] in activations]
        values = {**inside.inputs, **inside.values}
        fed = {name: values[name] for node in nodes for name in node.inputs if name in given}
        [made] = self._program.values([name for node in self.nodes for name in node.outputs], [fed])
        self._values = fed | made

    def test(self, nodes: Sequence[Node], backend: Backend) -> Reproduction | None:
        graph, inputs = self._subgraph(nodes, nodes[-1].outputs)
        results = run_alone(backend, graph, inputs)
        name = max(results, key=lambda name: self._error(name, results[name]))
        error = self._error(name, results[name])
        if error <= self._limit:
            return None
        whole = Reproduction(
            program_of(graph), inputs, name, self._values[name], results[name], error, self._limit, None
        )
        if len(nodes) > 1:
            return whole
        right_range = find_right_range(graph, inputs, backend, self._limit)
        return replace(whole, node=nodes[0].label, operator=nodes[0].operator, right_range=right_range)

    def first_wrong_node(self, backend: Backend, error: float) -> Node | None:
        """The first that accounts for so large an error. A coarse kernel may come before a broken one."""
        made = ((name, self._values[name]) for node in self.nodes for name in node.outputs)
        floats = [name for name, values in made if values.ndim and values.dtype.kind == "f"]  # all that HTP will give
        results = run_alone(backend, *self._subgraph(self.nodes, floats))
        errors = {name: self._error(name, results[name]) for name in floats}
        for limit in (max(self._limit, min(error, 1) / policy.FACTOR), self._limit):
            for node in self.nodes:
                if any(errors.get(name, 0) > limit for name in node.outputs):
                    return node
        return None

    def _subgraph(self, nodes: Sequence[Node], outputs: Sequence[str]) -> tuple[Graph, dict[str, Array]]:
        made = {name for node in nodes for name in node.outputs}
        given = self._values.keys() - made
        needed = self._program.nodes_behind(outputs, given)
        inputs = {name: self._values[name] for node in needed for name in node.inputs if name in given}
        results = {name: self._values[name] for name in outputs}
        return self._program.cut_to(_specs(inputs), _specs(results)), inputs

    def _error(self, name: str, result: Array) -> float:
        # Blocked scores saturate in fp16, to no effect.
        expected = self._values[name].astype(np.float32)
        is_open, channels = expected > policy.BLOCKED_FP16_SCORE, expected.shape[-1] if expected.ndim else 1
        rows = [np.where(is_open, values, 0).reshape(-1, channels) for values in (result, expected)]
        # Below fp16's least normal value, digits are lost on any backend.
        least = np.finfo(np.float16).smallest_normal * np.sqrt(channels)
        return float(relative_error(rows[0], rows[1], np.maximum(scale_of(rows[1]), least)).max())


def _specs(values: Mapping[str, Array]) -> tuple[TensorSpec, ...]:
    return tuple(TensorSpec(name, value.shape, value.dtype.name) for name, value in values.items())
