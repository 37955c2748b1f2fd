"""The ids that a model is calibrated on, and those that it is measured on."""

from importlib.resources import files

import numpy as np

from context_bins.bundles.bundle import Bundle
from context_bins.contract.images import Images
from context_bins.findings import QnnRunnerError
from context_bins.system.progress import log
from qnn_runner.tokenizer import Tokenizer, load_tokenizer, sample_prose

Windows = list[list[int]]  # each starts afresh

_RANGE_TOKENS = 4096  # of the user's text; more hardly moves a minimum or maximum
_RECIPE_TOKENS = 8192  # a matrix needs several times as many as it has inputs
_HELD_OUT_TOKENS = 384
_CHARACTERS = 20  # that a token has at most, on average
_LEAST_TOKENS = 4
_OPENINGS = 6
_CHAT_EVERY = 8  # windows


def calibration_windows(bundle: Bundle, text: str | None) -> Windows:
    """The text in windows of the context, and some short openings, since first tokens have the largest values."""
    if (tokenizer := load_tokenizer(bundle)) is None:
        if text is not None:
            raise QnnRunnerError("The model has no tokenizer.json, so --calibration cannot be read. Add one.")
        log.info("The model has no tokenizer.json, so it is calibrated and measured on random ids.")
        ids, chats = _random_ids(bundle, 512, seed=0), []
    else:
        text = sample_prose() if text is None else text[: _CHARACTERS * _RANGE_TOKENS]
        ids, chats = tokenizer.encode(text)[:_RANGE_TOKENS], _chats(tokenizer, text[:200])
    if len(ids) < _LEAST_TOKENS:
        raise QnnRunnerError(f"The calibration text has only {len(ids)} token(s). Give at least a paragraph.")
    openings = [ids[start : start + 8] for start in np.linspace(1, len(ids) - 2, _OPENINGS).astype(int)]
    pictured = _with_each_image(bundle.images, chats[0] if chats else ids[:32]) if bundle.images else []
    return [window[: bundle.context] for window in (*_cut(ids, bundle.context), *chats, *openings, *pictured)]


def _with_each_image(images: Images, text: list[int]) -> Windows:
    return [[*text[:3], *images.marks.before, *own, *images.marks.after, *text[3:]] for own in images.ids.tolist()]


def recipe_windows(bundle: Bundle, text: str | None, length: int) -> Windows:
    """All of one length. The user's text comes first, and ours makes up the number. Some open as a chat does."""
    if (tokenizer := load_tokenizer(bundle)) is None:
        return _cut(_random_ids(bundle, _RECIPE_TOKENS // length * length, seed=1), length)
    whole = "\n\n".join(filter(None, (text, _ours("recipe.txt"), sample_prose())))
    ids, windows = tokenizer.encode(whole[: _CHARACTERS * _RECIPE_TOKENS], add_special=False), Windows()
    chats = [chat[-length // 2 :] for chat in _chats(tokenizer, "Write a few lines about anything.")]
    while len(ids) >= length and len(windows) * length < _RECIPE_TOKENS:
        start = chats[0] if chats and len(windows) % _CHAT_EVERY == 1 else tokenizer.encode("")
        windows.append([*start, *ids][:length])
        del ids[: max(length - len(start), 1)]
    return windows


def held_out_windows(bundle: Bundle) -> Windows:
    """Prose, and a chat. Its first paragraph is the question, and its second the answer."""
    if (tokenizer := load_tokenizer(bundle)) is None:
        return _cut(_random_ids(bundle, _HELD_OUT_TOKENS, seed=2), bundle.context)
    question, answer, prose = _ours("held_out.txt").split("\n\n", 2)
    [asked] = _chats(tokenizer, question) or [tokenizer.encode(f"{question}\n")]
    chat = [*asked, *tokenizer.encode(answer, add_special=False)][: min(_HELD_OUT_TOKENS // 3, bundle.context)]
    start, ids = tokenizer.encode(""), tokenizer.encode(prose, add_special=False)
    pieces = _cut(ids[: _HELD_OUT_TOKENS * 2 // 3 - len(start)], max(bundle.context - len(start), 1))
    return [chat, *([*start, *piece] for piece in pieces)]


def _chats(tokenizer: Tokenizer, question: str) -> Windows:
    return [tokenizer.encode_chat([{"role": "user", "content": question}])] if tokenizer.template else []


def _cut(ids: list[int], length: int) -> Windows:
    return [ids[start : start + length] for start in range(0, len(ids), length)]


def _random_ids(bundle: Bundle, count: int, seed: int) -> list[int]:
    return [*map(int, np.random.default_rng(seed).integers(bundle.vocabulary, size=count))]


def _ours(name: str) -> str:
    return (files("graph_split.quantizing") / name).read_text(encoding="utf-8")
