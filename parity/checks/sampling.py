"""The choice of tokens in a dump: a finding if no ordinary sampler makes it, and else a note on the one that does."""

from collections.abc import Mapping

from context_bins.findings import Finding
from context_bins.results.table import Row, Subject
from parity.causes.registry import catalogue
from parity.checks.result import CheckResult
from parity.compare.comparison import ConversationResult
from parity.compare.inputs.sampling import PENALTIES_TO_TRY, Choices, read_choices

CHOICES = Subject("tokens", "as they were chosen")


def check_sampling(conversations: Mapping[ConversationResult, Mapping[int, bool]]) -> CheckResult:
    """Each conversation comes with the tokens of which it is known whether the sampler chose them."""
    notes: list[Finding] = []
    every = [*filter(None, (_choices(*each) for each in conversations.items()))]
    for choices in every:
        if choices.ordinary.sampler.temperature:
            tried = catalogue().explain(choices)
            notes += tried.notes
            if tried.best:
                return CheckResult([Row.with_findings(CHOICES, [tried.best.at(_place(choices))])], tried.notes)
        if choices.ordinary.sampler.temperature or choices.ordinary.sampler.penalty > 1:
            notes.append(_note(choices))
    return CheckResult([Row(CHOICES, "passed")] if every else [], notes[:1])


def _choices(checked: ConversationResult, is_chosen: Mapping[int, bool]) -> Choices | None:
    """After a wrong input it may not be known which logits a token was chosen from."""
    view, conversation = checked.sequence.views[-1], checked.sequence.conversation
    if checked.mismatches and not conversation.only_appends(conversation.steps[-1]):
        return None
    if any(mismatch.role in ("logits", "ids") for mismatch in checked.mismatches):
        return None
    filled = checked.drift.filled_logits
    return read_choices(view, view.exit if filled is None else filled, is_chosen)


def _place(choices: Choices) -> Finding:
    step = choices.steps[int(choices.greedy_on(choices.logits).argmin())]
    graph = step.pipeline.graphs[-1]
    return Finding("", step=step.index, graph=graph.kind, shard=graph.shard, tensor=graph.exit.name)


def _note(choices: Choices) -> Finding:
    sampler = choices.ordinary.sampler
    how = "takes the top token"
    if sampler.temperature:
        how = f"samples, at a temperature of about {sampler.temperature:g} and within the top {sampler.top_k}"
    if sampler.penalty > 1:
        how += f", perhaps after a repetition penalty of about {sampler.penalty:g}"
    hint = ""
    if sampler.temperature and (each := choices.greedy_penalty(PENALTIES_TO_TRY, for_each_occurrence=True)):
        hint = f" A penalty of {each:g} for each occurrence, which is a bug, fits too. A longer dump would tell."
    values = {"temperature": sampler.temperature, "top_k": sampler.top_k, "penalty": sampler.penalty}
    return Finding(f"Judging by {len(choices.chosen)} tokens, the host {how}.{hint}", values=values)
