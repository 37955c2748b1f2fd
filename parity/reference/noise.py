"""Noise floors: the reference rerun with the rounding of the precision in play, and never its overflow."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from context_bins.contract.tensors import Array
from parity import policy
from parity.reference.batch import Precision
from parity.reference.layers import past_of
from parity.reference.model import Patch
from parity.reference.patches import is_norm, set_parameter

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

USUAL_SLACKS = (0.5, 1, 0)  # see `round_weights`

CacheSteps = Mapping[str, Array]  # by a layer's name, the step of its keys' and values' encodings: [2, H]


class EveryResult(TorchFunctionMode):
    """Applies `change` to each float tensor that arithmetic produces."""

    def __init__(self, change: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._change = change

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_computed = getattr(func, "__name__", "") not in _MOVES_DATA
        if is_computed and isinstance(result, Tensor) and result.dtype == torch.float32:
            return self._change(result)
        return result


class _Approximations(TorchFunctionMode):
    """Functions whose error on HTP does not shrink with their result."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._random = torch.Generator().manual_seed(seed)
        self._convolved: int | None = None  # the channels of the last convolution

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if name == "conv1d":
            self._convolved = result.shape[1]
        elif name == "sigmoid":
            return self._off_by(policy.SIGMOID_ERROR, result).clamp(0, 1)
        elif name == "silu":
            is_fused, self._convolved = result.ndim == 3 and result.shape[1] == self._convolved, None
            return self._off_by(policy.FUSED_SILU_ERROR, result) if is_fused else result
        return result

    def _off_by(self, most: float, result: Tensor) -> Tensor:
        return result + _within_half(torch.tensor(2 * most), result, self._random)


def rounding(precision: Precision, seed: int = 0) -> Patch:
    """Each seed shifts the grid that values are rounded to, which gives another sample of the same noise."""
    bits = policy.MANTISSA_BITS[precision.floats]
    shift = 1 + 0.381966 * seed % 1
    segment = 1 + seed / 20

    def to_grid(tensor: Tensor) -> Tensor:
        return _round_mantissa(tensor * shift, bits) / shift if seed else _round_mantissa(tensor, bits)

    def patch(name: str, stage: nn.Module, stack: ExitStack) -> None:
        for module in stage.modules():
            if isinstance(module, nn.Linear) and precision.weight_bits and not precision.weights_given:
                set_parameter(module, "weight", round_weights(module.weight, precision.weight_bits))
            if isinstance(module, nn.Linear) and precision.input_block > 1:
                module.register_forward_pre_hook(lambda _, given: _in_blocks(given[0], precision.input_block, segment))
        if precision.weight_bits:
            headroom, hidden_step = policy.CALIBRATION_HEADROOM * segment, precision.hidden_step * segment
            quantized_activations(precision.activation_bits, headroom, hidden_step)(name, stage, stack)
        if precision.floats == "float16":
            stack.enter_context(_Approximations(seed))
        stack.enter_context(EveryResult(to_grid))

    return patch


def _in_blocks(rows: Tensor, block: int, headroom: float) -> Tensor:
    """In 8 bits, with a step for each block. Rows that no such blocks fit get smaller ones."""
    blocks = rows.unflatten(-1, (-1, math.gcd(block, rows.shape[-1])))
    step = blocks.abs().amax(dim=-1, keepdim=True).clamp_min(1e-30) * (headroom / 127)
    return torch.flatten((blocks / step).round() * step, -2)


def round_weights(weight: Tensor, bits: int, slack: float = 0.5) -> Tensor:
    """Symmetric, with a scale for each output channel, rounded to nearest. The largest weight lands `slack` codes
    below half the range: quantizers differ in that, and ONNX Runtime's has 0.5 at 4 bits."""
    half = 2 ** (bits - 1)
    scale = weight.abs().amax(dim=1, keepdim=True).clamp_min(1e-30) / (half - slack)
    rounded: Tensor = (weight / scale).round_().clamp_(-half, half - 1).mul_(scale)
    return rounded


def quantized_cache(steps: CacheSteps) -> Patch:
    """New keys and values are quantized before attention reads them."""

    def change(step: Tensor, arguments: dict[str, Any]) -> None:
        random = torch.Generator().manual_seed(0)
        past_of(arguments).store = lambda kind, rows: rows + _within_half(step[kind], rows, random)

    return _before_each_layer(steps, change)


