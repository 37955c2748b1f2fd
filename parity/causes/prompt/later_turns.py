"""A chat whose first prompt is in the model's template, and whose later turns are not."""

from collections.abc import Iterator

from parity.causes.explanation import Explanation
from parity.causes.proof import Lead, prove
from parity.causes.registry import explains
from parity.compare.turns import Turn

_SHOWN = 4  # tokens on each side


def _mistake(turn: Turn, name: str, message: str, fix: str, wrong: range, right: str = "") -> Iterator[Explanation]:
    """The template has the text `right` in place of the tokens `wrong`."""
    transcript = turn.transcript
    first = max(wrong.start - _SHOWN, 0)
    fed = transcript.tokenizer.decode(transcript.ids[first : min(wrong.stop, wrong.start + 2 * _SHOWN) + _SHOWN])
    evidence = f"From token {first} the app fed {fed!r}. After an answer the template has {transcript.marks.seam!r}."
    values = {"mistake": name, "turn": turn.number, "tokens": [wrong.start, wrong.stop], "should_be": right}
    if proof := prove(
        evidence, mistake_fits=transcript.is_in_the_template, healthy_fits=transcript.text(wrong) == right
    ):
        yield Explanation(message, fix, proof, values)


def _not_closed(turn: Turn, wrong: range, right: str) -> Iterator[Explanation]:
    message = f"The turn was not closed: answer {turn.number} has no stop token before the next message."
    fix = (
        "A stop token that is chosen is not yet in the cache. Start the next prompt with "
        f"{turn.transcript.marks.seam!r}, also after an answer that was cut off."
    )
    return _mistake(turn, "not-closed", message, fix, wrong, right)


def _newline(turn: Turn, wrong: range, right: str) -> Iterator[Explanation]:
    message = f"After answer {turn.number}, the newlines between the turns are not the template's."
    return _mistake(turn, "newline", message, f"Feed {right!r} there.", wrong, right)


@explains(Turn, "template-mismatch", "prompt")
def answer_closed_wrongly(turn: Turn) -> Iterator[Explanation]:
    """Any stop token that the model ends with will do in place of the template's."""
    transcript, closing, right = turn.transcript, turn.closing, turn.transcript.marks.after_answer
    if closing is None or not right:
        return
    stops = [token for token in closing if transcript.is_stop(token)]
    if not stops:
        start = next((token + 1 for token in reversed(closing) if transcript.is_bos(token)), closing.start)
        yield from _not_closed(turn, range(start, closing.stop), right)
    elif len({transcript.ids[token] for token in stops}) < len(stops):
        message = f"Answer {turn.number} is closed twice."
        fix = "Feed the stop token once: either when it is chosen, or at the start of the next prompt."
        yield from _mistake(turn, "closed-twice", message, fix, range(stops[0], closing.stop), right)
    else:
        after = range(stops[-1], closing.stop)
        if transcript.text(after).count("\n") != right.count("\n"):
            yield from _newline(turn, after, right)


@explains(Turn, "template-mismatch", "prompt")
def message_closed_wrongly(turn: Turn) -> Iterator[Explanation]:
    transcript, closing, right = turn.transcript, turn.users_closing, turn.transcript.marks.after_user
    if not (turn.role and turn.next_header) or transcript.text(closing).endswith(right):
        return
    if any(map(transcript.is_stop, closing)):
        yield from _newline(turn, closing, right)
    else:
        message = f"The turn was not closed: the message after answer {turn.number} has no stop token."
        yield from _mistake(turn, "not-closed", message, f"End each message with {right!r}.", closing, right)


@explains(Turn, "template-mismatch", "prompt")
def newline_after_the_role(turn: Turn) -> Iterator[Explanation]:
    transcript, right = turn.transcript, turn.transcript.marks.user
    is_the_user = turn.role and transcript.text(turn.role) == right.rstrip() and turn.next_header
    if turn.role and is_the_user and not transcript.text(range(turn.role.start, turn.tokens.stop)).startswith(right):
        yield from _newline(turn, turn.role, right)


