"""Tokens that no ordinary sampler would choose from these logits."""

from collections.abc import Iterator

import numpy as np

from context_bins.contract.tensors import Array
from context_bins.model.logits import log_softmax
from parity import policy
from parity.causes.explanation import Explanation
from parity.causes.proof import Lead, Proof, prove
from parity.causes.registry import explains
from parity.causes.symptoms.inputs import WrongIds
from parity.compare.inputs.mismatch import Mismatch
from parity.compare.inputs.sampling import ID_BITS, LOGIT_TYPES, MISTAKES_TRIED, PENALTIES_TO_TRY, STRIDES, Choices
from parity.history.fed import fed_ids
from parity.measure import needed_nats

_IF_FORCED = "If the app forces tokens, or binds them to a grammar, say so with --forced-tokens."
_ID_FIX = "Keep token ids in 32 bits, from the sampler to `input_ids`."


def _prove(choices: Choices, claim: str, chances: Array, settings: int = 1) -> Proof | None:
    """`chances` are those of the best of so many `settings`, which divide the mistake's share of false alarms.

    A prompt that goes through the token graphs is not sampled, so the later half must speak for the mistake too.
    """
    gains = chances - choices.ordinary.chances
    lead, later_lead = float(gains.sum()), float(gains[len(gains) // 2 :].sum())
    odds = f"10^{lead / np.log(10):.0f}"
    return prove(
        f"{claim} That makes the {len(gains)} choices {odds} times as likely as any ordinary sampler does.",
        mistake_fits=later_lead > 0,
        healthy_fits=lead < needed_nats(MISTAKES_TRIED * settings),
        strength=(round(float(chances.sum())),),
    )


def _prove_exact(choices: Choices, fits: Array, fitted_values: int = 0) -> Proof | None:
    """The first token comes from the prompt graph's logits, which other code may read."""
    departures = (fits & ~choices.greedy_on(choices.logits))[1:].sum()
    if departures <= fitted_values or not fits[1:].all():
        return None
    claim = f"It gives exactly {fits.sum()} of the tokens."
    return _prove(choices, claim, np.where(fits, 0, choices.ordinary.chances))


@explains(Choices, "sampler", "host")
def takes_the_minimum(choices: Choices) -> Iterator[Explanation]:
    if proof := _prove_exact(choices, choices.greedy_on(-choices.logits)):
        yield Explanation(
            "The sampler takes the minimum of the logits.", "Take the largest.", proof, {"mistake": "minimum"}
        )


@explains(Choices, "sampler", "host")
def cuts_the_id(choices: Choices) -> Iterator[Explanation]:
    for bits in (bits for bits in ID_BITS if choices.chosen.max() < 2**bits < choices.logits.shape[1]):
        shares = [
            np.exp(log_softmax(row))[token :: 2**bits].sum()
            for row, token in zip(choices.logits, choices.chosen, strict=True)
        ]
        exact = _prove_exact(choices, choices.logits.argmax(axis=1) % 2**bits == choices.chosen)
        if proof := exact or _prove(choices, "Each is the low bits of a likely id.", np.log(shares)):
            yield Explanation(
                f"The chosen id is cut to {bits} bits.", _ID_FIX, proof, {"mistake": "id-cut", "bits": bits}
            )


@explains(WrongIds, "sampler", "host")
def keeps_the_id_in_a_signed_type(symptom: WrongIds) -> Iterator[Explanation]:
    """A negative id is no token, so nothing after it can be judged. The logits before it must favour its low bits."""
    last, mismatch = symptom.shards[-1].view, symptom.first
    parent = last.conversation.link(mismatch.step).parent
    if parent < 0 or not last.exit_known[parent] or _first_id(mismatch) >= 0:
        return
    chances = np.exp(log_softmax(last.exit[parent]))
    for bits in (bits for bits in ID_BITS if _first_id(mismatch) >= -(2 ** (bits - 1))):
        share = chances[_first_id(mismatch) % 2**bits :: 2**bits].sum()
        evidence = f"Ids with those low {bits} bits had {share:.0%} of the probability."
        # The low bits of a chance value have 1 / 2**bits of it on average.
        if proof := symptom.prove(evidence, share * 2**bits * policy.FALSE_ALARM_RATE > 1, strength=(bits,)):
            message = f"The chosen id is cut to {bits} bits with a sign, and turns negative."
            yield Explanation(message, _ID_FIX, proof, {"mistake": "id-cut", "bits": bits})


def _first_id(mismatch: Mismatch) -> int:
    return int(np.asarray(fed_ids(mismatch.view.call(mismatch.step)))[mismatch.step.rows[0]])


@explains(Choices, "sampler", "host")
def misreads_the_logits(choices: Choices) -> Iterator[Explanation]:
    spec, vocabulary = choices.spec, choices.logits.shape[1]
    native = np.ascontiguousarray(spec.encode(choices.logits))
    fix = f"Read them as {spec.dtype}, one after the other, and decode them before comparing."
    for dtype in (dtype for dtype in LOGIT_TYPES if dtype != spec.dtype):
        size = np.dtype(dtype).itemsize
        data = native.view(np.uint8)
        misread = np.ascontiguousarray(data[:, : data.shape[1] // size * size]).view(dtype)[:, :vocabulary]
        if proof := _prove_exact(choices, _is_top(misread, choices.chosen)):
            message = f"The sampler reads the logits as {dtype}, and they are {spec.dtype}."
            yield Explanation(message, fix, proof, {"mistake": "type", "dtype": dtype})
    for stride in STRIDES:
        if proof := _prove_exact(choices, _is_top(native[:, ::stride], choices.chosen)):
            message = f"The sampler steps through the logits with a stride of {stride} elements."
            yield Explanation(message, fix, proof, {"mistake": "stride", "stride": stride})


def _is_top(rows: Array, chosen: Array) -> Array:
    """A loop that compares with > passes over NaN, and numpy's argmax stops at it."""
    with np.errstate(invalid="ignore"):
        values = rows.astype(np.float64)
    return np.asarray((np.nan_to_num(values, nan=-np.inf).argmax(axis=1) == chosen) | (values.argmax(axis=1) == chosen))


@explains(Choices, "sampler", "host")
def penalizes_each_occurrence(choices: Choices) -> Iterator[Explanation]:
    penalty = choices.greedy_penalty(PENALTIES_TO_TRY, for_each_occurrence=True)
    if penalty:
        proof = _prove_exact(choices, np.ones(len(choices.chosen), bool), fitted_values=1)
    else:
        best = choices.fit_penalty(for_each_occurrence=True)
        settings = len(policy.ORDINARY_PENALTIES) * len(policy.ORDINARY_TEMPERATURES) * len(choices.counts)
        penalty, proof = (
            best.sampler.penalty,
            _prove(choices, "Frequent tokens are passed over.", best.chances, settings),
        )
    if proof:
        stronger = choices.greedy_penalty(np.arange(policy.ORDINARY_PENALTIES[-1], 2.01, 0.02))
        yield Explanation(
            f"A repetition penalty of about {penalty:g} is applied once for each occurrence of a token.",
            "Apply it once for each distinct id.",
            proof.in_doubt(f"So does a penalty of {stronger:g} that is applied once.") if stronger else proof,
            {"mistake": "penalty", "penalty": penalty},
        )


@explains(Choices, "sampler", "host")
def runs_hot(choices: Choices) -> Iterator[Explanation]:
    fit = choices.fit(choices.logits, policy.HOT_TEMPERATURES)
    temperature = fit.sampler.temperature
    settings = len(policy.HOT_TEMPERATURES) * len(choices.chosen)  # any of the choices may have set the top-k
    if proof := _prove(choices, "Unlikely tokens are chosen throughout.", fit.chances, settings):
        about = f"{temperature:g} or more" if temperature == policy.HOT_TEMPERATURES[-1] else f"about {temperature:g}"
        yield Explanation(
            f"The tokens are chosen as at a temperature of {about}.",
            f"Divide the decoded logits by a temperature of 1 or less. {_IF_FORCED}",
            proof,
            {"mistake": "temperature", "temperature": temperature},
        )


@explains(Choices, "sampler", "host")
def now_and_then(choices: Choices) -> Iterator[Explanation]:
    """Mostly likely tokens, and some that have nothing to do with the logits. A grammar does that too."""
    plain = np.array([log_softmax(row)[token] for row, token in zip(choices.logits, choices.chosen, strict=True)])
    blind = -np.log(choices.logits.shape[1])
    shares = np.arange(1, len(plain) + 1) / (len(plain) + 1)  # of the choices that ignore the logits
    share = max(shares, key=lambda each: np.logaddexp(plain + np.log1p(-each), blind + np.log(each)).sum())
    heeding, stray = plain + np.log1p(-share), blind + np.log(share)
    # A prompt's last token may have gone through the token graphs.
    strays = sum(each < stray and len(step.rows) == 1 for each, step in zip(heeding, choices.steps, strict=True))
    if strays and (proof := _prove(choices, "", np.logaddexp(heeding, stray), len(shares))):
        lead = Lead(f"{strays} of the {len(plain)} choices had next to no chance.", proof.strength)
        yield Explanation("Some tokens are not ones that the logits allow.", f"Check the sampler. {_IF_FORCED}", lead)