def disturbed_entry(stage_name: str, error: float, seed: int) -> Patch:
    """Each row that goes into that stage is off by this share of its length."""

    def disturbed(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        rows, random = inputs[0], torch.Generator().manual_seed(seed)
        size = error * rows.square().mean(dim=-1, keepdim=True).sqrt()
        return rows + size * torch.randn(rows.shape, generator=random).to(rows.device), *inputs[1:]

    def patch(name: str, stage: nn.Module, _: ExitStack) -> None:
        if name == stage_name:
            stage.register_forward_pre_hook(disturbed)

    return patch


def requantized_rows(steps: Mapping[str, float], seed: int) -> Patch:
    """Rows that a host looks up or hands on are rounded or truncated, and added to the result of those stages."""

    def patch(name: str, stage: nn.Module, _: ExitStack) -> None:
        if name in steps:
            step, random = torch.tensor(2 * steps[name]), torch.Generator().manual_seed(seed)
            stage.register_forward_hook(lambda _, __, rows: rows + _within_half(step, rows, random))

    return patch


def unseen_past(steps: CacheSteps) -> Patch:
    """A past that is not in the trace may have been requantized on its way, by truncating, or kept in fp16."""

    def change(step: Tensor, arguments: dict[str, Any]) -> None:
        past, random = past_of(arguments), torch.Generator().manual_seed(0)

        def disturbed(kind: int, rows: Tensor) -> Tensor:
            requantizing = _within_half(2 * step[kind], rows, random)
            return rows + requantizing + rows * _within_half(torch.tensor(policy.FP16_TRUNCATION), rows, random)

        if past.keys.numel():
            past.keys, past.values = disturbed(0, past.keys), disturbed(1, past.values)

    return _before_each_layer(steps, change)


def cache_through_edges(edges: Mapping[str, Array], seed: int) -> Patch:
    """All that a healthy host may do to a cached row: truncate it, clip it, and keep it in fp16.

    `edges` has each layer's steps, lowest values and highest values: [3, 2, H].
    """

    def patch(name: str, stage: nn.Module, _: ExitStack) -> None:
        if name not in edges or not edges[name].size:
            return
        step, low, high = torch.from_numpy(edges[name])[:, :, None, :, None, None]  # each [2, 1, H, 1, 1]
        random = torch.Generator().manual_seed(seed)

        def store(kind: int, rows: Tensor) -> Tensor:
            truncating = _within_half(step[kind], rows, random) - step[kind, :, : rows.shape[1]].to(rows.device) / 2
            in_fp16 = rows * _within_half(torch.tensor(policy.FP16_TRUNCATION), rows, random)
            limits = (each[kind, :, : rows.shape[1]].to(rows.device) for each in (low, high))
            return torch.clamp(rows + truncating + in_fp16, *limits)

        stage.register_forward_pre_hook(lambda _, __, given: setattr(past_of(given), "store", store), with_kwargs=True)

    return patch


def _before_each_layer(steps: CacheSteps, change: Callable[[Tensor, dict[str, Any]], None]) -> Patch:
    def patch(name: str, stage: nn.Module, _: ExitStack) -> None:
        if name in steps and steps[name].size:
            step = torch.from_numpy(steps[name])[:, None, :, None, None]  # [2, 1, H, 1, 1]
            stage.register_forward_pre_hook(lambda _, __, arguments: change(step, arguments), with_kwargs=True)

    return patch


def _within_half(step: Tensor, like: Tensor, random: torch.Generator) -> Tensor:
    step = step[:, : like.shape[1]] if step.ndim else step  # layers may differ in their heads
    return (step * (torch.rand(like.shape, generator=random) - 0.5)).to(like.device)


def _round_mantissa(tensor: Tensor, bits: int) -> Tensor:
    dropped = 23 - bits
    codes = tensor.view(torch.int32) + (1 << (dropped - 1))
    rounded: Tensor = codes.bitwise_and_(-1 << dropped).view(torch.float32)
    return rounded


def quantized_activations(bits: int | None, headroom: float = 1.0, hidden_step: float = 0.0) -> Patch:
    """One range for each tensor, which has to hold the largest value seen: often the first token's.

    With 8 bits only the inputs of matrices are quantized, since no model survives more.
    """

    def patch(_: str, stage: nn.Module, __: ExitStack) -> None:
        peaks: dict[tuple[nn.Module, str], float] = {}

        def quantized(module: nn.Module, side: str, tensor: Any) -> Any:
            is_spared = bits == 8 and not (side == "in" and isinstance(module, nn.Linear))
            if not bits or is_spared or not (isinstance(tensor, Tensor) and tensor.is_floating_point()):
                return tensor
            peak = max(peaks.get((module, side), 1e-30), float(tensor.abs().max()))
            peaks[module, side] = peak
            step = 2 * peak * headroom / (2**bits - 1)
            is_residual = side == "in" and is_norm("", module) and tensor.ndim == 3
            if is_residual:
                step = max(step, hidden_step)
            return (tensor / step).round() * step

        for module in stage.modules():
            if module is stage or not list(module.children()):
                module.register_forward_pre_hook(lambda at, inputs: (quantized(at, "in", inputs[0]), *inputs[1:]))
                module.register_forward_hook(lambda at, _, output: quantized(at, "out", output))

    return patch
