"""Ids as a chat: where each answer ends, and what stands between it and the next.

Text is compared without spaces, since tokenizers differ in those that they put beside a special token. Only the marks
between turns are looked at, so a template may rewrite what earlier turns say.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from os.path import commonprefix

from context_bins.findings import QnnRunnerError
from parity.compare.true_tokenizer import TrueTokenizer

_FIRST, _ANSWER, _SECOND = "firstquestion", "firstanswer", "secondquestion"  # stand for messages in a template


@dataclass(frozen=True)
class Marks:
    """What a template writes between messages. The examples are ChatML's."""

    assistant: str  # "<|im_start|>assistant"
    after_user: str  # "<|im_end|>\n"
    after_answer: str  # "<|im_end|>\n". Empty where no stop token closes an answer
    user: str  # "<|im_start|>user\n"
    other_roles: tuple[str, ...]  # "<|im_start|>tool" and "<|im_start|>system"
    seam: str  # from an answer to the user's next message, as it is written


def template_marks(tokenizer: TrueTokenizer) -> Marks | None:
    """None if the template has no second turn, or no mark that starts an answer."""
    roles = {}
    for role in ("user", "tool", "system") if tokenizer.template else ():
        with suppress(QnnRunnerError):  # a template may refuse a role
            roles[role] = tokenizer.chat_text([("user", _FIRST), ("assistant", _ANSWER), (role, _SECOND)])
    spelled = {role: "".join(tokenizer.pieces(tokenizer.encode(text))) for role, text in roles.items()}
    seams = {role: _between(text, _ANSWER, _SECOND) for role, text in spelled.items()}
    if not seams.get("user", "").strip():
        return None
    # A template may start the answer that it asks for otherwise than those in the history, as with <think>.
    in_the_history, asked = _between(spelled["user"], _FIRST, _ANSWER), spelled["user"].partition(_SECOND)[2]
    asking = commonprefix([in_the_history, asked])  # noqa: RUF071  These are no paths.
    after_user, assistant = _split_at_the_header(asking, tokenizer)
    after_answer, user = _split_at_the_header(seams.pop("user"), tokenizer)
    others = tuple(filter(None, (seam.strip().removeprefix(after_answer.strip()).strip() for seam in seams.values())))
    seam = _between(roles["user"], _ANSWER, _SECOND)
    return Marks(assistant.rstrip(), after_user, after_answer, user, others, seam) if assistant else None


def _between(text: str, first: str, second: str) -> str:
    inner, found, _ = text.partition(first)[2].partition(second)
    return inner if found else ""


def _split_at_the_header(seam: str, tokenizer: TrueTokenizer) -> tuple[str, str]:
    """The stop token with the newlines after it, and the rest."""
    seam = seam.lstrip()
    for stop in filter(None, tokenizer.pieces(tokenizer.stop_ids)):
        if seam.startswith(stop) and (header := seam.removeprefix(stop).lstrip()):
            return seam.removesuffix(header), header
    return "", seam


