"""How far an explanation's logits are from those that were observed, token by token."""

from dataclasses import dataclass, replace

import numpy as np

from context_bins.contract.tensors import Array
from parity.history.shard_view import ShardView
from parity.measure import lengths
from parity.reference.model import Reference

_ROWS_OF_A_STEP = 8  # more of a prompt's logits would cost more than they tell
_COLUMNS_PER_CHANNEL, _MOST_COLUMNS = 4, 4096  # so many logits give the last hidden state back
_RIDGE = 0.1  # of the mean squared stretch: directions that the head hardly shows are mostly the logits' own rounding


@dataclass(frozen=True, eq=False)
class ObservedLogits:
    """Rounding moves logits mostly along the few directions that the head stretches. Undoing that stretch gives each
    direction one vote, and leaves out a constant, which no sampler sees."""

    tokens: Array  # [n]
    columns: Array  # [n, k]: the logits that are compared
    values: Array  # [n, k]
    whitening: list[Array]  # for each token, [k, directions]
    limits: tuple[float, float]  # of the graph's output

    def errors(self, logits: Array) -> Array:
        """[the first tokens, vocabulary] -> [those tokens]"""
        return lengths(self.residuals(logits))

    def error_at(self, index: int, logits: Array) -> Array:
        """For many explanations of one token: [explanations, vocabulary] -> [explanations]"""
        return lengths(self._residual_at(index, logits))

    def residuals(self, logits: Array) -> Array:
        return np.stack([self._residual_at(index, row) for index, row in enumerate(logits)])

    def replaced_by(self, logits: Array) -> "ObservedLogits":
        """As if those had been observed: [n, vocabulary]."""
        return replace(self, values=np.take_along_axis(logits, self.columns, axis=1).clip(*self.limits))

    def _residual_at(self, index: int, logits: Array) -> Array:
        left = logits[..., self.columns[index]].clip(*self.limits) - self.values[index]
        return np.asarray(left @ self.whitening[index])


def observed_logits(reference: Reference, view: ShardView) -> ObservedLogits:
    known = (np.array(step.tokens)[view.exit_known[step.tokens]] for step in view.conversation.steps)
    tokens = np.concatenate([of_a_step[-_ROWS_OF_A_STEP:] for of_a_step in known])
    logits = view.exit[tokens]
    given = int((~np.isneginf(logits)).sum(axis=1).min())
    count = min(given, _COLUMNS_PER_CHANNEL * reference.hidden_size, _MOST_COLUMNS)
    if given < logits.shape[1]:
        columns = np.argsort(-logits, axis=1)[:, :count]
        whitening = [_whitening(reference, each) for each in columns]
    else:
        sample = np.sort(np.random.default_rng(0).choice(given, count, replace=False))
        columns, whitening = np.tile(sample, (len(tokens), 1)), [_whitening(reference, sample)] * len(tokens)
    values = np.take_along_axis(logits, columns, axis=1)
    return ObservedLogits(tokens, columns, values, whitening, view.graph.exit.limits)


def _whitening(reference: Reference, columns: Array) -> Array:
    rows = reference.weight_rows(f"{reference.head}.weight", columns.tolist())  # [k, E]
    directions, stretches, _ = np.linalg.svd(rows - rows.mean(axis=0), full_matrices=False)
    directions -= directions.mean(axis=0)
    return np.asarray(directions / np.sqrt(stretches**2 + _RIDGE * np.mean(stretches**2) + 1e-30))
