"""Faults that show in the output itself: broken detokenizing, a missed stop token, a loop."""

import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from context_bins.findings import Finding
from parity.audit.scoring import Scorer
from parity.compare.prompts import TrueTokenizer

_PIECES = {
    "\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}": " ",
    "\N{LOWER ONE EIGHTH BLOCK}": " ",
    "\N{LATIN CAPITAL LETTER C WITH DOT ABOVE}": "\n",
    "<0x0A>": "\n",
}
_DECODE_FIX = "Decode all the ids so far together, with the tokenizer's own decoder, and print only whole characters."
_STOP_MARGIN = 4.0  # nats by which putting a stop token back must help
_LOOP_TOKENS, _LOOP_TURNS = 24, 3


def mended(text: str) -> tuple[str | None, Finding | None]:
    """The text as it was meant, or None if that cannot be told, and what was wrong with it."""
    text = re.sub("[\ud800-\udfff]", "\N{REPLACEMENT CHARACTER}", text)  # bytes that were no UTF-8
    if sum(map(text.count, _PIECES)) > text.count(" "):
        meant = re.sub("|".join(_PIECES), lambda found: _PIECES[found[0]], text)
        return meant, _broken("Raw token pieces were printed, with their marks for spaces and newlines.")
    for codec in ("cp1252", "latin-1"):
        with suppress(UnicodeError):
            if (meant := text.encode(codec).decode()) != text:
                return meant, _broken("UTF-8 bytes were printed as if each were a character.")
    if "\N{REPLACEMENT CHARACTER}" in text.rstrip("\N{REPLACEMENT CHARACTER}"):
        return text.partition("\N{REPLACEMENT CHARACTER}")[0].rstrip() or None, _broken(
            "Characters that span several tokens are broken.", False
        )
    if " " not in text and len(re.findall("[a-z]", text)) > 40 and text.count("\n") < 5:
        return None, _broken("The spaces are lost, as when pieces are decoded one by one.", False)
    return text, None


def _broken(message: str, confirmed: bool = True) -> Finding:
    return Finding(message, "prompt", "tokenizer-mismatch", confirmed, fix=_DECODE_FIX)


def with_hidden_stop(scorer: Scorer, tokenizer: TrueTokenizer, prompt: list[int], output: list[int]) -> list[int]:
    """Most runtimes print no special tokens. Put a stop token back where that makes what follows much likelier."""
    plain, special = scorer.score(prompt, output), set(tokenizer.codec.get_added_vocab().values())
    places = [at for at in np.argsort(-plain.stop[:-1])[:3].tolist() if at and plain.stop[at] > np.log(0.02)]
    for at in sorted(places):
        following = output[at : at + 8]
        tries = [[*output[:at], stop, *following] for stop in tokenizer.stop_ids[:3]]
        restored = min(tries, key=lambda ids: scorer.score(prompt, ids).surprise[at])
        scores = scorer.score(prompt, restored)
        for _ in range(3):  # the next turn's own special tokens are hidden too
            spots = [
                i
                for i in range(at + 1, min(at + 5, len(restored)))
                if scores.top[i] in special and scores.top[i] != restored[i]
            ]
            if spots:
                restored.insert(spots[0], int(scores.top[spots[0]]))
                scores = scorer.score(prompt, restored)
        if plain.surprise[at : at + len(following)].sum() - scores.surprise[at:].sum() > _STOP_MARGIN:
            return restored
    return output


def find_loop(ids: Sequence[int]) -> tuple[int, int] | None:
    """Where the output starts to repeat itself up to its end, and with what period."""
    for period in range(1, len(ids) // _LOOP_TURNS + 1):
        start = len(ids) - period
        while start and ids[start - 1] == ids[start - 1 + period]:
            start -= 1
        if len(ids) - start >= max(_LOOP_TOKENS, _LOOP_TURNS * period):
            return start, period
    return None
