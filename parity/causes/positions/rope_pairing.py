"""RoPE laid out for adjacent channels where the model pairs the two halves."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn

from parity.causes.registry import Explanation, explains
from parity.causes.symptoms.outputs import WrongOutputs, is_attention
from parity.causes.symptoms.positions import WrongPositions
from parity.reference.rotary import Rotary


@explains(WrongPositions, "rope-pairing")
def in_the_tables(symptom: WrongPositions) -> Iterator[Explanation]:
    columns = np.arange(symptom.pairs)
    layouts = {
        "each frequency twice, as for adjacent pairs": columns // 2,
        "every second frequency, as if a table for halves were for adjacent pairs": 2 * columns % symptom.pairs,
        "the even frequencies and then the odd ones": np.concatenate((columns[::2], columns[1::2])),
        "the two halves of the frequencies interleaved": np.argsort(np.concatenate((columns[::2], columns[1::2]))),
    }
    for words, order in layouts.items():
        rotary = Rotary(symptom.model.frequencies[order], symptom.model.amplitude)
        if (order != columns).any() and (proof := symptom.prove(rotary.tables)):
            fix = f"Fill column i with frequency i, for i from 0 to {symptom.pairs - 1}, once each."
            yield Explanation(f"The cos and sin tables hold {words}.", fix, proof)


@explains(WrongOutputs, "rope-pairing", "graph")
def in_the_graph(symptom: WrongOutputs) -> Iterator[Explanation]:
    for scope in symptom.scopes(is_attention) if symptom.found.tap.kind == "key" else ():
        if proof := symptom.prove(tweak := scope.tweak(is_attention, rotate_adjacent_pairs)):
            yield Explanation(
                f"The graph rotates adjacent channels {scope.words}, and the model pairs channel i with i + half.",
                "Export with the rotate-half form of RoPE, or permute the q and k weights to suit adjacent pairs.",
                proof,
                tweak=tweak,
                module=scope.module,
            )


def rotate_adjacent_pairs(attention: nn.Module, stack: ExitStack) -> None:
    def rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        size = cos.shape[-1]
        cos, sin, first, second = (
            cos[:, None, :, : size // 2],
            sin[:, None, :, : size // 2],
            heads[..., :size:2],
            heads[..., 1:size:2],
        )
        pairs = torch.stack((first * cos - second * sin, first * sin + second * cos), dim=-1)
        return torch.cat((pairs.flatten(-2), heads[..., size:]), dim=-1)

    def apply(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return rotated(query, cos, sin), rotated(key, cos, sin)

    stack.enter_context(mock.patch.object(sys.modules[type(attention).__module__], "apply_rotary_pos_emb", apply))
