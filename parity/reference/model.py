"""The reference: transformers' own layers, called one at a time on whatever they are given."""

import copy
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from safetensors import safe_open
from torch import Tensor, nn

from context_bins.contract.tensors import Array
from context_bins.findings import QnnRunnerError
from context_bins.model.checkpoint import Checkpoint
from context_bins.system.limits import check_memory
from parity.reference.devices import memory_on, torch_device
from parity.reference.rotary import Rotary

# A tweak changes a private copy of one stage (embedding, layer, final norm or head), given with its PyTorch
# name. Whatever it enters on the stack lasts while that copy is in use. Noise, taps and trial mistakes are tweaks.
Tweak = Callable[[str, nn.Module, ExitStack], None]

_FINAL_NORMS = ("norm", "final_layer_norm", "final_layernorm")
_CACHE_ARGUMENTS = ("cache", "layer_past", "past_key_values")


@dataclass
class Past:
    """Stands where a layer expects its cache: supplies a given past, and keeps the new rows. [1, H, time, D]"""

    keys: Tensor
    values: Tensor
    store: Callable[[int, Tensor], Tensor] = lambda kind, rows: rows  # kind 0 is keys and 1 is values
    new: tuple[Tensor, ...] = ()

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.new = keys, values = self.store(0, keys), self.store(1, values)
        return torch.cat((self.keys, keys), dim=2), torch.cat((self.values, values), dim=2)


class Reference:
    """Weights are loaded when a stage is first used, and dropped again once they fill a share of memory."""

    def __init__(self, checkpoint: Checkpoint, context: int, device: str = "cpu") -> None:
        self.checkpoint, self.device = checkpoint, torch_device(device)
        self._model = model = _empty_model(checkpoint)
        self.config, trunk = model.config, model.base_model
        final_norm = next((getattr(trunk, name) for name in _FINAL_NORMS if hasattr(trunk, name)), None)
        if final_norm is None or not hasattr(trunk, "layers") or not hasattr(trunk, "rotary_emb"):
            raise QnnRunnerError(
                f"The architecture {self.config.model_type!r} is not supported: the reference needs a stack of "
                "decoder layers with RoPE. Check --model."
            )
        names = {module: name for name, module in model.named_modules()}
        self.embedding, self.head = names[model.get_input_embeddings()], names[model.get_output_embeddings()]
        self.layers, self.final_norm = [names[layer] for layer in trunk.layers], names[final_norm]
        self.rotary = _rope(type(trunk.rotary_emb)(self.config), context)
        self.windows = _windows(self.config)
        self._loaded: dict[str, nn.Module] = {}
        self.weights = _bytes(model) // 4
        largest = max(_bytes(self.skeleton(name)) for name in (self.embedding, *self.layers, self.head))
        check_memory(3 * largest, "One layer of the reference", "Close other programs.")  # as stored, and two tweaks
        memory = memory_on(self.device)
        self.fits_in_memory = _bytes(model) <= memory // (4 if self.device.type == "cpu" else 2)
        self._budget = math.inf if self.fits_in_memory else memory // 12

    @property
    def host_window(self) -> int | None:
        """The window that the host's mask must apply. Where layers differ, the graph applies them."""
        return self.windows[0] if len(set(self.windows)) == 1 else None

    def skeleton(self, name: str) -> nn.Module:
        """A module's structure, without its weights."""
        module: nn.Module = self._model.get_submodule(name)
        return module

    @contextmanager
    def stage(self, name: str, tweaks: Sequence[Tweak] = ()) -> Iterator[nn.Module]:
        module = self._clone(self._load(name)) if tweaks else self._load(name)
        with torch.no_grad(), ExitStack() as stack:
            for tweak in tweaks:
                tweak(name, module, stack)
            yield module.to(self.device) if tweaks else module  # a tweak may bring weights of its own

    def make_room(self) -> None:
        """Before a graph is loaded beside it, a model that does not fit lets go of its weights."""
        if not self.fits_in_memory:
            self._loaded.clear()

    def weight(self, name: str) -> Array:
        """A parameter by its PyTorch name, as float32."""
        spellings = [name]
        if name.startswith(f"{self.head}."):
            spellings.append(name.replace(self.head, "embed_out"))
            if getattr(self.config, "tie_word_embeddings", False):
                spellings.append(name.replace(self.head, self.embedding))
        stored = next((spelling for spelling in spellings if spelling in self.checkpoint), name)
        # PyTorch reads the mapped file without a copy and converts on every core, into numpy's huge pages.
        mapped = safe_open(self.checkpoint.file_of(stored), framework="pt").get_tensor(stored)
        torch.from_numpy(values := np.empty(mapped.shape, np.float32)).copy_(mapped)
        return values

    def _load(self, name: str) -> nn.Module:
        if name in self._loaded:
            return self._loaded[name]
        module = self._clone(self.skeleton(name))
        while self._loaded and sum(map(_bytes, (module, *self._loaded.values()))) > self._budget:
            del self._loaded[next(iter(self._loaded))]
        state = {key: torch.from_numpy(self.weight(f"{name}.{key}")).to(self.device) for key in module.state_dict()}
        for key in (key for key, tensor in state.items() if not tensor.sum().isfinite()):
            raise QnnRunnerError(
                f"{self.checkpoint.ref.name}: {name}.{key} holds NaN or infinity. Give a sound checkpoint as "
                f"the reference."
            )
        try:
            module.load_state_dict(state, assign=True)
        except RuntimeError as error:
            raise QnnRunnerError(
                f"The weights of {name} do not fit config.json. Use the model's own config."
            ) from error
        self._loaded[name] = module
        return module

    def _clone(self, module: nn.Module) -> nn.Module:
        """A copy with its own hooks and attributes, and the same weights."""
        return copy.deepcopy(module, {id(shared): shared for shared in (*module.parameters(), self.config)})


