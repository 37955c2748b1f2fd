"""PyTorch's operators as ONNX nodes. Shapes are static, so whatever depends on no input is simply computed."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from context_bins.decoder.skeleton import Unsupported
from context_bins.editing.softplus import softplus
from graph_split.tracing.tape import Tape

_SAME_VALUES = ("alias", "clone", "contiguous", "detach", "lift_fresh", "to", "_to_copy")
_RESHAPES = ("_unsafe_view", "flatten", "reshape", "squeeze", "unsqueeze", "view")
_SHAPE_ONLY = ("empty_like", "full_like", "new_empty", "new_full", "new_ones", "new_zeros", "ones_like", "zeros_like")
_BY_ELEMENT = {
    **{"abs": "Abs", "exp": "Exp", "neg": "Neg", "relu": "Relu", "sigmoid": "Sigmoid", "sqrt": "Sqrt", "tanh": "Tanh"},
    **{"add": "Add", "div": "Div", "mul": "Mul", "sub": "Sub", "maximum": "Max", "minimum": "Min"},
    **{"gt": "Greater", "lt": "Less", "where": "Where", "bmm": "MatMul", "mm": "MatMul"},
}


class Recording(TorchDispatchMode):
    """While it is entered, every operator on a varying tensor is written to the tape."""

    def __init__(self, tape: Tape) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tape = tape

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        tape, options = self._tape, kwargs or {}
        name = func.overloadpacket.__name__
        if name in _SHAPE_ONLY or not any(map(tape.varies, tree_leaves((args, options)))):
            return func(*args, **options)
        write = _Operators(tape).find("softmax" if name == "_softmax" else name.removesuffix("_"))
        result = func(*args, **options)
        results = list(result) if isinstance(result, list | tuple) else [result]
        names = write(results, *args, **options)
        if name.endswith("_"):
            tape.written_over(result)
        for tensor, made in zip(results, [names] if isinstance(names, str) else names, strict=False):
            tape.bind(tensor, made)
        return result


class _Operators:
    """A method for each, which gets the results, for their shapes, and then the operator's own arguments."""

    def __init__(self, tape: Tape) -> None:
        self._tape, self._graph = tape, tape.graph

    def find(self, name: str) -> Callable[..., str | list[str]]:
        if name in _BY_ELEMENT:
            return lambda _, *operands, **options: self._by_element(name, *operands, **options)
        if name in (*_SAME_VALUES, *_RESHAPES):
            return self._reshaped
        if name.startswith("_") or name == "find" or not hasattr(self, name):
            raise Unsupported(f"{self._tape.module} uses PyTorch's `{name}`, which has no static form here")
        method: Callable[..., str | list[str]] = getattr(self, name)
        return method

    def _node(self, op: str, *operands: Tensor | float | str, **attributes: Any) -> str:
        names = (each if isinstance(each, str) else self._tape.name_of(each) for each in operands)
        return self._graph.node(self._tape.module, op, *names, **attributes)

    def _shaped(self, name: str, result: Tensor) -> str:
        return self._graph.reshape(self._tape.module, name, *result.shape)

    def _by_element(self, name: str, *operands: Any, alpha: float = 1, rounding_mode: str | None = None) -> str:
        if alpha != 1 or rounding_mode:
            raise Unsupported(f"{self._tape.module} uses PyTorch's `{name}` with an option that has no form here")
        if name == "where" and not self._tape.varies(operands[0]) and not operands[0].any():
            return self._tape.name_of(operands[2])
        return self._node(_BY_ELEMENT[name], *operands)

    def _reshaped(self, results: list[Tensor], tensor: Tensor, *_: Any, **__: Any) -> str:
        if results[0].is_floating_point() != tensor.is_floating_point():
            raise Unsupported(f"{self._tape.module} turns a hidden state into whole numbers")
        name = self._tape.name_of(tensor)
        return name if results[0].shape == tensor.shape else self._shaped(name, results[0])

    def expand(self, results: list[Tensor], tensor: Tensor, *_: Any, **__: Any) -> str:
        if results[0].numel() == tensor.numel():
            return self._reshaped(results, tensor)
        return self._node("Expand", tensor, self._graph.ints(*results[0].shape))

    def permute(self, _: list[Tensor], tensor: Tensor, axes: Sequence[int]) -> str:
        return self._node("Transpose", tensor, perm=[axis % tensor.ndim for axis in axes])

    def transpose(self, results: list[Tensor], tensor: Tensor, first: int, second: int) -> str:
        axes = list(range(tensor.ndim))
        axes[first], axes[second] = axes[second], axes[first]
        return self.permute(results, tensor, axes)

    def slice(
        self, results: list[Tensor], tensor: Tensor, axis: int = 0, start: Any = None, stop: Any = None, step: int = 1
    ) -> str:
        if results[0].shape == tensor.shape:
            return self._tape.name_of(tensor)
        kept = range(tensor.shape[axis])[start:stop:step]
        return self._node("Slice", tensor, *map(self._graph.ints, (kept.start, kept.stop, axis, step)))

    def select(self, results: list[Tensor], tensor: Tensor, axis: int, index: int) -> str:
        index %= tensor.shape[axis]
        return self._shaped(self._node("Slice", tensor, *map(self._graph.ints, (index, index + 1, axis))), results[0])

    def split(self, results: list[Tensor], tensor: Tensor, _: Any, axis: int = 0) -> list[str]:
        if len(results) == 1:
            return [self._tape.name_of(tensor)]
        sizes = (each.shape[axis] for each in results)
        return self._graph.split(self._tape.module, self._tape.name_of(tensor), *sizes, axis=axis)

    split_with_sizes = split

    def unbind(self, results: list[Tensor], tensor: Tensor, axis: int = 0) -> list[str]:
        parts = self._graph.split(self._tape.module, self._tape.name_of(tensor), *[1] * len(results), axis=axis)
        return [self._shaped(part, results[0]) for part in parts]

    def index(self, _: list[Tensor], tensor: Tensor, indices: Sequence[Tensor | None]) -> str:
        if len(indices) != 1 or indices[0] is None or self._tape.varies(indices[0]):
            raise Unsupported(f"{self._tape.module} picks values in a way that has no static form here")
        return self._node("Gather", tensor, indices[0].int())

    def convolution(
        self, results: list[Tensor], tensor: Tensor, weight: Tensor, bias: Tensor | None, stride: Sequence[int], *_: Any
    ) -> str:
        """Of a patch embedding. Where a patch is a row already, it is a plain product."""
        if list(weight.shape[2:]) != list(stride):
            raise Unsupported(f"{self._tape.module} has a convolution that has no static form here")
        if tensor.shape[1:] != weight.shape[1:]:
            return self._node("Conv", tensor, weight, *filter(torch.is_tensor, [bias]), strides=list(stride))
        rows = self._graph.reshape(self._tape.module, self._tape.name_of(tensor), len(tensor), -1)
        product = self._node("MatMul", rows, weight.flatten(1).T.contiguous())
        return self._shaped(product if bias is None else self._node("Add", product, bias), results[0])

    def softmax(self, _: list[Tensor], tensor: Tensor, axis: int, *__: Any) -> str:
        return self._node("Softmax", tensor, axis=axis)

    def cat(self, _: list[Tensor], tensors: Sequence[Tensor], axis: int = 0) -> str:
        parts = [each for each in tensors if each.numel()]
        return self._node("Concat", *parts, axis=axis) if len(parts) > 1 else self._tape.name_of(parts[0])

    def stack(self, results: list[Tensor], tensors: Sequence[Tensor], axis: int = 0) -> str:
        shape = list(results[0].shape)
        shape[axis] = 1
        parts = (self._graph.reshape(self._tape.module, self._tape.name_of(each), *shape) for each in tensors)
        return self._node("Concat", *parts, axis=axis)

    def mean(self, _: list[Tensor], tensor: Tensor, axes: Sequence[int], keepdim: bool = False, **__: Any) -> str:
        return self._node("ReduceMean", tensor, self._graph.ints(*axes), keepdims=keepdim)

    def pow(self, _: list[Tensor], tensor: Tensor, exponent: float) -> str:
        return self._node("Mul", tensor, tensor) if exponent == 2 else self._node("Pow", tensor, exponent)

    def rsqrt(self, _: list[Tensor], tensor: Tensor) -> str:
        return self._node("Reciprocal", self._node("Sqrt", tensor))

    def rsub(self, _: list[Tensor], tensor: Tensor, other: float) -> str:
        return self._node("Sub", other, tensor)

    def expm1(self, _: list[Tensor], tensor: Tensor) -> str:
        return self._node("Sub", self._node("Exp", tensor), 1.0)

    def clamp(self, _: list[Tensor], tensor: Tensor, low: float | None = None, high: float | None = None) -> str:
        return self._node("Clip", tensor, *("" if end is None else end for end in (low, high)))

    def softplus(self, _: list[Tensor], tensor: Tensor, beta: float = 1, *__: Any) -> str:
        if beta != 1:
            raise Unsupported(f"{self._tape.module} uses PyTorch's `softplus` with an option that has no form here")
        return softplus(self._node, self._graph.scalar, self._tape.name_of(tensor))

    def sum(self, _: list[Tensor], tensor: Tensor, axes: Sequence[int], keepdim: bool = False, **__: Any) -> str:
        return self._node("ReduceSum", tensor, self._graph.ints(*axes), keepdims=keepdim)

    def silu(self, _: list[Tensor], tensor: Tensor) -> str:
        return self._node("Mul", tensor, self._node("Sigmoid", tensor))

    def gelu(self, _: list[Tensor], tensor: Tensor, approximate: str = "none") -> str:
        return self._node("Gelu", tensor, approximate=approximate)

    def native_layer_norm(
        self, _: list[Tensor], tensor: Tensor, shape: Sequence[int], gain: Any, bias: Any, epsilon: float
    ) -> str:
        gain, bias = torch.ones(shape) if gain is None else gain, torch.zeros(shape) if bias is None else bias
        return self._node("LayerNormalization", tensor, gain, bias, epsilon=epsilon, axis=-len(shape))
