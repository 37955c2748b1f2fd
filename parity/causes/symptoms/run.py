"""Wrong logits, with nothing seen between them and the ids. A cause must reproduce them over the whole run."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from context_bins.contract.tensors import Array
from context_bins.system.words import counted
from parity import policy
from parity.causes.proof import Lead, Proof, Support, prove
from parity.causes.symptoms.reproducible import Reproducible, Suspects
from parity.measure import is_nearer, lead, typical

if TYPE_CHECKING:  # `diff` loads causes that also explain logits, and no PyTorch
    from parity.compare.logits.hosts import FaultyHost
    from parity.compare.logits.whole_run import WholeRun
    from parity.reference.model import Patch, Reference

_LOOP = "But the app repeats one token, and many mistakes end in the same loop. Dump a run that samples its tokens."


@dataclass(frozen=True, eq=False)
class WrongRun(Reproducible):
    """Numbers are fitted to the first tokens, and tested on the others."""

    run: WholeRun

    @property
    def reference(self) -> Reference:
        return self.run.reference

    @property
    def suspects(self) -> Suspects:
        layers = range(len(self.reference.layers))
        return Suspects(layers[:1], layers, includes_the_head=False, each_alone=False)

    def doubt_from_weights(self, mistake: object, is_everywhere: bool) -> str | None:
        return None

    def residual(self, mistake: FaultyHost | Patch, throughout: bool = False) -> Array:
        """[tokens to fit to, directions]. Each token counts by its own error, as in the test."""
        count = self._tokens_to_fit
        left = self.run.observed.residuals(self.run.logits(mistake, count))
        return np.asarray(left / (self.run.healthy_errors[:count, :1] + typical(self.run.healthy_errors[:, 0])))

    def prove(self, mistake: Patch) -> Proof | None:
        support = self.test(mistake) if self.is_promising(mistake) else None
        return support if isinstance(support, Proof) else None

    def test(self, mistake: FaultyHost | Patch) -> Support | None:
        """On the tokens that no fit has seen. A single token has to serve for both."""
        run, logits = self.run, self.run.logits(mistake)
        # Shrinking the logits brings them nearer to any garbage. It shrinks their noise too.
        shrinking = np.minimum(run.size_of(logits) / run.size_of(run.healthy_logits), 1)
        return self.support(mistake, run.errors(logits)[min(self._tokens_to_fit, len(logits) - 1) :], shrinking)

    def lead_of(self, errors: Array) -> float:
        """Over the healthy explanation, on the last so many tokens. What a mistake also gains on the twin is a trait
        of the shards, such as their clipping, and says nothing of the app. Where no twin shows the traits of quantized
        ones, it must explain most of the error."""
        healthy = self.run.healthy_errors[-len(errors) :]
        on_the_app = lead(errors[:, 0], healthy[:, 0])
        if self.run.twin:
            return min(on_the_app, lead(errors[:, 0] * healthy[:, 1], healthy[:, 0] * errors[:, 1]))
        return _lead_in_explaining_most(errors[:, 0], healthy[:, 0]) if self.run.precision.weight_bits else on_the_app

    def support(self, mistake: FaultyHost | Patch, errors: Array, shrinking: Array | float = 1) -> Support | None:
        """A proof if it leaves only noise. A lead if it leaves little more, or less than it explains."""
        ours, last = errors[:, 0], slice(-len(errors), None)
        healthy, noise = self.run.healthy_errors[last, 0], (shrinking * self.run.healthy_noise)[last]
        explains_most = _lead_in_explaining_most(ours, healthy) > policy.DECISIVE_LEAD
        leaves_little = not is_nearer(policy.FACTOR * noise, ours)
        if not (self.lead_of(errors) > policy.DECISIVE_LEAD and (explains_most or leaves_little)):
            return None
        if is_nearer(noise, ours):
            noise = np.maximum(noise, self.run.noise_around(mistake, self.run.logits(mistake))[last])
        evidence = (
            f"With that mistake the model is {typical(healthy) / typical(ours):.3g} times as near to the logits of "
            f"{counted(len(ours), 'token')}, a lead of {self.lead_of(errors):.1f} standard errors."
        )
        proof = prove(evidence, mistake_fits=not is_nearer(noise, ours), healthy_fits=False, errors=ours)
        left = f"It leaves {typical(ours) / typical(noise):.2g} times what rounding explains, so it is not all."
        if proof and self._is_a_loop:
            return proof.in_doubt(_LOOP)
        return proof or Lead(f"{evidence} {left}", errors=ours)

    @property
    def _is_a_loop(self) -> bool:
        """Most of the logits follow one decoded token, again and again. That is one observation, however long."""
        conversation, tokens = self.run.sequence.conversation, self.run.observed.tokens
        decoded = conversation.ids[tokens[tokens >= conversation.prompt_length]].tolist()
        return len(set(decoded)) == 1 and 2 * len(decoded) > len(tokens)

    @property
    def _tokens_to_fit(self) -> int:
        return math.ceil(len(self.run.healthy_errors) / 3)


def _lead_in_explaining_most(errors: Array, healthy_errors: Array) -> float:
    """More than half of the squared error, where it changes anything."""
    return lead(np.where(errors == healthy_errors, errors, math.sqrt(2) * errors), healthy_errors)
