"""Wrong ids, a wrong hidden state, a wrong mask, or a token taken from the wrong logits."""

from dataclasses import dataclass

import numpy as np

from context_bins.contract.tensors import Array, TensorSpec
from parity.compare.inputs.attention import AttentionInputs
from parity.compare.inputs.batches import Batching
from parity.compare.inputs.entries import Mismatch
from parity.history.shard_view import ShardView
from qnn_runner.trace import TracedCall

_CALLS = 4


@dataclass(frozen=True, eq=False)
class WrongInput:
    """All the mismatches of one kind of input in one shard, in order."""

    mismatches: list[Mismatch]
    shards: list[Batching]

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
        return list(dict.fromkeys([*self.mismatches[: _CALLS - 1], self.mismatches[-1]]))

    @property
    def sample_in_words(self) -> str:
        return "step " + ", ".join(str(mismatch.step.index) for mismatch in self.sample)

    def attention(self, mismatch: Mismatch) -> AttentionInputs:
        return self.shards[self.view.graph.shard - 1].attention(mismatch.step)


class WrongIds(WrongInput):
    pass


class WrongToken(WrongInput):
    pass


class WrongHidden(WrongInput):
    def handed_over(self, mismatch: Mismatch, shard: int) -> tuple[Array, Array, TensorSpec] | None:
        """What was fed, what `shard` gave in the same step, and the tensor that it was fed as."""
        giver, at = self.shards[shard - 1].view, slice(mismatch.step.start, mismatch.step.tokens.stop)
        if giver.graph.predicts or not giver.exit_known[at].all():
            return None
        return self.view.entry[at], giver.exit[at], self.view.call(mismatch.step).graph.entry


class WrongMask(WrongInput):
    def masks(self) -> list[tuple[Array, list[Array]]]:
        """For each sampled call: the mask's real rows, and the patterns that would have been right."""
        found = []
        for mismatch in self.sample:
            inputs = self.attention(mismatch)
            slots = [np.asarray(mismatch.slots), *([] if inputs.past_is_checkable else inputs.alignments())]
            found.append((np.asarray(inputs.mask), [inputs.expected_open(each) for each in slots]))
        return found
