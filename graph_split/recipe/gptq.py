"""Rounding a matrix one input at a time, with each error made up for in the inputs that are left (GPTQ).

The texts go through the model once, node by node, with the float weights and with those rounded so far.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor

from context_bins.system.progress import track
from graph_split.quantizing.choices import Grid
from graph_split.quantizing.matrices import Codes, TunedMatrices
from graph_split.recipe.model import FloatModel, Values

_DAMPING = 0.3  # of the inputs' usual energy; it keeps the calibration text from deciding too much
_LONGEST = 3  # times the usual length of a token's inputs
_BATCH = 64  # inputs, whose errors are passed on together
_CLIPPINGS = torch.linspace(0.5, 1, 11)


def round_layers(
    model: FloatModel,
    texts: Sequence[Sequence[int]],
    grids: Mapping[str, Grid],
    in_use: Mapping[str, Grid],
    tuned: TunedMatrices,
) -> None:
    """Each matrix in `grids` is rounded. Later ones see its errors only if that grid is also the one `in_use`."""
    exact, rounded = model.inputs(texts), model.inputs(texts)
    nodes, moments = iter(model.nodes), dict[str, _Moments]()
    for product in track(model.products[:-1], "Rounding matrices"):
        while (node := next(nodes)) is not product:
            model.run(node, [*exact, *rounded])
            model.forget_inputs(node, [*exact, *rounded])
        tensor, name = product.input
        weight = model.weight(name)
        if name in grids:
            moments = {tensor: moments.get(tensor) or _Moments(_rows(rounded, tensor), _rows(exact, tensor))}
            codes = _rounded(moments[tensor].corrected(weight), moments[tensor], grids[name])
            tuned.save(name, codes)
            weight = torch.from_numpy(codes.values) if in_use[name] == grids[name] else weight
        model.run(product, exact)
        model.run(product, rounded, {name: weight})
        model.forget_inputs(product, [*exact, *rounded])


def _rows(texts: Sequence[Values], tensor: str) -> Tensor:
    return torch.cat([values[tensor].flatten(0, -2) for values in texts])


class _Moments:
    """Of what some matrices read, [tokens, inputs], as earlier rounding has left it and as it should be."""

    def __init__(self, rows: Tensor, exact: Tensor) -> None:
        # A first token can be a thousand times the rest, but the next norm leaves only its relative error. At its
        # full length, the fit would spoil the matrix for all the others to save it a thousandth.
        lengths = torch.maximum(rows.norm(dim=1), exact.norm(dim=1)).clamp_min(1e-30)
        shares = (_LONGEST * lengths.median() / lengths).clamp_max(1)[:, None]
        rows, exact = shares * rows, shares * exact
        second, self._missed = (rows.T @ rows).double(), rows.T @ (exact - rows)
        self.energies = second.diagonal().float()
        # It is also damped by as much as float32 can have got the sums wrong, which would leave no Cholesky factor.
        second.diagonal().add_(_DAMPING * self.energies.median().clamp_min(1e-12) + 1e-4 * self.energies)
        self._inverse = torch.cholesky_inverse(torch.linalg.cholesky(second))

    def corrected(self, weight: Tensor) -> Tensor:
        """The matrix that comes nearest to the float model's outputs."""
        return weight + self._inverse.float() @ (self._missed @ weight)

    @cached_property
    def order(self) -> Tensor:
        """The strongest inputs first, while most is left to adjust."""
        return self.energies.argsort(descending=True)

    @cached_property
    def spread(self) -> Tensor:
        """Row by row in that order, how an input's error is best made up for by the later ones."""
        return torch.as_tensor(torch.linalg.cholesky(self._inverse[self.order][:, self.order], upper=True)).float()


def _rounded(weight: Tensor, moments: _Moments, grid: Grid) -> Codes:
    block, half = grid.block or len(weight), 2 ** (grid.bits - 1)
    energies = moments.energies.clamp_min(moments.energies.median() + 1e-12).view(-1, block, 1)
    steps, spread = _best_steps(weight.view(-1, block, weight.shape[1]), energies, half), moments.spread
    rows, blocks = weight[moments.order], (moments.order // block).tolist()
    codes = torch.empty_like(rows)
    for start in range(0, len(rows), _BATCH):
        stop = min(start + _BATCH, len(rows))
        errors = torch.empty_like(rows[start:stop])
        for at in range(start, stop):
            row, step = rows[at] - spread[start:at, at] @ errors[: at - start], steps[blocks[at]]
            codes[at] = _nearest(row, step, half)
            errors[at - start] = (row - codes[at] * step) / spread[at, at]
        rows[stop:].addmm_(spread[start:stop, stop:].T, errors, alpha=-1)
    return Codes(grid, codes[moments.order.argsort()].to(torch.int8).numpy(), steps.numpy())


def _nearest(values: Tensor, steps: Tensor, half: int) -> Tensor:
    return (values / steps).round_().clamp_(-half, half - 1)


def _best_steps(by_block: Tensor, energies: Tensor, half: int) -> Tensor:
    """[blocks, inputs, outputs] -> [blocks, outputs]. Clipping the few largest weights buys finer steps.

    But they often meet the strongest inputs, and the others cannot make up for what is cut off there.
    """
    widest = by_block.abs().amax(dim=1, keepdim=True).clamp_min(1e-12) / (half - 1)

    def error(steps: Tensor) -> Tensor:
        off = _nearest(by_block, steps, half).mul_(steps).sub_(by_block).abs_()
        # A power above 2 spares the large ones, which GPTQ likes.
        return off.sqrt().mul_(off).mul_(off).mul_(energies).sum(dim=1)

    best = torch.stack([error(clipping * widest) for clipping in _CLIPPINGS]).argmin(dim=0)
    return _CLIPPINGS[best] * widest[:, 0]
