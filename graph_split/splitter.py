"""`split`: a whole-model ONNX file cut at layer boundaries. Weights go from file to file, one tensor at a time."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from context_bins.bundles.composed import calls_binaries
from context_bins.bundles.genai import genai_settings
from context_bins.bundles.locating import named_model, with_the_configs
from context_bins.bundles.manifest import GraphEntry, Manifest, check_lengths, write_manifest
from context_bins.bundles.shaping import USUAL_SIZES
from context_bins.contract import names, roles
from context_bins.contract.graphs import CachePort, Signature, Source
from context_bins.contract.tensors import DYNAMIC, TensorSpec
from context_bins.findings import QnnRunnerError
from context_bins.graph_files.aimet_qdq import open_with_encodings
from context_bins.graph_files.growing_cache import length_inputs, with_fixed_cache
from context_bins.graph_files.nodes import attributes_of, new_node
from context_bins.graph_files.onnx_files import load_model, set_edges, weight_files
from context_bins.graph_files.residual_cuts import unfuse_additions
from context_bins.graph_files.topology import downstream, producers, rename, upstream
from context_bins.model.checkpoint import copy_text_files, find_checkpoint, model_ref
from context_bins.model.settings import Settings, model_settings
from context_bins.system.limits import check_space
from context_bins.system.output import staged
from context_bins.system.progress import track
from graph_split.boundaries import layer_starts, waists
from graph_split.exporter import spread
from graph_split.writer import WeightsFile

_PROBES = ((3, 11), (5, 11), (3, 19))  # widths and contexts, enough to see how a size depends on each


def split(
    file: str | Path,
    out: str | Path,
    shards: int,
    *,
    model: str | Path | None = None,
    chunk: int | None = None,
    context: int | None = None,
    adapter: str | Path | None = None,
) -> Path:
    """Write a bundle. Dynamic shapes stay dynamic, with `chunk` and `context` kept as the bundle's defaults."""
    path, out = Path(file), Path(out)
    if path.is_dir():
        raise QnnRunnerError(f"{path} is a folder. Give the .onnx file of a whole model: shards need no cutting.")
    if chunk and context:
        check_lengths(chunk, context)
    if adapter and not model:
        raise QnnRunnerError("--adapter goes with --model, the checkpoint that it is merged into.")
    given = find_checkpoint(model_ref(model, adapter), weights=False) if model else None
    folder = with_the_configs(path.parent)
    stated = genai_settings(folder).over(model_settings(folder))
    stated = stated.over(model_settings(given.folder)) if given else stated
    signature, _ = open_with_encodings(path)
    if calls_binaries(signature):
        raise QnnRunnerError(f"{path} calls context binaries, which cannot be cut. Split it before compiling.")
    if length_inputs(signature):
        context = context or USUAL_SIZES.context
        chunk = chunk or min(USUAL_SIZES.chunk or 1, (context or 2) // 2)
    whole = _Whole(with_fixed_cache(signature, stated.head_size))
    cuts = [whole.starts[layers.start] for layers in spread(len(whole.starts), shards)[1:]]
    files = [path, *weight_files(whole.model, path)]  # not their folder: a bundle may be written beside them
    check_space(out, sum(each.stat().st_size for each in files))
    with staged(out, "split", [*files, given.folder] if given else files) as stage:
        entries, ends = [], list(zip([whole.entry, *cuts], [*cuts, whole.exit], strict=True))
        for shard, (entry, exit) in enumerate(track(ends, "Writing shards"), 1):
            name = f"part_{shard}_of_{shards}"
            onnx.save(whole.part(entry, exit, WeightsFile(stage / f"{name}.data")), stage / f"{name}.onnx")
            entries.append(GraphEntry(shard=shard, file=f"{name}.onnx"))
        copy_text_files([folder, *([given.folder] if given else [])], stage)
        settings = Settings(chunk=chunk, context=context).over(genai_settings(folder))
        made_from = given.ref if given else named_model(folder)[0]
        write_manifest(stage, Manifest(model=made_from, settings=settings, graphs=entries))
    return out


class _Whole:
    def __init__(self, signature: Signature) -> None:
        roles.refuse_unsupported(signature)
        model = load_model(signature.source or Source(signature.path))
        unfuse_additions(model)
        self.signature, self.model = _new_rows_only(signature, model), model
        self.graph = roles.infer_graph(roles.with_shapes(self.signature, *_PROBES[0]), 1)
        self.entry, self.exit = self.graph.entry.name, self.graph.exit.name
        self.stream = waists(model.graph, self.entry, self.exit)
        self.starts = layer_starts(model.graph, self.stream)
        if not self.starts or len(self.starts) != len(self.graph.layers):
            raise QnnRunnerError(
                f"{signature.path} has cache outputs for {len(self.graph.layers)} layers, and {len(self.starts)} "
                "layers on its residual stream. Give a whole decoder that returns each layer's keys and values."
            )
        self._shapes = [self._probe(*probe) for probe in _PROBES]

    def part(self, entry: str, exit: str, weights: WeightsFile) -> onnx.ModelProto:
        graph = self.model.graph
        own = set(downstream(graph, [entry])) - set(downstream(graph, [exit]))
        ports = [port for port in self.graph.cache if port.new.name in own]
        outputs = [exit, *(port.new.name for port in ports)]
        elsewhere = {self.entry, *downstream(graph, [self.entry])} - own - {entry}
        elsewhere |= {port.past.name for port in self.graph.cache if port.past and port not in ports}
        nodes = self._with_own_past(upstream(self._with_shapes_of(elsewhere), outputs, stop=[entry]), ports)
        used = {self.graph.mask and self.graph.mask.name, *(name for node in nodes for name in node.input)}
        inputs = [entry, *(spec.name for spec in self.signature.inputs if spec.name in used and spec.name != entry)]
        tensors = [
            weights.adopt(tensor, self.signature.path.parent) for tensor in graph.initializer if tensor.name in used
        ]
        part = helper.make_graph(nodes, graph.name, [*map(self._edge, inputs)], [*map(self._edge, outputs)], tensors)
        return helper.make_model(
            part,
            opset_imports=self.model.opset_import,
            ir_version=self.model.ir_version,
            functions=self.model.functions,
        )

    def _with_own_past(self, nodes: list[onnx.NodeProto], ports: list[CachePort]) -> list[onnx.NodeProto]:
        """Of another part's cache, only the length can matter, and this part's has the same."""
        own = {port.kind: port.past.name for port in ports if port.past}
        rename(nodes, {port.past.name: own[port.kind] for port in self.graph.cache if port.past and port not in ports})
        return nodes

    def _edge(self, name: str) -> onnx.ValueInfoProto:
        specs = {spec.name: spec for spec in (*self.signature.inputs, *self.signature.outputs)}
        spec = specs.get(name) or TensorSpec(name, self._shape_of_cut(name), self._floats)
        # Sizes that merely look alike to the exporter must not be tied together.
        shape = [f"{name}_{axis}" if size == DYNAMIC else size for axis, size in enumerate(spec.shape)]
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(spec.dtype)), shape)

    def _shape_of_cut(self, name: str) -> tuple[int, ...]:
        sizes = zip(*(self._known(shapes, name) for shapes in self._shapes), strict=True)
        return tuple(each[0] if len(set(each)) == 1 else DYNAMIC for each in sizes)

    @cached_property
    def _floats(self) -> str:
        """Of the residual stream, which need not be those of the logits."""
        kinds = {value.name: value.type.tensor_type.elem_type for value in self._inferred(*_PROBES[0])}
        return "float16" if kinds.get(self.starts[0]) == onnx.TensorProto.FLOAT16 else "float32"

    def _inferred(self, width: int, context: int) -> list[onnx.ValueInfoProto]:
        fixed, light = roles.with_shapes(self.signature, width, context), _without_weights(self.model)
        set_edges(fixed.inputs, fixed.outputs, light)
        light.graph.value_info.extend(_looked_up_rows(light.graph, width))
        inferred = onnx.shape_inference.infer_shapes(light, data_prop=True).graph
        return [*inferred.input, *inferred.value_info]

    def _probe(self, width: int, context: int) -> dict[str, tuple[int, ...]]:
        values = self._inferred(width, context)
        shapes = {value.name: tuple(dim.dim_value for dim in value.type.tensor_type.shape.dim) for value in values}
        # Inference loses track at computed reshapes, but the residual stream keeps one shape.
        return shapes | dict.fromkeys(self.starts, shapes.get(self.starts[0], ()))

    def _known(self, shapes: dict[str, tuple[int, ...]], name: str) -> tuple[int, ...]:
        if not (shape := shapes.get(name)) or 0 in shape:
            raise QnnRunnerError(
                f"{self.signature.path}: the shape of `{name}` cannot be inferred, so it cannot be cut. Check it whole."
            )
        return shape

    def _with_shapes_of(self, elsewhere: set[str]) -> onnx.GraphProto:
        """Dynamic exports read sizes off the ids or the first layer's cache, which a later part does not have."""
        graph = onnx.GraphProto()
        for node in self.model.graph.node:
            needed = node.op_type == "Shape" and node.input[0] in elsewhere
            knowable = needed and all(0 not in shapes.get(node.input[0], (0,)) for shapes in self._shapes)
            graph.node.extend(self._shape_from_mask(node) if knowable else [node])
        return graph

    def _shape_from_mask(self, node: onnx.NodeProto) -> list[onnx.NodeProto]:
        """Every size is a sum of multiples of the width and the context, which the mask's shape holds."""
        limits, out = {attribute.name: attribute.i for attribute in node.attribute}, node.output[0]
        sizes = np.array([shapes[node.input[0]][limits.get("start") : limits.get("end")] for shapes in self._shapes])
        terms = np.linalg.solve([(1, *probe) for probe in _PROBES], sizes).round().astype(np.int64)
        by_axis = np.vstack((np.zeros_like(terms[:1]), terms))  # a row for each axis of the mask
        mask = self.graph.mask.name if self.graph.mask else ""
        return [
            new_node("Constant", [], [f"{out}/terms"], value=numpy_helper.from_array(by_axis)),
            new_node("Shape", [mask], [f"{out}/mask"]),  # 1, 1, width, context
            new_node("MatMul", [f"{out}/mask", f"{out}/terms"], [out]),
        ]


