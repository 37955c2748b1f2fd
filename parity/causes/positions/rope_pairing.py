"""RoPE laid out for adjacent channels where the model pairs the two halves."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from parity.causes.explanation import Explanation, Mistake
from parity.causes.registry import explains
from parity.causes.symptoms.host import UnseenHost, suppose
from parity.causes.symptoms.positions import WrongPositions
from parity.causes.symptoms.reproducible import Reproducible
from parity.causes.symptoms.scopes import scopes
from parity.compare.logits.hosts import with_tables
from parity.reference.patches import is_attention, replace_function
from parity.reference.rotary import Rotary

_TABLES_FIX = "Fill column i of both tables with frequency i, and use each frequency once."


@explains(WrongPositions, "rope-pairing", "host")
def in_the_tables(symptom: WrongPositions) -> Iterator[Explanation]:
    for words, rotary in _other_layouts(symptom.model).items():
        if fit := symptom.fit_tables(rotary.tables):
            yield Explanation(f"The cos and sin tables hold {words}.", _TABLES_FIX, fit.proof, also=fit.also)


@explains(UnseenHost, "rope-pairing", "host")
def behind_the_logits(host: UnseenHost) -> Iterator[Explanation]:
    for words, rotary in () if host.shows("cos") else _other_layouts(host.reference.rotary).items():
        yield from suppose(with_tables(rotary.tables), f"The cos and sin tables hold {words}.", _TABLES_FIX)


def _other_layouts(model: Rotary) -> dict[str, Rotary]:
    columns = np.arange(len(model.frequencies))
    even_then_odd = np.concatenate((columns[::2], columns[1::2]))
    layouts = {
        "each frequency twice, as for adjacent pairs": columns // 2,
        "every second frequency, as if a table for halves were for adjacent pairs": 2 * columns % len(columns),
        "the even frequencies and then the odd ones": even_then_odd,
        "the two halves of the frequencies interleaved": np.argsort(even_then_odd),
    }
    others = {words: order for words, order in layouts.items() if not np.array_equal(order, columns)}
    return {words: replace(model, frequencies=model.frequencies[order]) for words, order in others.items()}


@explains(Reproducible, "rope-pairing", "graph")
def in_the_graph(symptom: Reproducible) -> Iterator[Explanation]:
    for scope in scopes(symptom, is_attention):
        patch = scope.patch(rotate_adjacent_pairs)
        if proof := symptom.prove(patch):
            message = Mistake(
                "The graph rotates adjacent channels {where}, and the model pairs channel i with i + half."
            )
            fix = "Export with the rotate-half form of RoPE, or permute the q and k weights to suit adjacent pairs."
            yield scope.placed(Explanation(message, fix, proof, patch=patch))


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
