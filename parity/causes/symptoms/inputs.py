"""Wrong ids, a wrong hidden state, a wrong mask, or a token taken from the wrong logits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from context_bins.contract.tensors import Array, TensorSpec
from context_bins.system.words import numbered
from parity.causes.proof import Proof, Strength, prove
from parity.compare.inputs.attention import AttentionInputs
from parity.compare.inputs.batches import Batching
from parity.compare.inputs.mismatch import Mismatch
from parity.history.shard_view import ShardView
from qnn_runner.trace import TracedCall

_FIRST_CALLS = 3


@dataclass(frozen=True, eq=False)
class WrongInput:
    """All the mismatches of one kind of input in one shard, in order."""

    mismatches: list[Mismatch]
    shards: Sequence[Batching]

    @property
    def first(self) -> Mismatch:
        return self.mismatches[0]

    @property
    def view(self) -> ShardView:
        return self.first.view

    @property
    def call(self) -> TracedCall:
        return self.view.call(self.first.step)

    @property
    def sample(self) -> list[Mismatch]:
        """The calls that a cause has to reproduce: the first few, and the last."""
        return list(dict.fromkeys([*self.mismatches[:_FIRST_CALLS], self.mismatches[-1]]))

    def attention(self, mismatch: Mismatch) -> AttentionInputs:
        return self.shards[self.view.graph.shard - 1].attention(mismatch.step, mismatch.view)

    def prove(self, evidence: str, mistake_fits: ArrayLike, strength: Strength = ()) -> Proof | None:
        """A mismatch is where the healthy explanation has failed already."""
        return prove(evidence, mistake_fits=mistake_fits, healthy_fits=False, strength=strength)

    def prove_each(self, claim: str, fits: Callable[[Mismatch], bool | None], strength: Strength = ()) -> Proof | None:
        """`fits` is tried on every sampled call, and gives None where that one cannot tell."""
        by_step = {mismatch.step.index: fits(mismatch) for mismatch in self.sample}
        results = {step: result for step, result in by_step.items() if result is not None}
        return self.prove(f"{claim} in {numbered('step', results)}.", list(results.values()), strength)


class WrongIds(WrongInput):
    pass


class WrongToken(WrongInput):
    pass


@dataclass(frozen=True)
class Handover:
    """A hidden state as one shard gave it and another was fed it, each [tokens, E]."""

    sent: Array
    fed: Array
    spec: TensorSpec  # that it was fed as


class WrongHidden(WrongInput):
    def handover(self, mismatch: Mismatch, giver: int) -> Handover | None:
        """None if that shard's hidden state in the same step is not known."""
        view, tokens = self.shards[giver - 1].view, mismatch.step.tokens
        if view.graph.predicts or not view.exit_known[tokens].all():
            return None
        return Handover(view.exit[tokens], self.view.entry[tokens], self.view.call(mismatch.step).graph.entry)


class WrongMask(WrongInput):
    def mask(self, mismatch: Mismatch) -> Array:
        """The real rows, [tokens, context]."""
        return np.asarray(self.attention(mismatch).mask)

    def right_patterns(self, mismatch: Mismatch) -> list[Array]:
        """Which columns should be open. Where the cache is not seen, it may be filled from either side."""
        inputs = self.attention(mismatch)
        other_slots = [] if inputs.past_is_checkable else inputs.alignments()
        return [inputs.expected_open(slots) for slots in (np.asarray(mismatch.slots), *other_slots)]
