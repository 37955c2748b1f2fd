"""Query heads that read the wrong key/value head."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

import numpy as np
from torch import nn

from parity.causes.explanation import Explanation, Mistake
from parity.causes.registry import explains
from parity.causes.symptoms.reproducible import Reproducible
from parity.causes.symptoms.scopes import scopes
from parity.reference.patches import is_attention, replace_function


@explains(Reproducible, "head-grouping", "graph")
def other_groups(symptom: Reproducible) -> Iterator[Explanation]:
    config = symptom.reference.config
    right, *others = _groupings(config.num_attention_heads, getattr(config, "num_key_value_heads", 1))
    for scope in scopes(symptom, is_attention):
        for groups in others:
            patch = scope.patch(partial(_read_heads, groups))
            if proof := symptom.prove(patch):
                message = Mistake(
                    "Query heads read the cache heads {groups} {where}, and should read {right}.",
                    {"groups": groups, "right": right},
                )
                fix = "Repeat each key/value head in place (repeat_interleave); do not tile them."
                yield scope.placed(Explanation(message, fix, proof, {"groups": groups}, patch=patch))


def _groupings(query_heads: int, cache_heads: int) -> list[list[int]]:
    """The cache head that each query head reads: the right way first, and then the usual wrong ones."""
    queries = np.arange(query_heads)
    right = queries // (query_heads // cache_heads)
    ways = [right, queries % cache_heads, right[::-1], np.zeros_like(right)]
    for shift in (1, -1):
        ways += [(right + shift) % cache_heads, np.roll(right, shift)]
    return [list(way) for way in dict.fromkeys(tuple(way.tolist()) for way in ways)]


def _read_heads(groups: list[int], attention: nn.Module, stack: ExitStack) -> None:
    replace_function(attention, "repeat_kv", lambda rows, _: rows[:, groups], stack)
