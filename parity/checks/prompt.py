"""The prompt's ids and the answer's end, against transformers' own tokenizer and template."""

from collections.abc import Sequence
from dataclasses import replace

from context_bins.bundles.bundle import Bundle
from context_bins.model.checkpoint import Checkpoint
from context_bins.results.table import Row, Subject
from parity.causes.registry import all_that_fit
from parity.causes.symptoms.prompt import Answer, Ending, GivenIds, OtherIds
from parity.checks.result import CheckResult
from parity.compare.true_tokenizer import TrueTokenizer, true_tokenizer
from qnn_runner.tokenizer import load_tokenizer

_PROMPT = Subject("tokens", "of the prompt and its end")


def check_prompt(
    bundle: Bundle, checkpoint: Checkpoint, ids: Sequence[int], generated: Sequence[int], text: str | None
) -> CheckResult:
    """`text` is what the ids were made of. Ids that were given as they are may be meant, so there it is all notes."""
    tokenizer = _tokenizer(bundle, checkpoint) if ids else None
    if tokenizer is None:
        return CheckResult([] if text is None else [Row.left_out(_PROMPT, "not the prompt's ids")])
    answer = all_that_fit(Answer(generated, tokenizer.stop_ids))
    if text is None:
        return CheckResult(notes=[*all_that_fit(GivenIds(tokenizer, list(ids))), *answer])
    prompt = all_that_fit(OtherIds(tokenizer, text, list(ids)))
    return CheckResult([Row.with_findings(_PROMPT, [*prompt, *answer])])


def check_ending(cut_off_by: str | None) -> CheckResult:
    """Of our own run, which is meant to be short."""
    evidence = "The last token is no stop token."
    ending = Ending(f"Generation stopped at {cut_off_by}.", "", evidence, model_was_done=cut_off_by is None)
    return CheckResult(notes=all_that_fit(ending))


def _tokenizer(bundle: Bundle, checkpoint: Checkpoint) -> TrueTokenizer | None:
    """A template that the user chose, or that the model lacks, is taken from the bundle."""
    theirs, ours = true_tokenizer(checkpoint), load_tokenizer(bundle)
    if theirs and ours and (bundle.options.template or not theirs.template):
        return replace(theirs, template=ours.template)
    return theirs