def _looked_up_rows(graph: onnx.GraphProto, width: int) -> Iterator[onnx.ValueInfoProto]:
    """ONNX cannot infer the result of ONNX Runtime's lookup in blocks. Its scales tell the type and the size."""
    stored = {tensor.name: tensor for tensor in graph.initializer}
    for node in (node for node in graph.node if node.op_type == "GatherBlockQuantized"):
        if scales := stored.get(node.input[2]):
            channels = scales.dims[-1] * attributes_of(node).get("block_size", 128)
            yield helper.make_tensor_value_info(node.output[0], scales.data_type, [1, width, channels])


def _without_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    def light(tensor: onnx.TensorProto) -> onnx.TensorProto:
        empty = onnx.TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)
        return tensor if np.prod(tensor.dims) < 64 else empty

    graph = helper.make_graph(model.graph.node, "", [], [], [*map(light, model.graph.initializer)])
    return helper.make_model(
        graph, opset_imports=model.opset_import, ir_version=model.ir_version, functions=model.functions
    )


def _new_rows_only(signature: Signature, model: onnx.ModelProto) -> Signature:
    """transformers returns the past with the new rows appended. Shards return the new rows alone."""
    made_by, inputs, outputs = producers(model.graph), {spec.name: spec for spec in signature.inputs}, []
    for spec in signature.outputs:
        node = made_by[spec.name]
        if names.cache_name(spec.name) and node.op_type == "Concat" and (past := inputs.get(node.input[0])):
            rename(model.graph.node, {spec.name: f"{spec.name}/whole"})
            model.graph.node.append(new_node("Identity", node.input[1:], [spec.name]))
            axis, shape = node.attribute[0].i, list(spec.shape)
            shape[axis] = DYNAMIC if DYNAMIC in (shape[axis], past.shape[axis]) else shape[axis] - past.shape[axis]
            spec = replace(spec, shape=tuple(shape))
        outputs.append(spec)
    return replace(signature, outputs=tuple(outputs))
