"""Factors that a recipe has moved from the channels of one module's result into the matrices that read it.

Smoothing and folded gains are such moves. They leave every layer's result as it is, and so are no fault.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from torch import nn

from context_bins.contract.graphs import Graph
from context_bins.contract.tensors import Array
from parity import policy
from parity.describe.sample import Pair
from parity.describe.simple_maps import coefficients
from parity.measure import is_nearer, lengths
from parity.reference.model import Reference
from parity.reference.patches import is_norm

_MOST_VALUES = 512  # of a channel, which fix its factor well enough


@dataclass(frozen=True)
class Link:
    """Each of these channels of the writer's result is only ever multiplied by the readers' columns for it."""

    writer: str
    readers: Sequence[str]
    start: int = 0


def links_of(reference: Reference, graph: Graph) -> Iterator[Link]:
    """Those of norms come first. Values are left to the basis, since the cache shows their factors."""
    modules = {
        path: module
        for stage in reference.stages_of(graph)
        for path, module in reference.skeleton(stage).named_modules(prefix=stage)
    }
    for path, module in modules.items():
        readers = reference.readers_of(path) if is_norm(path, module) else []
        if readers and hasattr(module, "weight") and all(isinstance(modules.get(each), nn.Linear) for each in readers):
            yield Link(path, readers)
    for layer in graph.layers:
        stage, roles = reference.layers[layer], reference.roles[layer]
        for reader, sources in roles.sources.items():
            ungated = sources.difference(roles.having("activation"))
            if len(ungated) == 1 < len(sources):
                writer = f"{stage}.{min(ungated)}"
                up, down = modules.get(writer), modules[f"{stage}.{reader}"]
                if isinstance(up, nn.Linear) and isinstance(down, nn.Linear):
                    # The gate may be a part of the same matrix. Factors on that part show in the layer's result.
                    for start in range(0, up.out_features - down.in_features + 1, down.in_features):
                        yield Link(writer, [f"{stage}.{reader}"], start)


def moved_factors(writer: Pair, readers: Sequence[Pair]) -> Array | None:
    """Those that the readers have gained and the writer has lost, if any.

    What one side shows of them must bring the other side nearer, which it was not fitted to. And they must
    leave only rounding in the writer, and either so in some reader or be those that a reader shows. The readers may
    be tuned or damaged besides.
    """
    writer, readers = _thinned(writer), [_thinned(reader.transposed()) for reader in readers]
    lost = 1 / _factors_of(writer)
    is_shown = any(_is_nearer_with(lost, reader) for reader in readers)
    shown = [lost] if is_shown or _has_about(lost, readers) else []
    gained = [factors for factors in map(_factors_of, readers) if _is_nearer_with(1 / factors, writer)]
    if not (shown or gained):
        return None

    def misfit(factors: Array) -> float:
        return _misfit(1 / factors, writer) + sum(_misfit(factors, reader) for reader in readers)

    best = min([lost, *gained], key=misfit)
    of_the_readers = [_misfit(best, reader) for reader in readers] + [_misfit(1 / each, writer) for each in gained]
    is_exact = _misfit(1 / best, writer) == 0 and 0 in of_the_readers
    return best.astype(np.float32) if is_exact else None


def _has_about(factors: Array, readers: Sequence[Pair]) -> bool:
    """Mild factors hide in each row's rounding, but not in all rows together, which have them or do not.

    Tuned rounding clips the channels that grew and makes up for it in others, so the readers show less than all of
    the factors. It is enough that they are nearer to that than to one reader's lacking them.
    """
    if len(factors) < policy.LEAST_ROWS_TO_FIT:
        return False
    theirs, own = np.mean([_factors_of(reader) for reader in readers], axis=0), factors - factors.mean()
    with np.errstate(all="ignore"):
        share = own @ theirs / (own @ own)
        error = np.std(theirs - share * own) / np.linalg.norm(own)
    chance, of_one_reader = policy.DECISIVE_LEAD * error, 1 / len(readers)
    return bool(share > chance and abs(share - 1) < max(chance, of_one_reader / 2))


def _thinned(pair: Pair) -> Pair:
    stride = -(-pair.held.shape[1] // _MOST_VALUES)
    held, right, noise = (each[:, ::stride].astype(np.float64) for each in (pair.held, pair.right, pair.noise))
    return Pair(held, right, noise)


def _factors_of(pair: Pair) -> Array:
    """For each row. One that is zero on either side shows none."""
    with np.errstate(all="ignore"):
        factors = coefficients(pair.held, pair.right, axis=1)
    return np.where(np.isfinite(factors) & (factors != 0), factors, 1)


def _left_by(factors: Array, pair: Pair) -> Array:
    with np.errstate(all="ignore"):
        return lengths(pair.held - factors[:, None] * pair.right)


def _is_nearer_with(factors: Array, pair: Pair) -> bool:
    """Than with none, and than unrelated values are. Float's own rounding favours neither."""
    floor = np.finfo(np.float16).eps * lengths(pair.held)
    without = np.minimum(lengths(pair.held - pair.right), lengths(pair.held))
    return is_nearer(np.maximum(_left_by(factors, pair), floor), np.maximum(without, floor))


def _misfit(factors: Array, pair: Pair) -> float:
    """What they leave beyond rounding, in the logarithm."""
    return float(np.log(np.maximum(np.linalg.norm(_left_by(factors, pair)) / (np.linalg.norm(pair.noise) + 1e-30), 1)))
