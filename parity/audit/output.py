"""Faults that show in the output itself: broken detokenizing, a missed stop token, a loop."""

import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from context_bins.findings import Finding
from parity import policy
from parity.audit.scoring import TESTS, Scorer
from parity.causes.explanation import Explanation
from parity.causes.proof import Lead, Support, prove
from parity.compare.true_tokenizer import TrueTokenizer
from parity.measure import needed_nats

_PIECES = {
    "\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}": " ",
    "\N{LOWER ONE EIGHTH BLOCK}": " ",
    "\N{LATIN CAPITAL LETTER C WITH DOT ABOVE}": "\n",
    "<0x0A>": "\n",
}
_DECODE_FIX = "Decode all the ids so far together, with the tokenizer's own decoder, and print only whole characters."
_BROKEN = "\N{REPLACEMENT CHARACTER}"
_CANNOT_UNDO = Lead("The text does not show what was meant.")
_PLACES = _STOPS = _HIDDEN_MARKS = 3  # how many of each are tried
_FOLLOWING_TOKENS, _MARK_REACH = 8, 4


def mended(text: str) -> tuple[str | None, Finding | None]:
    """The text as it was meant, or None if that cannot be told, and what was wrong with it."""
    text = re.sub("[\ud800-\udfff]", _BROKEN, text)  # bytes that were no UTF-8
    if sum(map(text.count, _PIECES)) > text.count(" "):
        meant = re.sub("|".join(_PIECES), lambda found: _PIECES[found[0]], text)
        return meant, _undone("Raw token pieces were printed, with their marks for spaces and newlines.", text, meant)
    for codec in ("cp1252", "latin-1"):
        with suppress(UnicodeError):
            meant = text.encode(codec).decode()
            if meant != text:
                return meant, _undone("UTF-8 bytes were printed as if each were a character.", text, meant)
    if _BROKEN in text.rstrip(_BROKEN):
        readable = text.partition(_BROKEN)[0].rstrip()
        return readable or None, _finding("Characters that span several tokens are broken.", _CANNOT_UNDO)
    is_one_long_word = " " not in text and len(re.findall("[a-z]", text)) > policy.LONGEST_WORD
    if is_one_long_word and text.count("\n") < policy.LIST_LINES:
        return None, _finding("The spaces are lost, as when pieces are decoded one by one.", _CANNOT_UNDO)
    return text, None


def _undone(message: str, printed: str, meant: str) -> Finding:
    evidence = f"Undoing that gives {meant[:40]!r}."
    proof = prove(evidence, mistake_fits=not any(piece in meant for piece in _PIECES), healthy_fits=printed == meant)
    return _finding(message, proof or Lead(evidence))


def _finding(message: str, support: Support) -> Finding:
    return Explanation(message, _DECODE_FIX, support, cause="tokenizer-mismatch", origin="prompt").at(Finding(""))


def with_hidden_stop(scorer: Scorer, tokenizer: TrueTokenizer, prompt: list[int], output: list[int]) -> list[int]:
    """Most runtimes print no special tokens. Put a stop token back where that makes what follows much likelier."""
    plain = scorer.score(prompt, output)
    likeliest = np.argsort(-plain.stop[:-1])[:_PLACES].tolist()
    for at in sorted(at for at in likeliest if at and np.exp(plain.stop[at]) > policy.FALSE_ALARM_RATE):
        following = output[at : at + _FOLLOWING_TOKENS]
        tries = [[*output[:at], stop, *following] for stop in tokenizer.stop_ids[:_STOPS]]
        stopped = min(tries, key=lambda ids: scorer.score(prompt, ids).surprise[at])
        restored = _with_next_turns_marks(scorer, tokenizer, prompt, stopped, at)
        gain = plain.surprise[at : at + len(following)].sum() - scorer.score(prompt, restored).surprise[at:].sum()
        if gain > needed_nats(len(TESTS)):
            return restored
    return output


def _with_next_turns_marks(
    scorer: Scorer, tokenizer: TrueTokenizer, prompt: list[int], output: list[int], stop_at: int
) -> list[int]:
    special = set(tokenizer.codec.get_added_vocab().values())
    for _ in range(_HIDDEN_MARKS):
        top = scorer.score(prompt, output).top
        near = range(stop_at + 1, min(stop_at + 1 + _MARK_REACH, len(output)))
        at = next((at for at in near if top[at] in special and top[at] != output[at]), None)
        if at is None:
            break
        output = [*output[:at], int(top[at]), *output[at:]]
    return output


def find_loop(ids: Sequence[int]) -> tuple[int, int] | None:
    """Where the output starts to repeat itself up to its end, and with what period."""
    for period in range(1, len(ids) // policy.LOOP_TURNS + 1):
        start = len(ids) - period
        while start and ids[start - 1] == ids[start - 1 + period]:
            start -= 1
        if len(ids) - start >= max(policy.LOOP_TOKENS, policy.LOOP_TURNS * period):
            return start, period
    return None
