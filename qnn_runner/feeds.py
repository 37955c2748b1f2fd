"""A step, and the ids, mask, positions and RoPE tables that the host makes for it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from context_bins.contract.graphs import Graph, Pipeline
from context_bins.contract.images import is_image
from context_bins.contract.tensors import Array, TensorSpec
from context_bins.findings import QnnRunnerError
from context_bins.model.rope import Rope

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
    """cos and sin, each [positions, pairs]. A token has one position, or one for each pair."""
    angles = (at if at.ndim > 1 else at[:, None]).astype(np.float32) * frequencies
    return np.cos(angles) * np.float32(rope.amplitude), np.sin(angles) * np.float32(rope.amplitude)


def attention_mask(step: Step, group: Graph, window: int | None) -> Array:
    """[width, slots + width]. Token t is in slot t, or around the group's ring."""
    slots = group.slots
    mask = np.full((group.width, group.columns), BLOCKED, np.float32)
    mask[np.arange(group.width), slots + always_seen(step)] = 0
    for row, token in zip(step.rows, step.tokens, strict=True):
        oldest = max(0, token + 1 - window) if window else 0
        for _, slot, count in runs_of_slots(range(max(oldest, step.start - slots), step.start), slots):
            mask[row, slot : slot + count] = 0
        mask[row, slots + step.rows.start + max(0, oldest - step.start) : slots + row] = 0
    return mask


def always_seen(step: Step) -> Array:
    """[width]. Each row sees one of the call's rows, so that its softmax stays finite: itself, as a rule.

    But a recurrent layer takes a row that sees itself for real, so there pad rows see the first real one.
    """
    if step.pipeline.has_states:
        return step.padded(np.array(step.rows), fill=step.rows.start)
    return np.arange(step.pipeline.width)


def runs_of_slots(tokens: range, *rings: int) -> Iterator[tuple[int, int, int]]:
    """The tokens in runs that wrap around none of these rings: the first token, its slot in the last, and the count."""
    token = tokens.start
    while token < tokens.stop:
        count = min(tokens.stop - token, *(ring - token % ring for ring in rings))
        yield token, token % rings[-1], count
        token += count


def scattered(mask: Array, index: int) -> Array:
    """For a graph that writes its rows into the slots from `index` on: [width, slots + width] -> [width, slots]"""
    width = len(mask)
    slots = mask[:, :-width].copy()
    slots[:, index : index + width] = mask[:, -width:]
    return slots


def unscattered(mask: Array, index: int) -> Array:
    """The other way. The slots that are written over are blocked."""
    width = len(mask)
    index = min(max(index, 0), mask.shape[1] - width)
    whole = np.hstack((mask, mask[:, index : index + width]))
    whole[:, index : index + width] = min(mask.min(), BLOCKED) if mask.min() == mask.max() else mask.min()
    return whole


def attention_inputs(group: Graph, mask: Array, index: int) -> list[tuple[TensorSpec, Array]]:
    """What the group takes for a mask of slots and rows, with the first free slot at `index`."""
    if group.mask is None:
        return []
    if group.index is None:
        return [(group.mask, mask)]
    return [(group.mask, scattered(mask, index)), (group.index, np.array([index]))]


def token_inputs(graph: Graph, step: Step, ids: Array, pad: int = 0) -> list[tuple[TensorSpec, Array]]:
    """All that is made of the step's ids. Pad rows of an embedding are zeros."""
    looked_up = [(each.spec, step.padded(each.table.rows(ids))) for each in graph.lookups if each.table]
    made = [*looked_up, *image_inputs(graph, step, ids)]
    return [(graph.ids, step.padded(ids, pad)), *made] if graph.ids else made


def image_inputs(graph: Graph, step: Step, ids: Array) -> Iterator[tuple[TensorSpec, Array]]:
    flags = step.padded(is_image(ids))
    if graph.image_flags:
        yield graph.image_flags, flags
    for layer, spec in graph.deepstack.items():
        rows = np.zeros((spec.size // spec.shape[-1], spec.shape[-1]), np.float32)
        if graph.images:
            added = step.padded(graph.images.added(layer, ids))
            added = added[flags] if graph.image_flags else added
            rows[: len(added)] = added
        yield spec, rows
