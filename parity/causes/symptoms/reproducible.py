"""Wrong numbers that a mistake must reproduce when the reference makes it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from context_bins.contract.tensors import Array
from context_bins.model.rope import Rope
from context_bins.model.settings import model_settings
from parity import policy
from parity.causes.fitting import fit_positive, tidiest
from parity.causes.proof import Proof
from parity.measure import lead, lengths

if TYPE_CHECKING:  # `diff` loads causes that also explain wrong outputs, and no PyTorch
    from parity.reference.model import Reference


@dataclass(frozen=True)
class Fitted:
    value: float
    proof: Proof


@dataclass(frozen=True)
class Suspects:
    """Where in the model the mistake may be."""

    layers: range  # in which it may begin
    all_layers: range  # that it would be in, if it is made in every layer
    includes_the_head: bool
    near: str = ""  # the module that is known to be wrong
    each_alone: bool = True  # whether they are few enough to try one by one


class Reproducible(ABC):
    """A mistake is a patch of the model, or whatever else the symptom can make the reference do."""

    @property
    @abstractmethod
    def reference(self) -> Reference: ...

    @property
    @abstractmethod
    def suspects(self) -> Suspects: ...

    @abstractmethod
    def prove(self, mistake: Any) -> Proof | None: ...

    @abstractmethod
    def residual(self, mistake: Any, throughout: bool = False) -> Array:
        """What the mistake leaves unexplained, in noise floors: by observation where it first shows, or throughout."""

    @abstractmethod
    def doubt_from_weights(self, mistake: Any, is_everywhere: bool) -> str | None:
        """For a mistake in the maths that other weights can mimic: why they are not ruled out."""

    @property
    def rope(self) -> Rope:
        """The model's settings, to be varied."""
        return model_settings(self.reference.checkpoint.folder).rope or Rope()

    def fit(self, mistake: Callable[[float], Any], starts: Array) -> Fitted | None:
        """The value that reproduces most. All outputs fix it more finely, unless a second fault spoils them."""

        def in_the_first(value: float) -> Array:
            return self.residual(mistake(value))

        def in_all(value: float) -> Array:
            return self.residual(mistake(value), throughout=True)

        rough = fit_positive(in_the_first, starts)
        if not self.is_promising(mistake(rough)):
            return None
        fine = fit_positive(in_all, np.array([rough]))
        fits = []
        for value in dict.fromkeys((tidiest(fine, in_all), tidiest(rough, in_the_first))):
            if proof := self.prove(mistake(value)):
                fits.append(Fitted(value, proof))
        return max(fits, key=lambda fitted: fitted.proof.strength, default=None)

    def is_promising(self, mistake: Any) -> bool:
        """A quick trial, which has to get halfway."""
        with np.errstate(all="ignore"):
            return 2 * lead(lengths(self.residual(mistake)), self._unexplained) > policy.DECISIVE_LEAD

    @cached_property
    def _unexplained(self) -> Array:
        return lengths(self.residual(lambda *_: None))
