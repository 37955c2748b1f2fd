"""What an image encoder gave, as further tokens. Each row has an id of its own, beyond any vocabulary.

So a prompt with images is a list of ids like any other. Its embeddings, deepstack inputs and positions follow from it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from context_bins.contract.tensors import Array
from context_bins.findings import QnnRunnerError

FIRST_IMAGE_ID = 1 << 24


def is_image(ids: Array) -> Array:
    return np.asarray(ids >= FIRST_IMAGE_ID)


@dataclass(frozen=True)
class Marks:
    """The tokens that stand for an image in a text."""

    placeholder: int
    before: tuple[int, ...]
    after: tuple[int, ...]
    are_in_the_template: bool  # or else the processor puts `before` and `after` round each placeholder


@dataclass(frozen=True, eq=False)
class Images:
    rows: Array  # [images * size, E]
    deepstack: Sequence[Array]  # the same, to be added after each of the first layers
    grid: tuple[int, int]  # of one image's rows: down and across
    marks: Marks
    axes: Array | None = None  # [pairs]: whether each turns with time (0), the row (1) or the column (2)

    @property
    def size(self) -> int:
        return self.grid[0] * self.grid[1]

    @cached_property
    def ids(self) -> Array:
        """[images, size]"""
        return FIRST_IMAGE_ID + np.arange(len(self.rows)).reshape(-1, self.size)

    def over(self, ids: Array, text_rows: Array) -> Array:
        """The rows of these ids, of which those of the text are given."""
        return np.where(self._has(ids)[..., None], self.rows[self._index(ids)], text_rows)

    def added(self, layer: int, ids: Array) -> Array:
        """[ids, E], zero for text."""
        return np.where(self._has(ids)[:, None], self.deepstack[layer][self._index(ids)], np.float32(0))

    def _has(self, ids: Array) -> Array:
        return np.asarray(is_image(ids) & (ids < FIRST_IMAGE_ID + len(self.rows)))

    def _index(self, ids: Array) -> Array:
        return np.asarray((ids - FIRST_IMAGE_ID).clip(0, len(self.rows) - 1))

    def placed(self, ids: Sequence[int]) -> list[int]:
        """A prompt has a placeholder for each image, or for each row. One with none gets the images first."""
        marks, count = self.marks, list(ids).count(self.marks.placeholder)
        if count == len(self.rows):
            rows = iter(self.ids.ravel().tolist())
            return [next(rows) if token == marks.placeholder else token for token in ids]
        if count == 0:
            return [*(token for own in self.ids.tolist() for token in (*marks.before, *own, *marks.after)), *ids]
        if count != len(self.ids):
            raise QnnRunnerError(
                f"The prompt has {count} image tokens, for {len(self.ids)} image(s) of {self.size} rows. Give one for "
                "each image, or none."
            )
        placed, images = list[int](), iter(self.ids.tolist())
        before, after = ((), ()) if marks.are_in_the_template else (marks.before, marks.after)
        for token in ids:
            placed += [*before, *next(images), *after] if token == marks.placeholder else [token]
        return placed

    def as_text(self, ids: Sequence[int]) -> list[int]:
        return [self.marks.placeholder if token >= FIRST_IMAGE_ID else token for token in ids]

    def positions(self, ids: Array, counts: Array, parents: Array) -> Array:
        """[tokens, 3], where each token follows its parent, and `counts` are the positions on one axis.

        An image's rows share one time, and add their row and column to it. Text goes on after the largest position.
        """
        earlier_rows = np.zeros(len(ids), int)
        for token, parent in enumerate(parents.tolist()):
            earlier_rows[token] = 0 if parent < 0 else earlier_rows[parent] + (ids[parent] >= FIRST_IMAGE_ID)
        images, row = np.divmod(earlier_rows, self.size)
        row *= is_image(ids)
        time = counts - images * (self.size - max(self.grid)) - row
        return np.stack((time, time + row // self.grid[1], time + row % self.grid[1]), axis=1)


def pair_axes(sections: Array, pairs: int, interleaved: bool) -> Array:
    """The axis of each RoPE pair, where `sections` says how many each of the three has."""
    pair = np.arange(pairs)
    if interleaved:
        return np.where(pair < 3 * sections[pair % 3], pair % 3, 0)
    return np.asarray(np.searchsorted(np.cumsum(sections), pair, side="right").clip(max=2))


def rope_positions(images: Images | None, ids: Array, counts: Array, parents: Array | None = None) -> Array:
    """[tokens], or [tokens, pairs] for a model with several axes. By default each token follows the one before."""
    if images is None or images.axes is None:
        return counts
    return images.positions(ids, counts, np.arange(len(ids)) - 1 if parents is None else parents)[:, images.axes]
