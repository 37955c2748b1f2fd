"""Graphs whose cache grows with every call, as onnxruntime-genai, Olive and optimum export them.

They take a past of exactly the earlier tokens, are told its length in some way, and return the whole cache. A few nodes
at their edges, added at load time, let them stand where a static shard does. All between stays as it was exported.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import onnx
from onnx import helper

from context_bins.contract import names
from context_bins.contract.graphs import Signature
from context_bins.contract.tensors import DYNAMIC, TensorSpec
from context_bins.findings import Finding, QnnRunnerError
from context_bins.graph_files.nodes import NodeTape
from context_bins.graph_files.onnx_files import value_info
from context_bins.graph_files.topology import rename

_MASK = TensorSpec("attention_mask", (1, 1, DYNAMIC, DYNAMIC), "float32")
_POSITIONS = TensorSpec("position_ids", (1, DYNAMIC), "int64")
_TIME = 2  # the axis of the cache
NOTE = Finding(
    "These graphs take a cache that grows, and return all of it. To run them with fixed shapes, "
    "a few nodes are added at their inputs and outputs. The files are not changed."
)


def length_inputs(signature: Signature) -> list[TensorSpec]:
    """Those that tell such a graph how many tokens there are. Empty for any other graph."""
    roles = {spec: names.side_role(signature.usual_name(spec)) for spec in signature.inputs}
    pasts = [spec for spec in signature.inputs if names.cache_name(signature.usual_name(spec))]
    if signature.source is None or not pasts or any(spec.shape[_TIME : _TIME + 1] != (DYNAMIC,) for spec in pasts):
        return []
    flat_masks = [spec for spec, role in roles.items() if role == "mask" and len(spec.shape) == 2]
    return flat_masks + [spec for spec, role in roles.items() if role in ("last slot", "total length")]


def with_fixed_cache(signature: Signature, head_size: int | None) -> Signature:
    lengths = length_inputs(signature)
    if not lengths or signature.source is None:
        return signature

    def sized(spec: TensorSpec) -> TensorSpec:
        if not names.cache_name(signature.usual_name(spec)) or spec.shape[-1] != DYNAMIC:
            return spec
        if head_size is None:
            raise QnnRunnerError(
                f"{signature.path} leaves the size of a head open. Keep genai_config.json beside it, or pass --model."
            )
        return replace(spec, shape=(*spec.shape[:-1], head_size))

    own = [spec for spec in signature.inputs if names.side_role(signature.usual_name(spec)) == "positions"]
    kept = [sized(spec) for spec in signature.inputs if spec not in lengths]
    inputs = (*kept, _MASK, *([] if own else [_POSITIONS]))
    fixed = replace(signature, inputs=inputs, outputs=tuple(map(sized, signature.outputs)))
    edit = partial(_add_edges, fixed, lengths, (own or [_POSITIONS])[0].name)
    return replace(fixed, source=signature.source.edited(edit), notes=(*signature.notes, NOTE))


def _edge_tape(graph: onnx.GraphProto) -> NodeTape:
    return NodeTape(graph, lambda op, place: f"edge/{len(graph.initializer)}/{place}/{op}", "edge/{}".format)


def _add_edges(signature: Signature, lengths: list[TensorSpec], positions: str, model: onnx.ModelProto) -> None:
    """The first row's position is the number of earlier tokens. Padding counts as tokens, which no real row sees."""
    graph = model.graph
    before, after = _edge_tape(graph), _edge_tape(graph)
    pasts, presents = (
        [spec.name for spec in side if names.cache_name(signature.usual_name(spec))]
        for side in (signature.inputs, signature.outputs)
    )
    rename(graph.node, {name: f"{name}/grown" for name in (*pasts, *presents, *(spec.name for spec in lengths))})
    first_position = before("Reshape", before("Slice", positions, [0], [1], [1]), [1])
    earlier = before("Cast", first_position, to=onnx.TensorProto.INT64)
    total = before("Add", earlier, before("Slice", before("Shape", positions), [1], [2]))
    for spec in lengths:
        value = _length_as(before, names.side_role(signature.usual_name(spec)), len(spec.shape), total)
        before("Cast", value, out=f"{spec.name}/grown", to=helper.np_dtype_to_tensor_dtype(np.dtype(spec.dtype)))
    for name in pasts:
        before("Slice", name, [0], earlier, [_TIME], out=f"{name}/grown")
    for name in presents:
        after("Slice", f"{name}/grown", earlier, total, [_TIME], out=name)
    nodes = [*before.nodes, *graph.node, *after.nodes]
    inputs, outputs = ([*map(value_info, side)] for side in (signature.inputs, signature.outputs))
    graph.CopyFrom(helper.make_graph(nodes, graph.name, inputs, outputs, graph.initializer))


def _length_as(add: NodeTape, role: str | None, rank: int, total: str) -> str:
    if role == "mask":
        return add("Expand", [1], add("Concat", [1], total, axis=0))
    return add("Reshape", add("Sub", total, [1]) if role == "last slot" else total, [1] * rank)
