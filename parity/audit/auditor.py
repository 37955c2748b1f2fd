"""Weighing the explanations of an output."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from context_bins.findings import Finding, QnnRunnerError, Verdict, findings_json, verdict_of
from context_bins.model.checkpoint import find_checkpoint
from context_bins.system.progress import track
from parity.audit.output import find_loop, mended, with_hidden_stop
from parity.audit.scoring import WORST_SURPRISE, Scorer, Scores
from parity.audit.suspects import Suspect, suspects
from parity.compare.prompts import past_the_stop, true_tokenizer
from parity.reference.devices import torch_device
from qnn_runner.templates import named_template

MAX_TOKENS = 2048
_WEIGHED_TOKENS = 96  # a wrong prompt shows in how an answer starts
_SIGNATURE = 12  # tokens in a row that are all the top choice
_CAP_SURPRISE, _SHORTEST_CAP = 2.0, 8
_RESPELLINGS = 6
_LEAD, _TIE = 5.0, 2.0  # nats
_CHANCE_LEAD = 20.0  # healthy 4-bit text has favoured another RoPE theta by 11
# Sampling from a 4-bit model is this much more surprising per token than the model's entropy; garbage far more.
_USUAL_EXCESS, _MISFIT = 2.5, 24.0
_CUT_OFF = np.log(1e-3)  # the probability of stopping, below which an answer was not over


@dataclass(frozen=True)
class Audit:
    """`prompt`, `prompt_ids` and `stop_ids` are what to use. `leads` are nats over the correct prompt."""

    findings: list[Finding]
    notes: list[Finding]
    prompt: str
    prompt_ids: list[int]
    stop_ids: list[int]
    leads: dict[str, float] = field(default_factory=dict)

    @property
    def verdict(self) -> Verdict:
        return verdict_of(self.findings)

    def to_json(self) -> dict[str, Any]:
        to_use = {"prompt": self.prompt, "prompt_ids": self.prompt_ids, "stop_ids": self.stop_ids}
        return findings_json(self.findings, self.notes) | to_use | {"leads": self.leads}


@dataclass(frozen=True)
class _Weighed:
    suspect: Suspect
    output: list[int]  # as this suspect would have tokenized the text
    scores: Scores
    likelihood: float

    @property
    def misses(self) -> int:
        """How many tokens were not the top one."""
        return int((self.scores.top[:-1] != self.output).sum())


class Auditor:
    """Loads a causal model once, for any number of outputs. `template` is a built-in name or a Jinja file."""

    def __init__(self, model: str | Path, template: str | None = None, *, reference_device: str = "cpu") -> None:
        device = torch_device(reference_device)
        checkpoint = find_checkpoint(model)
        if (tokenizer := true_tokenizer(checkpoint, template and named_template(template))) is None:
            raise QnnRunnerError(f"{model} has no tokenizer. Give the folder or id that holds tokenizer.json too.")
        self._tokenizer, self._scorer = tokenizer, Scorer(checkpoint, tokenizer.stop_ids, device)

    def audit(
        self, prompt: str | Sequence[int], output: str | Sequence[int], *, raw: bool = False, system: str | None = None
    ) -> Audit:
        """`prompt` is what the user typed; with `raw` or as ids, it is what the model should have been fed."""
        candidates = self._suspects(prompt, raw, system)
        right, stops = candidates[0].ids, self._tokenizer.stop_ids
        meant, broken = mended(output) if isinstance(output, str) else (output, None)
        findings, notes, leads = [broken] if broken else [], list[Finding](), dict[str, float]()
        if meant is not None:
            ids = self._output_ids(right, meant)
            findings += past_the_stop(stops, ids)
            ended = next((at for at, token in enumerate(ids) if token in stops), None)
            weighed = self._weigh(candidates, ids[:ended], isinstance(meant, str))
            leads = {each.suspect.words: round(each.likelihood - weighed[0].likelihood, 1) for each in weighed}
            explained, notes = self._judge(
                weighed, ids[:ended], ended is not None or bool(broken and not broken.confirmed)
            )
            findings = (
                explained + findings
                if any(each.cause != "length-limit" for each in explained)
                else findings + explained
            )
        if not self._tokenizer.template and not raw:
            notes.append(
                Finding(
                    "This model has no chat template, so it continues text and does not answer it.",
                    "prompt",
                    fix="If it was tuned on a format, give that with --template.",
                )
            )
        return Audit(findings, notes, self._tokenizer.decode(right), right, list(stops), leads)

    def _suspects(self, prompt: str | Sequence[int], raw: bool, system: str | None) -> list[Suspect]:
        if isinstance(prompt, str) and not raw:
            found = suspects(self._tokenizer, self._scorer.model, prompt, system)
        else:
            ids = self._tokenizer.encode(prompt, add_special=True) if isinstance(prompt, str) else list(prompt)
            in_the_model = [each for each in suspects(self._tokenizer, self._scorer.model, "x", None) if each.mistake]
            found = [Suspect("the correct prompt", ids), *(replace(each, ids=ids) for each in in_the_model)]
        if not found or found[0].cause or not found[0].ids:
            raise QnnRunnerError("The prompt has no tokens. Give some text or ids.")
        self._check(found[0].ids, "prompt", self._scorer.context - 1)
        return found

    def _check(self, ids: Sequence[int], what: str, room: int) -> None:
        if len(ids) > (limit := min(room, MAX_TOKENS)):
            raise QnnRunnerError(f"The {what} has {len(ids)} tokens, over the limit of {limit}. Give the start of it.")
        for token in (token for token in ids if not 0 <= token < self._scorer.vocabulary):
            raise QnnRunnerError(
                f"The {what} holds id {token}, outside the vocabulary of {self._scorer.vocabulary}. Check MODEL."
            )

    def _output_ids(self, prompt: list[int], output: str | Sequence[int]) -> list[int]:
        ids = self._tokenizer.encode(output) if isinstance(output, str) else list(output)
        self._check(ids, "output", self._scorer.context - len(prompt))
        hidden = isinstance(output, str) and len(ids) > 2 and set(ids).isdisjoint(self._tokenizer.stop_ids)
        return with_hidden_stop(self._scorer, self._tokenizer, prompt, ids) if hidden else ids

    def _weigh(self, candidates: list[Suspect], output: list[int], from_text: bool) -> list[_Weighed]:
        output = output[:_WEIGHED_TOKENS]
        fitting = [
            each for each in candidates if len(each.ids) + len(output) + 2 <= self._scorer.context or not each.cause
        ]
        weighed = [self._weighed(fitting[0], output, from_text)]
        if len(output) >= _SIGNATURE and not weighed[0].misses:
            return weighed
        weighed += [self._weighed(each, output, from_text) for each in track(fitting[1:], "Scoring explanations")]
        # Garbage after a good start must not decide which prompt the start had.
        misfits = [_misfit(each.scores) for each in weighed]
        if None not in misfits and (good := max(at or 0 for at in misfits)) > 3:
            return [self._weighed(each.suspect, each.output[:good], False) for each in weighed]
        return weighed

    def _weighed(self, suspect: Suspect, output: list[int], from_text: bool) -> _Weighed:
        scores = self._scorer.score(suspect.ids, output, suspect.mistake)
        # It ended there by itself, or was cut off. Hardly any runtime cuts off after a few tokens.
        ending = max(float(scores.stop[-1]), -_CAP_SURPRISE if len(output) >= _SHORTEST_CAP else -WORST_SURPRISE)
        best = _Weighed(suspect, output, scores, ending - float(scores.surprise.sum()))
        for _ in range(_RESPELLINGS if from_text and output else 0):
            if (other := self._respelled(best)) is None or (
                tried := self._weighed(suspect, other, False)
            ).likelihood <= best.likelihood:
                break
            best = tried
        return best

    def _respelled(self, weighed: _Weighed) -> list[int] | None:
        """Text does not say how its white space was cut into tokens, and logs drop it at the start."""
        ids, decode = weighed.output, self._tokenizer.decode
        for at in np.flatnonzero(weighed.scores.surprise > 3).tolist():
            top, rest = decode([int(weighed.scores.top[at])]), decode(ids[at:])
            if top.isspace() and rest.startswith(top) and top != decode(ids[at : at + 1]):
                return [*ids[:at], int(weighed.scores.top[at]), *self._tokenizer.encode(rest[len(top) :])]
            if at == 0 and top[:1].isspace() and not rest[:1].isspace():
                return self._tokenizer.encode(top[: len(top) - len(top.lstrip())] + rest)
        return None

    def _judge(self, weighed: list[_Weighed], output: list[int], ended: bool) -> tuple[list[Finding], list[Finding]]:
        best = _best(weighed)
        ids = best.output if len(output) <= len(best.output) else output
        scores = (
            best.scores
            if ids is best.output
            else self._scorer.score(best.suspect.ids[: self._scorer.context - len(ids)], ids, best.suspect.mistake)
        )
        misfit = _misfit(scores)
        findings = [_explained(best, weighed)] if best.suspect.cause and (misfit is None or misfit > 3) else []
        if misfit is not None:
            message = (
                f"From token {misfit} on ({self._tokenizer.decode(ids[misfit : misfit + 8])!r}), no explanation "
                f"fits, so the numbers are to blame."
            )
            return [
                *findings,
                Finding(message, fix="Dump the tensors and run `parity --dump`.", values={"token": misfit}),
            ], []
        findings += self._ending(ids, scores) if ids and not ended else []
        healthy = "This is what the model does say: " + (
            "every token is its top choice." if ids and not best.misses else "it fits sampling or quantization."
        )
        return findings, [] if best.suspect.cause else [Finding(healthy)]

    def _ending(self, ids: list[int], scores: Scores) -> Iterator[Finding]:
        if loop := find_loop(ids):
            message = (
                f"The output is a loop: from token {loop[0]} it repeats "
                f"{self._tokenizer.decode(ids[-loop[1] :])[:80]!r} and never stops."
            )
            yield Finding(
                message,
                "prompt",
                fix="Put any other finding right first; then sample, or penalize repetition.",
                values={"loop": loop[1]},
            )
        elif scores.stop[-1] < _CUT_OFF:
            evidence = f"The model would stop there with probability {np.exp(scores.stop[-1]):.1g}."
            fix = "Raise the runtime's limit on new tokens, or its context."
            yield Finding(
                f"The output was cut off after {len(ids)} tokens.",
                "prompt",
                "length-limit",
                True,
                fix=fix,
                evidence=(evidence,),
            )


def _best(weighed: list[_Weighed]) -> _Weighed:
    right, best = weighed[0], max(weighed, key=lambda each: each.likelihood - each.suspect.handicap)
    # Greedy text is a signature: no wrong guess matches a dozen top choices that the correct prompt does not.
    exact = [each for each in weighed if len(each.output) >= _SIGNATURE and not each.misses]
    if exact and (not right.misses or right.misses >= 3):
        return min(exact, key=lambda each: (each is not right, each.suspect.handicap - each.likelihood))
    return best if best.likelihood - best.suspect.handicap - right.likelihood >= _LEAD else right


def _misfit(scores: Scores) -> int | None:
    """The token from which surprise runs far ahead of what the model itself expects."""
    total, start = 0.0, 0
    for at, excess in enumerate(scores.surprise - scores.entropy[:-1] - _USUAL_EXCESS):
        total, start = (total + excess, start) if total + excess > 0 else (0.0, at + 1)
        if total > _MISFIT:
            return start
    return None


def _explained(best: _Weighed, weighed: list[_Weighed]) -> Finding:
    suspect, lead = best.suspect, best.likelihood - weighed[0].likelihood
    is_exact = len(best.output) >= _SIGNATURE and not best.misses
    rivals = [
        each
        for each in weighed[1:]
        if each is not best and each.likelihood > best.likelihood - _TIE and not (is_exact and each.misses)
    ]
    evidence = [f"It makes the output {lead:.1f} nats likelier than the correct prompt does."]
    evidence += ["Every token is then the model's top choice."] * is_exact
    evidence += [f"It cannot be told apart from: {'; '.join(each.suspect.words for each in rivals)}."] * bool(rivals)
    # The true explanation is not only the likeliest: the output is then no more surprising than the model expects.
    is_typical = not best.output or float(np.mean(best.scores.surprise - best.scores.entropy[:-1])) < 0.5
    # Text that repeats itself is likely under almost any prompt.
    is_telling = is_exact or len(set(best.output)) >= len(best.output) / 3
    by_chance = suspect.is_subtle and best.misses > 0 and lead < _CHANCE_LEAD
    evidence += ["Quantized weights alone can give a lead of that size."] * by_chance
    confirmed = (
        is_typical and is_telling and not by_chance and all(each.suspect.cause == suspect.cause for each in rivals)
    )
    message = (
        f"The output fits {suspect.words}."
        if best.output
        else f"An empty output is what the model gives for {suspect.words}."
    )
    return Finding(
        message,
        suspect.origin,
        suspect.cause,
        confirmed,
        fix=suspect.fix,
        evidence=tuple(evidence),
        values={"lead": lead},
    )
