"""A step, and the ids, mask, positions and RoPE tables that the host makes for it."""

from dataclasses import dataclass

import numpy as np

from context_bins.contract.graphs import Pipeline
from context_bins.contract.tensors import Array
from context_bins.model.settings import Rope

# Encoding turns this into a quantized or fp16 mask's lowest value. -100 is too weak for models with large scores.
BLOCKED = -1e9


@dataclass(frozen=True)
class Step:
    """One pass through a pipeline, for the tokens from position `start` on."""

    index: int
    pipeline: Pipeline
    start: int
    rows: range  # where in the call's width those tokens sit; the other rows are padding

    @property
    def tokens(self) -> range:
        return range(self.start, self.start + len(self.rows))

    def padded(self, real: Array, fill: int = 0) -> Array:
        """[tokens, ...] -> [width, ...]"""
        rows = np.full((self.pipeline.width, *real.shape[1:]), fill, real.dtype)
        rows[self.rows.start : self.rows.stop] = real
        return rows


def positions(step: Step) -> Array:
    return step.padded(np.arange(step.start, step.tokens.stop))


def rope_tables(rope: Rope, frequencies: Array, at: Array) -> tuple[Array, Array]:
    """cos and sin, each [positions, pairs]."""
    angles = at.astype(np.float32)[:, None] * frequencies
    return np.cos(angles) * np.float32(rope.amplitude), np.sin(angles) * np.float32(rope.amplitude)


def attention_mask(step: Step, window: int | None) -> Array:
    """[width, context], with the past in the first slots. A pad row sees itself, so its softmax stays finite."""
    width, slots = step.pipeline.width, step.pipeline.slots
    mask = np.full((width, slots + width), BLOCKED, np.float32)
    np.fill_diagonal(mask[:, slots:], 0)
    for row, token in zip(step.rows, step.tokens, strict=True):
        oldest = max(0, token + 1 - window) if window else 0
        mask[row, oldest : step.start] = 0
        mask[row, slots + step.rows.start + max(0, oldest - step.start) : slots + row] = 0
    return mask