def call_layer(
    layer: nn.Module, hidden: Array, cos: Array, sin: Array, mask: Array, past: Array
) -> tuple[Array, Array]:
    """hidden [rows, E], cos and sin [rows, pairs], mask [rows, slots + rows], past [2, H, slots, D]
    -> the next hidden state, and the new cache rows [2, H, rows, D]."""
    result, new = layer_forward(layer, _tensor(hidden, layer), cos, sin, mask, past)
    return result[0].numpy(force=True), np.concatenate([rows.numpy(force=True) for rows in new])


def layer_forward(
    layer: nn.Module, hidden: Tensor, cos: Array, sin: Array, mask: Array, past: Array | None
) -> tuple[Tensor, tuple[Tensor, ...]]:
    keys, values = (hidden.new_empty(0) if past is None else _tensor(past[kind], layer) for kind in (0, 1))
    cache = Past(keys, values)
    tables = tuple(_tensor(np.concatenate((table, table), axis=-1), layer) for table in (cos, sin))
    argument = next(name for name in _CACHE_ARGUMENTS if name in inspect.signature(layer.forward).parameters)
    result = layer(hidden, attention_mask=_tensor(mask[None], layer), position_embeddings=tables, **{argument: cache})
    return result, cache.new


def call_stage(stage: nn.Module, rows: Array) -> Array:
    """The embedding, the final norm or the head, on [rows] of ids or [rows, E]."""
    result: Array = stage(_tensor(rows, stage))[0].numpy(force=True)
    return result


def past_of(arguments: dict[str, Any]) -> Past:
    return next(value for value in arguments.values() if isinstance(value, Past))


def _tensor(array: Array, stage: nn.Module) -> Tensor:
    """A batch of one, on the stage's device."""
    return torch.from_numpy(array if array.flags.writeable else array.copy())[None].to(next(stage.parameters()).device)


def _bytes(module: nn.Module) -> int:
    return sum(4 * parameter.numel() for parameter in module.parameters())


def _empty_model(checkpoint: Checkpoint) -> Any:
    transformers.logging.set_verbosity_error()
    try:
        config = transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(
                config, attn_implementation="eager", dtype=torch.float32, trust_remote_code=False
            )
    except Exception as error:  # transformers reports a bad config with many exception types.
        reason = str(error).strip().splitlines()[0]
        raise QnnRunnerError(f"transformers cannot build {checkpoint.ref.name}: {reason} Check --model.") from error
    return model.eval().requires_grad_(False)


def _rope(rotary: Any, context: int) -> Rotary:
    # longrope chooses its factors by the last position that it has seen, and a static bundle by its context.
    rotary(torch.zeros(1), torch.tensor([[context - 1]]))
    return Rotary(rotary.inv_freq.numpy().copy(), float(rotary.attention_scaling))


def _windows(config: Any) -> list[int | None]:
    window = getattr(config, "sliding_window", None) if config.model_type not in ("llama", "gpt_neox", "phi") else None
    kinds = (config.model_type != "mistral" and getattr(config, "layer_types", None)) or [
        "sliding_attention"
    ] * config.num_hidden_layers
    return [window if kind == "sliding_attention" else None for kind in kinds]
