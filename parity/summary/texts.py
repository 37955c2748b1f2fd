"""What the shards said, and what PyTorch says."""

from collections.abc import Collection, Sequence
from itertools import pairwise

from parity.reference.forward import FreeRun
from parity.reference.model import Reference
from parity.report.data import Generation
from qnn_runner.tokenizer import Tokenizer


def generation(ids: Sequence[int], tokenizer: Tokenizer | None, stop_ids: Collection[int]) -> Generation:
    if tokenizer is None:
        return Generation(list(ids), None, None)
    unfinished = "\N{REPLACEMENT CHARACTER}"
    prefixes = [tokenizer.decode(ids[:count], special=True).rstrip(unfinished) for count in range(len(ids))]
    pieces = [after[len(before) :] for before, after in pairwise([*prefixes, tokenizer.decode(ids, special=True)])]
    said = ids[:-1] if ids and ids[-1] in stop_ids else ids
    return Generation(list(ids), tokenizer.decode(said), pieces)


def reference_ids(
    reference: Reference, prompt: Sequence[int], ids: Sequence[int], best_next: Sequence[int], stop_ids: Collection[int]
) -> list[int]:
    """PyTorch's greedy answer. It is known for free up to the first token where the shards differ, and for a
    model that has to be read from disk for each token it ends there."""
    choices = best_next[len(prompt) - 1 :]
    pairs = enumerate(zip(choices, ids, strict=False))
    agreed = next((index for index, (theirs, ours) in pairs if theirs != ours), len(ids))
    known = list(choices[: min(agreed + 1, len(ids))])
    if len(known) == len(ids) or not known or known[-1] in stop_ids or not reference.fits_in_memory:
        return known
    return known + FreeRun(reference).greedy([*prompt, *known], len(ids) - len(known), stop_ids)
