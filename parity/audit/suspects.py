"""What the runtime may really have fed the model."""

import math
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from context_bins.findings import Origin
from parity.audit.scoring import Mistake
from parity.causes.positions.rope_pairing import rotate_adjacent_pairs
from parity.compare.true_tokenizer import TrueTokenizer
from parity.reference.patches import replace_attribute
from qnn_runner.templates import FORMATS

_USUAL_THETAS = (10000, 500000, 1000000)
_RARE_SUSPECTS = len([*FORMATS, *_USUAL_THETAS, "typed newlines", "split special tokens", "BOS twice"])
_PROMPT_FIX = "Feed the prompt and stop ids that are printed below."


@dataclass(frozen=True)
class Suspect:
    words: str
    ids: list[int]
    cause: str | None = None
    is_subtle: bool = False  # so near the truth that quantized weights can give it a lead
    origin: Origin = "prompt"
    fix: str = _PROMPT_FIX
    mistake: Mistake | None = None

    @property
    def handicap(self) -> float:
        """The nats by which it must lead beyond the usual, since it has only a part of one share of false alarms."""
        return math.log(_RARE_SUSPECTS) if self.is_subtle or self.cause == "template-mismatch" else 0.0


def suspects(tokenizer: TrueTokenizer, model: Any, prompt: str, system: str | None) -> list[Suspect]:
    """The correct way first."""
    right = tokenizer.ids(prompt, system)
    found = [
        Suspect("the correct prompt", right),
        *_prompts(tokenizer, prompt, system, right),
        *rope_suspects(model, right),
    ]
    distinct = {(tuple(each.ids), each.mistake): each for each in reversed(found) if each.ids}
    return [each for each in found if distinct.get((tuple(each.ids), each.mistake)) is each]


def _prompts(tokenizer: TrueTokenizer, prompt: str, system: str | None, right: list[int]) -> Iterator[Suspect]:
    text, bos = tokenizer.text(prompt, system), tokenizer.codec.bos_token_id
    if tokenizer.template:
        bare = tokenizer.encode(prompt, add_special=True)
        yield Suspect("the bare prompt, with no chat template", bare, "template-missing")
        typed = tokenizer.encode(text.replace("\n", "\\n"))
        words = "the template with a typed backslash and n for each newline"
        yield Suspect(words, typed, "template-mismatch", is_subtle=True)
        split = tokenizer.encode(text, split_special=True)
        words = "the template with its special tokens split as text"
        yield Suspect(words, split, "tokenizer-mismatch", is_subtle=True)
    for name, other in FORMATS.items():
        if other.before_assistant not in text:  # the model's own family, with another system message, is no mistake
            ids = tokenizer.encode(other.prompt(prompt), add_special=True)
            yield Suspect(f"the {name} template", ids, "template-mismatch")
    if bos is not None and right[:1] == [bos]:
        yield Suspect("a prompt that starts with BOS twice", [bos, *right], "tokenizer-mismatch", is_subtle=True)


def rope_suspects(model: Any, right: list[int]) -> Iterator[Suspect]:
    if hasattr(sys.modules[type(model).__module__], "rotate_half"):
        yield Suspect(
            "RoPE on adjacent channels in place of halves",
            right,
            "rope-pairing",
            origin="graph",
            fix="Set the runtime's RoPE type to the rotate-half (NeoX) form, or convert the weights to suit it.",
            mistake=rotate_adjacent_pairs,
        )
    theta = (getattr(model.config, "rope_parameters", None) or {}).get("rope_theta")
    if not theta:
        return
    for other in (other for other in _USUAL_THETAS if other != theta):
        yield Suspect(
            f"a RoPE theta of about {other}",
            right,
            "rope-theta",
            is_subtle=True,
            origin="host",
            fix=f"Set the runtime's RoPE theta to {theta:.10g}.",
            mistake=partial(_scale_theta, other / theta),
        )


def _scale_theta(ratio: float, model: Any, stack: ExitStack) -> None:
    for module in (module for module in model.modules() if hasattr(module, "inv_freq")):
        pairs = len(module.inv_freq)
        exponents = torch.arange(pairs, device=module.inv_freq.device) / pairs
        replace_attribute(module, "inv_freq", module.inv_freq * ratio**-exponents, stack)
