"""This room's entry: a checkpoint whose weights are rotated, and already lie on their grids."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from context_bins.contract.tensors import Array
from context_bins.decoder.weights import whole_model
from context_bins.model.checkpoint import Checkpoint
from context_bins.system.progress import log, track
from graph_split.recipe.rotation import rotate
from graph_split.recipe.rounding import corrected, rounded, second_moments

_LENGTH, _WRITTEN, _OPENING = 128, 48, 6  # tokens of each text; texts that the model writes; tokens that start one
# Those of a group read the same input. Each group sees the errors of the ones before it.
_GROUPS = (
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    ("self_attn.o_proj",),
    ("mlp.gate_proj", "mlp.up_proj"),
    ("mlp.down_proj",),
)


class _Reached(Exception):
    """Ends a forward pass that has given what was wanted of it."""


def write_rounded(
    checkpoint: Checkpoint, ids: Sequence[int], bits: Callable[[str], int], out: Path
) -> dict[str, Array]:
    """`ids` is calibration text, and `bits` gives a module's. The result has each module's steps, by output."""
    transformers.logging.disable_progress_bar()
    model = whole_model(checkpoint, torch.float32)
    rotate(model)
    texts, steps = _texts(model, ids), {}
    hidden = float_hidden = model.model.embed_tokens(texts)
    arguments = _layer_arguments(model, texts[:1])
    for index, layer in enumerate(track(list(model.model.layers), "Rounding layers")):
        float_inputs: dict[str, Tensor] = {}
        float_hidden = _run(layer, float_hidden, arguments[index], float_inputs)
        for group in _GROUPS:
            inputs: dict[str, Tensor] = {}
            _run(layer, hidden, arguments[index], inputs, until=group[0])
            moments = second_moments(inputs[group[0]])
            for role in group:
                name, module = f"model.layers.{index}.{role}", layer.get_submodule(role)
                target = corrected(module.weight, moments, inputs[group[0]], float_inputs[group[0]])
                module.weight.data, step = rounded(target, moments, bits(name))
                steps[name] = step.numpy()
        hidden = _run(layer, hidden, arguments[index], {})
    model.save_pretrained(out)
    return steps


def _texts(model: Any, ids: Sequence[int]) -> Tensor:
    """The given text, and more that the model writes: a matrix needs several times as many tokens as it has inputs."""
    given = torch.tensor(ids).repeat(_LENGTH // len(ids) + 1)[: max(len(ids), _LENGTH)]
    starts = torch.linspace(0, len(given) - _OPENING, _WRITTEN).long()
    openings = torch.stack([given[start : start + _OPENING] for start in starts])
    sampling = transformers.GenerationConfig(
        do_sample=True, top_k=0, top_p=1.0, temperature=1.0, min_length=_LENGTH, max_length=_LENGTH
    )
    log.info("The model writes %d texts to calibrate on.", _WRITTEN)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        written = model.generate(openings, sampling, attention_mask=torch.ones_like(openings))
    return torch.cat((given.unfold(0, _LENGTH, _LENGTH), written))


def _layer_arguments(model: Any, text: Tensor) -> list[dict[str, Any]]:
    """The mask and tables that the model's own `forward` gives each layer."""
    found: list[dict[str, Any]] = []
    hooks = [
        layer.register_forward_pre_hook(lambda _, __, arguments: found.append(arguments), with_kwargs=True)
        for layer in model.model.layers
    ]
    model.model(text, use_cache=False)
    for hook in hooks:
        hook.remove()
    return found


def _run(
    layer: Any, hidden: Tensor, arguments: dict[str, Any], inputs: dict[str, Tensor], until: str | None = None
) -> Tensor:
    """Fills `inputs` with what each group reads, [tokens, channels], and stops before the module `until`."""

    def keep(role: str, rows: Tensor) -> None:
        inputs[role] = rows.flatten(0, 1)
        if role == until:
            raise _Reached

    hooks = [
        layer.get_submodule(role).register_forward_pre_hook(lambda _, given, role=role: keep(role, given[0]))
        for role, *_ in _GROUPS
    ]
    with suppress(_Reached):
        hidden = layer(hidden, **arguments)
    for hook in hooks:
        hook.remove()
    return hidden
