"""Cutting a graph down to the smallest part that a backend still gets wrong."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import onnx

from context_bins.contract.graphs import Graph
from context_bins.contract.tensors import Array, TensorSpec
from context_bins.graph_files.onnx_files import edited, keep_only, load_model, set_edges
from context_bins.graph_files.topology import downstream, node_label, upstream
from parity import policy
from parity.locate.inside import InnerError, InnerTensors
from parity.measure import relative_error
from parity.report.reproduction import Reproduction
from qnn_runner.backends.ort import cpu_session
from qnn_runner.backends.protocol import Backend, run_alone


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
    node = region.first_wrong_node(backend)
    alone = region.test([node], backend) if node else None
    return alone or whole


class _Region:
    def __init__(self, inside: InnerTensors, output: str, given: set[str], limit: float) -> None:
        self._graph, self._limit = inside.batch.graph, limit
        self._whole = whole = load_model(inside.source).graph
        varying = {*inside.inputs, *downstream(whole, inside.inputs)}
        nodes = upstream(whole, [output], given)
        self.nodes = [node for node in nodes if node.output[0] in varying]
        values = {**inside.inputs, **inside.values}
        fed = {name: values[name] for node in nodes for name in node.input if name in given}
        made = [name for node in self.nodes for name in node.output]
        source = inside.source.edited(partial(keep_only, _specs(fed), made))
        self._values = fed | dict(zip(made, cpu_session(source, as_written=True).run(made, fed), strict=True))

    def test(self, nodes: Sequence[onnx.NodeProto], backend: Backend) -> Reproduction | None:
        graph, inputs = self._subgraph(nodes, nodes[-1].output)
        results = run_alone(backend, graph, inputs)
        name = max(results, key=lambda name: self._error(name, results[name]))
        error = self._error(name, results[name])
        if error <= self._limit or graph.source is None:
            return None
        node = node_label(nodes[0]) if len(nodes) == 1 else None
        return Reproduction(graph.source, inputs, name, self._values[name], results[name], error, self._limit, node)

    def first_wrong_node(self, backend: Backend) -> onnx.NodeProto | None:
        every_output = [name for node in self.nodes for name in node.output]
        results = run_alone(backend, *self._subgraph(self.nodes, every_output))
        for node in self.nodes:
            if any(self._error(name, results[name]) > self._limit for name in node.output):
                return node
        return None

    def _subgraph(self, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> tuple[Graph, dict[str, Array]]:
        made = {name for node in nodes for name in node.output}
        given = self._values.keys() - made
        needed = upstream(self._whole, outputs, given)
        inputs = {name: self._values[name] for node in needed for name in node.input if name in given}
        edges = _specs(inputs), _specs({name: self._values[name] for name in outputs})
        graph = edited(edited(self._graph, partial(keep_only, edges[0], outputs)), partial(set_edges, *edges))
        return replace(graph, inputs=edges[0], outputs=edges[1]), inputs

    def _error(self, name: str, result: Array) -> float:
        # Blocked scores saturate in fp16, to no effect.
        expected = self._values[name].astype(np.float32)
        is_open, channels = expected > policy.BLOCKED_FP16_SCORE, expected.shape[-1] if expected.ndim else 1
        rows = [np.where(is_open, values, 0).reshape(-1, channels) for values in (result, expected)]
        return float(relative_error(*rows).max())


def _specs(values: Mapping[str, Array]) -> tuple[TensorSpec, ...]:
    return tuple(TensorSpec(name, value.shape, value.dtype.name) for name, value in values.items())
