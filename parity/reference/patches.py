"""Ways to change the reference that several rooms share."""

import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from context_bins.contract.graphs import GLOBAL, SLIDING
from context_bins.contract.tensors import Array
from context_bins.decoder import module_roles
from context_bins.model.rope import Rope
from parity.reference.model import Patch, Reference
from parity.reference.rotary import Rotary, nearest_positions

Selector = Callable[[str, nn.Module], bool]  # gets a module's PyTorch name and the module
Change = Callable[[nn.Module, ExitStack], None]


def is_attention(_: str, module: nn.Module) -> bool:
    return hasattr(module, "scaling")


def is_norm(_: str, module: nn.Module) -> bool:
    return module_roles.is_norm(module)


def is_linear(_: str, module: nn.Module) -> bool:
    return isinstance(module, nn.Linear)


def adds_one(module: nn.Module, parameter: str) -> bool:
    """Whether it is a norm that keeps its gain less 1, as Gemma's do. A graph holds the gain itself."""
    if parameter != "weight" or not is_norm("", module) or list(module.children()):
        return False
    zeros = {name: torch.zeros(each.shape) for name, each in module.named_parameters()}
    rows = torch.arange(zeros["weight"].numel()).float().reshape(1, 1, *zeros["weight"].shape)
    return bool(torch.func.functional_call(module, zeros, rows).any())


def epsilon_name(norm: nn.Module) -> str:
    return "eps" if hasattr(norm, "eps") else "variance_epsilon"


def changing(selects: Selector, change: Change) -> Patch:
    def patch(name: str, stage: nn.Module, stack: ExitStack) -> None:
        for path, module in list(stage.named_modules(prefix=name)):
            if selects(path, module):
                change(module, stack)

    return patch


def changing_result(module: str, change: Callable[[Tensor], Tensor]) -> Patch:
    def add_hook(found: nn.Module, _: ExitStack) -> None:
        found.register_forward_hook(lambda _, __, result: change(result))

    return changing(lambda path, _: path == module, add_hook)


def multiply_result(factor: float, module: nn.Module, _: ExitStack) -> None:
    module.register_forward_hook(lambda _, __, result: result * factor)


def skipping(selects: Selector) -> Patch:
    """Those modules pass their input on as it is."""

    def add_hook(module: nn.Module, _: ExitStack) -> None:
        module.register_forward_hook(lambda _, inputs, __: inputs[0])

    return changing(selects, add_hook)


def with_weights(weights: Mapping[str, Array]) -> Patch:
    """Other values for some parameters, by their PyTorch names."""

    def patch(name: str, stage: nn.Module, _: ExitStack) -> None:
        for path, module in stage.named_modules(prefix=name):
            for parameter in ("weight", "bias"):
                if f"{path}.{parameter}" in weights:
                    set_parameter(module, parameter, torch.from_numpy(weights[f"{path}.{parameter}"]))

    return patch


def with_rope(reference: Reference, rope: Rope, context: int) -> Patch:
    """Other tables for the same positions, in the layers that take the main ones."""
    own = reference.rotary.of(GLOBAL)
    other = Rotary(rope.frequencies(len(own.frequencies), context), rope.amplitude)

    def swap_tables(cos: Array, sin: Array) -> tuple[Array, Array]:
        return other.tables(nearest_positions(own.tables, cos, sin, context)[0])

    def patch(name: str, stage: nn.Module, _: ExitStack) -> None:
        layer = reference.layer_of(name)
        if layer is not None and not (reference.rotary.sliding and reference.group_name(layer) == SLIDING):
            stage.change_tables = swap_tables  # type: ignore[assignment]

    return patch


def set_parameter(module: nn.Module, parameter: str, values: Tensor) -> None:
    setattr(module, parameter, nn.Parameter(values, requires_grad=False))


def replace_attribute(owner: Any, name: str, value: Any, stack: ExitStack) -> None:
    """Until the stack closes."""
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def replace_function(module: nn.Module, name: str, function: Callable[..., Any], stack: ExitStack) -> None:
    """Until the stack closes, one of the plain functions that the module's source file calls."""
    replace_attribute(sys.modules[type(module).__module__], name, function, stack)
