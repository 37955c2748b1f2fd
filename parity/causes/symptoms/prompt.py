"""Prompt ids that are not the model's, and answers that end in the wrong place."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from parity.causes.proof import Proof, prove
from parity.compare.true_tokenizer import TrueTokenizer

_SLOT = "\N{OBJECT REPLACEMENT CHARACTER}"  # stands for the user's text in a template
_SHOWN = 6

COPY_THE_FILES = "Copy the tokenizer and template files from the model."


@dataclass(frozen=True)
class OtherIds:
    """The ids that the bundle's own files made of a text."""

    tokenizer: TrueTokenizer
    prompt: str
    ids: list[int]

    @cached_property
    def wanted(self) -> list[int]:
        return self.tokenizer.ids(self.prompt)

    def prove(self, mistake_fits: bool) -> Proof | None:
        pairs = enumerate(zip(self.ids, self.wanted, strict=False))
        at = next((index for index, (a, b) in pairs if a != b), min(len(self.ids), len(self.wanted)))
        ours, theirs = self.ids[at : at + _SHOWN], self.wanted[at : at + _SHOWN]
        evidence = f"From token {at} the ids are {ours}, and transformers' are {theirs}."
        return prove(evidence, mistake_fits=mistake_fits, healthy_fits=self.ids == self.wanted)


@dataclass(frozen=True)
class GivenIds:
    """Ids whose text we were not given. Somebody may mean them, so nothing about them can be proven a mistake."""

    tokenizer: TrueTokenizer
    ids: list[int]

    @cached_property
    def text(self) -> str:
        return self.tokenizer.decode(self.ids)

    @cached_property
    def template_parts(self) -> tuple[str, str]:
        """What the model's template puts before the user's text, and after it."""
        opening, _, closing = self.tokenizer.text(_SLOT).partition(_SLOT)
        return opening, closing

    @property
    def strays_from_the_template(self) -> bool:
        if not self.tokenizer.template:
            return False
        _, closing = self.template_parts
        return not (closing.strip() and self.text.rstrip().endswith(closing.rstrip()))

    @property
    def template_fix(self) -> str:
        return f"The model's own template gives {self.tokenizer.text('PROMPT')!r}."


@dataclass(frozen=True)
class Answer:
    """The generated ids."""

    ids: Sequence[int]
    stop_ids: Collection[int]


@dataclass(frozen=True)
class Ending:
    """Where generation ended."""

    message: str  # for the case that it was cut off
    fix: str
    evidence: str
    model_was_done: bool
