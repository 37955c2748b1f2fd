"""Wrong outputs for right inputs: a cause must make the reference give the same wrong outputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from context_bins.contract.tensors import Array
from parity.causes.proof import Proof, Support, prove
from parity.causes.symptoms.reproducible import Reproducible, Suspects
from parity.compare.outputs.errors import Errors, where_it_failed
from parity.measure import is_nearer, scale_of
from parity.reference.batch import Tap
from parity.report.words import difference

if TYPE_CHECKING:  # `diff` loads causes that also explain wrong outputs, and no PyTorch
    from parity.compare.outputs.local import LocalCheck
    from parity.compare.outputs.targets import ExecutionTargets
    from parity.locate.divergence import Divergence
    from parity.reference.model import Patch, Reference


@dataclass(frozen=True, eq=False)
class WrongOutputs(Reproducible):
    found: Divergence
    targets: ExecutionTargets
    others: Sequence[LocalCheck]  # of every shard

    @property
    def reference(self) -> Reference:
        return self.found.check.reference

    @property
    def suspects(self) -> Suspects:
        found = self.found
        first, last = (None if found.finding.between else found.finding.layers) or (0, -1)
        includes_the_head = found.graph.predicts and found.tap.kind == "exit"
        return Suspects(range(first, last + 1), found.graph.layers, includes_the_head, found.finding.module or "")

    @property
    def hides_its_tables(self) -> bool:
        """The host made cos and sin, and they are not in the trace."""
        found = self.found
        tables = [spec.name for spec in (found.graph.cos, found.graph.sin) if spec]
        return bool(tables) and not any(name in call.inputs for _, call in found.check.view.calls() for name in tables)

    def prove(self, patch: Patch) -> Proof | None:
        """The mistake must hold for every output up to the end of the shard, or up to where another fault starts."""
        if not self.is_promising(patch):
            return None
        before = self.found.check
        after = before.granting(patch)
        taps = list(before.errors)
        cured = taps[: after.progress]
        spoils_another = not after.passes and not before.errors[taps[len(cured)]].fails.any()
        if self.found.tap not in cured or spoils_another:
            return None
        old, _ = _worst(before.errors, cured)
        new, floor = _worst(after.errors, cured)
        extent = "every output" if after.passes else f"the outputs before layer {taps[len(cured)].layer}"
        errors, healthy_errors, noise = where_it_failed(before.errors, after.errors, cured)
        return prove(
            f"Making that mistake in PyTorch reproduces {extent}, for {len(before.tokens)} token(s): the largest "
            f"difference falls from {difference(old)} to {difference(new)}, and rounding explains {difference(floor)}.",
            mistake_fits=not is_nearer(noise, errors),
            healthy_fits=not is_nearer(errors, healthy_errors),
            strength=(len(cured),),
            errors=np.maximum(errors, noise),  # below the floor, no rival is nearer than another
        )

    def cures_the_shard(self, support: Support) -> bool:
        return support.strength == (len(self.found.check.errors),)

    def residual(self, patch: Patch, throughout: bool = False) -> Array:
        """What the mistake leaves unexplained, in noise floors, in the one call that shows the fault best: of the
        first wrong output, or of all."""
        alone, first = self.found.alone, self.found.tap
        made = alone.trial(patch, None if throughout or first.kind == "exit" else first.layer)
        parts = []
        for tap in made if throughout else [first]:
            values, known = (rows[alone.tokens] for rows in alone.view.tap(tap))
            floor = scale_of(alone.expected[tap]) * alone.errors[tap].floor
            parts.append(((values - made[tap]) / floor[..., None])[known])
        return np.concatenate([part.ravel() for part in parts]) if throughout else parts[0]

    def doubt_from_weights(self, patch: Patch, is_everywhere: bool) -> str | None:
        """Looking inside the graph rules them out, and so does the mistake's recurring."""
        found = self.found
        # Maps that were fitted after the fault can make it seem to recur.
        may_recur = is_everywhere and not found.check.basis.rests_on_the_rows
        if found.has_sound_inputs or (may_recur and self._recurs(patch)):
            return None
        return "Other weights could do the same." + ("" if found.graph.source else " The ONNX source would tell.")

    def _recurs(self, patch: Patch) -> bool:
        """Whether the mistake also reproduces an output of a later layer, or a wrong one of another shard."""
        found, after = self.found, self.found.check.granting(patch)
        cured = list(after.errors.items())[: after.progress]
        if any(tap.layer > found.tap.layer and error.known.any() for tap, error in cured):
            return True
        others = (check for check in self.others if check.view.graph.shard != found.graph.shard and not check.passes)
        return any(check.granting(patch).progress > check.progress for check in others)


def _worst(errors: Errors, taps: Sequence[Tap]) -> tuple[float, float]:
    """The error and floor where the first is furthest above the second."""
    worst = max((errors[tap] for tap in taps), key=lambda each: each.excess.max())
    return float(worst.error[worst.worst_at]), float(worst.floor[worst.worst_at])
