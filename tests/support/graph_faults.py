"""Faults planted in a copy of a bundle's ONNX files."""

import shutil
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.external_data_helper import load_external_data_for_tensor, uses_external_data

from context_bins.graph_files.onnx_files import edited
from qnn_runner import OrtBackend
from qnn_runner.backends.protocol import Call

_loaded_from = Path()


def edited_copy(bundle, out, edit, files="*.onnx"):
    """`edit` gets each matching model, and says whether it changed anything."""
    global _loaded_from
    shutil.copytree(bundle, out)
    changed = 0
    for path in sorted(file for file in out.rglob(files) if file.is_file()):
        model, _loaded_from = onnx.load(path, load_external_data=False), path.parent
        if edit(model):
            path.write_bytes(model.SerializeToString())
            changed += 1
    assert changed, "the fault was not planted"
    return out


def value_of(tensor):
    copy = onnx.TensorProto()
    copy.CopyFrom(tensor)
    if uses_external_data(copy):
        load_external_data_for_tensor(copy, str(_loaded_from))
        copy.data_location = onnx.TensorProto.DEFAULT
    return numpy_helper.to_array(copy)


def set_value(tensor, value):
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    tensor.CopyFrom(numpy_helper.from_array(np.array(value, dtype, order="C"), tensor.name))


def change_weight(name, change):
    def edit(model):
        tensors = [tensor for tensor in model.graph.initializer if tensor.name == name]
        for tensor in tensors:
            set_value(tensor, change(value_of(tensor)))
        return bool(tensors)

    return edit


def replace_matrix(right, wrong):
    """Wherever a graph holds blocks of the rows of `right`, [outputs, inputs], under whatever name."""

    def edit(model):
        changed = False
        for tensor in model.graph.initializer:
            if (
                len(tensor.dims) == 2
                and tensor.dims[0] == right.shape[1]
                and len(right) % (size := tensor.dims[1]) == 0
            ):
                value = value_of(tensor).T
                for start in (
                    start for start in range(0, len(right), size) if np.array_equal(value, right[start:][:size])
                ):
                    set_value(tensor, wrong[start:][:size].T)
                    changed = True
        return changed

    return edit


def add_constant(model, value):
    model.graph.initializer.append(numpy_helper.from_array(np.array(value), f"planted{len(model.graph.initializer)}"))
    return model.graph.initializer[-1].name


def insert_after(model, tensor, op, *constants, **attributes):
    """Put one more node between a tensor and all that read it."""
    index, node = next((index, node) for index, node in enumerate(model.graph.node) if tensor in node.output)
    node.output[list(node.output).index(tensor)] = before = f"{tensor}/before"
    inputs = [before, *(add_constant(model, each) for each in constants)]
    model.graph.node.insert(index + 1, helper.make_node(op, inputs, [tensor], **attributes))


def other_epsilon(epsilon):
    def edit(model):
        for attribute in (a for node in model.graph.node for a in node.attribute if a.name == "epsilon"):
            attribute.f = epsilon
        return True

    return edit


def other_scale(head_size, factor):
    def edit(model):
        for tensor in model.graph.initializer:
            if not tensor.dims and tensor.data_type == 1 and value_of(tensor) == np.float32(head_size**-0.5):
                set_value(tensor, factor * head_size**-0.5)
        return True

    return edit


def other_activation(op, **attributes):
    def edit(model):
        gates = {node.output[0] for node in model.graph.node if node.op_type == "Sigmoid"}
        for node in model.graph.node:
            if node.op_type == "Mul" and node.input[1] in gates:
                node.CopyFrom(helper.make_node(op, node.input[:1], node.output, node.name, **attributes))
        return True

    return edit


def adjacent_pairs(head_size):
    order = np.concatenate((np.arange(0, head_size, 2), np.arange(1, head_size, 2)))

    def edit(model):
        nodes = list(model.graph.node)
        for node in (node for node in nodes if node.op_type == "RotaryEmbedding"):
            node.attribute.append(helper.make_attribute("interleaved", 1))
        halves = {node.input[0] for node in nodes if node.op_type == "Mul" and "position_ids_cos" in node.input[1]}
        differences = {node.output[0] for node in nodes if node.op_type == "Sub"}
        splits = [node.input[0] for node in nodes if node.op_type == "Split" and node.output[0] in halves]
        joins = [node.output[0] for node in nodes if node.op_type == "Concat" and node.input[0] in differences]
        for tensors, indices in ((splits, order), (joins, np.argsort(order))):
            for tensor in tensors:
                insert_after(model, tensor, "Gather", indices, axis=-1)
        return True

    return edit


def tiled_heads(heads, kv_heads, head_size):
    """In our own graphs: query head i reads cache head i mod H."""
    order = np.arange(heads * head_size).reshape(-1, kv_heads, head_size).swapaxes(0, 1).ravel()

    def edit(model):
        queries = [node.output[0] for node in model.graph.node if node.output[0].endswith("q_proj")]
        for query in queries:
            heads_in = next(node for node in model.graph.node if query in node.input).output[0]
            merged = next(n for n in model.graph.node if n.output[0] == query.replace("q_proj", "o_proj")).input[0]
            _regroup(model, heads_in, order)
            insert_after(model, merged, "Gather", np.argsort(order), axis=-1)
        return True

    return edit


def _regroup(model, heads_in, order):
    index, reshape = next((i, node) for i, node in enumerate(model.graph.node) if node.output[0] == heads_in)
    gather = helper.make_node("Gather", [reshape.input[0], add_constant(model, order)], [f"{heads_in}/tiled"], axis=-1)
    reshape.input[0] = gather.output[0]
    model.graph.node.insert(index, gather)


class BrokenKernel(OrtBackend):
    """A stand-in for a backend with a bug: the node that writes `tensor` is off by a share of its values."""

    name = "broken"

    def __init__(self, tensor, share):
        super().__init__(1)
        self._tensor, self._share, self._graphs = tensor, share, {}

    def run(self, calls):
        for call in calls:
            if call.graph not in self._graphs:
                self._graphs[call.graph] = edited(call.graph, self._break)
            super().run([Call(self._graphs[call.graph], call.buffers)])

    def _break(self, model):
        if any(self._tensor in node.output for node in model.graph.node):
            insert_after(model, self._tensor, "LeakyRelu", alpha=1 + self._share)


def noise(share, seed=0):
    return lambda value: value + share * value.std() * np.random.default_rng(seed).standard_normal(value.shape)
