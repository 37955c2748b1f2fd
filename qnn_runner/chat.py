"""A conversation in text, on top of the scheduler."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from pathlib import Path

from context_bins.bundles.bundle import Bundle
from context_bins.contract.images import FIRST_IMAGE_ID
from context_bins.contract.tensors import Array
from context_bins.findings import QnnRunnerError
from qnn_runner.backends.protocol import Backend
from qnn_runner.sampling import greedy
from qnn_runner.scheduler import Scheduler, Stop
from qnn_runner.tokenizer import Message, Tokenizer, load_tokenizer, with_image_parts


@dataclass(frozen=True)
class Reply:
    """`prompt_ids` is all that came before the reply. `ids` ends with the stop token, which `text` leaves out."""

    prompt_ids: list[int]
    ids: list[int]
    text: str | None  # None where there is no tokenizer
    stop: Stop


class Chat:
    """Each `send` is one more turn on the same cache. `images` are files, which go with the first."""

    def __init__(
        self, bundle: Bundle, backend: Backend, system: str | None = None, images: Sequence[str | Path] = ()
    ) -> None:
        if images:
            from qnn_runner.images import look_at

            bundle = look_at(bundle, backend, images).bundle
        self._scheduler = Scheduler(bundle, backend)
        self.tokenizer = load_tokenizer(bundle)
        self.stop_ids = stop_ids(bundle, self.tokenizer)
        self._messages: list[Message] = [{"role": "system", "content": system}] if system else []
        self._history: list[int] = []

    def send(
        self,
        prompt: str | Sequence[int],
        limit: int = 128,
        *,
        raw: bool = False,
        sample: Callable[[Array], int] = greedy,
        on_text: Callable[[str], None] | None = None,
    ) -> Reply:
        """Answer text, which goes through the chat template unless `raw`, or ids, which are fed as they are.

        `on_text` gets the answer piece by piece, always in whole characters.
        """
        prompt_ids = self.prompt_ids(prompt, raw)
        kept = _shared_prefix(self._scheduler.ids, prompt_ids[:-1])
        self._scheduler.rewind(kept)
        tokens = self._scheduler.generate(prompt_ids[kept:], limit, sample, self.stop_ids)
        stream, marker = _TextStream(on_text), self.tokenizer.stop_text if self.tokenizer and not raw else None
        ids, stop = self._drain(tokens, stream, marker)
        text = self.text(ids)
        shown = images.as_text(prompt_ids) if (images := self._scheduler.bundle.images) else prompt_ids
        reply = Reply(shown, ids, text.partition(marker)[0] if text and marker else text, stop)
        stream.show(reply.text or "")
        self._history = prompt_ids + ids
        if isinstance(prompt, str):
            self._messages += [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply.text or ""}]
        return reply

    def _drain(
        self, tokens: Generator[int, None, Stop], stream: "_TextStream", marker: str | None
    ) -> tuple[list[int], Stop]:
        ids: list[int] = []
        while True:
            try:
                ids.append(next(tokens))
            except StopIteration as end:
                return ids, end.value
            text = (self.text(ids) or "") if stream.is_wanted or marker else ""
            if marker and marker in text:
                return ids, "eos"
            held_back = max(size for size in range(len(marker or " ")) if text.endswith((marker or "")[:size]))
            stream.show(text[: len(text) - held_back].rstrip("\N{REPLACEMENT CHARACTER}"))

    def prompt_ids(self, prompt: str | Sequence[int], raw: bool = False) -> list[int]:
        """The whole conversation so far, with this prompt at its end."""
        return prompt_ids(self._scheduler.bundle, self.tokenizer, prompt, raw, self._history, self._messages)

    def text(self, ids: Sequence[int]) -> str | None:
        spoken = ids[:-1] if ids and ids[-1] in self.stop_ids else ids
        return self.tokenizer.decode(spoken) if self.tokenizer else None


def prompt_ids(
    bundle: Bundle,
    tokenizer: Tokenizer | None,
    prompt: str | Sequence[int],
    raw: bool,
    history: Sequence[int] = (),
    messages: Sequence[Message] = (),
) -> list[int]:
    ids = _text_ids(bundle, tokenizer, prompt, raw, history, messages)
    return bundle.images.placed(ids) if bundle.images and max(ids, default=0) < FIRST_IMAGE_ID else ids


def _text_ids(
    bundle: Bundle,
    tokenizer: Tokenizer | None,
    prompt: str | Sequence[int],
    raw: bool,
    history: Sequence[int],
    messages: Sequence[Message],
) -> list[int]:
    if not isinstance(prompt, str):
        return [*history, *map(int, prompt)]
    if tokenizer is None:
        raise QnnRunnerError(f"{bundle.folder} has no tokenizer.json. Pass --model MODEL, or --ids.")
    if raw or not tokenizer.template:
        return [*history, *tokenizer.encode(prompt, add_special=not history)]
    messages = [*messages, {"role": "user", "content": prompt}]
    return tokenizer.encode_chat(with_image_parts(messages, len(bundle.images.ids)) if bundle.images else messages)


def stop_ids(bundle: Bundle, tokenizer: Tokenizer | None) -> set[int]:
    return {*(bundle.settings.stop_ids or ()), *(tokenizer.stop_ids if tokenizer else ())}


class _TextStream:
    def __init__(self, on_text: Callable[[str], None] | None) -> None:
        self._on_text, self._shown = on_text, 0
        self.is_wanted = on_text is not None

    def show(self, so_far: str) -> None:
        if self._on_text and len(so_far) > self._shown:
            self._on_text(so_far[self._shown :])
            self._shown = len(so_far)


def _shared_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))
