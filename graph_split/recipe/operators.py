"""The operators that our graphs are made of, in PyTorch, which can take their gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def _slice(tensor: Tensor, start: Tensor, stop: Tensor, axis: Tensor, step: Tensor | int = 1) -> Tensor:
    return tensor[(slice(None),) * (int(axis) % tensor.ndim) + (slice(int(start), int(stop), int(step)),)]


def _rms_norm(rows: Tensor, gain: Tensor, epsilon: float, axis: int) -> Tensor:
    return functional.rms_norm(rows, rows.shape[axis:], gain, epsilon)


def _layer_norm(rows: Tensor, gain: Tensor, bias: Tensor, epsilon: float, axis: int) -> Tensor:
    return functional.layer_norm(rows, rows.shape[axis:], gain, bias, epsilon)


# Each takes a node's inputs, and then its attributes by name.
OPERATORS: dict[str, Callable[..., Tensor | Sequence[Tensor]]] = {
    "Abs": torch.abs,
    "Add": torch.add,
    "Clip": torch.clamp,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Conv": lambda rows, weight, bias=None, *, group: functional.conv1d(rows, weight, bias, groups=group),
    "Div": torch.div,
    "Exp": torch.exp,
    "Expand": lambda tensor, shape: tensor.expand(shape.tolist()),
    "Gather": lambda table, ids: table[ids],
    "Gelu": lambda tensor, approximate: functional.gelu(tensor, approximate=approximate.decode()),
    "Greater": torch.gt,
    "LayerNormalization": _layer_norm,
    "Less": torch.lt,
    "MatMul": torch.matmul,
    "Max": torch.maximum,
    "Min": torch.minimum,
    "Mul": torch.mul,
    "Neg": torch.neg,
    "Pow": torch.pow,
    "RMSNormalization": _rms_norm,
    "Reciprocal": torch.reciprocal,
    "ReduceMean": lambda tensor, axes, keepdims=1: tensor.mean(axes.tolist(), bool(keepdims)),
    "ReduceSum": lambda tensor, axes, keepdims=1: tensor.sum(axes.tolist(), bool(keepdims)),
    "Relu": torch.relu,
    "Reshape": lambda tensor, shape: tensor.reshape(shape.tolist()),
    "Sigmoid": torch.sigmoid,
    "Slice": _slice,
    "Softmax": lambda tensor, axis: tensor.softmax(axis),
    "Split": lambda tensor, sizes, axis: tensor.split(sizes.tolist(), axis),
    "Sqrt": torch.sqrt,
    "Sub": torch.sub,
    "Tanh": torch.tanh,
    "Transpose": lambda tensor, perm: tensor.permute(perm),
    "Where": torch.where,
}


def apply(operator: str, inputs: Sequence[Tensor | None], attributes: dict[str, Any]) -> Sequence[Tensor]:
    results = OPERATORS[operator](*inputs, **attributes)
    return [results] if isinstance(results, Tensor) else results
