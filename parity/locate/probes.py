"""Reading and changing what goes on between the reference's modules."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from context_bins.contract.tensors import Array
from parity.reference.batch import Batch
from parity.reference.forward import as_fed
from parity.reference.model import Patch, Reference


class Point(NamedTuple):
    """The output of a PyTorch module, or the input of a linear one."""

    module: str
    side: Literal["in", "out"] = "out"


def module_values(
    reference: Reference, batch: Batch, patches: Sequence[Patch], until: int | None
) -> dict[Point, Array]:
    """Every point's real rows as [rows, channels], in execution order."""
    values: dict[Point, Array] = {}

    def keep(point: Point, tensor: object) -> None:
        if not isinstance(tensor, Tensor) or tensor.ndim < 3 or not tensor.is_floating_point():
            return  # such as a router's choice, or the rows that one expert takes
        rows = tensor.numpy(force=True)[0]
        if point.module in (reference.final_norm, reference.head):
            values[point] = rows
        elif len(rows) == len(batch.entry):
            values[point] = rows[batch.real.start : batch.real.stop].reshape(len(batch.real), -1)

    def watch(name: str, stage: nn.Module, _: ExitStack) -> None:
        for path, module in stage.named_modules(prefix=name):
            if isinstance(module, nn.Linear):
                module.register_forward_pre_hook(lambda _, inputs, at=path: keep(Point(at, "in"), inputs[0]))
            is_leaf = not list(module.children()) and not isinstance(module, nn.Dropout)
            if module is stage or is_leaf:
                module.register_forward_hook(lambda _, __, output, at=path: keep(Point(at), output))

    as_fed(reference, [batch], [*patches, watch], until)
    return values


def replacing(point: Point, values: Array, real: range) -> Patch:
    """Other values for the real rows of one point, [rows, channels]."""

    def replaced(tensor: Tensor) -> Tensor:
        result = tensor.clone()
        rows = result[0] if tensor.shape[1] == len(values) else result[0, real.start : real.stop]
        rows.copy_(torch.from_numpy(values).reshape(rows.shape))
        return result

    return _changing(point, replaced)


def spoiling(point: Point) -> Patch:
    """Turns one point into NaN, which shows what depends on it."""
    return _changing(point, lambda tensor: tensor * math.nan)


def _changing(point: Point, change: Callable[[Tensor], Tensor]) -> Patch:
    def patch(name: str, stage: nn.Module, _: ExitStack) -> None:
        module = dict(stage.named_modules(prefix=name)).get(point.module)
        if module and point.side == "in":
            module.register_forward_pre_hook(lambda _, inputs: (change(inputs[0]),))
        elif module:
            module.register_forward_hook(lambda _, __, output: change(output))

    return patch
