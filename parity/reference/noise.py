"""Noise floors: the reference rerun with the rounding of the precision in play, and never its overflow."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from context_bins.contract.tensors import Array
from parity.reference.model import Tweak, past_of

# Bits of mantissa that are kept. Kernels sum in other orders and approximate exp and rsqrt, so healthy backends
# are a little worse than their format (23 and 10 bits); docs/figures.md has the margin that these leave.
_MANTISSA = {"float32": 19, "float16": 8}
_HEADROOM = 2  # a calibration's ranges are wider than those of one short run
_MOVES_DATA = {
    "view",
    "reshape",
    "transpose",
    "contiguous",
    "unsqueeze",
    "expand",
    "chunk",
    "cat",
    "to",
    "__getitem__",
    "dropout",
    "neg",
    "float",
    "from_numpy",
    "__get__",
}


@dataclass(frozen=True)
class Precision:
    """The arithmetic inside a graph. With `weight_bits`, activations are 16-bit integers."""

    floats: str = "float32"
    weight_bits: int | None = None
    weights_given: bool = False  # the reference has the quantized weights already, so they add no noise
    hidden_step: float = 0.0  # the residual stream is at least this coarse

    def __str__(self) -> str:
        return f"w{self.weight_bits}a16" if self.weight_bits else self.floats


class EveryResult(TorchFunctionMode):
    """Applies `change` to each float tensor that arithmetic produces."""

    def __init__(self, change: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._change = change

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        computed = getattr(func, "__name__", "") not in _MOVES_DATA
        return (
            self._change(result) if computed and isinstance(result, Tensor) and result.is_floating_point() else result
        )


def rounding(precision: Precision, seed: int = 0) -> Tweak:
    """Each seed shifts the grid that values are rounded to, which gives another sample of the same noise."""
    shift = 1 + 0.381966 * seed % 1

    def to_grid(tensor: Tensor) -> Tensor:
        bits = _MANTISSA[precision.floats]
        return _round_mantissa(tensor * shift, bits) / shift if seed else _round_mantissa(tensor, bits)

    def tweak(name: str, stage: nn.Module, stack: ExitStack) -> None:
        for module in stage.modules():
            if isinstance(module, nn.Linear) and precision.weight_bits and not precision.weights_given:
                module.weight = nn.Parameter(round_weights(module.weight, precision.weight_bits), requires_grad=False)
        if precision.weight_bits:
            grid = 1 + seed / 20
            quantized_activations(_HEADROOM * grid, precision.hidden_step * grid)(name, stage, stack)
        stack.enter_context(EveryResult(to_grid))

    return tweak


def round_weights(weight: Tensor, bits: int, slack: float = 0.5) -> Tensor:
    """Symmetric, with a scale for each output channel, rounded to nearest. The largest weight lands `slack` codes
    below half the range: quantizers differ in that, and ONNX Runtime's has 0.5 at 4 bits."""
    half = 2 ** (bits - 1)
    scale = weight.abs().amax(dim=1, keepdim=True).clamp_min(1e-30) / (half - slack)
    rounded: Tensor = (weight / scale).round_().clamp_(-half, half - 1).mul_(scale)
    return rounded


def cache_rounding(steps: Mapping[str, Array], new_rows: bool) -> Tweak:
    """Uncertainty of up to one step in a past that was not seen, and with `new_rows` a cache that is quantized
    before attention reads it. `steps` is [2, H] for each layer's name."""

    def tweak(name: str, stage: nn.Module, _: ExitStack) -> None:
        def disturb(_: nn.Module, __: Any, arguments: dict[str, Any]) -> None:
            past, step = past_of(arguments), torch.from_numpy(steps[name])[:, None, :, None, None]
            random = torch.Generator().manual_seed(0)

            def noisy(kind: int, rows: Tensor) -> Tensor:
                return rows + (step[kind] * (torch.rand(rows.shape, generator=random) - 0.5)).to(rows.device)

            if new_rows:
                past.store = noisy
            else:
                past.keys, past.values = noisy(0, noisy(0, past.keys)), noisy(1, noisy(1, past.values))

        if name in steps:
            stage.register_forward_pre_hook(disturb, with_kwargs=True)

    return tweak


def _round_mantissa(tensor: Tensor, bits: int) -> Tensor:
    dropped = 23 - bits
    codes = tensor.view(torch.int32) + (1 << (dropped - 1))
    rounded: Tensor = codes.bitwise_and_(-1 << dropped).view(torch.float32)
    return rounded


def quantized_activations(headroom: float = 1.0, hidden_step: float = 0.0) -> Tweak:
    """One 16-bit range for each tensor, which has to hold the largest value seen: often the first token's."""

    def tweak(_: str, stage: nn.Module, __: ExitStack) -> None:
        peaks: dict[tuple[nn.Module, str], float] = {}

        def quantized(module: nn.Module, side: str, tensor: Tensor) -> Tensor:
            if not tensor.is_floating_point():
                return tensor
            peaks[module, side] = peak = max(peaks.get((module, side), 1e-30), float(tensor.abs().max()))
            is_residual = side == "in" and type(module).__name__.endswith("Norm") and tensor.ndim == 3
            step = max(2 * peak * headroom / 65535, hidden_step * is_residual)
            return (tensor / step).round() * step

        for module in (module for module in stage.modules() if module is stage or not list(module.children())):
            module.register_forward_pre_hook(lambda module, inputs: (quantized(module, "in", inputs[0]), *inputs[1:]))
            module.register_forward_hook(lambda module, _, output: quantized(module, "out", output))

    return tweak
