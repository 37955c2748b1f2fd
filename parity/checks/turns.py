"""Every turn of a chat against the model's template, and the last token of each answer against the logits."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from context_bins.contract.tensors import Array
from context_bins.findings import Finding
from context_bins.model.logits import log_softmax
from context_bins.results.table import Row, Subject
from context_bins.system.words import counted
from parity import policy
from parity.causes.explanation import Explanation
from parity.causes.registry import all_that_fit, catalogue
from parity.causes.symptoms.prompt import Answer, Ending
from parity.checks.prompt import with_prompt_cost
from parity.checks.result import CheckResult
from parity.compare.comparison import ConversationResult
from parity.compare.true_tokenizer import TrueTokenizer
from parity.compare.turns import Transcript, Turn, template_marks
from parity.history.timeline import Conversation
from parity.reference.model import Reference

_TURNS = Subject("tokens", "between the turns")
_MAY_HAVE_STARTED_AGAIN = (
    "But the calls from there on are not PyTorch's for these ids. If the app emptied its cache, dump each "
    "conversation by itself."
)


@dataclass(frozen=True, eq=False)
class DumpedChat:
    """One line of a dump's conversation."""

    checked: ConversationResult
    tokens: Array  # their numbers in the conversation
    transcript: Transcript


def read_chats(tokenizer: TrueTokenizer, checked: ConversationResult) -> list[DumpedChat]:
    """Each line whose first prompt is in the template."""
    marks, conversation, chats = template_marks(tokenizer), checked.sequence.conversation, []
    is_batched = np.ones(len(conversation.ids), bool)
    for step in conversation.steps:
        is_batched[step.tokens] = len(step.rows) > 1
    for tokens in _lines(conversation) if marks else ():
        ids = conversation.ids[tokens].tolist()
        is_unlikely = [False, *(_is_unlikely(checked, *each) for each in zip(tokens, ids[1:], strict=False))]
        transcript = marks and Transcript(tokenizer, marks, ids, is_batched[tokens].tolist(), is_unlikely)
        if transcript and transcript.turns:
            chats.append(DumpedChat(checked, tokens, transcript))
    return chats


def _lines(conversation: Conversation) -> Iterator[Array]:
    """The last one, and each that the host went back from, as far as their ids are known."""
    steps = conversation.steps
    left = [step for step, following in pairwise(steps) if conversation.link(following).parent < step.start]
    for step in (*left, steps[-1]):
        tokens = conversation.lineage.path(step.tokens[-1])
        yield tokens[tokens < conversation.unbroken]


def _logits_after(checked: ConversationResult, token: int) -> Array | None:
    view, filled = checked.sequence.views[-1], checked.drift.filled_logits
    return (view.exit if filled is None else filled)[token] if view.exit_known[token] else None


def _is_unlikely(checked: ConversationResult, before: int, token_id: int) -> bool:
    """Less likely than under a blind guess. A prompt's tokens need no such test."""
    conversation = checked.sequence.conversation
    logits = _logits_after(checked, before)
    if logits is None or before + 1 < conversation.prompt_length or logits.argmax() == token_id:
        return False
    return bool(log_softmax(logits)[token_id] < -np.log(len(logits)))


def who_chose(chats: Sequence[DumpedChat]) -> dict[int, bool]:
    """For tokens whose way of being fed misleads, whether the sampler chose them.

    An app may feed the template's marks one at a time, and an answer's last token with the next prompt.
    """
    chosen: dict[int, bool] = {}
    for chat in chats:
        answer_after = chat.transcript.after_white_space
        chosen |= dict.fromkeys(chat.tokens[: answer_after(chat.transcript.headers[0].stop)].tolist(), False)
        for turn in chat.transcript.turns:
            if turn.closing is None:
                continue
            chosen |= dict.fromkeys(
                chat.tokens[turn.closing.start : answer_after(turn.next_header.stop)].tolist(), False
            )
            if turn.decoded and turn.closing.start == turn.decoded.stop + 1:
                chosen[int(chat.tokens[turn.decoded.stop])] = True
    return chosen


def check_dumped_turns(chats: Sequence[DumpedChat], reference: Reference) -> CheckResult:
    results, told = CheckResult(), set[object]()
    for chat in chats:
        results += _check(chat.transcript, reference, told, _placing(chat))
    turns = [(chat, turn) for chat in chats for turn in chat.transcript.turns]
    notes = [note for chat, turn in turns for note in (*_on_running_on(turn), *_on_the_last_token(chat, turn))]
    first_of_each_cause = {note.cause: note for note in reversed(notes)}
    return results + CheckResult(notes=[*first_of_each_cause.values()])


