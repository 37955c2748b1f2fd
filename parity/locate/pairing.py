"""Pairing a graph's inner tensors with PyTorch's modules by value, so that their names do not matter.

An exporter may keep a module's output whole or cut it by head, and may put the token axis anywhere.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from context_bins.contract.tensors import Array
from parity.compare.weights.joined_matrices import Joined
from parity.measure import is_nearer, scale_of

_FLOAT64_ROUNDING = 1e-14


@dataclass(frozen=True)
class Piece:
    tensor: str
    token_axis: int
    channels: tuple[int, int] | None = None  # the first and the end, where it is only part of the tensor

    def rows(self, values: Mapping[str, Array], width: int, rows: Array) -> Array:
        whole = np.moveaxis(values[self.tensor], self.token_axis, 0).reshape(width, -1)[rows]
        return whole[:, slice(*self.channels or [None])].astype(np.float32)


def join(pieces: tuple[Piece, ...], values: Mapping[str, Array], width: int, rows: Array) -> Array:
    return np.concatenate([piece.rows(values, width, rows) for piece in pieces], axis=1)


class Pieces:
    """Some rows of every inner tensor, grouped by their number of channels."""

    def __init__(self, values: Mapping[str, Array], width: int, rows: Array, narrowest: int, joined: Joined) -> None:
        self._values, self._width, self._rows = values, width, rows
        by_size: dict[int, list[Piece]] = defaultdict(list)
        for name, value in values.items():
            axes = [axis for axis, size in enumerate(value.shape) if size == width]
            if value.size >= narrowest * width:
                by_size[value.size // width] += [Piece(name, axis) for axis in (axes[:1] if width == 1 else axes)]
        for size, spans in joined.items():
            for whole in [piece for piece in by_size.get(size, ()) if piece.channels is None]:
                for first, end in spans:
                    by_size[end - first].append(replace(whole, channels=(first, end)))
        self._groups = {
            size: (pieces, np.stack([piece.rows(values, width, rows) for piece in pieces]).astype(np.float64))
            for size, pieces in sorted(by_size.items(), reverse=True)
            if pieces
        }
        self._candidates = cache(self._find_candidates)

    def nearest(self, expected: Array) -> tuple[Piece, ...]:
        """The pieces that, side by side, come nearest to `expected` [rows, channels]. Empty if no size fits."""
        covers = [self._cover(expected, size) for size in self._groups if expected.shape[1] % size == 0]
        errors = [np.abs(join(cover, self._values, self._width, self._rows) - expected) for cover in covers]
        # Narrow pieces have more ways to fit by chance, so a wider one stays unless they are shown to be nearer.
        best = 0
        for narrower in range(1, len(covers)):
            if is_nearer(errors[narrower], errors[best]):
                best = narrower
        return covers[best] if covers else ()

    def holding(self, rows: Array) -> list[Piece]:
        """Those that have just these values."""
        pieces, stacked = self._groups.get(rows.shape[1], ([], rows[:0]))
        return [piece for piece, held in zip(pieces, stacked, strict=True) if np.array_equal(held, rows)]

    def _find_candidates(self, size: int) -> tuple[Array, Array]:
        """[pieces, rows * size], and each row's squared length: [pieces, rows]."""
        finite = np.nan_to_num(self._groups[size][1], nan=1e30, posinf=1e30, neginf=1e30)
        return finite.reshape(len(finite), -1), (finite**2).sum(axis=2)

    def _cover(self, expected: Array, size: int) -> tuple[Piece, ...]:
        pieces, (candidates, squares) = self._groups[size][0], self._candidates(size)
        weights = 1 / scale_of(expected)[:, None] ** 2  # of each row's squared distance
        blocks = (expected * weights).reshape(len(expected), -1, size).swapaxes(0, 1).reshape(-1, len(expected) * size)
        distances = (squares * weights.T).sum(axis=1) - 2 * blocks @ candidates.T
        # Among copies of one value, the first is the one that computed it.
        as_near = distances.min(axis=1, keepdims=True) + _FLOAT64_ROUNDING
        first_best = (distances <= as_near).argmax(axis=1)
        return tuple(pieces[index] for index in first_best)
