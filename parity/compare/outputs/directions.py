"""Seeing through the noise of quantized weights: not how large an error is, but where it points.

Taking a block out of the reference moves the outputs after it in a known direction. Rounding noise has next to no part
along that direction. A block that is zeroed, transposed or permuted has lost its contribution, and lies all the way
along it; a doubled one lies as far the other way.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import nn

from context_bins.contract.tensors import Array
from context_bins.system.progress import track
from parity import policy
from parity.compare.outputs.local import LocalCheck
from parity.measure import scale_of
from parity.reference.batch import Tap, Taps
from parity.reference.forward import with_changed_layers
from parity.reference.model import Patch, Reference
from parity.reference.patches import changing, is_attention


@dataclass(frozen=True)
class Block:
    """The attention or the MLP of one layer."""

    module: str
    layer: int
    share: float  # of its contribution that is in the shard's outputs: 1 when healthy
    spread: float  # the standard error of that
    is_sharpness: bool = False  # then the share is 0 where attention's scores are doubled
    band: float = policy.BLOCK_BAND  # how far from 1 a healthy share may lie

    @property
    def is_deviant(self) -> bool:
        return abs(self.share - 1) > self.band + policy.BLOCK_SPREADS * self.spread

    @property
    def is_below_noise(self) -> bool:
        """It could be missing altogether, and not be called deviant."""
        return not self.is_sharpness and self.band + 2 * policy.BLOCK_SPREADS * self.spread > 1


@dataclass(frozen=True)
class _Probe:
    module: str
    patch: Patch
    is_sharpness: bool = False


def weigh_blocks(check: LocalCheck) -> list[Block]:
    """Each layer's blocks are weighed in the first outputs that they reach: the next keys and values, or the exit."""
    blocks = _weigh(check, check.view.graph.layers, score_factor=2)
    softer = [block for block in blocks if block.is_sharpness and block.is_deviant and block.share > 1]
    rounded = _short_of_flat(check, softer)
    return [
        replace(block, band=block.band + _softening(check, block.layer)) if block in rounded else block
        for block in blocks
    ]


def _weigh(check: LocalCheck, layers: Collection[int], score_factor: float) -> list[Block]:
    graph = check.view.graph
    probes = {layer: _probes(check.reference, layer, score_factor) if layer in layers else [] for layer in graph.layers}
    changes = {layer: [probe.patch for probe in probes[layer]] for layer in graph.layers}
    trials = with_changed_layers(check.reference, check.batches, check.base, changes)
    blocks: list[Block] = []
    for layer in track(graph.layers, f"Weighing the blocks of shard {graph.shard}"):
        outputs = [_next_rows(each) for each in next(trials)]
        fitted = _regress(check, outputs) if outputs else ()
        for probe, (share, spread) in zip(probes[layer], fitted, strict=True):
            blocks.append(Block(probe.module, layer, share, spread, probe.is_sharpness, _band(check, probe, layer)))
    return blocks


def _next_rows(outputs: Iterator[Taps]) -> Taps:
    """The first that each token has. A state shows only once a call."""
    return next(filter(None, ({tap: rows for tap, rows in taps.items() if not tap.is_state} for taps in outputs)))


def _short_of_flat(check: LocalCheck, softer: list[Block]) -> list[Block]:
    """Rounding leaves most of attention's pattern. Zeroed or scrambled queries leave none, as scores of 0 do."""
    if not softer:
        return []
    flattened = _weigh(check, {block.layer for block in softer}, score_factor=0)
    pattern_left = {block.module: block.share for block in flattened if block.is_sharpness}
    return [block for block in softer if pattern_left[block.module] > policy.LEAST_PATTERN]


def _band(check: LocalCheck, probe: _Probe, layer: int) -> float:
    """A map of the values that was fitted to noisy rows points a little aside, which shrinks attention's share."""
    values = check.basis.values.get(layer)
    is_aside = values and values.is_free and is_attention(probe.module, check.reference.skeleton(probe.module))
    return policy.BLOCK_BAND + (min(values.error, policy.UNRELATED) ** 2 if values and is_aside else 0)


