"""The tokens that a host chose, beside the logits that it chose them from, and the sampler that fits them best."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from context_bins.contract.images import is_image
from context_bins.contract.tensors import Array, TensorSpec
from parity import policy
from parity.history.shard_view import ShardView
from parity.history.timeline import UNKNOWN
from qnn_runner.feeds import Step

PENALTIES_TO_TRY = np.arange(1.05, 2.01, 0.05)
LOGIT_TYPES = ("uint8", "int8", "uint16", "int16", "float16", "uint32", "int32", "float32")
ID_BITS = (8, 16)  # that an id may be cut to, from a greedy choice or a sampled one
STRIDES = (2, 4)
_OTHER_MISTAKES = ("minimum", "penalty", "sampled penalty", "temperature", "strays", "another row")
MISTAKES_TRIED = len(LOGIT_TYPES) + 2 * len(ID_BITS) + len(STRIDES) + len(_OTHER_MISTAKES)

_MOST_CHOICES = 64  # the last of a conversation
_USUAL_WINDOW = 64  # of tokens that a penalty looks back on


@dataclass(frozen=True)
class Sampler:
    """One that has been fitted to the choices. Temperature 0 is greedy."""

    temperature: float
    penalty: float = 1.0
    top_k: int | None = None


@dataclass(frozen=True, eq=False)
class Fit:
    sampler: Sampler
    chances: Array  # the log of the probability that it gives each choice

    @property
    def chance(self) -> float:
        return float(self.chances.sum())


@dataclass(frozen=True, eq=False)
class Choices:
    logits: Array  # [choices, vocabulary]
    chosen: Array  # [choices]
    texts: list[Array]  # the ids before each
    prompt_length: int
    steps: list[Step]  # whose logits each was chosen from
    spec: TensorSpec  # of the token graph's logits

    def greedy_on(self, scores: Array) -> Array:
        """[choices]: whether each is a top one by these scores."""
        return np.asarray(self._of_chosen(scores) >= scores.max(axis=1))

    def fit(self, scores: Array, temperatures: tuple[float, ...], penalty: float = 1.0) -> Fit:
        """The likeliest temperature, with the smallest top-k that holds every choice."""
        if self.greedy_on(scores).all():
            return Fit(Sampler(0, penalty), np.zeros(len(self.chosen)))
        own, top = self._of_chosen(scores), scores.max(axis=1)
        top_k = int((scores >= own[:, None]).sum(axis=1).max())
        gaps = np.partition(scores, -top_k, axis=1)[:, -top_k:] - top[:, None]
        fits = []
        for temperature in temperatures:
            chances = (own - top) / temperature - np.log(np.exp(gaps / np.float32(temperature)).sum(axis=1))
            fits.append(Fit(Sampler(temperature, penalty, top_k), chances))
        return max(fits, key=lambda fit: fit.chance)

    @cached_property
    def counts(self) -> list[list[tuple[Array, Array]]]:
        """For each span that a penalty may look at and each choice: the ids in it, and how often each is there."""
        spans = (slice(None), slice(self.prompt_length, None), slice(-_USUAL_WINDOW, None))
        spoken = [[text[span][(text[span] >= 0) & ~is_image(text[span])] for text in self.texts] for span in spans]
        return [[np.unique(ids, return_counts=True) for ids in of_a_span] for of_a_span in spoken]

    def penalized(self, penalty: float, for_each_occurrence: bool = False) -> Iterator[Array]:
        """The logits after a repetition penalty, for each span that it may look at."""
        for counts in self.counts:
            scores = self.logits.copy()
            for row, (ids, times) in zip(scores, counts, strict=True):
                factor = penalty ** (times if for_each_occurrence else 1)
                row[ids] = np.where(row[ids] > 0, row[ids] / factor, row[ids] * factor)
            yield scores

    def fit_penalty(self, for_each_occurrence: bool = False) -> Fit:
        """The likeliest of the ordinary penalties and temperatures."""
        fits = [
            self.fit(scores, policy.ORDINARY_TEMPERATURES, penalty)
            for penalty in policy.ORDINARY_PENALTIES
            for scores in self.penalized(penalty, for_each_occurrence)
        ]
        return max(fits, key=lambda fit: fit.chance)

    def greedy_penalty(self, penalties: Array, for_each_occurrence: bool = False) -> float | None:
        """One of them under which every choice is the top one: the roundest."""
        for penalty in sorted(penalties.round(2).tolist(), key=lambda each: (len(str(each)), each)):
            if any(self.greedy_on(scores).all() for scores in self.penalized(penalty, for_each_occurrence)):
                return float(penalty)
        return None

    @cached_property
    def ordinary(self) -> Fit:
        plain = self.fit(self.logits, policy.ORDINARY_TEMPERATURES)
        if plain.sampler.temperature == 0:
            return plain
        if penalty := self.greedy_penalty(np.arange(1.01, policy.ORDINARY_PENALTIES[-1] + 0.005, 0.01)):
            return Fit(Sampler(0, penalty), np.zeros(len(self.chosen)))
        return max(plain, self.fit_penalty(), key=lambda fit: fit.chance)

    def _of_chosen(self, scores: Array) -> Array:
        return np.asarray(scores[np.arange(len(self.chosen)), self.chosen])


def read_choices(view: ShardView, logits: Array, is_chosen: Mapping[int, bool]) -> Choices | None:
    """The tokens that were fed alone, after a token of the step before. Those that are fed a second time are left out.

    `view` is the last shard's, and `logits` has a row for each token. `is_chosen` overrules how a token was fed.
    """
    conversation = view.conversation
    ids, parents, tokens = conversation.ids, conversation.lineage.parents, []
    for previous, step in zip(conversation.steps, conversation.steps[1:], strict=False):
        token, parent = step.start, int(parents[step.start])
        is_decoded = len(step.rows) == 1 and token >= conversation.prompt_length
        if not is_chosen.get(token, is_decoded) or parent not in previous.tokens:
            continue
        is_repeated = ids[token] in ids[:token][parents[:token] == parent]
        if ids[token] != UNKNOWN and not is_repeated and view.exit_known[parent] and np.isfinite(logits[parent]).all():
            tokens.append(token)
    if not tokens:
        return None
    tokens = tokens[-_MOST_CHOICES:]
    texts = [ids[conversation.lineage.path(parent)] for parent in parents[tokens]]
    steps = [conversation.step_of(parent) for parent in parents[tokens]]
    return Choices(
        logits[parents[tokens]], ids[tokens], texts, conversation.prompt_length, steps, view.call(steps[-1]).graph.exit
    )
