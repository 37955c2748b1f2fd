"""Before it judges anyone, the reference must give what the model's own `forward` gives.

That is tried on a narrow copy of the config with random weights. It keeps every layer, factor and switch, and takes
a few megabytes however large the model is.
"""

import copy
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from context_bins.contract.tensors import Array
from context_bins.decoder.module_roles import LayerRoles, find_roles
from context_bins.decoder.skeleton import Skeleton, Unsupported, build_skeleton
from context_bins.system.words import percent
from parity import policy
from parity.measure import relative_error
from parity.reference.forward import FreeRun
from parity.reference.layers import layer_forward
from parity.reference.model import Anatomy, BundleTraits, Decoder
from parity.reference.rotary import rotated

_TOKENS, _WINDOW, _VOCABULARY, _MLP_WIDTH = 8, 3, 32, 16
_POOL = 1 << 22  # random numbers, which all parameters are windows on


class _InMemory(Decoder):
    def weight(self, name: str) -> Array:
        module, _, key = name.rpartition(".")
        values: Array = getattr(self._model.get_submodule(module), key).float().numpy()
        return values


def check_against_forward(config: Any, context: int) -> Anatomy:
    """Raises `Unsupported` if running the model a layer at a time changes its logits."""
    ids = list(range(1, _TOKENS + 1))
    first = max(context - _TOKENS, 0)  # some kinds of RoPE go by the last position, as the reference's by the context
    skeleton, theirs = _own_logits(config, ids, first)
    decoder = _InMemory(skeleton, BundleTraits(first + _TOKENS), torch.device("cpu"))
    run = FreeRun(decoder, offset=first)
    ours = np.concatenate([run.logits(ids[:-2]), run.logits(ids[-2:])])  # the second call has a past
    error = float(relative_error(ours, theirs).max())
    if error > policy.SELF_CHECK_ERROR:
        raise Unsupported(f"run a layer at a time, its logits are {percent(error)} from those of its own forward")
    for layer, call in enumerate(decoder.calls):
        if (call.has_cache, call.recurs) != (layer in run.cache, bool(run.states[layer])):
            raise Unsupported("not all of its layers keep keys and values, or a state")
    roles = [_roles_in(decoder, layer, run) for layer in range(len(decoder.layers))]
    return Anatomy(roles, _rotates_halves(decoder, ids[0]))


def narrow_logits(config: Any) -> Array:
    """Of the narrow copy. Configs with the same parameters get the same random weights."""
    return _own_logits(config, list(range(1, _TOKENS + 1)), 0)[1]


def _own_logits(config: Any, ids: list[int], first: int) -> tuple[Skeleton, Array]:
    """Some models tie other sizes to the number of heads. They keep their heads."""

    def with_narrowed(narrow: Any) -> tuple[Skeleton, Array]:
        skeleton = build_skeleton(narrow)
        _fill_at_random(skeleton)
        positions = torch.arange(first, first + len(ids))[None]
        with torch.no_grad():
            logits = skeleton.model(input_ids=torch.tensor([ids]), position_ids=positions, use_cache=False).logits
        return skeleton, logits[0].numpy()

    try:
        return with_narrowed(_narrowed(config, _two_heads(config.get_text_config(decoder=True))))
    except Unsupported:
        raise
    except Exception:  # whatever a model raises when its sizes do not fit each other
        return with_narrowed(_narrowed(config, {}))


def _two_heads(config: Any) -> dict[str, int]:
    heads = config.num_attention_heads
    is_grouped = getattr(config, "num_key_value_heads", heads) != heads
    return {
        "hidden_size": 2 * (config.hidden_size // heads),
        "num_attention_heads": 2,
        "num_key_value_heads": 1 if is_grouped else 2,
    }


def _narrowed(config: Any, heads: dict[str, int]) -> Any:
    whole = copy.deepcopy(config)
    narrow = whole.get_text_config(decoder=True)
    narrow.pad_token_id = 0
    for key, value in dict(vars(narrow)).items():
        if not isinstance(value, int) or isinstance(value, bool) or not value:
            continue
        if key.startswith("vocab_size"):
            setattr(narrow, key, _VOCABULARY)
        elif key.endswith("intermediate_size"):
            setattr(narrow, key, _MLP_WIDTH)
        elif key == "sliding_window":
            setattr(narrow, key, _WINDOW)
        elif key in heads:
            setattr(narrow, key, heads[key])
    return whole


def _fill_at_random(skeleton: Skeleton) -> None:
    """Large enough that attention is uneven, and that no gain or bias can be dropped unnoticed."""
    model, generator = skeleton.model, torch.Generator().manual_seed(0)
    within = (f"{skeleton.trunk}.", f"{skeleton.head}.")
    empty = {name: each for name, each in model.named_parameters(remove_duplicate=False) if name.startswith(within)}
    size = max(_POOL, 2 * max(parameter.numel() for parameter in empty.values()))
    noise = torch.randn(size, generator=generator)
    pools = cache(lambda inputs: noise / 2 ** (inputs / 2) if inputs else 1 + noise / 8)

    def window_for(parameter: Tensor) -> Tensor:
        start = int(torch.randint(size - parameter.numel(), (), generator=generator))
        pool = pools(parameter.shape[-1].bit_length() - 1 if parameter.ndim > 1 else 0)
        return pool[start : start + parameter.numel()].view(parameter.shape)

    model.load_state_dict({name: window_for(each) for name, each in empty.items()}, strict=False, assign=True)


def _roles_in(decoder: Decoder, layer: int, run: FreeRun) -> LayerRoles:
    kv_source = decoder.calls[layer].kv_source
    past = None if kv_source is None else [rows[:, :1] for rows in run.cache[kv_source]]
    feed = decoder.feed(layer, *decoder.rotary.tables(np.zeros(1)), np.zeros((1, 1), np.float32), past, None)
    with decoder.stage(decoder.layers[layer]) as stage:

        def call() -> tuple[Tensor, tuple[Tensor, ...]]:
            result, cache = layer_forward(stage, torch.ones(1, 1, decoder.hidden_size), feed)
            return result, cache.new

        return find_roles(stage, call)


def _rotates_halves(decoder: Decoder, token: int) -> bool:
    runs = FreeRun(decoder), FreeRun(decoder, offset=1)
    for run in runs:
        run.logits([token])
    for layer, (keys, _) in runs[0].cache.items():
        rotation = decoder.rotary.of(decoder.group_name(layer)).rotation(np.array([1]))
        if not 0 < 2 * rotation.shape[-1] <= keys.shape[-1]:
            return False
        if relative_error(rotated(keys, rotation), runs[1].cache[layer][0]).max() > policy.SELF_CHECK_ERROR:
            return False
    return True
