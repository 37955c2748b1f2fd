"""Wrong outputs for right inputs: a cause must make the reference give the same wrong outputs."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from torch import nn

from context_bins.contract.tensors import Array
from parity.causes.fitting import fit_positive, tidiest
from parity.causes.registry import Proof
from parity.compare.outputs.ladder import Ladder
from parity.compare.outputs.local import Errors, LocalCheck
from parity.locate.divergence import Divergence, first_failure
from parity.measure import decibels, scale_of
from parity.reference.forward import Tap, as_fed
from parity.reference.model import Reference, Tweak

Change = Callable[[nn.Module, ExitStack], None]

# A mistake has to remove this much of the error, or a fault just above the floor would fit anything.
_GAIN, _GAIN_IF_PARTLY = 3, 10


@dataclass(frozen=True)
class Scope:
    """The modules in which a mistake is made."""

    words: str
    holds: Callable[[str], bool]
    module: str | None = None  # if it is only one

    def tweak(self, selects: Callable[[str, nn.Module], bool], change: Change) -> Tweak:
        def tweak(name: str, stage: nn.Module, stack: ExitStack) -> None:
            for path, module in list(stage.named_modules(prefix=name)):
                if selects(path, module) and self.holds(path):
                    change(module, stack)

        return tweak


EVERYWHERE = Scope("in every layer", lambda _: True)


def is_attention(_: str, module: nn.Module) -> bool:
    return hasattr(module, "scaling")


def is_norm(_: str, module: nn.Module) -> bool:
    return type(module).__name__.endswith("Norm")


def epsilon_name(norm: nn.Module) -> str:
    return "eps" if isinstance(norm, nn.LayerNorm) else "variance_epsilon"


@dataclass(frozen=True, eq=False)
class WrongOutputs:
    found: Divergence
    ladder: Ladder
    others: list[LocalCheck]  # of every shard

    @property
    def reference(self) -> Reference:
        return self.found.check.reference

    def modules(self, selects: Callable[[str, nn.Module], bool]) -> dict[str, nn.Module]:
        """Those that the fault may be in, without their weights."""
        layers, reference = self.found.finding.layers, self.reference
        stages = reference.layers[layers[0] : layers[1] + 1] if layers else []
        stages += [reference.final_norm] if self.found.graph.predicts and self.found.tap.kind == "exit" else []
        named = (pair for stage in stages for pair in reference.skeleton(stage).named_modules(prefix=stage))
        near = self.found.finding.module or ""
        return {
            path: module
            for path, module in named
            if selects(path, module) and (path.startswith(near) or near.startswith(path))
        }

    def scopes(self, selects: Callable[[str, nn.Module], bool]) -> Iterator[Scope]:
        """Everywhere, and then each suspect module alone. None, if the fault is known to lie in another kind."""
        if modules := self.modules(selects):
            yield EVERYWHERE
        for path in modules:
            yield Scope(f"in {path}", path.__eq__, path)

    def is_certain(self, scope: Scope) -> bool:
        """In a single module, changed weights can do the same as changed maths. Only the source rules them out."""
        return self.found.culprit is not None or (
            scope is EVERYWHERE and len(self.reference.layers) > 1 and self._is_widespread
        )

    def residual(self, tweak: Tweak, throughout: bool = False) -> Array:
        """What the mistake leaves unexplained, in noise floors, in the one call that shows the fault best: of the
        first wrong output, or of all."""
        alone, first = self.found.alone, self.found.tap
        made = as_fed(
            self.reference,
            alone.batches,
            [*alone.base, tweak],
            None if throughout or first.kind == "exit" else first.layer,
        )
        parts = []
        for tap in made if throughout else [first]:
            values, known = (rows[alone.tokens] for rows in alone.view.tap(tap))
            parts.append(
                ((values - made[tap]) / (scale_of(alone.expected[tap]) * alone.errors[tap].floor)[..., None])[
                    known
                ].ravel()
            )
        return np.concatenate(parts)

    def fit(self, mistake: Callable[[float], Tweak], starts: Array) -> tuple[float, Proof] | None:
        """The value that reproduces most. All outputs fix it more finely, unless a second fault spoils them."""
        first = partial(self._residual_at, mistake, False)
        if not self._helps(mistake(rough := fit_positive(first, starts))):
            return None
        every = partial(self._residual_at, mistake, True)
        values = dict.fromkeys((tidiest(fit_positive(every, np.array([rough])), every), tidiest(rough, first)))
        proven = [(value, proof) for value in values if (proof := self.prove(mistake(value)))]
        return max(proven, key=lambda each: each[1].strength, default=None)

    def _residual_at(self, mistake: Callable[[float], Tweak], throughout: bool, value: float) -> Array:
        return self.residual(mistake(value), throughout)

    def prove(self, tweak: Tweak) -> Proof | None:
        """The mistake must hold for every output up to the end of the shard, or up to where another fault starts."""
        if not self._helps(tweak):
            return None
        before, after = self.found.check, self.found.check.of(self.found.check.batches, [*self.found.check.base, tweak])
        taps = list(before.errors)
        cured = taps if after.passes else taps[: taps.index(first_failure(after)[1])]
        (old, old_floor), (new, floor) = _worst(before.errors, cured), _worst(after.errors, cured)
        if self.found.tap not in cured or old / old_floor < new / floor * (_GAIN if after.passes else _GAIN_IF_PARTLY):
            return None
        extent = "every output of the shard" if after.passes else f"the outputs before layer {taps[len(cured)].layer}"
        evidence = (
            f"Making that mistake in PyTorch reproduces {extent}, for {len(before.tokens)} token(s): the worst "
            f"goes from {decibels(old)} dB to {decibels(new)} dB, with a noise floor of {decibels(floor)} dB."
        )
        return Proof(evidence, (len(cured),))

    def _helps(self, tweak: Tweak) -> bool:
        with np.errstate(all="ignore"):
            return bool(np.linalg.norm(self.residual(tweak)) < 0.7 * self._unexplained)

    @cached_property
    def _unexplained(self) -> float:
        return float(np.linalg.norm(self.residual(lambda *_: None)))

    @property
    def _is_widespread(self) -> bool:
        later = self.found.graph.layers.stop - self.found.tap.layer
        return later >= 1 or sum(not check.passes for check in self.others) > 1


def _worst(errors: Errors, taps: list[Tap]) -> tuple[float, float]:
    """The error and floor where the first is furthest above the second."""
    worst = max((errors[tap] for tap in taps), key=lambda each: each.excess.max(), default=None)
    at = worst.excess.argmax() if worst else 0
    return (float(worst.error.flat[at]), float(worst.floor.flat[at])) if worst else (1.0, 1.0)