def _softening(check: LocalCheck, layer: int) -> float:
    """Noisy queries and keys miss each other, so healthy attention is softer than PyTorch's, for all tokens alike.

    The layer's values tell how noisy it is: no fault in its queries, keys or scale reaches them.
    """
    values = check.errors.get(Tap(layer, "value"))
    if values is None or not values.known.any():
        return 0.0
    return policy.SOFTENING * float(np.median(values.error[values.known]))


def _probes(reference: Reference, layer: int, score_factor: float) -> list[_Probe]:
    """Scaled queries leave most of attention's contribution in place, so they get a direction of their own."""
    probes = []
    for block in _blocks_of(reference, layer):
        probes.append(_Probe(block, _without(block)))
        if is_attention(block, reference.skeleton(block)):
            probes.append(_Probe(block, _with_scaled_scores(block, score_factor), is_sharpness=True))
    return probes


def _with_scaled_scores(block: str, factor: float) -> Patch:
    def scale_the_scores(attention: Any, _: ExitStack) -> None:
        attention.scaling *= factor

    return changing(lambda path, _: path == block, scale_the_scores)


def _blocks_of(reference: Reference, layer: int) -> list[str]:
    children = reference.skeleton(reference.layers[layer]).named_children()
    has_matrices = [name for name, child in children if any(isinstance(each, nn.Linear) for each in child.modules())]
    return [f"{reference.layers[layer]}.{name}" for name in has_matrices]


def _without(block: str) -> Patch:
    def zeroed(_: nn.Module, __: Any, result: Any) -> Any:
        return (result[0] * 0, *result[1:]) if isinstance(result, tuple) else result * 0

    def add_hook(module: nn.Module, _: ExitStack) -> None:
        module.register_forward_hook(zeroed)

    return changing(lambda path, _: path == block, add_hook)


def _regress(check: LocalCheck, trials: Sequence[Taps]) -> Iterator[tuple[float, float]]:
    """For each trial, the share and its standard error. A channel's weights are rounded on their own, so channels
    count as independent, and tokens do not."""
    parts = [part for tap in trials[0] if (part := _whitened(check, tap, trials)) is not None]
    if not parts:
        yield from ((1.0, np.inf) for _ in trials)
        return
    products = np.concatenate([np.einsum("atc,btc->cab", part, part) for part in parts])  # [channels, 1 + n, 1 + n]
    moments, with_the_error = products[:, 1:, 1:], products[:, 1:, 0]
    inverse = np.linalg.pinv(moments.sum(axis=0))
    lost = inverse @ with_the_error.sum(axis=0)
    influences = (with_the_error - moments @ lost) @ inverse  # [channels, n]
    spreads = np.where(moments.sum(axis=0).diagonal() > 0, np.linalg.norm(influences, axis=0) + 1e-9, np.inf)
    yield from zip((1 - lost).tolist(), spreads.tolist(), strict=True)


def _whitened(check: LocalCheck, tap: Tap, trials: Sequence[Taps]) -> Array | None:
    """The error, and then each trial's direction: [1 + trials, tokens, channels]. None if too few tokens show it."""
    expected = check.expected[tap]
    observed, known = (rows[check.tokens] for rows in check.view.tap(tap))
    # The first token is unlike all others, and so large in a trained model that it would decide alone.
    is_used = (
        known.all(axis=1)
        & np.isfinite(observed).all(axis=(1, 2))
        & (check.view.conversation.positions[check.tokens] > 0)
    )
    if is_used.sum() < policy.LEAST_ROWS_TO_FIT:
        return None
    differences = np.stack([rows - expected for rows in (observed, *(trial[tap] for trial in trials))])
    rows = (differences / scale_of(expected)[..., None])[:, is_used].astype(np.float64)
    rows = rows.reshape(*rows.shape[:2], -1)
    # What all tokens share is one sample of the noise, however many they are.
    rows -= rows.mean(axis=1, keepdims=True)
    if tap.is_logits:
        rows = _few_independent(rows)
    noise = rows[0].std(axis=0)
    return np.asarray(rows / (noise + np.median(noise) + 1e-30))


def _few_independent(logits: Array) -> Array:
    """Logits are many views of few channels, and move together. A sample of them, less their common part, does not."""
    sample = logits[..., :: max(logits.shape[2] // policy.SAMPLED_LOGITS, 1)]
    return np.asarray(sample - sample.mean(axis=2, keepdims=True))
