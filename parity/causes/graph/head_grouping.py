"""Query heads that read the wrong key/value head."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack
from unittest import mock

import numpy as np
from torch import nn

from context_bins.contract.tensors import Array
from parity.causes.registry import Explanation, explains
from parity.causes.symptoms.outputs import WrongOutputs, is_attention


@explains(WrongOutputs, "head-grouping", "graph")
def other_groups(symptom: WrongOutputs) -> Iterator[Explanation]:
    config = symptom.reference.config
    queries, heads = np.arange(config.num_attention_heads), getattr(config, "num_key_value_heads", 1)
    right = queries // (len(queries) // heads)
    others = (
        queries % heads,
        right[::-1],
        (right + 1) % heads,
        (right - 1) % heads,
        0 * right,
        np.roll(right, 1),
        np.roll(right, -1),
    )
    for scope in symptom.scopes(is_attention):
        for groups in (np.array(each) for each in dict.fromkeys(map(tuple, others)) if each != tuple(right)):

            def change(module: nn.Module, stack: ExitStack, groups: Array = groups) -> None:
                source = sys.modules[type(module).__module__]
                stack.enter_context(mock.patch.object(source, "repeat_kv", lambda rows, _: rows[:, groups]))

            if proof := symptom.prove(tweak := scope.tweak(is_attention, change)):
                yield Explanation(
                    f"Query heads read the cache heads {groups.tolist()} {scope.words}, and should read "
                    f"{right.tolist()}.",
                    "Repeat each key/value head in place (repeat_interleave); do not tile them.",
                    proof,
                    {"groups": groups.tolist()},
                    module=scope.module,
                    tweak=tweak,
                )
