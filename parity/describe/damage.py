"""This room's entry: the simplest map that leaves only rounding between wrong values and the right ones."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from context_bins.contract.tensors import Array
from context_bins.system.words import percent
from parity.describe.sample import Pair, Sample
from parity.describe.simple_maps import DamageKind, FixedMap, SimpleMap, simple_maps
from parity.measure import distance, is_nearer, lengths


@dataclass(frozen=True)
class Damage:
    kind: DamageKind
    words: str  # completes "it ..."
    map: SimpleMap | None = None  # if one leaves only rounding
    slack: float = 0.0  # the share of the held values that rounding may be

    def is_like(self, other: "Damage") -> bool:
        """Whether one map holds for both."""
        if self.map is None or other.map is None or self.map.template != other.map.template:
            return False
        values = self.map.value, other.map.value
        return abs(values[0] - values[1]) <= max(self.slack, other.slack) * max(map(abs, values))


def describe(pair: Pair, sides: Sequence[str] = ("output", "input"), known: Sequence[FixedMap] = ()) -> Damage:
    """A map must be nearer, row by row, than no change. One that leaves more than rounding must also be nearer than
    unrelated values, and than every simpler map.

    `sides` say what the rows and the columns are, and `known` are further maps to try.
    """
    if not np.isfinite(pair.held).all():
        return Damage("not finite", "holds NaN or infinity")
    sample = Sample.of(pair)
    size, floor = lengths(sample.held), lengths(sample.noise)

    def errors(left: Array) -> Array:
        """Rounding favours no map."""
        return np.maximum(lengths(left), floor)

    best, least = None, sample.held - sample.right
    unchanged = errors(least)
    for candidate, left in simple_maps(sample, sides, known):
        if np.linalg.norm(left) <= np.linalg.norm(floor) and is_nearer(errors(left), unchanged):
            slack = float(np.linalg.norm(floor) / (np.linalg.norm(size) + 1e-30))
            return Damage(candidate.kind, candidate.words, candidate, slack)
        if is_nearer(errors(left), errors(least)) and is_nearer(errors(left), size):
            best, least = candidate, left
    if best is None:
        return _in_no_order(pair)
    # The map may have been applied to values that were trained first.
    beyond = percent(float(np.linalg.norm(least) / np.linalg.norm(size)))
    kind: DamageKind = "low rank" if best.kind == "low rank" else "diffuse"
    return Damage(kind, f"{best.words}, and beyond that differs by {beyond} of its size")


def _in_no_order(pair: Pair) -> Damage:
    difference = distance(pair.held, pair.right)
    changed = float(np.mean(np.abs(pair.held - pair.right) > pair.noise))
    words = f"differs by {percent(difference)} of its size"
    if changed:
        words += f", in {percent(changed)} of its values"
    return Damage("unrelated" if difference > 1 else "diffuse", words)
