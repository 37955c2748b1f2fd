"""A chat template that is not the model's."""

from collections.abc import Iterator

from parity.causes.explanation import Explanation
from parity.causes.proof import Lead
from parity.causes.registry import explains
from parity.causes.symptoms.prompt import COPY_THE_FILES, GivenIds, OtherIds
from qnn_runner.templates import FORMATS


@explains(OtherIds, "template-mismatch", "prompt")
def in_the_bundle(symptom: OtherIds) -> Iterator[Explanation]:
    """The user's text is there, with other text around it."""
    tokenizer = symptom.tokenizer
    text = tokenizer.decode(symptom.ids)
    fits = bool(tokenizer.template) and symptom.prompt in text and text != tokenizer.decode(symptom.wanted)
    if proof := symptom.prove(fits):
        yield Explanation("The bundle's chat template is not the model's.", COPY_THE_FILES, proof)


@explains(GivenIds, "template-mismatch", "prompt")
def in_given_ids(symptom: GivenIds) -> Iterator[Explanation]:
    message = mismatch_in_words(symptom) if symptom.strays_from_the_template else None
    if message:
        yield Explanation(message, symptom.template_fix, Lead("The ids decode to text with other marks around it."))


def mismatch_in_words(symptom: GivenIds) -> str | None:
    """None if the text shows no trace of any template."""
    text, codec = symptom.text, symptom.tokenizer.codec
    _, closing = symptom.template_parts
    if "\n" in closing and closing.replace("\n", "\\n") in text:
        return "The template has a typed backslash and n in place of each newline."
    marks = [token for token in codec.get_added_vocab() if token in closing and token != codec.bos_token]
    if any(mark in text for mark in marks):
        return "The prompt does not end with the start of the assistant's turn."
    for name, other in FORMATS.items():
        if other.before_user in text and other.before_assistant.rstrip() in text:
            return f"The prompt is in the {name} template, not the model's."
    return None
