"""The model's tokenizer and template as transformers loads them, which prompts are judged against."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import transformers

from context_bins.findings import QnnRunnerError
from context_bins.model.checkpoint import Checkpoint
from context_bins.model.settings import model_settings
from qnn_runner.tokenizer import END_OF_TURN, require_unicode


@dataclass(frozen=True)
class TrueTokenizer:
    codec: Any
    template: str | None
    stop_ids: tuple[int, ...]

    def text(self, prompt: str, system: str | None = None) -> str:
        if not self.template:
            return prompt
        turns = {"system": system, "user": prompt} if system else {"user": prompt}
        messages = [{"role": role, "content": content} for role, content in turns.items()]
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
        encoded = self.codec(require_unicode(text), add_special_tokens=add_special, split_special_tokens=split_special)
        return list(encoded["input_ids"])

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