@dataclass(frozen=True, eq=False)
class Transcript:
    """One line of a conversation. Places in it are counted in tokens."""

    tokenizer: TrueTokenizer
    marks: Marks
    ids: list[int]
    is_batched: Sequence[bool]  # fed together with others, as a prompt is
    is_unlikely: Sequence[bool]  # by the logits before it, which gives away a prompt that is fed token by token

    @cached_property
    def pieces(self) -> list[str]:
        return self.tokenizer.pieces(self.ids)

    @cached_property
    def _text(self) -> str:
        return "".join(self.pieces)

    @cached_property
    def _offsets(self) -> list[int]:
        return [0, *accumulate(map(len, self.pieces))]

    def text(self, tokens: range) -> str:
        return self._text[self._offsets[tokens.start] : self._offsets[tokens.stop]]

    def find(self, text: str, within: range) -> Iterator[range]:
        """The tokens that spell it, each time that it occurs."""
        at, end = self._offsets[within.start], self._offsets[within.stop]
        while text and (at := self._text.find(text, at, end)) >= 0:
            yield range(bisect_right(self._offsets, at) - 1, bisect_right(self._offsets, at + len(text) - 1))
            at += len(text)

    def was_put_in(self, tokens: slice) -> bool:
        """Whether any of them came from the app, and not from its sampler."""
        return any(self.is_batched[tokens]) or any(self.is_unlikely[tokens])

    def is_stop(self, token: int) -> bool:
        return self.ids[token] in self.tokenizer.stop_ids

    def is_bos(self, token: int) -> bool:
        return bool(self.ids[token] == self.tokenizer.codec.bos_token_id)

    def closing_before(self, end: int, limit: int) -> range:
        """The stop tokens, BOS and white space that lead up to there."""
        start = end
        while start > limit and (
            self.is_stop(start - 1) or self.is_bos(start - 1) or not self.pieces[start - 1].strip()
        ):
            start -= 1
        return range(start, end)

    @cached_property
    def headers(self) -> list[range]:
        """Those that start an answer. One in plain words may also be a quotation inside a prompt."""
        found = list(self.find(self.marks.assistant, range(len(self.ids))))
        special = self.tokenizer.codec.get_added_vocab()
        if any(token in self.marks.assistant for token in special if token.strip()):
            return found
        ends = [each.start for each in found[1:]] + [len(self.ids) + 1]
        is_batched = [*self.is_batched, False]
        return [each for each, end in zip(found, ends, strict=False) if not all(is_batched[each.stop : end])]

    def after_white_space(self, token: int) -> int:
        return next((each for each in range(token, len(self.ids)) if self.pieces[each].strip()), len(self.ids))

    @cached_property
    def first_prompt(self) -> range:
        return range(self.headers[0].start if self.headers else 0)

    @property
    def is_in_the_template(self) -> bool:
        """The first prompt shows that the app means to follow it."""
        return bool(self.first_prompt) and self.text(self.first_prompt).endswith(self.marks.after_user)

    @cached_property
    def opening(self) -> str:
        """What the first prompt has before the user's turn, but for BOS: usually the system prompt."""
        user = next(self.find(self.marks.user, self.first_prompt), range(0))
        bos_is_a_header = self.marks.user.startswith(self.pieces[0])
        start = min(int(self.is_bos(0) and not bos_is_a_header), user.start)
        opening = self.text(range(start, user.start)).strip()
        return "" if opening in self.marks.user else opening

    @cached_property
    def turns(self) -> list["Turn"]:
        pairs = pairwise([*self.headers, range(len(self.ids), len(self.ids))]) if self.is_in_the_template else ()
        return [Turn(self, number, range(one.stop, other.start), other) for number, (one, other) in enumerate(pairs, 1)]


@dataclass(frozen=True, eq=False)
class Turn:
    """An answer, and all that is fed after it up to the header of the next."""

    transcript: Transcript
    number: int  # of the answer, from 1
    tokens: range
    next_header: range  # empty after the last answer

    @property
    def following(self) -> "Turn | None":
        return self.transcript.turns[self.number] if self.next_header else None

    @cached_property
    def decoded(self) -> range:
        """The first tokens that were fed one at a time. A history that is fed as a prompt has none."""
        is_batched = self.transcript.is_batched
        words = range(self.transcript.after_white_space(self.tokens.start), self.tokens.stop)
        start = next((token for token in words if not is_batched[token]), self.tokens.stop)
        return range(
            start, next((token for token in range(start, self.tokens.stop) if is_batched[token]), self.tokens.stop)
        )

    @cached_property
    def repeated_opening(self) -> range | None:
        return next(self.transcript.find(self.transcript.opening, self.tokens), None)

    @cached_property
    def role(self) -> range | None:
        """Where the first message after the answer starts. None if there is none, or if the model ran on into it."""
        transcript, marks = self.transcript, self.transcript.marks
        starts = (marks.user.rstrip(), *marks.other_roles, transcript.opening)
        found = (each for start in starts for each in transcript.find(start, self.tokens))
        first = min(found, key=lambda each: each.start, default=None)
        return first if first and transcript.was_put_in(slice(first.start, self.next_header.stop)) else None

    def shows_the_apps_hand(self, token: int) -> bool:
        """From there to the end of the next mark. A model that runs on writes marks too, and may get them wrong."""
        mark = self.role if self.role and token < self.role.stop else self.next_header
        return self.transcript.was_put_in(slice(token, mark.stop))

    @cached_property
    def closing(self) -> range | None:
        """What stands between the answer's words and that message."""
        return self.role and self.transcript.closing_before(self.role.start, self.tokens.start)

    @cached_property
    def users_closing(self) -> range:
        """What stands before the next header."""
        return self.transcript.closing_before(self.tokens.stop, self.tokens.start)

    @property
    def generated(self) -> range:
        """As far as the first token that closes the answer, which either side may have chosen."""
        end = self.decoded.stop if self.closing is None else self.closing.start + bool(self.closing)
        return range(self.decoded.start, min(end, self.decoded.stop))


def first_prompt_length(tokenizer: TrueTokenizer, ids: Sequence[int]) -> int:
    """Up to where the template first asks for an answer. All of them, if it never does."""
    marks = template_marks(tokenizer)
    transcript = marks and Transcript(tokenizer, marks, list(ids), [True] * len(ids), [False] * len(ids))
    return transcript.after_white_space(transcript.headers[0].stop) if transcript and transcript.headers else len(ids)
