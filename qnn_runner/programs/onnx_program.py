"""A graph whose source is an ONNX file."""

import math
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.external_data_helper import load_external_data_for_model

from context_bins.contract.graphs import Edit, Graph, Source
from context_bins.contract.tensors import Array, TensorSpec
from context_bins.editing import softplus
from context_bins.editing.model_file import ModelFile
from context_bins.editing.stored import Weight, weights_of
from context_bins.findings import QnnRunnerError
from context_bins.graph_files import qdq
from context_bins.graph_files.norms import fuse_norms
from context_bins.graph_files.onnx_files import follow_links, keep_only, load_model, load_to_read, set_edges
from context_bins.graph_files.qdq import DEQUANTIZE, QUANTIZE, Quantizer
from context_bins.graph_files.topology import downstream, node_label, upstream
from qnn_runner.backends.ort import cpu_session
from qnn_runner.programs.protocol import InnerValues, Node, Program


class OnnxProgram(Program):
    def __init__(self, graph: Graph, source: Source) -> None:
        self.graph, self._source = graph, source

    def weights(self) -> list[Weight]:
        return list(weights_of(ModelFile.as_loaded(self._source)))

    def quantizers(self) -> list[Quantizer]:
        return list(qdq.quantizers(load_to_read(self._source), self._source.path.parent))

    def activations(self) -> set[str]:
        inputs = [spec.name for spec in self.graph.inputs]
        return {*inputs, *downstream(load_to_read(self._source).graph, inputs)}

    def nodes_behind(self, tensors: Collection[str], given: Collection[str]) -> list[Node]:
        return [*map(_node, upstream(load_to_read(self._source).graph, tensors, given))]

    def dequantized_names(self) -> Mapping[str, str]:
        nodes = load_to_read(self._source).graph.node
        codes = {node.input[0]: node.output[0] for node in nodes if node.op_type == QUANTIZE}
        values = {node.input[0]: node.output[0] for node in nodes if node.op_type == DEQUANTIZE}
        return {name: values[code] for name, code in codes.items() if code in values}

    def inner_values(self, widest: int, only: Container[str] | None = None) -> InnerValues:
        names: list[str] = []
        session = cpu_session(self._source.edited(partial(self._expose, widest, only, names)), as_written=True)
        return partial(self._exposed_values, session, names)

    def _exposed_values(self, session: Any, names: list[str], inputs: Mapping[str, Array]) -> dict[str, Array]:
        try:
            results = session.run(names, {value.name: inputs[value.name] for value in session.get_inputs()})
        except Exception as error:  # ONNX Runtime's exceptions share no base class.
            raise QnnRunnerError(f"ONNX Runtime failed in {self.graph.label}: {error} Export it again.") from error
        entry = self.graph.entry.name
        found = {entry: inputs[entry], **dict(zip(names, results, strict=True))}
        return {name: value for name, value in found.items() if np.asarray(value).dtype.kind == "f"}

    def _expose(self, widest: int, only: Container[str] | None, names: list[str], model: onnx.ModelProto) -> None:
        # Attention scores are as wide as the context, and would take gigabytes.
        inferred = onnx.shape_inference.infer_shapes(model, data_prop=True).graph.value_info
        sizes = {each.name: math.prod(dim.dim_value for dim in each.type.tensor_type.shape.dim) for each in inferred}
        inner = [name for name in downstream(model.graph, [self.graph.entry.name]) if only is None or name in only]
        names += [name for name in inner if name and sizes.get(name, 0) <= widest * self.graph.width]
        outputs = {value.name for value in model.graph.output}
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in outputs)

    def values(self, tensors: Sequence[str], calls: Sequence[Mapping[str, Array]]) -> list[dict[str, Array]]:
        given = [TensorSpec(name, value.shape, value.dtype.name) for name, value in calls[0].items()]
        session = cpu_session(self._source.edited(partial(keep_only, given, tensors)), as_written=True)
        return [dict(zip(tensors, session.run(tensors, dict(inputs)), strict=True)) for inputs in calls]

    def exposing(self, inner: Sequence[TensorSpec]) -> Graph:
        outputs = tuple({spec.name: spec for spec in (*inner, *self.graph.outputs)}.values())
        return replace(self._edited(partial(set_edges, self.graph.inputs, outputs)), outputs=outputs)

    def cut_to(self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> Graph:
        cut = partial(keep_only, inputs, [spec.name for spec in outputs])
        graph = self._edited(cut, partial(set_edges, inputs, outputs))
        return replace(graph, inputs=tuple(inputs), outputs=tuple(outputs))

    def with_float_activations(self, clipped: Collection[Quantizer] = ()) -> Graph:
        return self._edited(partial(qdq.with_float_activations, clipped=clipped))

    def with_floats_for(self, tensors: Collection[str]) -> Graph:
        def edge(spec: TensorSpec) -> TensorSpec:
            return TensorSpec(spec.name, spec.shape, "float32") if spec.name in tensors else spec

        graph = self._edited(partial(qdq.leave_in_float, tensors=frozenset(tensors)))
        inputs, outputs = (tuple(map(edge, specs)) for specs in (graph.inputs, graph.outputs))
        return replace(graph, inputs=inputs, outputs=outputs, entry=edge(graph.entry), exit=edge(graph.exit))

    def with_fused_norms(self) -> Graph:
        return self._edited(fuse_norms)

    def with_softplus_written_out(self) -> Graph:
        return self._edited(
            lambda model: softplus.write_out(ModelFile(replace(self._source, encodings=None), model, None))
        )

    def has_arithmetic_norms(self) -> bool:
        model = load_to_read(self._source)
        qdq.prune(model)
        count = len(model.graph.node)
        fuse_norms(model)
        return len(model.graph.node) < count

    def save(self, folder: Path) -> None:
        model = load_model(self._source)
        load_external_data_for_model(model, str(follow_links(model, self._source.path)))
        onnx.save(model, folder / "model.onnx")

    def _edited(self, *edits: Edit) -> Graph:
        """A binary that was built without those edits no longer stands for it."""
        source = replace(self._source, edits=(*self._source.edits, *edits))
        return replace(self.graph, source=source, binary=None)


def _node(node: onnx.NodeProto) -> Node:
    return Node(node_label(node), node.op_type, tuple(node.input), tuple(node.output))
