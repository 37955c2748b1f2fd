"""The reference: transformers' own modules, loaded and handed out a stage at a time."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from torch import nn

from context_bins.contract.graphs import Graph
from context_bins.contract.tensors import Array
from context_bins.findings import QnnRunnerError
from context_bins.model.checkpoint import Checkpoint
from context_bins.system.limits import check_memory
from parity.reference.devices import memory_on
from parity.reference.rotary import Rotary
from parity.reference.skeleton import Skeleton, Unsupported, find_glue

# A tweak changes a private copy of one stage (embedding, layer, final norm or head), given with its PyTorch
# name. Whatever it enters on the stack lasts while that copy is in use. Noise, taps and trial mistakes are tweaks.
Tweak = Callable[[str, nn.Module, ExitStack], None]

_IGNORE_WINDOWS = ("llama", "gpt_neox", "phi")  # transformers ignores `sliding_window` in these


class Decoder(ABC):
    """Weights are loaded when a stage is first used, and dropped again once they fill `budget` bytes."""

    def __init__(self, skeleton: Skeleton, context: int, device: torch.device, budget: float = math.inf) -> None:
        self._model, self.config, self.device = skeleton.model, skeleton.model.config, device
        self.embedding, self.layers = skeleton.embedding, skeleton.layers
        self.final_norm, self.head = skeleton.final_norm, skeleton.head
        self.rotary = _rotary(self._model, context)
        self.rotary_for = cache(partial(_rotary, self._model))  # as transformers has it for a text of that length
        self.windows = _windows(self.config)
        self.glue = find_glue(skeleton)
        self._loaded: dict[str, nn.Module] = {}
        self._budget = budget

    @abstractmethod
    def weight(self, name: str) -> Array:
        """A parameter by its PyTorch name, as float32."""

    @property
    def host_window(self) -> int | None:
        """The window that the host's mask must apply. Where layers differ, the graph applies them."""
        return self.windows[0] if len(set(self.windows)) == 1 else None

    def skeleton(self, name: str) -> nn.Module:
        """A module's structure, without its weights."""
        module: nn.Module = self._model.get_submodule(name)
        return module

    def stages_of(self, graph: Graph) -> list[str]:
        before = [self.embedding] if graph.embeds else []
        after = [self.final_norm, self.head] if graph.predicts else []
        return [*before, *self.layers[graph.layers.start : graph.layers.stop], *after]

    def layer_of(self, module: str) -> int | None:
        return next((index for index, name in enumerate(self.layers) if f"{module}.".startswith(f"{name}.")), None)

    @contextmanager
    def stage(self, name: str, tweaks: Sequence[Tweak] = ()) -> Iterator[nn.Module]:
        module = self._clone(self._load(name)) if tweaks else self._load(name)
        with torch.no_grad(), ExitStack() as stack:
            for tweak in tweaks:
                tweak(name, module, stack)
            yield module.to(self.device) if tweaks else module  # a tweak may bring weights of its own

    def _load(self, name: str) -> nn.Module:
        if name in self._loaded:
            return self._loaded[name]
        module = self._clone(self.skeleton(name))
        while self._loaded and sum(map(_bytes, (module, *self._loaded.values()))) > self._budget:
            del self._loaded[next(iter(self._loaded))]
        state = {key: torch.from_numpy(self.weight(f"{name}.{key}")) for key in module.state_dict()}
        try:
            module.load_state_dict(state, assign=True)
        except RuntimeError as error:
            raise QnnRunnerError(
                f"The weights of {name} do not fit config.json. Use the model's own config."
            ) from error
        self._prepare(name, module)
        self._loaded[name] = module.to(self.device)
        return module

    def _prepare(self, name: str, stage: nn.Module) -> None:
        """What a stage needs beyond its weights."""
        if name in self.glue:
            # An attribute, so that a tweak can take it away. Cloning copies no function, and so not the model in it.
            stage.glue = lambda result: self.glue[name](result)  # type: ignore[assignment]
            stage.register_forward_hook(lambda module, _, result: module.glue(result))

    def _clone(self, module: nn.Module) -> nn.Module:
        """A copy with its own hooks and attributes, and the same weights."""
        return copy.deepcopy(module, {id(shared): shared for shared in (*module.parameters(), self.config)})


class Reference(Decoder):
    """A checkpoint's decoder. `load_reference` makes one that has been checked."""

    def __init__(self, checkpoint: Checkpoint, skeleton: Skeleton, context: int, device: torch.device) -> None:
        stages = map(skeleton.model.get_submodule, (skeleton.embedding, *skeleton.layers, skeleton.head))
        largest = max(map(_bytes, stages))
        check_memory(3 * largest, "One layer of the reference", "Close other programs.")  # as stored, and two tweaks
        memory = memory_on(device)
        self.checkpoint = checkpoint
        self.weights = _bytes(skeleton.model) // 4
        self.fits_in_memory = _bytes(skeleton.model) <= memory // (4 if device.type == "cpu" else 2)
        super().__init__(skeleton, context, device, math.inf if self.fits_in_memory else memory // 12)

    @property
    def identity(self) -> list[object]:
        """All that its results depend on, beside their inputs."""
        return [self.checkpoint.digest, self.device, self.rotary.frequencies, self.rotary.amplitude]

    def make_room(self) -> None:
        """Before a graph is loaded beside it, a model that does not fit lets go of its weights."""
        if not self.fits_in_memory:
            self._loaded.clear()

    def weight(self, name: str) -> Array:
        stored = self._stored_name(name)
        # PyTorch reads the mapped file without a copy and converts on every core, into numpy's huge pages.
        mapped = safe_open(self.checkpoint.file_of(stored), framework="pt").get_tensor(stored)
        values = np.empty(mapped.shape, np.float32)
        if not torch.from_numpy(values).copy_(mapped).sum().isfinite():
            raise QnnRunnerError(
                f"{self.checkpoint.ref.name}: {name} holds NaN or infinity. Give a sound checkpoint as the reference."
            )
        return values

    def _stored_name(self, name: str) -> str:
        spellings = [name]
        if name.startswith(f"{self.head}."):
            spellings.append(name.replace(self.head, "embed_out"))
            if getattr(self.config, "tie_word_embeddings", False):
                spellings.append(name.replace(self.head, self.embedding))
        for spelling in spellings:
            if spelling in self.checkpoint:
                return spelling
        raise QnnRunnerError(
            f"{self.checkpoint.ref.name} has no tensor {name}, which a {self.config.model_type!r} model needs. Check "
            "that config.json is this model's. Weights that transformers renames as it loads them, as in mixtures of "
            "experts, are not supported."
        )


def _bytes(module: nn.Module) -> int:
    return sum(4 * parameter.numel() for parameter in module.parameters())


def _rotary(model: Any, context: int) -> Rotary:
    rotary = type(model.base_model.rotary_emb)(model.config)
    if not hasattr(rotary, "inv_freq"):
        raise Unsupported("its layers do not all take the same RoPE tables")
    # longrope chooses its factors by the last position that it has seen, and a static bundle by its context.
    rotary(torch.zeros(1), torch.tensor([[context - 1]]))
    return Rotary(rotary.inv_freq.numpy().copy(), float(rotary.attention_scaling))


def _windows(config: Any) -> list[int | None]:
    window = None if config.model_type in _IGNORE_WINDOWS else getattr(config, "sliding_window", None)
    kinds = None if config.model_type == "mistral" else getattr(config, "layer_types", None)
    if not kinds:
        return [window] * config.num_hidden_layers
    return [window if kind == "sliding_attention" else None for kind in kinds]
