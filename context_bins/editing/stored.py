"""A graph's weights, read and written in the form in which the file stores them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
import onnx
from onnx import helper

from context_bins.contract.tensors import Array
from context_bins.editing.model_file import ModelFile
from context_bins.editing.workspace import CannotEdit
from context_bins.graph_files.aimet_qdq import shaped_for_weight
from context_bins.graph_files.integer_weights import is_plainly_packed, plain_forms
from context_bins.graph_files.nodes import attributes_of
from context_bins.graph_files.qdq import DEQUANTIZE, QUANTIZE
from context_bins.graph_files.quant_params import QuantParams
from context_bins.graph_files.topology import downstream, node_label, producers

Use = Literal["matrix", "table", "vector"]
_MOVES = ("Transpose", "Reshape", "Cast", "Identity", "Squeeze", "Unsqueeze")
_PRODUCTS = ("MatMul", "Gemm", "Conv")


class Storage(ABC):
    """One constant, in its own shape."""

    name: str
    shape: tuple[int, ...]

    @property
    @abstractmethod
    def identity(self) -> Hashable:
        """Equal only where the values are, in whichever graph."""

    @abstractmethod
    def read(self) -> Array: ...

    @abstractmethod
    def write(self, values: Array, bits: int | None) -> None:
        """With `bits`, a quantized one gets so many."""

    @abstractmethod
    def quant_params(self) -> QuantParams | None: ...


@dataclass(frozen=True, eq=False)
class Weight:
    """As a node reads it. Its values are [outputs, inputs] for a matrix, and one column for a vector."""

    storage: Storage
    use: Use
    reader: onnx.NodeProto
    is_transposed: bool

    @property
    def input(self) -> str:
        """The tensor that a matrix multiplies."""
        return str(self.reader.input[0])

    @property
    def output(self) -> str:
        return str(self.reader.output[0])

    @property
    def node(self) -> str:
        return node_label(self.reader)

    @property
    def bits(self) -> int:
        params = self.storage.quant_params()
        return params.bits if params else 32

    def grid(self) -> tuple[Array, Array] | None:
        """Each value's step, and what code 0 stands for there. Both are shaped as `read` gives. None in float."""
        params, shape = self.storage.quant_params(), self.storage.shape
        if params is None:
            return None
        by_group = (np.asarray(each, np.float32) for each in (params.scale, -params.scale * params.zero_point))
        step, zero = (np.broadcast_to(params.spread(each, shape), shape) for each in by_group)
        return self._as_read(step), self._as_read(zero)

    def read(self) -> Array:
        return self._as_read(self.storage.read())

    def write(self, values: Array, bits: int | None = None) -> None:
        self.storage.write((values.T if self.is_transposed else values).reshape(self.storage.shape), bits)

    def _as_read(self, stored: Array) -> Array:
        return stored.reshape(self._sides).T if self.is_transposed else stored.reshape(self._sides)

    @property
    def _sides(self) -> list[int]:
        return [-1, 1] if self.use == "vector" else [size for size in self.storage.shape if size > 1]


class KeptWeight(Weight):
    """Read once, for work that holds all the values anyway. They are not to be written to."""

    @classmethod
    def of(cls, weight: Weight) -> "KeptWeight":
        return cls(weight.storage, weight.use, weight.reader, weight.is_transposed)

    def read(self) -> Array:
        return self._values

    @cached_property
    def _values(self) -> Array:
        return np.ascontiguousarray(super().read())


def weights_of(file: ModelFile) -> Iterator[Weight]:
    """In the order in which the graph first reads them."""
    inputs = [value.name for value in file.graph.input if value.name not in file.constants]
    varying, made_by, seen = {*inputs, *downstream(file.graph, inputs)}, producers(file.graph), set()
    plain = plain_forms(file.graph, file.constants)
    for node in (node for node in file.graph.node if not varying.isdisjoint(node.input)):
        if form := plain.get(node.output[0]):
            is_a_product = form.reader.op_type == "MatMul"
            codes = _Codes(file, form.dequantize, None)
            yield Weight(codes, "matrix" if is_a_product else "table", form.reader, is_a_product)
            continue
        if node.op_type in ("MatMulNBits", "GatherBlockQuantized"):
            yield from _packed_weight(file, made_by, node) if is_plainly_packed(node, file.constants) else ()
            continue
        for index, name in enumerate(node.input if node.op_type not in (QUANTIZE, DEQUANTIZE) else ()):
            weight = None if name in varying else _weight(file, made_by, node, index)
            if weight and (weight.storage.name, weight.use) not in seen:
                seen.add((weight.storage.name, weight.use))
                yield weight


def storage_of(
    file: ModelFile, made_by: dict[str, onnx.NodeProto], name: str, reader: onnx.NodeProto
) -> Storage | None:
    node = made_by.get(name)
    if name in file.constants:
        is_float = "FLOAT" in onnx.TensorProto.DataType.Name(file.constants[name].data_type)
        return _Float(file, name, reader) if is_float else None
    if node is None or node.op_type != DEQUANTIZE:
        return None
    before = made_by.get(node.input[0])
    quantize = before if before and before.op_type == QUANTIZE else None
    return _Codes(file, node, quantize) if set((quantize or node).input) <= file.constants.keys() else None


