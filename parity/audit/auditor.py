"""This room's entry: from a prompt and what was printed, to findings."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from context_bins.findings import Finding, QnnRunnerError, Verdict
from context_bins.model.checkpoint import find_checkpoint, model_ref
from context_bins.results.table import Row, Subject, Table
from context_bins.system.progress import track
from parity import policy
from parity.audit.output import find_loop, mended, with_hidden_stop
from parity.audit.scoring import TESTS, Scorer, Scores
from parity.audit.suspects import Suspect, rope_suspects, suspects
from parity.audit.weighing import Weighed, as_finding, first_misfit, likeliest
from parity.causes.registry import all_that_fit
from parity.causes.symptoms.prompt import Answer, Ending
from parity.compare.true_tokenizer import true_tokenizer
from parity.measure import needed_nats
from parity.reference.devices import torch_device
from qnn_runner.templates import named_template

MAX_TOKENS = 2048
_RESPELLINGS = 6
_NO_TEMPLATE = Finding(
    "This model has no chat template, so it continues text and does not answer it.",
    "prompt",
    fix="If it was tuned on a format, give that with --template.",
)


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
    def table(self) -> Table:
        text = Row.with_findings(Subject("tokens", "that were printed"), self.findings)
        return Table().with_rows([text, Row.left_out(Subject("run", "of the shards"), "the text alone, no tensor")])

    @property
    def verdict(self) -> Verdict:
        return self.table.verdict

    def to_json(self) -> dict[str, Any]:
        to_use = {"prompt": self.prompt, "prompt_ids": self.prompt_ids, "stop_ids": self.stop_ids}
        return self.table.to_json(self.findings, self.notes) | to_use | {"leads": self.leads}


class Auditor:
    """Loads a causal model once, for any number of outputs. `template` is a built-in name or a Jinja file."""

    def __init__(
        self,
        model: str | Path,
        template: str | None = None,
        *,
        reference_device: str = "cpu",
        adapter: str | Path | None = None,
    ) -> None:
        device = torch_device(reference_device)
        checkpoint = find_checkpoint(model_ref(model, adapter))
        tokenizer = true_tokenizer(checkpoint, template and named_template(template))
        if tokenizer is None:
            raise QnnRunnerError(f"{model} has no tokenizer. Give the folder or id that holds tokenizer.json too.")
        self._tokenizer, self._scorer = tokenizer, Scorer(checkpoint, tokenizer.stop_ids, device)

    def audit(
        self, prompt: str | Sequence[int], output: str | Sequence[int], *, raw: bool = False, system: str | None = None
    ) -> Audit:
        """`prompt` is what the user typed; with `raw` or as ids, it is what the model should have been fed."""
        candidates = self._suspects(prompt, raw, system)
        right, stops = candidates[0].ids, list(self._tokenizer.stop_ids)
        blank = Audit([], [], self._tokenizer.decode(right), right, stops)
        meant, broken = mended(output) if isinstance(output, str) else (output, None)
        audit = replace(blank, findings=[broken] if broken else [])
        if meant is not None:
            audit = self._with_explanations(audit, candidates, meant)
        lacks_template = not self._tokenizer.template and not raw
        return replace(audit, notes=[*audit.notes, _NO_TEMPLATE]) if lacks_template else audit

    def _with_explanations(self, audit: Audit, candidates: list[Suspect], output: str | Sequence[int]) -> Audit:
        ids = self._output_ids(audit.prompt_ids, output)
        stop = next((at for at, token in enumerate(ids) if token in audit.stop_ids), None)
        weighed = self._weigh(candidates, ids[:stop], isinstance(output, str))
        is_partly_unreadable = any(not finding.confirmed for finding in audit.findings)
        explained, notes = self._judge(weighed, ids[:stop], ended=stop is not None or is_partly_unreadable)
        in_the_output = [*audit.findings, *all_that_fit(Answer(ids, audit.stop_ids))]
        is_only_cut_off = all(finding.cause == "length-limit" for finding in explained)
        return replace(
            audit,
            findings=[*in_the_output, *explained] if is_only_cut_off else [*explained, *in_the_output],
            notes=notes,
            leads={each.suspect.words: round(each.likelihood - weighed[0].likelihood, 1) for each in weighed},
        )

    def _suspects(self, prompt: str | Sequence[int], raw: bool, system: str | None) -> list[Suspect]:
        if isinstance(prompt, str) and not raw:
            found = suspects(self._tokenizer, self._scorer.model, prompt, system)
        else:
            ids = self._tokenizer.encode(prompt, add_special=True) if isinstance(prompt, str) else list(prompt)
            found = [Suspect("the correct prompt", ids), *rope_suspects(self._scorer.model, ids)]
        if not found or found[0].cause or not found[0].ids:
            raise QnnRunnerError("The prompt has no tokens. Give some text or ids.")
        self._check(found[0].ids, "prompt", self._scorer.context - 1)
        return found

    def _check(self, ids: Sequence[int], what: str, room: int) -> None:
        limit = min(room, MAX_TOKENS)
        if len(ids) > limit:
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

    def _weigh(self, candidates: list[Suspect], output: list[int], from_text: bool) -> list[Weighed]:
        output = output[: policy.WEIGHED_TOKENS]
        weighed = [self._best_spelling(candidates[0], output, from_text)]
        if weighed[0].is_exact:
            return weighed
        fitting = [each for each in candidates[1:] if len(each.ids) + len(output) + 2 <= self._scorer.context]
        weighed += [self._best_spelling(each, output, from_text) for each in track(fitting, "Scoring explanations")]
        # Garbage after a good start must not decide which prompt the start had.
        misfits = [first_misfit(each.scores) for each in weighed]
        good_start = 0 if None in misfits else max(at or 0 for at in misfits)
        if good_start > policy.GOOD_START_TOKENS:
            return [self._weighed(each.suspect, each.output[:good_start]) for each in weighed]
        return weighed

    def _weighed(self, suspect: Suspect, output: list[int]) -> Weighed:
        scores = self._scorer.score(suspect.ids, output, suspect.mistake)
        # It ended there by itself, or was cut off.
        cap = policy.CAP_SURPRISE if len(output) >= policy.SHORTEST_CAP_TOKENS else policy.WORST_SURPRISE
        ending = max(float(scores.stop[-1]), -cap)
        return Weighed(suspect, output, scores, ending - float(scores.surprise.sum()))

    def _best_spelling(self, suspect: Suspect, output: list[int], from_text: bool) -> Weighed:
        best = self._weighed(suspect, output)
        for _ in range(_RESPELLINGS if from_text else 0):
            other = self._respelled(best)
            tried = self._weighed(suspect, other) if other else best
            if tried.likelihood <= best.likelihood:
                break
            best = tried
        return best

    def _respelled(self, weighed: Weighed) -> list[int] | None:
        """Text does not say how its white space was cut into tokens, and logs drop it at the start."""
        ids, decode = weighed.output, self._tokenizer.decode
        for at in np.flatnonzero(weighed.scores.surprise > policy.RESPELLING_SURPRISE).tolist():
            top, rest = decode([int(weighed.scores.top[at])]), decode(ids[at:])
            if top.isspace() and rest.startswith(top) and top != decode(ids[at : at + 1]):
                return [*ids[:at], int(weighed.scores.top[at]), *self._tokenizer.encode(rest[len(top) :])]
            if at == 0 and top[:1].isspace() and not rest[:1].isspace():
                return self._tokenizer.encode(top[: len(top) - len(top.lstrip())] + rest)
        return None

    def _judge(self, weighed: list[Weighed], output: list[int], ended: bool) -> tuple[list[Finding], list[Finding]]:
        """Findings and notes."""
        best = likeliest(weighed)
        ids, scores = best.output, best.scores
        if len(output) > len(ids):  # only its start was weighed
            prompt = best.suspect.ids[: self._scorer.context - len(output)]
            ids, scores = output, self._scorer.score(prompt, output, best.suspect.mistake)
        misfit = first_misfit(scores)
        starts_well = misfit is None or misfit > policy.GOOD_START_TOKENS
        findings = [as_finding(best, weighed)] if best.suspect.cause and starts_well else []
        if misfit is not None:
            return [*findings, self._garbage(ids, misfit)], []
        if ids and not ended:
            findings += self._ending(ids, scores)
        how = "every token is its top choice" if ids and not best.misses else "it fits sampling or quantization"
        return findings, [] if best.suspect.cause else [
            Finding(f"This is what the model does say, as far as it goes: {how}.")
        ]

    def _garbage(self, ids: list[int], start: int) -> Finding:
        text = self._tokenizer.decode(ids[start : start + 8])
        message = f"From token {start} on ({text!r}), no explanation fits, so the numbers are to blame."
        return Finding(message, fix="Dump the tensors and run `parity --dump`.", values={"token": start})

    def _ending(self, ids: list[int], scores: Scores) -> list[Finding]:
        if loop := find_loop(ids):
            start, period = loop
            text = self._tokenizer.decode(ids[-period:])[:80]
            message = f"The output is a loop: from token {start} it repeats {text!r} and never stops."
            fix = "Put any other finding right first; then sample, or penalize repetition."
            return [Finding(message, "prompt", fix=fix, values={"loop": period})]
        chance, places = float(np.exp(scores.stop[-1])), len(scores.stop)  # at which it might have ended
        ending = Ending(
            f"The output was cut off after {len(ids)} tokens, before the model had finished.",
            fix="Raise the runtime's limit on new tokens, or its context.",
            evidence=f"The model would stop there with probability {chance:.1g}.",
            model_was_done=-scores.stop[-1] <= needed_nats(len(TESTS) * places),
        )
        return all_that_fit(ending)
