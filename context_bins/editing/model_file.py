"""An ONNX file as it is on disk, open for editing, with its weights and AIMET's encodings."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from context_bins.contract.graphs import Source
from context_bins.contract.tensors import Array
from context_bins.editing.encodings_file import EncodingsFile
from context_bins.editing.workspace import Workspace
from context_bins.graph_files.nodes import new_node
from context_bins.graph_files.onnx_files import constants, load_model, load_to_read, raw_bytes, tensor_value
from context_bins.graph_files.topology import producers, upstream
from context_bins.system.files import file_identity


class _WeightsFiles:
    """Graphs share these. So old bytes stay in place until every graph has been read, and new ones are stored once."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._due: dict[tuple[Path, int], bytes] = {}
        self._appended: dict[tuple[Path, bytes], int] = {}

    def store(self, path: Path, old_offset: int, old_length: int, data: bytes) -> int:
        """The offset that it gets."""
        if len(data) == old_length and self._due.setdefault((path, old_offset), data) == data:
            return old_offset
        key = path, hashlib.sha256(data).digest()
        if key not in self._appended:
            self._appended[key] = self._workspace.append(path, data)
        return self._appended[key]

    def save(self) -> None:
        for (path, offset), data in self._due.items():
            self._workspace.overwrite(path, offset, data)


class ModelFile:
    def __init__(self, source: Source, model: onnx.ModelProto, weights: _WeightsFiles | None) -> None:
        self.source, self.model, self._weights = source, model, weights
        self.graph, self.constants = model.graph, constants(model.graph)
        self.encodings = EncodingsFile(source.encodings) if source.encodings else None
        self._taken = self._names()

    @classmethod
    def as_loaded(cls, source: Source) -> "ModelFile":
        """For reading alone. It has the edits that are made at load time, and with them AIMET's encodings."""
        return cls(replace(source, encodings=None), load_to_read(source), None)

    @property
    def opset(self) -> int:
        return next(each.version for each in self.model.opset_import if each.domain in ("", "ai.onnx"))

    @property
    def constant_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(tensor.dims) for name, tensor in self.constants.items()}

    def value(self, name: str) -> Array:
        return tensor_value(self.constants[name], self.source.path.parent)

    def identity(self, *names: str) -> bytes:
        """Of those constants' values. What lies in another file goes by its place there, and is not read."""
        digest = hashlib.sha256()
        for tensor in (self.constants[name] for name in names if name):
            digest.update(tensor.SerializeToString())
            if uses_external_data(tensor):
                digest.update(file_identity(self.source.path.parent / ExternalDataInfo(tensor).location).encode())
        return digest.digest()

    def set_value(self, name: str, values: Array) -> None:
        """It stays in the file that it was in."""
        tensor = self.constants[name]
        new = numpy_helper.from_array(np.array(values, order="C"), tensor.name)
        if self._weights and uses_external_data(tensor):
            old, folder = ExternalDataInfo(tensor), self.source.path.parent
            length = old.length or len(raw_bytes(tensor, folder))
            offset = self._weights.store(folder / old.location, old.offset or 0, length, new.raw_data)
            if offset == (old.offset or 0) and (new.dims, new.data_type) == (tensor.dims, tensor.data_type):
                return
            onnx.external_data_helper.set_external_data(new, old.location, offset, len(new.raw_data))
            new.ClearField("raw_data")
        tensor.CopyFrom(new)
        _remove(self.graph.value_info, lambda value: value.name == name)

    def constant(self, values: Any, dtype: Any = np.float32) -> str:
        name = self._new_name("constant")
        self.graph.initializer.append(numpy_helper.from_array(np.array(values, dtype), name))
        self.constants[name] = self.graph.initializer[-1]
        return name

    def add(self, op: str, *inputs: str, out: str = "", domain: str = "", **attributes: Any) -> str:
        """A node, just after the last one that gives it an input."""
        name = self._new_name(op)
        place = max(
            (at + 1 for at, node in enumerate(self.graph.node) if (set(inputs) - {""}) & set(node.output)), default=0
        )
        self.graph.node.insert(place, new_node(op, inputs, [out or name], name, domain, **attributes))
        if domain and all(each.domain != domain for each in self.model.opset_import):
            self.model.opset_import.append(helper.make_opsetid(domain, 1))
        return out or name

    def take_over(self, tensor: str) -> str:
        """Gives the tensor's present value a new name, so that another node can write the old one."""
        node, before = producers(self.graph)[tensor], self._new_name("before")
        node.output[list(node.output).index(tensor)] = before
        return before

    def edit(self, change: Callable[["ModelFile"], None], workspace: Workspace) -> None:
        """And save it. What the change has left unused is dropped."""
        digest, unused = self._current_digest(), self._names() - self._in_use()
        change(self)
        if self._current_digest() != digest:
            self._drop(self._names() - self._in_use() - unused)
            workspace.make_way(self.source.path).write_bytes(self.model.SerializeToString())
        if self.encodings:
            self.encodings.save(workspace)

    def _drop(self, names: set[str]) -> None:
        _remove(self.graph.node, lambda node: names.issuperset(filter(None, node.output)))
        _remove(self.graph.initializer, lambda tensor: tensor.name in names)
        _remove(self.graph.value_info, lambda value: value.name in names)
        if self.encodings:
            self.encodings.keep_only(self._names())

    def _names(self) -> set[str]:
        return {*producers(self.graph), *constants(self.graph), *(value.name for value in self.graph.input)}

    def _in_use(self) -> set[str]:
        nodes = upstream(self.graph, [value.name for value in self.graph.output])
        within = (each for node in nodes for each in (node, *_subgraph_nodes(node)))
        inputs = (value.name for value in self.graph.input)
        return {*inputs, *(name for node in within for name in (*node.input, *node.output))}

    def _new_name(self, what: str) -> str:
        names = (f"fix/{number}/{what}" for number in range(len(self._taken), 2 * len(self._taken) + 1))
        name = next(name for name in names if name not in self._taken)
        self._taken.add(name)
        return name

    def _current_digest(self) -> bytes:
        return hashlib.sha256(self.model.SerializeToString()).digest()


def _subgraph_nodes(node: onnx.NodeProto) -> Iterable[onnx.NodeProto]:
    for inner in (each for attribute in node.attribute for each in attribute.g.node):
        yield from (inner, *_subgraph_nodes(inner))


def _remove(field: Any, is_due: Callable[[Any], bool]) -> None:
    for index in reversed([index for index, each in enumerate(field) if is_due(each)]):
        del field[index]


def edit_files(workspace: Workspace, sources: Sequence[Source], edit: Callable[[ModelFile], None]) -> None:
    """Each file once. One that the edit leaves as it is, is not written."""
    weights = _WeightsFiles(workspace)
    for source in {source.path: source for source in sources}.values():
        ModelFile(source, load_model(Source(source.path)), weights).edit(edit, workspace)
    weights.save()
