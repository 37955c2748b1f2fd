"""The prompt's ids and the answer's end, against transformers' own tokenizer and template."""

from collections.abc import Sequence
from dataclasses import replace

from context_bins.bundles.bundle import Bundle
from context_bins.findings import Finding
from context_bins.model.checkpoint import Checkpoint
from parity.causes.registry import catalogue
from parity.causes.symptoms.prompt import Answer, GivenIds, OtherIds
from parity.compare.true_tokenizer import TrueTokenizer, true_tokenizer
from parity.diagnosis.wrong_inputs import Explained
from qnn_runner.tokenizer import load_tokenizer


def check_prompt(
    bundle: Bundle, checkpoint: Checkpoint, ids: Sequence[int], generated: Sequence[int], text: str | None
) -> Explained:
    """`text` is what the ids were made of. Ids that were given as they are may be meant, so there it is all notes."""
    tokenizer = _tokenizer(bundle, checkpoint) if ids else None
    if tokenizer is None:
        return Explained([], [])
    answer = Answer(generated, tokenizer.stop_ids)
    if text is None:
        return Explained([], [*all_that_fit(GivenIds(tokenizer, list(ids))), *all_that_fit(answer)])
    return Explained([*all_that_fit(OtherIds(tokenizer, text, list(ids))), *all_that_fit(answer)], [])


def all_that_fit(symptom: object) -> list[Finding]:
    """For a symptom with no place, whose causes do not exclude each other."""
    return [explanation.at(Finding("")) for explanation in catalogue().explain(symptom).fitting]


def _tokenizer(bundle: Bundle, checkpoint: Checkpoint) -> TrueTokenizer | None:
    """A template that the user chose, or that the model lacks, is taken from the bundle."""
    theirs, ours = true_tokenizer(checkpoint), load_tokenizer(bundle)
    if theirs and ours and (bundle.options.template or not theirs.template):
        return replace(theirs, template=ours.template)
    return theirs
