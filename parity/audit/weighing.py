"""Weighing the explanations of an output against each other."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from context_bins.findings import Finding
from parity import policy
from parity.audit.scoring import TESTS, Scores
from parity.audit.suspects import Suspect
from parity.causes.explanation import Explanation
from parity.causes.proof import Lead, prove
from parity.measure import needed_nats

_MILLION = 10**6
_DUMP_FIRST = "Change nothing yet. Dump the tensors and run `parity --dump`, which can tell for certain."


@dataclass(frozen=True)
class Weighed:
    """In a list of these, the correct prompt is first."""

    suspect: Suspect
    output: list[int]  # as this suspect would have tokenized the text
    scores: Scores
    likelihood: float

    @property
    def misses(self) -> int:
        """How many tokens were not the top one."""
        return int((self.scores.top[:-1] != self.output).sum())

    @property
    def is_exact(self) -> bool:
        """Greedy text is a signature."""
        return len(self.output) >= policy.SIGNATURE_TOKENS and not self.misses

    @property
    def standing(self) -> float:
        return self.likelihood - self.suspect.handicap

    @property
    def is_typical(self) -> bool:
        """The true explanation is not only the likeliest: the output is then as surprising as the model expects."""
        return not self.output or float(np.mean(_excess_surprise(self.scores))) < policy.TYPICAL_EXCESS

    @property
    def is_telling(self) -> bool:
        return self.is_exact or len(set(self.output)) >= policy.TELLING_SHARE * len(self.output)


def likeliest(weighed: Sequence[Weighed]) -> Weighed:
    right, exact = weighed[0], [each for each in weighed if each.is_exact]
    if right.is_exact:
        return right
    if exact and not 0 < right.misses < policy.SIGNATURE_MISSES:
        return max(exact, key=lambda each: each.standing)
    best = max(weighed, key=lambda each: each.standing)
    return best if best.standing - right.likelihood >= needed_nats(len(TESTS)) else right


def first_misfit(scores: Scores) -> int | None:
    """The token from which surprise runs far ahead of what the model itself expects."""
    total, start = 0.0, 0
    for at, excess in enumerate(_excess_surprise(scores)):
        total += excess - policy.USUAL_EXCESS
        if total <= 0:
            total, start = 0.0, at + 1
        if total > policy.MISFIT:
            return start
    return None


def _excess_surprise(scores: Scores) -> np.ndarray:
    return np.asarray(scores.surprise - scores.entropy[:-1])


def as_finding(best: Weighed, weighed: Sequence[Weighed]) -> Finding:
    suspect, lead = best.suspect, best.likelihood - weighed[0].likelihood
    rivals = [each for each in weighed[1:] if each is not best and _is_tied(each, best)]
    by_chance = suspect.is_subtle and best.misses > 0 and lead < policy.CHANCE_LEAD
    evidence = f"It makes the output {_times(lead)} as likely as the correct prompt does ({lead:.1f} nats)."
    if best.is_exact:
        evidence += " Every token is then the model's top choice."
    if by_chance:
        evidence += " Quantized weights alone can give a lead of that size."
    if rivals:
        evidence += f" It cannot be told apart from: {'; '.join(each.suspect.words for each in rivals)}."
        evidence += " A longer or greedy output may part them, and the ids that were fed would."
    proof = prove(evidence, mistake_fits=best.is_typical and best.is_telling, healthy_fits=by_chance)
    tied_with = sorted({each.suspect.cause for each in rivals if each.suspect.cause} - {suspect.cause})
    message = "The output fits" if best.output else "An empty output is what the model gives for"
    explanation = Explanation(
        f"{message} {suspect.words}.",
        suspect.fix,
        proof if proof and not tied_with else Lead(evidence),
        {"lead": lead} | ({"tied_with": tied_with} if tied_with else {}),
        cause=suspect.cause or "",
        origin=suspect.origin,
    )
    found = explanation.at(Finding(""))
    if found.confirmed or found.origin == "prompt":
        return found
    # Any fault in the numbers spoils the text, and then some wrong model is bound to fit it better than the right one.
    return replace(found, message=f"The text alone does not show the cause. A guess: {suspect.words}.", fix=_DUMP_FIRST)


def _times(nats: float) -> str:
    return f"{float(f'{np.exp(nats):.2g}'):,.7g} times" if nats < np.log(_MILLION) else "over a million times"


def _is_tied(other: Weighed, best: Weighed) -> bool:
    return other.standing > best.standing - needed_nats(1) and not (best.is_exact and other.misses)
