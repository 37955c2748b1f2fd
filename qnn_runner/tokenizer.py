"""Text to ids and back, with the model's chat template."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from datetime import datetime
from functools import lru_cache
from importlib.resources import files
from itertools import accumulate
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import tokenizers
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from pydantic import BaseModel

from context_bins.bundles.bundle import Bundle
from context_bins.bundles.manifest import MAX_CONTEXT
from context_bins.findings import QnnRunnerError
from context_bins.system.files import read_json, read_text
from qnn_runner.templates import DOLLY_END, named_template

Message = Mapping[str, Any]  # its content is text, or a list of parts

# Tokens that end a turn where a template uses them. Many configs list only the end of text.
END_OF_TURN = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", DOLLY_END)
_PIECE = 1 << 18  # characters


class _AddedToken(BaseModel):
    content: str


class _NamedTemplate(BaseModel):
    name: str
    template: str


class _TokenizerConfig(BaseModel):
    chat_template: str | list[_NamedTemplate] | None = None
    bos_token: str | _AddedToken | None = None
    eos_token: str | _AddedToken | None = None
    pad_token: str | _AddedToken | None = None
    unk_token: str | _AddedToken | None = None


class Tokenizer:
    def __init__(self, path: Path, template: str | None, special: Mapping[str, str]) -> None:
        text = read_text(path)
        try:
            self._codec = _parsed(text)
        except Exception as error:  # tokenizers raises plain Exception
            raise QnnRunnerError(f"{path} is not a tokenizer ({error}). Copy it again.") from error
        self.template, self._special = template, special

    @property
    def stop_ids(self) -> list[int]:
        ends = [token for token in END_OF_TURN if token in (self.template or "")]
        ids = (self._codec.token_to_id(token) for token in (self._special.get("eos_token", ""), *ends))
        return [token for token in ids if token is not None]

    @property
    def stop_text(self) -> str | None:
        """An end marker that is not a token of this vocabulary."""
        return DOLLY_END if DOLLY_END in (self.template or "") and self._codec.token_to_id(DOLLY_END) is None else None

    def ids_of(self, tokens: Sequence[str]) -> tuple[int, ...]:
        """Of those that the vocabulary has."""
        return tuple(token for token in map(self._codec.token_to_id, tokens) if token is not None)

    def encode(self, text: str, add_special: bool = True) -> list[int]:
        return self._encode(checked_prompt(text, self._encode), add_special)

    def encode_long(self, text: str) -> Iterator[list[int]]:
        """A text of any length, piece by piece and with no special tokens."""
        return map(self._encode, _pieces(require_unicode(text)))

    def _encode(self, text: str, add_special: bool = False) -> list[int]:
        return list(self._codec.encode(text, add_special_tokens=add_special).ids)

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        # The template writes its own BOS, so the tokenizer must not add a second.
        return self.encode(self.chat_text(messages), add_special=False)

    def chat_text(self, messages: Sequence[Message]) -> str:
        return render_template(self.template or "", messages, self._special)

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        return str(self._codec.decode(list(ids), skip_special_tokens=not special))


@lru_cache(maxsize=1)  # a command asks for its tokenizer several times
def _parsed(text: str) -> Any:
    codec = tokenizers.Tokenizer.from_str(text)
    codec.no_truncation()
    codec.no_padding()
    return codec


def checked_prompt(text: str, encode: Callable[[str], Sized]) -> str:
    """A tokenizer takes a hundred times the text's size in memory, so a long one is first counted in pieces."""
    pieces = _pieces(require_unicode(text))
    counts = accumulate(len(encode(piece)) for piece in pieces if len(piece) < len(text))
    if any(count > MAX_CONTEXT for count in counts):
        raise QnnRunnerError(
            f"The text is too long: it has over {MAX_CONTEXT} tokens, the largest context. Shorten it."
        )
    return text


def _pieces(text: str) -> Iterator[str]:
    """Cut before a space where there is one, as tokenizers do."""
    start = 0
    while start < len(text):
        end = start + _PIECE
        space = text.rfind(" ", start + _PIECE // 2, end) if end < len(text) else -1
        end = space if space > 0 else end
        yield text[start:end]
        start = end


def require_unicode(text: str) -> str:
    if text != text.encode(errors="replace").decode():
        raise QnnRunnerError("The prompt is not valid Unicode. Give it as UTF-8.")
    return text


def load_tokenizer(bundle: Bundle) -> Tokenizer | None:
    if (path := bundle.text_file("tokenizer.json")) is None:
        return None
    paths = [
        folder / name for folder in bundle.text_folders for name in ("tokenizer_config.json", "special_tokens_map.json")
    ]
    keys: dict[str, Any] = {}
    for file in reversed([file for file in paths if file.exists()]):
        keys |= read_json(file, _TokenizerConfig).model_dump(exclude_none=True)
    template = keys.pop("chat_template", None)
    if isinstance(template, list):
        template = next((entry["template"] for entry in template if entry["name"] == "default"), None)
    if jinja := bundle.text_file("chat_template.jinja"):
        template = read_text(jinja)
    if bundle.options.template:
        template = named_template(bundle.options.template)
    special = {key: token["content"] if isinstance(token, dict) else token for key, token in keys.items()}
    return Tokenizer(path, template, special)


class _Generation(Extension):
    """`{% generation %}` marks a template's assistant text for training, and prints it unchanged."""

    tags = {"generation"}  # noqa: RUF012  Jinja's interface.

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def render_template(template: str, messages: Sequence[Message], special: Mapping[str, str]) -> str:
    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _Generation]
    )
    sandbox.filters["tojson"] = lambda value, indent=None: json.dumps(value, indent=indent, ensure_ascii=False)
    helpers = {"raise_exception": refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    try:
        return sandbox.from_string(template).render(
            messages=messages, add_generation_prompt=True, tools=None, documents=None, **helpers, **special
        )
    except (jinja2.TemplateError, ArithmeticError, TypeError, RecursionError) as error:
        raise QnnRunnerError(f"The chat template failed: {error}. Correct it, or use --raw.") from error


def with_image_parts(messages: Sequence[Message], images: int) -> list[Message]:
    """They go before the user's first text. Templates that take such parts take every message so."""
    first = next(message for message in messages if message["role"] == "user")
    return [
        {
            **each,
            "content": [*[{"type": "image"}] * images * (each is first), {"type": "text", "text": each["content"]}],
        }
        for each in messages
    ]


def sample_prose() -> str:
    """About a thousand tokens of mixed text, written for this project."""
    return (files("qnn_runner") / "prose.txt").read_text(encoding="utf-8")
