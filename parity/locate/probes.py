"""Reading and changing what goes on between the reference's modules."""

from collections.abc import Sequence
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
        rows = _tokens_first(tensor).numpy(force=True)[0].copy()  # the model may go on to change it in place
        if len(rows) == len(batch.real):  # the head, and a recurrent layer, get no others
            values[point] = rows.reshape(len(rows), -1)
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


def _tokens_first(tensor: Tensor) -> Tensor:
    """A view of [1, heads, tokens, D] as [1, tokens, heads, D], which is how it still lies in memory."""
    return tensor.transpose(1, 2) if tensor.ndim == 4 and tensor.stride(1) < tensor.stride(2) else tensor


def replacing(point: Point, values: Array, real: range) -> Patch:
    """Other values for the real rows of one point, [rows, channels]."""

    def replaced(tensor: Tensor) -> Tensor:
        result = tensor.clone()
        every = _tokens_first(result)[0]
        rows = every if len(every) == len(values) else every[real.start : real.stop]
        rows.copy_(torch.from_numpy(values).reshape(rows.shape))
        return result

    def patch(name: str, stage: nn.Module, _: ExitStack) -> None:
        module = dict(stage.named_modules(prefix=name)).get(point.module)
        if module and point.side == "in":
            module.register_forward_pre_hook(lambda _, inputs: (replaced(inputs[0]),))
        elif module:
            module.register_forward_hook(lambda _, __, output: replaced(output))

    return patch
