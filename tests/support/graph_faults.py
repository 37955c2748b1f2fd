"""Faults planted in a copy of a bundle's ONNX files."""

import shutil

import numpy as np
import onnx
from onnx import numpy_helper


def edited_copy(bundle, out, edit, files="*.onnx"):
    """`edit` gets each matching model with its weights loaded, and says whether it changed anything."""
    shutil.copytree(bundle, out)
    changed = 0
    for path in sorted(file for file in out.rglob(files) if file.is_file()):
        model = onnx.load(path)
        if edit(model):
            onnx.save(model, path)
            changed += 1
    assert changed, "the fault was not planted"
    return out


def change_weight(name, change):
    def edit(model):
        tensors = [tensor for tensor in model.graph.initializer if tensor.name == name]
        for tensor in tensors:
            value = numpy_helper.to_array(tensor)
            tensor.CopyFrom(numpy_helper.from_array(np.ascontiguousarray(change(value), value.dtype), name))
        return bool(tensors)

    return edit


def noise(share, seed=0):
    return lambda value: value + share * value.std() * np.random.default_rng(seed).standard_normal(value.shape)