@explains(Turn, "template-mismatch", "prompt")
def users_header_missing(turn: Turn) -> Iterator[Explanation]:
    """A mark that the template does not know may be another role's, so then nothing is said."""
    transcript, marks = turn.transcript, turn.transcript.marks
    words = range(turn.tokens.start, turn.users_closing.start)
    stop = next((token for token in words if transcript.is_stop(token)), None)
    start = turn.decoded.stop if stop is None else stop + 1
    message = range(start, words.stop)
    special = set(transcript.tokenizer.codec.get_added_vocab().values())
    is_marked = any(transcript.ids[token] in special and transcript.pieces[token].strip() for token in message)
    # One token may be the answer's last, which had been chosen and not yet fed.
    if turn.role or not turn.next_header or is_marked or sum(transcript.is_batched[token] for token in message) < 2:
        return
    if stop is None:
        yield from _not_closed(turn, range(start, start), marks.after_answer + marks.user)
        return
    first_word = transcript.after_white_space(start)
    text = f"The message after answer {turn.number} lacks the header of the user's turn."
    fix = f"Put {marks.seam!r} between an answer and the next message."
    yield from _mistake(turn, "no-header", text, fix, range(stop, first_word), marks.after_answer + marks.user)


@explains(Turn, "template-mismatch", "prompt")
def assistants_header_missing(turn: Turn) -> Iterator[Explanation]:
    """A user's message, with decoding after it and no header in between."""
    transcript, marks = turn.transcript, turn.transcript.marks
    users = [each.start for each in transcript.find(marks.user, turn.tokens) if transcript.is_batched[each.start]]
    for start, stop in zip(users, [*users[1:], *([] if turn.next_header else [turn.tokens.stop])], strict=False):
        decoded = [token for token in range(start, stop) if not transcript.is_batched[token]]
        if len(decoded) > 1:  # a prompt's last chunk may be one token
            message = f"The message after answer {turn.number} does not end with the start of the assistant's turn."
            wrong, right = transcript.closing_before(decoded[0], start), marks.after_user + marks.assistant
            yield from _mistake(turn, "no-header", message, f"End each message with {right!r}.", wrong, right)
            return


@explains(Turn, "template-mismatch", "prompt")
def start_repeated(turn: Turn) -> Iterator[Explanation]:
    fix = "The cache holds the earlier turns, so feed only what is new. Or else empty it first."
    if history := _repeated_history(turn):
        message = f"After answer {turn.number}, the whole history is fed again on top of the cache."
        yield from _mistake(turn, "history-repeated", message, fix, history)
    elif turn.role and (opening := turn.repeated_opening):
        user = next(turn.transcript.find(turn.transcript.marks.user, range(opening.stop, turn.tokens.stop)), None)
        message = f"After answer {turn.number}, the system prompt is fed again."
        wrong = range(opening.start, user.start if user else opening.stop)
        yield from _mistake(turn, "system-repeated", message, fix, wrong)


def _repeated_history(turn: Turn) -> range | None:
    """The first message comes again, and in the same prompt an answer to it."""
    transcript, last = turn.transcript, turn.following
    first_message = transcript.text(transcript.first_prompt).partition(transcript.marks.user)[2]
    is_new_prompt = turn.decoded or turn.repeated_opening
    if not (turn.role and is_new_prompt and first_message and transcript.text(turn.tokens).endswith(first_message)):
        return None
    end = None
    while last and last.role and not last.generated[1:]:
        end, last = last.role.start, last.following
    return range(turn.role.start, end) if end else None


@explains(Turn, "tokenizer-mismatch", "prompt")
def bos_repeated(turn: Turn) -> Iterator[Explanation]:
    """One that the template has in each turn is part of the header."""
    transcript = turn.transcript
    added = [token for token in turn.closing or () if transcript.is_bos(token) and not transcript.is_stop(token)]
    if added and not _repeated_history(turn):
        message = f"After answer {turn.number}, BOS is fed again."
        fix = "Add special tokens to the first prompt only."
        yield from _mistake(turn, "bos-repeated", message, fix, range(added[0], added[0] + 1))


@explains(Turn, "template-missing", "prompt")
def bare_message(turn: Turn) -> Iterator[Explanation]:
    """Drafts are fed in the same way, so this is never certain."""
    transcript, later = turn.transcript, range(turn.decoded.stop, turn.tokens.stop)
    is_over = turn.decoded and any(map(transcript.is_stop, (turn.decoded[-1], *later[:1])))
    if is_over and not (turn.role or turn.next_header) and not all(transcript.is_batched[token] for token in later):
        lead = Lead("A prompt without the template's marks follows its stop token.")
        message = f"The message after answer {turn.number} is not in the model's chat template."
        yield Explanation(message, f"Start it with {transcript.marks.seam!r}.", lead)
