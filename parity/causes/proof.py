"""What stands behind a cause. Only a `Proof` confirms one, and only a test can make a `Proof`."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from context_bins.contract.tensors import Array

_SEAL = object()

Strength = tuple[float, ...]  # of several causes that fit, only the strongest compete


@dataclass(frozen=True)
class Lead:
    """A reason to suspect a cause, which another mistake could give as well."""

    evidence: str
    strength: Strength = ()
    errors: Array | None = field(default=None, compare=False)  # that the mistake leaves, by observation

    def in_doubt(self, reason: str) -> "Lead":
        return Lead(f"{self.evidence} {reason}", self.strength, self.errors)


@dataclass(frozen=True)
class Proof:
    """That a mistake reproduces what was observed, and the healthy explanation does not. Made by `prove`."""

    evidence: str
    strength: Strength
    errors: Array | None = field(compare=False)
    seal: object = field(repr=False)

    def __post_init__(self) -> None:
        if self.seal is not _SEAL:
            raise TypeError("A Proof is the result of a test. Call prove().")

    def in_doubt(self, reason: str) -> Lead:
        return Lead(f"{self.evidence} {reason}", self.strength, self.errors)


Support = Proof | Lead


def prove(
    evidence: str,
    *,
    mistake_fits: ArrayLike,
    healthy_fits: ArrayLike,
    strength: Strength = (),
    errors: Array | None = None,
) -> Proof | None:
    """Each says, for every observation that was tested, whether that explanation gives it.

    A mistake with a fitted value must be tested on more than it was fitted to. Testing nothing proves nothing.
    """
    if np.size(mistake_fits) == 0 or not np.all(mistake_fits) or np.all(healthy_fits):
        return None
    return Proof(evidence, strength, errors, _SEAL)