def _weight(file: ModelFile, made_by: dict[str, onnx.NodeProto], node: onnx.NodeProto, index: int) -> Weight | None:
    name, flips = node.input[index], 0
    while name not in file.constants and name in made_by and made_by[name].op_type in _MOVES:
        flips += made_by[name].op_type == "Transpose"
        name = made_by[name].input[0]
    storage = storage_of(file, made_by, name, node)
    if storage is None and (codes := _transposed_codes(file, made_by, name)):
        storage, flips = codes, flips + 1
    rank = sum(size > 1 for size in storage.shape) if storage else 0
    if storage and rank == 1:
        return Weight(storage, "vector", node, False)
    if storage and rank == 2 and node.op_type in _PRODUCTS and index == 1:
        is_by_output = node.op_type == "Conv" or bool(attributes_of(node).get("transB"))
        return Weight(storage, "matrix", node, is_by_output == bool(flips % 2))
    return Weight(storage, "table", node, bool(flips % 2)) if storage and rank == 2 else None


def _transposed_codes(file: ModelFile, made_by: dict[str, onnx.NodeProto], name: str) -> Storage | None:
    """A tied head may take the table's codes, transposed, with their one scale."""
    node = made_by.get(name)
    before = made_by.get(node.input[0]) if node and node.op_type == DEQUANTIZE else None
    if not (node and before and before.op_type == "Transpose"):
        return None
    operands = [before.input[0], *node.input[1:]]
    is_plain = set(operands) <= file.constants.keys() and math.prod(file.constants[operands[1]].dims) == 1
    return _Codes(file, helper.make_node(DEQUANTIZE, operands, node.output), None) if is_plain else None


class _Float(Storage):
    """It may have one of AIMET's encodings."""

    def __init__(self, file: ModelFile, name: str, reader: onnx.NodeProto) -> None:
        self._file, self._reader = file, reader
        self.name, self.shape = name, tuple(file.constants[name].dims)

    @property
    def identity(self) -> Hashable:
        return self._file.identity(self.name)

    def read(self) -> Array:
        return np.require(self._file.value(self.name), np.float32, ("W",))

    def write(self, values: Array, bits: int | None) -> None:
        file, old = self._file, self.quant_params()
        file.set_value(self.name, values.astype(_dtype_of(file, self.name)))
        if old is None or file.encodings is None:
            return
        new = old.suiting(values, bits)
        if np.array_equal(new.scale, old.scale):
            return
        if old.block:  # blocks may share their channel's scale, so they give way to 8 bits for each channel
            channels = values.shape[1 - old.axis]
            new = QuantParams(8, np.zeros(channels, np.float32), np.full(channels, 128), 1 - old.axis).suiting(values)
        file.encodings.set(self.name, new.bits, new.scale, new.zero_point, new.axis)

    def quant_params(self) -> QuantParams | None:
        encoding = self._file.encodings.as_read.get(self.name) if self._file.encodings else None
        if encoding is None:
            return None
        return shaped_for_weight(encoding, self.shape, self._reader, self._file.source.path).quant_params


class _Codes(Storage):
    """Behind a DequantizeLinear: as codes, or as floats that a QuantizeLinear rounds."""

    def __init__(self, file: ModelFile, dequantize: onnx.NodeProto, quantize: onnx.NodeProto | None) -> None:
        self._file, self._node, self._quantize = file, dequantize, quantize
        self.name = (quantize or dequantize).input[0]
        self.shape = tuple(file.constants[self.name].dims)
        self._zero_point = "".join(dequantize.input[2:])
        typed = self._zero_point or (None if quantize else self.name)
        type_name = onnx.TensorProto.DataType.Name(file.constants[typed].data_type) if typed else "UINT8"
        self._is_signed, self._bits = type_name.startswith("INT"), int(type_name.partition("INT")[2] or 0)

    @property
    def identity(self) -> Hashable:
        return self._file.identity(self.name, *self._node.input[1:]), str(self._node.attribute)

    def read(self) -> Array:
        stored, params = self._file.value(self.name), self.quant_params()
        if self._quantize:
            return params.real(params.codes(stored))
        return replace(params, zero_point=params.zero_point - self._is_signed * params.middle).real(stored)

    def write(self, values: Array, bits: int | None) -> None:
        file, old = self._file, self.quant_params()
        new = old if old.bits > 16 else old.suiting(values, bits)  # a 32-bit bias has its product's scale
        kind = getattr(onnx.TensorProto, f"{'' if self._is_signed else 'U'}INT{new.bits}")
        dtype, shift = helper.tensor_dtype_to_np_dtype(kind), self._is_signed * new.middle
        stored = (
            values.astype(_dtype_of(file, self.name)) if self._quantize else (new.codes(values) - shift).astype(dtype)
        )
        file.set_value(self.name, stored)
        if not np.array_equal(new.scale, old.scale):
            self._set(1, new.scale)
        if new.bits != old.bits or not np.array_equal(new.zero_point, old.zero_point):
            self._set(2, (new.zero_point - shift).astype(dtype))

    def quant_params(self) -> QuantParams:
        scale, layout = self._file.value(self._node.input[1]), attributes_of(self._node)
        zero_point = self._file.value(self._zero_point).astype(np.int64) if self._zero_point else 0
        unsigned = np.broadcast_to(zero_point + self._is_signed * 2 ** (self._bits - 1), scale.shape)
        return QuantParams(self._bits, scale, unsigned, layout.get("axis", 1), layout.get("block_size", 0))

    def _set(self, index: int, values: Array) -> None:
        """A scale or zero point that other weights share is left to them."""
        own, old = [*filter(None, (self._node, self._quantize))], "".join(self._node.input[index : index + 1])
        readers = [node for node in self._file.graph.node if old in node.input]
        is_implied = self._node not in self._file.graph.node  # it stands for every reader of these codes
        if old and (is_implied or len(readers) == len(own)):
            self._file.set_value(old, values)
            return
        if is_implied:
            raise CannotEdit(f"{self.name} has no zero point to change. Export it again.")
        new = self._file.constant(values, values.dtype)
        for node in own:
            node.input[index : index + 1] = [new]


