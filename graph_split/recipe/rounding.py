"""Rounding a matrix one column at a time, with each error made up for in the columns that are left (GPTQ)."""

import torch
from torch import Tensor

_DAMPING = 0.02  # of the inputs' usual energy; it keeps the calibration text from deciding too much
_CORRECTION_DAMPING = 0.3
_HUGE = 10  # times the usual length
_BLOCK = 64  # columns, whose errors are passed on together
_CLIPPINGS = torch.linspace(0.5, 1, 11)


def second_moments(inputs: Tensor) -> Tensor:
    """[tokens, inputs] -> [inputs, inputs]. A first token can be a thousand times the rest, which takes float64."""
    lengths = inputs.norm(dim=1)
    is_huge = lengths > _HUGE * lengths.median()
    usual, huge = inputs[~is_huge], inputs[is_huge].double()
    return (usual.T @ usual).double() + huge.T @ huge


def corrected(weight: Tensor, moments: Tensor, inputs: Tensor, float_inputs: Tensor) -> Tensor:
    """The matrix that comes nearest to the float model's outputs, from inputs that earlier rounding has moved."""
    missed = inputs.T @ ((float_inputs - inputs) @ weight.T)  # [inputs, outputs]
    correction: Tensor = torch.linalg.solve(_damped(moments, _CORRECTION_DAMPING), missed.double())
    return weight + correction.T.float()


def rounded(weight: Tensor, moments: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """weight [outputs, inputs] -> the weight on its grid, and each output's step."""
    moments = _damped(moments, _DAMPING)
    order = moments.diagonal().argsort(descending=True)  # the strongest inputs first, while most is left to adjust
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(moments[order][:, order]))
    spread = torch.linalg.cholesky(inverse, upper=True).float()
    steps = _best_steps(weight, bits)
    columns = weight[:, order].T.contiguous()  # [inputs, outputs]
    for start in range(0, len(columns), _BLOCK):
        stop = min(start + _BLOCK, len(columns))
        errors = torch.empty_like(columns[start:stop])
        for at in range(start, stop):
            on_grid = _nearest(columns[at], steps, bits)
            errors[at - start] = (columns[at] - on_grid) / spread[at, at]
            columns[at + 1 : stop] -= spread[at, at + 1 : stop, None] * errors[at - start]
            columns[at] = on_grid
        columns[stop:] -= spread[start:stop, stop:].T @ errors
    return columns.T[:, order.argsort()].contiguous(), steps


def _damped(moments: Tensor, damping: float) -> Tensor:
    usual = moments.diagonal().median().clamp_min(1e-12)
    return moments + damping * usual * torch.eye(len(moments))


def _nearest(values: Tensor, steps: Tensor, bits: int) -> Tensor:
    half = 2 ** (bits - 1)
    on_grid: Tensor = (values / steps).round().clamp(-half, half - 1) * steps
    return on_grid


def _best_steps(weight: Tensor, bits: int) -> Tensor:
    """Clipping a row's few largest weights buys finer steps for the rest."""
    widest = weight.abs().amax(dim=1).clamp_min(1e-12) / (2 ** (bits - 1) - 1)
    candidates = _CLIPPINGS[:, None] * widest
    errors = [(_nearest(weight, steps[:, None], bits) - weight).abs().pow(2.4).sum(dim=1) for steps in candidates]
    return torch.gather(candidates, 0, torch.stack(errors).argmin(dim=0, keepdim=True))[0]
