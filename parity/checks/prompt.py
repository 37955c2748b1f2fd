"""The prompt's ids and the answer's end, against transformers' own tokenizer and template."""

from collections.abc import Sequence
from dataclasses import replace

from context_bins.bundles.bundle import Bundle
from context_bins.findings import Finding
from context_bins.model.checkpoint import Checkpoint
from context_bins.model.logits import kl_divergence
from context_bins.results.table import Row, Subject
from parity.causes.registry import all_that_fit
from parity.causes.symptoms.prompt import Answer, Ending, GivenIds, OtherIds
from parity.checks.result import CheckResult
from parity.compare.true_tokenizer import TrueTokenizer, true_tokenizer
from parity.reference.forward import FreeRun
from parity.reference.model import Reference
from qnn_runner.tokenizer import load_tokenizer

_PROMPT = Subject("tokens", "of the prompt and its end")


def check_prompt(
    bundle: Bundle, reference: Reference, ids: Sequence[int], generated: Sequence[int], text: str | None
) -> CheckResult:
    """`text` is what the ids were made of. Ids that were given as they are may be meant, so there it is all notes."""
    tokenizer = judging_tokenizer(bundle, reference.checkpoint) if ids else None
    if tokenizer is None:
        return CheckResult([] if text is None else [Row.left_out(_PROMPT, "not the prompt's ids")])
    if text is None:
        return check_given_ids(tokenizer, ids, generated)
    symptom = OtherIds(tokenizer, text, list(ids))
    prompt = [with_prompt_cost(each, reference, ids, symptom.wanted, generated[:-1]) for each in all_that_fit(symptom)]
    return CheckResult([Row.with_findings(_PROMPT, [*prompt, *all_that_fit(Answer(generated, tokenizer.stop_ids))])])


def check_given_ids(tokenizer: TrueTokenizer, ids: Sequence[int], generated: Sequence[int]) -> CheckResult:
    symptoms = GivenIds(tokenizer, list(ids)), Answer(generated, tokenizer.stop_ids)
    return CheckResult(notes=[note for symptom in symptoms for note in all_that_fit(symptom)])


def with_prompt_cost(
    finding: Finding, reference: Reference, fed: Sequence[int], right: Sequence[int], answer: Sequence[int]
) -> Finding:
    """The mean KL over the answer, between PyTorch after the right prompt and after the one that was fed."""
    if not (reference.fits_in_memory and right):
        return finding
    expected, got = (FreeRun(reference).logits([*ids, *answer])[len(ids) - 1 :] for ids in (right, fed))
    return replace(finding, values={**finding.values, "cost_kl": float(kl_divergence(expected, got).mean())})


def check_ending(cut_off_by: str | None) -> CheckResult:
    """Of our own run, which is meant to be short."""
    evidence = "The last token is no stop token."
    ending = Ending(f"Generation stopped at {cut_off_by}.", "", evidence, model_was_done=cut_off_by is None)
    return CheckResult(notes=all_that_fit(ending))


def judging_tokenizer(bundle: Bundle, checkpoint: Checkpoint) -> TrueTokenizer | None:
    """A template that the user chose, or that the model lacks, is taken from the bundle."""
    theirs, ours = true_tokenizer(checkpoint), load_tokenizer(bundle)
    theirs = theirs and replace(theirs, images=bundle.images)
    if theirs and ours and (bundle.options.template or not theirs.template):
        return replace(theirs, template=ours.template)
    return theirs
