"""The smallest subgraph that a backend still gets wrong, to send upstream."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx.external_data_helper import load_external_data_for_model

from context_bins.contract.graphs import Graph, Source
from context_bins.contract.tensors import Array, TensorSpec, plain_name
from context_bins.graph_files.onnx_files import edited, keep_only, load_model, set_edges
from context_bins.graph_files.topology import downstream, node_label, upstream
from context_bins.system.files import write_json
from parity.locate.inside import Inside, Reading
from parity.measure import FACTOR, decibels, relative_error
from qnn_runner.backends.ort import cpu_session
from qnn_runner.backends.protocol import Backend, run_alone


@dataclass(frozen=True, eq=False)
class Reproduction:
    source: Source
    inputs: Mapping[str, Array]
    output: str
    on_cpu: Array
    on_backend: Array
    error: float
    node: str | None  # if it is a single one

    @property
    def peak(self) -> float:
        """The largest value that goes in or should come out. Blocked scores are meant to be huge."""
        values = (np.abs(each[each > -1e8]).max(initial=0) for each in (*self.inputs.values(), self.on_cpu))
        return float(max(values))

    def write(self, folder: Path, versions: Mapping[str, str], backend: str) -> None:
        folder.mkdir()
        model = load_model(self.source)
        load_external_data_for_model(model, str(self.source.path.parent))
        onnx.save(model, folder / "model.onnx")
        files = {name: f"input_{index}_{plain_name(name)[-80:]}.npy" for index, name in enumerate(self.inputs)}
        for name, file in files.items():
            np.save(folder / file, self.inputs[name])
        np.save(folder / "output_on_cpu.npy", self.on_cpu)
        np.save(folder / "output_on_backend.npy", self.on_backend)
        facts = {"backend": backend, "inputs": files, "output": self.output, "decibels": decibels(self.error)}
        write_json(folder / "reproduction.json", {"format": 1, **facts, "versions": dict(versions)})


def shrink(inside: Inside, readings: Sequence[Reading], culprit: Reading, backend: Backend) -> Reproduction | None:
    """The culprit's module alone, on the CPU's inputs; and then its first wrong node alone, if that still fails."""
    right = {piece.tensor for reading in readings[: readings.index(culprit)] for piece in reading.cover}
    output = inside.worst_piece(culprit).tensor
    region = _Region(inside, output, (right | inside.inputs.keys()) - {output}, FACTOR * culprit.floor)
    whole = region.test(region.nodes, backend)
    if whole is None or whole.node:
        return whole
    node = region.first_wrong_node(backend)
    return (node and region.test([node], backend)) or whole


class _Region:
    def __init__(self, inside: Inside, output: str, given: set[str], limit: float) -> None:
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
        if (error := self._error(name, results[name])) <= self._limit or graph.source is None:
            return None
        node = node_label(nodes[0]) if len(nodes) == 1 else None
        return Reproduction(graph.source, inputs, name, self._values[name], results[name], error, node)

    def first_wrong_node(self, backend: Backend) -> onnx.NodeProto | None:
        results = run_alone(backend, *self._subgraph(self.nodes, [name for node in self.nodes for name in node.output]))
        return next(
            (node for node in self.nodes if any(self._error(n, results[n]) > self._limit for n in node.output)), None
        )

    def _subgraph(self, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> tuple[Graph, dict[str, Array]]:
        made = {name for node in nodes for name in node.output}
        needed = upstream(self._whole, outputs, self._values.keys() - made)
        inputs = {
            name: self._values[name] for node in needed for name in node.input if name in self._values.keys() - made
        }
        edges = _specs(inputs), _specs({name: self._values[name] for name in outputs})
        graph = edited(edited(self._graph, partial(keep_only, edges[0], outputs)), partial(set_edges, *edges))
        return replace(graph, inputs=edges[0], outputs=edges[1]), inputs

    def _error(self, name: str, result: Array) -> float:
        # Blocked scores saturate in fp16, to no effect.
        expected = self._values[name].astype(np.float32)
        rows = (
            np.where(expected > -1e4, each, 0).reshape(-1, expected.shape[-1] if expected.ndim else 1)
            for each in (result, expected)
        )
        return float(relative_error(*rows).max())


def _specs(values: Mapping[str, Array]) -> tuple[TensorSpec, ...]:
    return tuple(TensorSpec(name, value.shape, value.dtype.name) for name, value in values.items())
