"""RoPE laid out for adjacent channels where the model pairs the two halves."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from parity.causes.explanation import Explanation
from parity.causes.registry import explains
from parity.causes.symptoms.outputs import WrongOutputs
from parity.causes.symptoms.positions import WrongPositions
from parity.causes.symptoms.scopes import scopes
from parity.reference.rotary import Rotary
from parity.reference.tweaks import is_attention, replace_function


@explains(WrongPositions, "rope-pairing", "host")
def in_the_tables(symptom: WrongPositions) -> Iterator[Explanation]:
    columns = np.arange(symptom.pairs)
    even_then_odd = np.concatenate((columns[::2], columns[1::2]))
    layouts = {
        "each frequency twice, as for adjacent pairs": columns // 2,
        "every second frequency, as if a table for halves were for adjacent pairs": 2 * columns % symptom.pairs,
        "the even frequencies and then the odd ones": even_then_odd,
        "the two halves of the frequencies interleaved": np.argsort(even_then_odd),
    }
    for words, order in layouts.items():
        if np.array_equal(order, columns):
            continue
        if fit := symptom.fit_tables(Rotary(symptom.model.frequencies[order], symptom.model.amplitude).tables):
            fix = f"Fill column i with frequency i, for i from 0 to {symptom.pairs - 1}, once each."
            yield Explanation(f"The cos and sin tables hold {words}.", fix, fit.proof, also=fit.also)


@explains(WrongOutputs, "rope-pairing", "graph")
def in_the_graph(symptom: WrongOutputs) -> Iterator[Explanation]:
    if symptom.found.tap.kind != "key":
        return
    for scope in scopes(symptom, is_attention):
        tweak = scope.tweak(rotate_adjacent_pairs)
        if proof := symptom.prove(tweak):
            message = f"The graph rotates adjacent channels {scope.words}, and the model pairs channel i with i + half."
            fix = "Export with the rotate-half form of RoPE, or permute the q and k weights to suit adjacent pairs."
            yield scope.placed(Explanation(message, fix, proof, tweak=tweak))


def rotate_adjacent_pairs(attention: nn.Module, stack: ExitStack) -> None:
    def apply(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return _rotated(query, cos, sin), _rotated(key, cos, sin)

    replace_function(attention, "apply_rotary_pos_emb", apply, stack)


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    size = cos.shape[-1]
    cos, sin = cos[:, None, :, : size // 2], sin[:, None, :, : size // 2]
    even, odd = heads[..., :size:2], heads[..., 1:size:2]
    pairs = torch.stack((even * cos - odd * sin, even * sin + odd * cos), dim=-1)
    return torch.cat((pairs.flatten(-2), heads[..., size:]), dim=-1)
