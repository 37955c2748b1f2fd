"""Prompt ids against transformers' own tokenizer and template."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import transformers

from context_bins.findings import Finding, QnnRunnerError
from context_bins.model.checkpoint import Checkpoint
from context_bins.model.settings import model_settings
from qnn_runner.templates import FORMATS
from qnn_runner.tokenizer import END_OF_TURN, require_unicode

_SLOT = "\N{OBJECT REPLACEMENT CHARACTER}"  # stands for the user's text in a template


@dataclass(frozen=True)
class TrueTokenizer:
    """The model's, as transformers loads it."""

    codec: Any
    template: str | None
    stop_ids: tuple[int, ...]

    def text(self, prompt: str, system: str | None = None) -> str:
        if not self.template:
            return prompt
        messages = [*([{"role": "system", "content": system}] if system else []), {"role": "user", "content": prompt}]
        try:
            return str(
                self.codec.apply_chat_template(
                    messages, chat_template=self.template, add_generation_prompt=True, tokenize=False
                )
            )
        except Exception as error:  # whatever the template raises in its sandbox
            raise QnnRunnerError(
                f"The chat template failed: {error}. Correct it, or give another with --template."
            ) from error

    def ids(self, prompt: str, system: str | None = None) -> list[int]:
        return self.encode(self.text(prompt, system), add_special=not self.template)

    def encode(self, text: str, add_special: bool = False, split_special: bool = False) -> list[int]:
        return list(
            self.codec(require_unicode(text), add_special_tokens=add_special, split_special_tokens=split_special)[
                "input_ids"
            ]
        )

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.codec.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False))


def true_tokenizer(checkpoint: Checkpoint, template: str | None = None) -> TrueTokenizer | None:
    if not any((checkpoint.folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        return None
    try:
        codec = transformers.AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=False)
    except Exception as error:  # transformers reports a bad tokenizer with many exception types.
        reason = str(error).strip().partition("\n")[0]
        raise QnnRunnerError(
            f"transformers cannot load the tokenizer of {checkpoint.ref.name}: {reason} Check its files."
        ) from error
    template = template or (codec.get_chat_template() if codec.chat_template else None)
    added = codec.get_added_vocab()
    ends = [added[token] for token in END_OF_TURN if token in (template or "") and token in added]
    stops = (*(model_settings(checkpoint.folder).stop_ids or ()), codec.eos_token_id, *ends)
    return TrueTokenizer(codec, template, tuple(dict.fromkeys(token for token in stops if token is not None)))


def against_text(tokenizer: TrueTokenizer, prompt: str, ids: Sequence[int]) -> Iterator[Finding]:
    """The ids that the bundle's own files made of a text."""
    if (wanted := tokenizer.ids(prompt)) == list(ids):
        return
    at = next(
        (index for index, (a, b) in enumerate(zip(ids, wanted, strict=False)) if a != b), min(len(ids), len(wanted))
    )
    evidence = f"From token {at} the ids are {list(ids[at : at + 6])}, and transformers' are {wanted[at : at + 6]}."
    if list(ids) == tokenizer.encode(prompt, add_special=True):
        cause, message = "template-missing", "The bundle has no chat template, and the model needs one."
    elif prompt in (text := tokenizer.decode(ids)) and text != tokenizer.decode(wanted) and tokenizer.template:
        cause, message = "template-mismatch", "The bundle's chat template is not the model's."
    else:
        cause, message = "tokenizer-mismatch", "The bundle's tokenizer gives other ids than the model's."
    yield Finding(
        message,
        "prompt",
        cause,
        True,
        fix="Copy the tokenizer and template files from the model.",
        evidence=(evidence,),
    )


def against_habits(tokenizer: TrueTokenizer, ids: Sequence[int]) -> Iterator[Finding]:
    """Ids whose text we were not given. Somebody may mean them, so these are only ever notes."""
    text, bos = tokenizer.decode(ids), tokenizer.codec.bos_token_id
    if list(ids[:2]) == [bos, bos]:
        yield _note(
            "tokenizer-mismatch", "The prompt starts with BOS twice.", "Add no BOS to a template that has its own."
        )
    if split := [
        token
        for token, id in tokenizer.codec.get_added_vocab().items()
        if token.strip() and text.count(token) > ids.count(id)
    ]:
        yield _note(
            "tokenizer-mismatch",
            f"The special token {split[0]} was split into pieces, as if it were text.",
            "Let the tokenizer parse special tokens.",
        )
    elif (
        "\N{REPLACEMENT CHARACTER}" not in text
        and (again := tokenizer.encode(text)) != list(ids)
        and len(again) < len(ids)
    ):
        yield _note(
            "tokenizer-mismatch",
            "The model's tokenizer gives other ids for the same text.",
            "Tokenize the prompt in one piece.",
        )
    if tokenizer.template:
        yield from _template_notes(tokenizer, text)


def _template_notes(tokenizer: TrueTokenizer, text: str) -> Iterator[Finding]:
    opening, _, closing = tokenizer.text(_SLOT).partition(_SLOT)
    if closing.strip() and text.rstrip().endswith(closing.rstrip()):
        return
    fix = f"The model's own template gives {tokenizer.text('PROMPT')!r}."
    other = next(
        (name for name, each in FORMATS.items() if each.before_user in text and each.before_assistant.rstrip() in text),
        None,
    )
    if "\n" in closing and closing.replace("\n", "\\n") in text:
        yield _note("template-mismatch", "The template has a typed backslash and n in place of each newline.", fix)
    elif any(
        token in text
        for token in tokenizer.codec.get_added_vocab()
        if token in closing and token != tokenizer.codec.bos_token
    ):
        yield _note("template-mismatch", "The prompt does not end with the start of the assistant's turn.", fix)
    elif other:
        yield _note("template-mismatch", f"The prompt is in the {other} template, not the model's.", fix)
    elif closing.strip() or opening.strip() not in text:
        yield _note("template-missing", "The prompt is not in the model's chat template.", fix)


def past_the_stop(stop_ids: Collection[int], generated: Sequence[int]) -> Iterator[Finding]:
    if (at := next((index for index, token in enumerate(generated[:-1]) if token in stop_ids), None)) is not None:
        message = f"The model ended its turn with token {generated[at]} after {at} tokens, and generation went on."
        yield Finding(message, "prompt", "stop-token", True, fix=f"Stop at any of {sorted(stop_ids)}.")


def _note(cause: str, message: str, fix: str) -> Finding:
    return Finding(message, "prompt", cause, True, fix=fix)
