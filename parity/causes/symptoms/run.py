"""Wrong logits, with nothing seen between them and the ids. A cause must reproduce them over the whole run."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from context_bins.contract.graphs import Graph, input_roles
from context_bins.contract.tensors import Array
from context_bins.model.rope import Rope
from context_bins.system.words import numbered
from parity import policy
from parity.causes.explanation import Explanation
from parity.causes.proof import Proof, prove
from parity.causes.symptoms.reproducible import Reproducible, Suspects
from parity.compare.inputs.ordinary import FaultyHost, HostConventions, Mistake, in_shard, when_decoding, with_tables
from parity.measure import lengths
from parity.reference.rotary import Rotary
from parity.report.words import difference
from qnn_runner.feeds import Step

if TYPE_CHECKING:
    from parity.compare.outputs.chain import ChainCheck
    from parity.compare.outputs.replay import Replay
    from parity.reference.model import Patch, Reference

_STEPS_AFTER_THE_FIRST = 4  # wrong one, that a cause has to reproduce too


@dataclass(frozen=True, eq=False)
class WrongRun(Reproducible):
    check: ChainCheck
    replay: Replay

    @property
    def reference(self) -> Reference:
        return self.check.reference

    @property
    def suspects(self) -> Suspects:
        layers = range(len(self.reference.layers))
        return Suspects(layers[:1], layers, includes_the_head=False, each_alone=False)

    def doubt_from_weights(self, mistake: object, is_everywhere: bool) -> str | None:
        return None

    @cached_property
    def first_wrong(self) -> Step:
        token = int(np.argmax(self.check.logits.fails))
        return self.check.sequence.conversation.step_of(token)

    @cached_property
    def steps(self) -> list[Step]:
        steps, last = self.check.sequence.conversation.steps, self.first_wrong.index + _STEPS_AFTER_THE_FIRST
        return [step for step in steps if step.index <= last and step.tokens.stop <= len(self.check.ids)]

    @property
    def graphs(self) -> tuple[Graph, ...]:
        return self.first_wrong.pipeline.graphs

    def shows(self, role: str) -> bool:
        """Whether that input is in the dump where the logits go wrong. If so, it has been found right."""
        calls = self.check.sequence.conversation.calls_of(self.first_wrong)
        return any(
            name == role and spec.name in call.inputs for call in calls for name, spec in input_roles(call.graph)
        )

    def prove(self, mistake: FaultyHost | Patch) -> Proof | None:
        """A run that has gone wrong is noisier than the floor says, so a hundredth of its error may be left too."""
        before, tokens = self.check.logits, range(self.steps[-1].tokens.stop)
        worst = float(before.error[tokens].max())
        allowed = np.maximum(policy.FACTOR * before.floor[:, 0], worst / policy.SURE_GAIN)
        errors = []
        for step, left in zip(self.steps, self._left(mistake), strict=True):
            errors.append(np.nan_to_num(lengths(left), nan=np.inf))
            if (errors[-1] > allowed[step.tokens]).any():
                return None
        after = float(np.concatenate(errors).max())
        steps = numbered("step", [step.index for step in self.steps])
        return prove(
            f"Making that mistake in PyTorch reproduces the logits of {steps}: "
            f"the largest difference falls from {difference(worst)} to {difference(after)}.",
            mistake_fits=worst >= policy.GAIN_IF_PARTLY * after,
            healthy_fits=self.check.passes,
        )

    def residual(self, mistake: FaultyHost | Patch, throughout: bool = False) -> Array:
        """A fit sees the steps up to the one after the first wrong one. Those after that test it."""
        count = self.steps.index(self.first_wrong) + 1 + throughout
        return np.concatenate([left.ravel() for _, left in zip(range(count), self._left(mistake), strict=False)])

    def prove_with(
        self, mistake: Mistake, conventions: Iterable[HostConventions] = (HostConventions(),)
    ) -> Proof | None:
        """Behind a host with any of those habits."""
        return next(filter(None, (self.prove(FaultyHost(mistake, each)) for each in conventions)), None)

    def with_rope(self, rope: Rope) -> FaultyHost:
        frequencies = rope.frequencies(len(self.reference.rotary.frequencies), self.graphs[0].context)
        return FaultyHost(with_tables(Rotary(frequencies, rope.amplitude).tables))

    def of_the_cache(
        self, mistake: Mistake, message: str, fix: str, conventions: Iterable[HostConventions] = (HostConventions(),)
    ) -> Iterator[Explanation]:
        """The mistake in every shard or in one, throughout or only once decoding has begun."""
        if self.shows("key") and self.check.sequence.views[-1].cache_known.all():
            return
        prompt_has_a_past = any(step.start and len(step.rows) > 1 for step in self.steps)
        timings = (mistake, when_decoding(mistake)) if prompt_has_a_past else (mistake,)
        layered = [graph.shard for graph in self.graphs if graph.cache]
        for shard in (None, *layered) if len(layered) > 1 else (None,):
            for timed in timings:
                if proof := self.prove_with(in_shard(shard, timed), conventions):
                    where = f" of shard {shard}" if shard else ""
                    yield Explanation(f"In the cache{where}, {message}.", fix, proof, shard=shard or layered[0])
                    return

    def _left(self, mistake: FaultyHost | Patch) -> Iterator[Array]:
        host, patches = (mistake, ()) if isinstance(mistake, FaultyHost) else (FaultyHost(), (mistake,))
        with np.errstate(all="ignore"):
            for step, logits in zip(self.steps, self.replay.logits(host, patches, self.steps), strict=True):
                yield self.check.logits_left(step.tokens, logits)
