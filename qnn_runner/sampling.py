"""Choosing the next token from a row of logits."""

import numpy as np

from context_bins.contract.tensors import Array
from context_bins.findings import QnnRunnerError


def greedy(logits: Array) -> int:
    return int(logits.argmax())


class Sampler:
    """Temperature, then top-k, then top-p. Temperature 0 is greedy, and one seed always gives the same tokens."""

    def __init__(self, temperature: float = 1.0, top_k: int = 0, top_p: float = 1.0, seed: int = 0) -> None:
        if not (temperature >= 0 and top_k >= 0 and 0 < top_p <= 1 and seed >= 0):
            raise QnnRunnerError("Give a temperature, top-k and seed of 0 or more, and a top-p above 0 and up to 1.")
        self._temperature, self._top_k, self._top_p = temperature, top_k, top_p
        self._random = np.random.default_rng(seed)

    def __call__(self, logits: Array) -> int:
        if self._temperature == 0 or not np.isfinite(logits.max()):
            return greedy(logits)
        best = np.argsort(-logits, kind="stable")[: self._top_k or None]
        weights = np.exp((logits[best].astype(np.float64) - logits[best[0]]) / self._temperature)
        total = np.cumsum(weights)
        kept = int(np.searchsorted(total, self._top_p * total[-1]))
        return int(best[np.searchsorted(total, self._random.random() * total[kept])])
