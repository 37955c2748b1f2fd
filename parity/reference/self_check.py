"""Before it judges anyone, the reference must give what the model's own `forward` gives.

That is tried on a narrow copy of the config with random weights. It keeps every layer, factor and switch, and takes
a few megabytes however large the model is.
"""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from context_bins.contract.tensors import Array
from parity import policy
from parity.measure import relative_error
from parity.reference.forward import FreeRun
from parity.reference.model import Decoder
from parity.reference.skeleton import Skeleton, Unsupported, build_skeleton
from parity.report.words import percent

_TOKENS, _WINDOW, _VOCABULARY, _MLP_WIDTH = 8, 3, 32, 16
_MOST_WEIGHTS = 100_000_000


class _InMemory(Decoder):
    def weight(self, name: str) -> Array:
        values: Array = self._model.get_parameter(name).numpy()
        return values


def check_against_forward(config: Any, context: int) -> None:
    """Raises `Unsupported` if running the model a layer at a time changes its logits."""
    skeleton = build_skeleton(_narrowed(config))
    _fill_at_random(skeleton)
    ids = list(range(1, _TOKENS + 1))
    first = max(context - _TOKENS, 0)  # some kinds of RoPE go by the last position, as the reference's by the context
    positions = torch.arange(first, first + _TOKENS)[None]
    with torch.no_grad():
        theirs = skeleton.model(torch.tensor([ids]), position_ids=positions, use_cache=False).logits[0].numpy()
    run = FreeRun(_InMemory(skeleton, first + _TOKENS, torch.device("cpu")), offset=first)
    ours = np.concatenate([run.logits(ids[:-2]), run.logits(ids[-2:])])  # the second call has a past
    error = float(relative_error(ours, theirs).max())
    if error > policy.SELF_CHECK_ERROR:
        raise Unsupported(f"run a layer at a time, its logits are {percent(error)} from those of its own forward")


def _narrowed(config: Any) -> Any:
    heads = config.num_attention_heads
    is_grouped = getattr(config, "num_key_value_heads", heads) != heads
    sizes = {
        "hidden_size": 2 * (config.hidden_size // heads),
        "num_attention_heads": 2,
        "num_key_value_heads": 1 if is_grouped else 2,
        "vocab_size": _VOCABULARY,
        "sliding_window": _WINDOW,
    }
    narrow = copy.deepcopy(config)
    narrow.pad_token_id = None
    for key, value in vars(config).items():
        if value and key in sizes:
            setattr(narrow, key, sizes[key])
        elif isinstance(value, int) and key.endswith("intermediate_size"):
            setattr(narrow, key, _MLP_WIDTH)
    return narrow


def _fill_at_random(skeleton: Skeleton) -> None:
    empty = dict(skeleton.model.named_parameters(remove_duplicate=False))
    if sum(parameter.numel() for parameter in empty.values()) > _MOST_WEIGHTS:
        raise Unsupported("its config cannot be narrowed to a copy that is small enough to check")
    generator = torch.Generator().manual_seed(0)
    values = {name: _random_like(parameter, generator) for name, parameter in empty.items()}
    skeleton.model.load_state_dict(values, strict=False, assign=True)


def _random_like(parameter: Tensor, generator: torch.Generator) -> Tensor:
    """Large enough that attention is uneven, and that no gain or bias can be dropped unnoticed."""
    noise = torch.randn(parameter.shape, generator=generator)
    return noise / parameter.shape[-1] ** 0.5 if parameter.ndim > 1 else 1 + noise / 8
