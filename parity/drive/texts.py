"""What the shards said, and what PyTorch says."""

from collections.abc import Collection, Sequence
from itertools import pairwise

from context_bins.bundles.bundle import Bundle
from parity.reference.forward import FreeRun
from parity.reference.model import Reference
from parity.report.data import Generation
from qnn_runner.tokenizer import Tokenizer


def generation(ids: Sequence[int], tokenizer: Tokenizer | None, stop_ids: Collection[int]) -> Generation:
    if tokenizer is None:
        return Generation(list(ids), None, None)
    prefixes = [
        tokenizer.decode(ids[:count], special=True).rstrip("\N{REPLACEMENT CHARACTER}") for count in range(len(ids))
    ]
    pieces = [after[len(before) :] for before, after in pairwise([*prefixes, tokenizer.decode(ids, special=True)])]
    return Generation(list(ids), tokenizer.decode(ids[:-1] if ids and ids[-1] in stop_ids else ids), pieces)


def greedy_ids(
    reference: Reference, bundle: Bundle, prompt: Sequence[int], limit: int, stop_ids: Collection[int]
) -> list[int]:
    run, ids = FreeRun(reference), list[int]()
    while len(ids) < min(limit, bundle.context - len(prompt) + 1) and not (ids and ids[-1] in stop_ids):
        ids.append(int(run.through(bundle.pipelines[0].graphs, ids[-1:] or prompt)[-1].argmax()))
    return ids


def reference_ids(
    reference: Reference,
    bundle: Bundle,
    prompt: Sequence[int],
    ids: Sequence[int],
    best_next: Sequence[int],
    stop_ids: Collection[int],
) -> list[int]:
    """PyTorch's greedy answer. It is known for free up to the first token where the shards differ, and for a
    model that has to be read from disk for each token it ends there."""
    choices = best_next[len(prompt) - 1 :]
    agreed = next((index for index, pair in enumerate(zip(choices, ids, strict=False)) if pair[0] != pair[1]), len(ids))
    known = list(choices[: min(agreed + 1, len(ids))])
    if len(known) == len(ids) or not known or known[-1] in stop_ids or not reference.fits_in_memory:
        return known
    return known + greedy_ids(reference, bundle, [*prompt, *known], len(ids) - len(known), stop_ids)