class _Packed(Storage):
    """ONNX Runtime's blocks along each row, with two codes a byte at 4 bits."""

    def __init__(self, file: ModelFile, node: onnx.NodeProto, codes: str, shape: tuple[int, int]) -> None:
        self._file, self._node, sizes = file, node, attributes_of(node)
        self.name, self.shape = codes, shape
        self._scales, self._zeros = [*node.input[2:4], ""][:2]
        self._bits, self._block = sizes.get("bits", 4), sizes.get("block_size", 128)
        self._blocks = math.ceil(shape[1] / self._block)

    @property
    def identity(self) -> Hashable:
        return self._file.identity(self.name, self._scales, self._zeros), str(self._node.attribute)

    def read(self) -> Array:
        return self.quant_params().real(self._unpacked(self.name)[:, : self.shape[1]])

    def write(self, values: Array, bits: int | None) -> None:
        file, new = self._file, self.quant_params().suiting(values, bits)
        codes = np.pad(new.codes(values), ((0, 0), (0, -self.shape[1] % self._block)))
        file.set_value(self.name, _packed(codes, new.bits).reshape(*file.constants[self.name].dims[:-1], -1))
        file.set_value(self._scales, new.scale.reshape(file.constants[self._scales].dims))
        if self._zeros:
            zeros = _packed(new.zero_point, new.bits)
            file.set_value(self._zeros, zeros if len(file.constants[self._zeros].dims) > 1 else zeros.ravel())
        set_attribute(self._node, "bits", new.bits)

    def quant_params(self) -> QuantParams:
        scale = self._file.value(self._scales).reshape(-1, self._blocks)
        zeros = self._unpacked(self._zeros)[:, : self._blocks] if self._zeros else 2 ** (self._bits - 1)
        return QuantParams(self._bits, scale, np.full(scale.shape, zeros, np.int32), 1, self._block)

    def _unpacked(self, name: str) -> Array:
        packed = self._file.value(name).reshape(self.shape[0], -1)
        return packed if self._bits == 8 else np.stack((packed & 15, packed >> 4), axis=-1).reshape(len(packed), -1)


def _packed_weight(file: ModelFile, made_by: dict[str, onnx.NodeProto], node: onnx.NodeProto) -> Iterator[Weight]:
    """A tied model looks its tokens up in the head's own bytes, reshaped."""
    sizes, before = attributes_of(node), made_by.get(node.input[0])
    name = before.input[0] if before and before.op_type == "Reshape" else node.input[0]
    if node.op_type == "MatMulNBits":
        yield Weight(_Packed(file, node, node.input[1], (sizes["N"], sizes["K"])), "matrix", node, False)
    elif name in file.constants:
        rows, *others = file.constants[name].dims
        shape = rows, math.prod(others) * 8 // sizes.get("bits", 4)
        yield Weight(_Packed(file, node, name, shape), "table", node, False)


def _packed(codes: Array, bits: int) -> Array:
    if bits == 8:
        return codes.astype(np.uint8)
    even = np.pad(codes, ((0, 0), (0, codes.shape[1] % 2)))
    return np.asarray(even[:, ::2] | even[:, 1::2] << 4, np.uint8)


def _dtype_of(file: ModelFile, name: str) -> np.dtype[np.generic]:
    return helper.tensor_dtype_to_np_dtype(file.constants[name].data_type)


def set_attribute(node: onnx.NodeProto, name: str, value: float) -> None:
    old = next((each for each in node.attribute if each.name == name), None) or node.attribute.add()
    old.CopyFrom(helper.make_attribute(name, value))