def check_turns(tokenizer: TrueTokenizer, reference: Reference, ids: Sequence[int], prompt_length: int) -> CheckResult:
    """Where all before the last answer counts as one prompt."""
    marks = template_marks(tokenizer)
    if marks is None:
        return CheckResult()
    is_batched = [token < prompt_length for token in range(len(ids))]
    transcript = Transcript(tokenizer, marks, list(ids), is_batched, [False] * len(ids))
    return _check(transcript, reference, set(), lambda explanation: explanation.at(Finding("")))


def _check(
    transcript: Transcript, reference: Reference, told: set[object], placed: Callable[[Explanation], Finding]
) -> CheckResult:
    """A mistake that every turn repeats is told once, and joins those in `told`."""
    findings, notes = list[Finding](), list[Finding]()
    for turn in transcript.turns:
        tried = catalogue().explain(turn)
        notes += tried.notes
        for explanation in tried.fitting:
            mistake = explanation.values.get("mistake")
            if mistake is None:
                notes.append(explanation.at(Finding("")))
            elif mistake not in told and turn.shows_the_apps_hand(explanation.values["tokens"][0]):
                told.add(mistake)
                findings.append(_with_cost(placed(explanation), turn, reference))
    # Of several failures of one subject the table keeps one.
    subject = _TURNS._replace(name=f"{_TURNS.name}, {findings[0].values['mistake']}") if findings else _TURNS
    return CheckResult([Row.with_findings(subject, findings)] if transcript.turns[1:] or findings else [], notes)


def _placing(chat: DumpedChat) -> Callable[[Explanation], Finding]:
    def placed(explanation: Explanation) -> Finding:
        token = chat.tokens[min(explanation.values["tokens"][1], len(chat.tokens) - 1)]
        step = chat.checked.sequence.conversation.step_of(int(token))
        graph, chain = step.pipeline.graphs[0], chat.checked.chain
        if (
            chain
            and chain.failing_tokens.size
            and chain.failing_tokens[0] >= chat.tokens[explanation.values["tokens"][0]]
        ):
            explanation = explanation.in_doubt(_MAY_HAVE_STARTED_AGAIN)
        return explanation.at(
            Finding("", step=step.index, graph=graph.kind, shard=graph.shard, tensor=graph.entry.name)
        )

    return placed


def _with_cost(finding: Finding, turn: Turn, reference: Reference) -> Finding:
    """On the first answer that is decoded after the mistake."""
    transcript, (start, stop) = turn.transcript, finding.values["tokens"]
    answer = next(
        (each.generated for each in transcript.turns if each.generated and each.generated.start >= stop), None
    )
    if answer is None:
        return finding
    ids, right = transcript.ids, transcript.tokenizer.encode(finding.values["should_be"])
    mended = [*ids[:start], *right, *ids[stop : answer.start]]
    return with_prompt_cost(finding, reference, ids[: answer.start], mended, ids[answer.start : answer.stop])


def _on_running_on(turn: Turn) -> list[Finding]:
    transcript = turn.transcript
    return all_that_fit(Answer([transcript.ids[token] for token in turn.generated], transcript.tokenizer.stop_ids))


def _on_the_last_token(chat: DumpedChat, turn: Turn) -> list[Finding]:
    """A length limit may be meant, and a dump may end anywhere, so this is a note."""
    transcript, generated = turn.transcript, turn.generated
    end = turn.closing.start if turn.closing is not None else generated.stop
    end = next((token for token in generated if transcript.is_stop(token)), end)
    end = max(end, generated.start)
    logits = _logits_after(chat.checked, int(chat.tokens[end - 1])) if generated else None
    stop_ids = [each for each in transcript.tokenizer.stop_ids if logits is not None and each < len(logits)]
    if logits is None or not stop_ids:
        return []
    chance, top = float(np.exp(log_softmax(logits)[stop_ids]).sum()), int(logits.argmax())
    where = f"Answer {turn.number} ends" if end < len(transcript.ids) else f"The dump ends in answer {turn.number},"
    word = transcript.tokenizer.decode([top])
    ending = Ending(
        f"{where} after {counted(end - generated.start, 'token')}, where the model would go on with {word!r}.",
        "If the app did not mean to stop there, check its limit on new tokens and its stop ids. If it printed that "
        "token, it must feed it before the next turn.",
        f"The model would stop there with probability {chance:.1g}.",
        model_was_done=top in stop_ids or chance >= policy.FALSE_ALARM_RATE,
    )
    return [replace(note, values={"turn": turn.number, "next_id": top}) for note in all_that_fit(ending)]
