"""The right text as the wrong ids."""

from collections.abc import Iterator

from parity.causes.explanation import Explanation
from parity.causes.proof import Lead, prove
from parity.causes.registry import explains
from parity.causes.symptoms.genie import AddedBos
from parity.causes.symptoms.prompt import COPY_THE_FILES, GivenIds, OtherIds


@explains(OtherIds, "tokenizer-mismatch", "prompt", order=2)
def in_the_bundle(symptom: OtherIds) -> Iterator[Explanation]:
    """The ids spell the right text in other pieces, or do not spell the user's text at all."""
    tokenizer = symptom.tokenizer
    text = tokenizer.decode(symptom.ids)
    fits = text == tokenizer.decode(symptom.wanted) or symptom.prompt not in text or not tokenizer.template
    if proof := symptom.prove(fits):
        yield Explanation("The bundle's tokenizer gives other ids than the model's.", COPY_THE_FILES, proof)


@explains(GivenIds, "tokenizer-mismatch", "prompt")
def doubled_bos(symptom: GivenIds) -> Iterator[Explanation]:
    bos = symptom.tokenizer.codec.bos_token_id
    if symptom.ids[:2] == [bos, bos]:
        lead = Lead(f"The first two ids are both {bos}.")
        yield Explanation("The prompt starts with BOS twice.", "Add no BOS to a template that has its own.", lead)


@explains(AddedBos, "tokenizer-mismatch", "prompt")
def bos_added_by_genie(symptom: AddedBos) -> Iterator[Explanation]:
    first, *typed = symptom.ids
    evidence = f"The first two ids are both {symptom.bos}."
    if proof := prove(
        evidence, mistake_fits=[first, *typed[:1]] == [symptom.bos] * 2, healthy_fits=first != symptom.bos
    ):
        message = "The prompt starts with BOS twice: Genie adds one, and the text has its own."
        yield Explanation(message, "Leave one of them out.", proof, {"bos": symptom.bos})


@explains(GivenIds, "tokenizer-mismatch", "prompt")
def other_pieces(symptom: GivenIds) -> Iterator[Explanation]:
    text, ids = symptom.text, symptom.ids
    again = symptom.tokenizer.encode(text)
    lead = Lead(f"The model's tokenizer makes {len(again)} ids of the text that these {len(ids)} spell.")
    special = symptom.tokenizer.codec.get_added_vocab()
    written = symptom.tokenizer.images.as_text(ids) if symptom.tokenizer.images else ids
    split = [token for token, own in special.items() if token.strip() and text.count(token) > written.count(own)]
    if split:
        message = f"The special token {split[0]} was split into pieces, as if it were text."
        yield Explanation(message, "Let the tokenizer parse special tokens.", lead)
    elif len(again) < len(ids) and "\N{REPLACEMENT CHARACTER}" not in text:
        message = "The model's tokenizer gives other ids for the same text."
        yield Explanation(message, "Tokenize the prompt in one piece.", lead)
