"""The model's tokenizer and template as transformers loads them, which prompts are judged against."""

import re
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import transformers

from context_bins.contract.images import Images
from context_bins.findings import QnnRunnerError
from context_bins.model.checkpoint import Checkpoint
from context_bins.model.settings import model_settings
from context_bins.system.files import TEXT_SUFFIXES, read_text
from qnn_runner.tokenizer import END_OF_TURN, Message, checked_prompt, with_image_parts

_TOKENIZER_FILES = re.compile(r"config\.json|.*(token|vocab|merges|chat_template|tekken).*|.*\.model")


@dataclass(frozen=True)
class TrueTokenizer:
    codec: Any
    template: str | None
    stop_ids: tuple[int, ...]
    images: Images | None = None  # that go with the first message

    def text(self, prompt: str, system: str | None = None) -> str:
        if not self.template:
            return prompt
        return self.chat_text([("system", system), ("user", prompt)] if system else [("user", prompt)])

    def chat_text(self, turns: Sequence[tuple[str, str]]) -> str:
        """Each turn is a role and its message."""
        messages: list[Message] = [{"role": role, "content": content} for role, content in turns]
        messages = with_image_parts(messages, len(self.images.ids)) if self.images else messages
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
        ids = self.encode(self.text(prompt, system), add_special=not self.template)
        return self.images.placed(ids) if self.images else ids

    def encode(self, text: str, add_special: bool = False, split_special: bool = False) -> list[int]:
        encode = partial(self.codec.encode, add_special_tokens=add_special, split_special_tokens=split_special)
        ids = list(encode(checked_prompt(text, encode)))
        has_every_row = self.images and ids.count(self.images.marks.placeholder) == len(self.images.rows)
        return self.images.placed(ids) if self.images and has_every_row else ids

    def decode(self, ids: Sequence[int]) -> str:
        ids = self.images.as_text(ids) if self.images else ids
        return str(self.codec.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False))

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Each token's text, without spaces."""
        by_id = {token: self.decode([token]).replace(" ", "") for token in set(ids)}
        return [by_id[token] for token in ids]


def true_tokenizer(checkpoint: Checkpoint, template: str | None = None) -> TrueTokenizer | None:
    if not any((checkpoint.folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        return None
    with tempfile.TemporaryDirectory() as folder:
        _copy_as_utf8(checkpoint.folder, Path(folder))
        try:
            codec = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # transformers reports a bad tokenizer with many exception types.
            reason = str(error).strip().partition("\n")[0].replace(folder, str(checkpoint.folder))
            raise QnnRunnerError(
                f"transformers cannot load the tokenizer of {checkpoint.ref.name}: {reason} Check its files."
            ) from error
    template = template or (codec.get_chat_template() if codec.chat_template else None)
    added = codec.get_added_vocab()
    ends = [added[token] for token in END_OF_TURN if token in (template or "") and token in added]
    stops = (*(model_settings(checkpoint.folder).stop_ids or ()), codec.eos_token_id, *ends)
    return TrueTokenizer(codec, template, tuple(dict.fromkeys(token for token in stops if token is not None)))


def _copy_as_utf8(folder: Path, out: Path) -> None:
    """transformers reads nothing else."""
    for path in (path for path in folder.glob("[!.]*") if path.is_file() and _TOKENIZER_FILES.fullmatch(path.name)):
        if path.suffix in TEXT_SUFFIXES:
            (out / path.name).write_text(read_text(path), encoding="utf-8")
        else:
            shutil.copyfile(path, out / path.name)
