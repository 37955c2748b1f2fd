"""What the runtime may really have fed the model."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import torch

from context_bins.findings import Origin
from parity.audit.scoring import Mistake
from parity.causes.positions.rope_pairing import rotate_adjacent_pairs
from parity.compare.prompts import TrueTokenizer
from qnn_runner.templates import FORMATS

_USUAL_THETAS = (10000, 500000, 1000000)
_PROMPT_FIX = "Feed the prompt and stop ids that are printed below."


@dataclass(frozen=True)
class Suspect:
    """`handicap` is the nats by which it must lead beyond the usual: near the truth, chance alone gives a lead."""

    words: str
    ids: list[int]
    cause: str | None = None
    handicap: float = 0.0
    origin: Origin = "prompt"
    fix: str = _PROMPT_FIX
    mistake: Mistake | None = None

    @property
    def is_subtle(self) -> bool:
        return self.handicap >= 3


def suspects(tokenizer: TrueTokenizer, model: Any, prompt: str, system: str | None) -> list[Suspect]:
    """The correct way first."""
    right = tokenizer.ids(prompt, system)
    found = [Suspect("the correct prompt", right), *_prompts(tokenizer, prompt, system, right), *_rope(model, right)]
    distinct = {(tuple(each.ids), each.mistake): each for each in reversed(found) if each.ids}
    return [each for each in found if distinct.get((tuple(each.ids), each.mistake)) is each]


def _prompts(tokenizer: TrueTokenizer, prompt: str, system: str | None, right: list[int]) -> Iterator[Suspect]:
    text, bos = tokenizer.text(prompt, system), tokenizer.codec.bos_token_id
    if tokenizer.template:
        yield Suspect(
            "the bare prompt, with no chat template", tokenizer.encode(prompt, add_special=True), "template-missing"
        )
        typed = tokenizer.encode(text.replace("\n", "\\n"))
        yield Suspect("the template with a typed backslash and n for each newline", typed, "template-mismatch", 4)
        split = tokenizer.encode(text, split_special=True)
        yield Suspect("the template with its special tokens split as text", split, "tokenizer-mismatch", 3)
    for name, each in FORMATS.items():
        if each.before_assistant not in text:  # the model's own family, with another system message, is no mistake
            yield Suspect(
                f"the {name} template", tokenizer.encode(each.prompt(prompt), add_special=True), "template-mismatch", 2
            )
    if bos is not None and right[:1] == [bos]:
        yield Suspect("a prompt that starts with BOS twice", [bos, *right], "tokenizer-mismatch", 4)


def _rope(model: Any, right: list[int]) -> Iterator[Suspect]:
    if hasattr(sys.modules[type(model).__module__], "rotate_half"):
        fix = "Set the runtime's RoPE type to the rotate-half (NeoX) form, or convert the weights to suit it."
        yield Suspect(
            "RoPE on adjacent channels in place of halves",
            right,
            "rope-pairing",
            0,
            "graph",
            fix,
            rotate_adjacent_pairs,
        )
    theta = (getattr(model.config, "rope_parameters", None) or {}).get("rope_theta")
    for other in (other for other in _USUAL_THETAS if theta and other != theta):
        fix = f"Set the runtime's RoPE theta to {theta:.10g}."
        yield Suspect(
            f"a RoPE theta of about {other}",
            right,
            "rope-theta",
            4,
            "host",
            fix,
            partial(_scale_theta, other / (theta or 1)),
        )


def _scale_theta(ratio: float, model: Any, stack: ExitStack) -> None:
    for module in (module for module in model.modules() if hasattr(module, "inv_freq")):
        pairs = len(module.inv_freq)
        stack.enter_context(
            mock.patch.dict(
                module._buffers,
                inv_freq=module.inv_freq * ratio ** -(torch.arange(pairs, device=module.inv_freq.device) / pairs),
            )
        )
