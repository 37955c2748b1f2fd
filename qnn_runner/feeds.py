"""A step, and the ids, mask, positions and RoPE tables that the host makes for it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from context_bins.contract.graphs import Pipeline
from context_bins.contract.tensors import Array
from context_bins.findings import QnnRunnerError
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


def plan_steps(pipelines: Sequence[Pipeline], index: int, start: int, prompt: int, decoded: int) -> list[Step]:
    """From step `index` and token `start` on: so many tokens of a prompt in chunks, and then so many one by one."""
    steps, prompt_end = list[Step](), start + prompt
    while start < prompt_end + decoded:
        pipeline = _choose(pipelines, start, is_prompt=start < prompt_end)
        count = max(1, min(pipeline.width, prompt_end - start))
        first = pipeline.width - count if pipeline.pads_left else 0
        steps.append(Step(index + len(steps), pipeline, start, range(first, first + count)))
        start += count
    return steps


def _choose(pipelines: Sequence[Pipeline], start: int, is_prompt: bool) -> Pipeline:
    """The smallest context that fits: its widest graphs for a prompt and its narrowest for decoding."""
    fitting = [pipeline for pipeline in pipelines if pipeline.slots >= start]
    if not fitting:
        raise QnnRunnerError(f"No graph takes {start} earlier tokens. Shorten the prompt, or add the token graphs.")
    return min(fitting, key=lambda pipeline: (-pipeline.width if is_prompt else pipeline.width, pipeline.context))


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
