"""Bare text fed to a chat model."""

from collections.abc import Iterator

from parity.causes.explanation import Explanation
from parity.causes.prompt.template_mismatch import mismatch_in_words
from parity.causes.proof import Lead
from parity.causes.registry import explains
from parity.causes.symptoms.prompt import COPY_THE_FILES, GivenIds, OtherIds


@explains(OtherIds, "template-missing", "prompt", order=0)
def in_the_bundle(symptom: OtherIds) -> Iterator[Explanation]:
    bare, bos = symptom.tokenizer.encode(symptom.prompt), symptom.tokenizer.codec.bos_token_id
    ways = (symptom.tokenizer.encode(symptom.prompt, add_special=True), bare, [bos, *bare])
    if proof := symptom.prove(bool(symptom.tokenizer.template) and symptom.ids in ways):
        yield Explanation("The bundle has no chat template, and the model needs one.", COPY_THE_FILES, proof)


@explains(GivenIds, "template-missing", "prompt")
def in_given_ids(symptom: GivenIds) -> Iterator[Explanation]:
    if not symptom.strays_from_the_template or mismatch_in_words(symptom):
        return
    opening, closing = symptom.template_parts
    if closing.strip() or opening.strip() not in symptom.text:
        lead = Lead("The ids decode to text without the template's marks.")
        yield Explanation("The prompt is not in the model's chat template.", symptom.template_fix, lead)
