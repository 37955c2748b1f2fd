"""A load-time edit that lets a graph take just the first slots of its cache, and attend over those alone."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx import numpy_helper

from context_bins.contract.graphs import Graph
from context_bins.contract.tensors import TensorSpec
from context_bins.graph_files.nodes import new_node

_MASK, _SIZES = "short_cache/mask", "short_cache/sizes"

Readers = Mapping[str, Sequence[onnx.NodeProto]]


def allow_a_short_cache(model: onnx.ModelProto, graph: Graph) -> bool:
    """False, and nothing is changed, unless every layer attends as our own float exports do."""
    pasts = {port.past.name: port for port in graph.cache if port.past}
    mask, nodes = graph.mask, model.graph
    if not pasts or len(graph.groups) != 1 or graph.index or mask is None or mask.dtype != "float32":
        return False
    readers = defaultdict(list)
    for node in nodes.node:
        for name in node.input:
            readers[name].append(node)
    keys, values = ([name for name, port in pasts.items() if port.kind == kind] for kind in ("key", "value"))
    layers = [_attention(readers, key, value, mask.name) for key, value in zip(keys, values, strict=True)]
    if None in layers or len(layers) != len(readers[mask.name]):
        return False
    for add, split in filter(None, layers):
        add.input[1], split.input[1] = _MASK, _SIZES
    for value in (value for value in nodes.input if value.name in pasts):
        value.type.tensor_type.shape.dim[pasts[value.name].time_axis].dim_param = "slots"
    del nodes.value_info[:]
    _add_the_short_mask(nodes, mask, graph.slots, keys[0], pasts[keys[0]].time_axis)
    return True


def _attention(readers: Readers, key: str, value: str, mask: str) -> tuple[onnx.NodeProto, onnx.NodeProto] | None:
    """The nodes that add the mask and that split the weights, if the past takes no other way than the usual one."""
    way, tensor = [], key
    for op_type, place in (("MatMul", 1), ("Concat", 0), ("Add", 0), ("Softmax", 0), ("Split", 0), ("MatMul", 0)):
        if [(node.op_type, list(node.input).index(tensor)) for node in readers[tensor]] != [(op_type, place)]:
            return None
        way.append(readers[tensor][0])
        tensor = way[-1].output[0]
    _, _, add, _, split, product = way
    is_usual = add.input[1] == mask and len(split.input) == len(split.output) == 2 and readers[value] == [product]
    return (add, split) if is_usual else None


def _add_the_short_mask(nodes: onnx.GraphProto, mask: TensorSpec, slots: int, past: str, time_axis: int) -> None:
    """Its columns for the slots that were fed, and then those for the call's own rows."""
    numbers = {"zero": 0, "last": -1, "slots": slots, "columns": mask.shape[-1], "width": mask.shape[-1] - slots}
    zero, last, all_slots, columns, width = names = [f"short_cache/{name}" for name in numbers]
    for name, number in zip(names, numbers.values(), strict=True):
        nodes.initializer.append(numpy_helper.from_array(np.array([number], np.int64), name))
    fed, on_past, on_new = (f"short_cache/{name}" for name in ("fed", "on_past", "on_new"))
    added = [
        new_node("Shape", [past], [fed], start=time_axis, end=time_axis + 1),
        new_node("Slice", [mask.name, zero, fed, last], [on_past]),
        new_node("Slice", [mask.name, all_slots, columns, last], [on_new]),
        new_node("Concat", [on_past, on_new], [_MASK], axis=-1),
        new_node("Concat", [fed, width], [_SIZES], axis=0),
    ]
    for node in reversed(added):
        nodes.node.insert(0, node)
