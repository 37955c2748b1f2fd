"""A run of which only the logits show, beside what a healthy host would get from the same shards."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from context_bins.contract.tensors import Array
from context_bins.model.logits import kl_divergence
from context_bins.system.progress import track
from parity.compare.logits.distance import ObservedLogits, observed_logits
from parity.compare.logits.hosts import FaultyHost
from parity.compare.logits.replay import Replay
from parity.compare.logits.rounding import chain_noise
from parity.compare.logits.twin import twin_logits
from parity.compare.outputs.quantized_weights import RoundedWeights, own_weights
from parity.history.reading import ConversationView
from parity.history.segments import segments_of
from parity.measure import typical
from parity.reference.batch import Precision
from parity.reference.forward import ShardByShard
from parity.reference.model import Patch, Reference
from parity.reference.noise import USUAL_SLACKS


@dataclass(frozen=True, eq=False)
class WholeRun:
    """All logits here are of the tokens that are compared: [n, vocabulary]."""

    reference: Reference
    sequence: ConversationView
    precision: Precision
    observed: ObservedLogits
    twin_logits: Array | None  # of the shards themselves, run here behind our own host
    weights: Sequence[Patch] = ()  # that bring the reference nearest to the shards

    @cached_property
    def twin(self) -> ObservedLogits | None:
        return None if self.twin_logits is None else self.observed.replaced_by(self.twin_logits)

    @cached_property
    def healthy_logits(self) -> Array:
        return self._in_one_pass(self.weights, len(self.observed.tokens))

    @cached_property
    def healthy_errors(self) -> Array:
        """[n, 1 or 2]: from what was observed, and from the twin."""
        return self.errors(self.healthy_logits)

    @property
    def added_kl(self) -> float:
        """By which the app is further from the float model than a healthy one, over the logits that it gives."""
        observed = self.sequence.views[-1].exit[self.observed.tokens]
        healthy = self.healthy_logits if self.twin_logits is None else self.twin_logits
        right = np.where(np.isneginf(observed), -np.inf, replace(self, weights=()).healthy_logits)
        added = kl_divergence(right, observed) - kl_divergence(right, np.where(np.isneginf(observed), -np.inf, healthy))
        return max(float(added.mean()), 0.0)

    @cached_property
    def healthy_noise(self) -> Array:
        """[n]: how far from the healthy explanation a healthy app may be, on any backend."""
        simulated = self.noise_around(lambda *_: None, self.healthy_logits)
        return np.maximum(simulated, self._kernel_gain * self.healthy_errors[:, 1]) if self.twin else simulated

    @property
    def targets(self) -> list[ObservedLogits]:
        return [self.observed, self.twin] if self.twin else [self.observed]

    def errors(self, logits: Array) -> Array:
        return np.stack([target.errors(logits) for target in self.targets], axis=1)

    def logits(self, mistake: FaultyHost | Patch, count: int | None = None, noise: Sequence[Patch] = ()) -> Array:
        """With that mistake made, for the first `count` of the tokens."""
        count = count or len(self.observed.tokens)
        with np.errstate(all="ignore"):
            if isinstance(mistake, FaultyHost):
                return self._step_by_step(mistake, [*self.weights, *noise], count)
            return self._in_one_pass([*self.weights, mistake, *noise], count)

    def noise_around(self, mistake: FaultyHost | Patch, logits: Array) -> Array:
        """[n]: how far rounding moves the `logits` of that mistake. A run that has gone wrong can be far noisier."""
        precision = replace(self.precision, weights_given=bool(self.weights))
        noisy = self.logits(mistake, noise=chain_noise(self.reference, self.sequence.bundle, precision))
        return self._kernel_gain * self.observed.replaced_by(noisy).errors(logits)

    def size_of(self, logits: Array) -> Array:
        """[n]: as errors are measured."""
        return self.observed.replaced_by(logits).errors(np.zeros_like(logits))

    @property
    def _kernel_gain(self) -> float:
        """The rounding of the weights is the same on every backend."""
        return self.precision.kernel_gain if self.weights else 1

    def _in_one_pass(self, patches: Sequence[Patch], count: int) -> Array:
        reference, tokens = self.reference, self.observed.tokens[:count]
        ids = self.sequence.conversation.ids[: tokens[-1] + 1]
        run, segments = (
            ShardByShard(reference, ids, patches),
            segments_of(self.sequence, len(ids), reference.host_window),
        )
        for view in self.sequence.views:
            run.run(view.graph, segments)
        return np.asarray(run.entry[tokens])

    def _step_by_step(self, host: FaultyHost, patches: Sequence[Patch], count: int) -> Array:
        replay, tokens = Replay(self.reference, self.sequence, patches, [host]), self.observed.tokens[:count]
        steps = [step for step in self.sequence.conversation.steps if step.start <= tokens[-1]]
        hidden = np.concatenate([replay.advance(step)[host] for step in steps])
        return replay.logits(hidden[tokens])


def whole_run(reference: Reference, sequence: ConversationView, precision: Precision) -> WholeRun:
    """The weights are chosen by the twin where there is one, since no fault of the app's blurs that."""
    observed = observed_logits(reference, sequence.views[-1])
    plain = WholeRun(reference, sequence, precision, observed, twin_logits(sequence, observed.tokens))
    runs = (replace(plain, weights=weights) for weights in _possible_weights(reference, sequence, precision))
    return min(runs, key=lambda run: typical(run.healthy_errors[:, -1]))


def _possible_weights(
    reference: Reference, sequence: ConversationView, precision: Precision
) -> Iterator[Sequence[Patch]]:
    """Where the files do not give the weights, the usual ways to round them stand in."""
    yield []
    graphs = sequence.conversation.steps[-1].pipeline.graphs
    if precision.weight_bits and all(graph.source for graph in graphs):
        yield [own_weights(reference, graph) for graph in track(graphs, "Reading the shards' weights")]
    elif precision.weight_bits:
        yield from ([RoundedWeights(reference, precision.weight_bits, slack)] for slack in USUAL_SLACKS)
