"""The reference: transformers' own modules, loaded and handed out a stage at a time."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from context_bins.contract.graphs import GLOBAL, SLIDING, Graph, GroupName, StateKind
from context_bins.contract.images import Images
from context_bins.contract.tables import Table, TableRole
from context_bins.contract.tensors import Array
from context_bins.decoder.layer_calls import LayerCall, find_layer_calls, rope_tables
from context_bins.decoder.module_roles import LayerRoles, Role
from context_bins.decoder.shell import Arguments, Glue, Shell
from context_bins.decoder.skeleton import Skeleton, build_skeleton
from context_bins.decoder.weights import Weights
from context_bins.findings import QnnRunnerError
from context_bins.model.checkpoint import Checkpoint
from context_bins.system.files import sha256
from context_bins.system.limits import check_memory
from parity import policy
from parity.reference.batch import Rows
from parity.reference.devices import memory_on
from parity.reference.layers import Feed, cache_shapes, state_shapes
from parity.reference.products import speed_up_products
from parity.reference.rotary import Rotary

# A patch changes a private copy of one stage (embedding, layer, final norm or head), given with its PyTorch
# name. Whatever it enters on the stack lasts while that copy is in use. Noise, taps and trial mistakes are patches.
Patch = Callable[[str, nn.Module, ExitStack], None]

_LAYER_FACTOR = "layer_scalar"


@dataclass(frozen=True)
class BundleTraits:
    """What the reference has to know of the bundle."""

    context: int
    has_sliding_group: bool = False  # then those layers' tables are fed apart, even where they are the same
    tables: Sequence[Table] = ()  # that the host looks tokens up in
    cut_at_the_sum: Sequence[int] = ()  # layers that end a shard at their last addition
    images: Images | None = None  # whose rows are further tokens, as the bundle's encoder gave them


@dataclass(frozen=True)
class Anatomy:
    """What running a narrow copy of the model has shown of it."""

    roles: Sequence[LayerRoles]  # by layer
    rotates_halves: bool  # RoPE rotates every layer's keys, channel i with i + half


class Decoder(ABC):
    """Weights are loaded when a stage is first used, and dropped again once they fill `budget` bytes."""

    def __init__(
        self, skeleton: Skeleton, traits: BundleTraits, device: torch.device, budget: float = math.inf
    ) -> None:
        self._model, self.config, self.device = skeleton.model, skeleton.config, device
        self.embedding, self.layers = skeleton.embedding, skeleton.layers
        self.final_norm, self.head = skeleton.final_norm, skeleton.head
        self._skeleton, self._traits, self._budget = skeleton, traits, budget
        self._loaded: dict[str, nn.Module] = {}
        self._shell = Shell(skeleton, self._run_extra)
        self.calls = find_layer_calls(self._shell, traits.context)
        self.vocabulary, self.hidden_size = self._model.get_submodule(self.embedding).weight.shape
        self.windows = [call.window for call in self.calls]
        self.rotary = self._rotary(self.calls)
        self.rotary_for = cache(self._rotary_for)
        self.glue = self._shell.glue
        self._arguments_for = lru_cache(maxsize=8)(self._arguments_from_ids)

    @abstractmethod
    def weight(self, name: str) -> Array:
        """A parameter or buffer by its PyTorch name, as float32."""

    def weight_rows(self, name: str, ids: Sequence[int]) -> Array:
        return np.asarray(self.weight(name)[list(ids)])

    @property
    def images(self) -> Images | None:
        return self._traits.images

    @property
    def host_window(self) -> int | None:
        """The window that the host's main mask must apply. Where layers differ, the graph or a second mask does."""
        return self.windows[0] if len(set(self.windows)) == 1 else None

    @property
    def mask_windows(self) -> dict[GroupName, int | None]:
        return {GLOBAL: self.host_window, SLIDING: max(filter(None, self.windows), default=None)}

    @property
    def windows_in_context(self) -> list[int | None]:
        """None too where the bundle's context is too short for the window to hide anything."""
        return [window if window and window < self._traits.context else None for window in self.windows]

    @property
    def graphs_apply_windows(self) -> bool:
        """Or else the host does, with its masks."""
        return self.host_window is None and not self._traits.has_sliding_group

    def configured_by(self, config: Any) -> "Decoder":
        """The same weights in the model that another config makes."""
        return _Reconfigured(self, build_skeleton(config))

    def width_after(self, stage: str) -> int:
        return int(self.skeleton(stage).weight.shape[0] if stage == self.head else self.hidden_size)  # type: ignore[index]

    def glue_gains(self, stage: str) -> Tensor:
        return glue_gains(self.glue.get(stage, lambda result: result), self.width_after(stage))

    def group_name(self, layer: int) -> GroupName:
        return GLOBAL if self.windows[layer] == self.host_window else SLIDING

    def feed(self, layer: int, cos: Array, sin: Array, mask: Array, past: Rows | None, ids: Array | None) -> Feed:
        """`cos` and `sin` hold all of the model's tables."""
        call, columns = self.calls[layer], self.rotary.columns(self.group_name(layer))
        made = {}
        if call.token_arguments:
            known = np.zeros(len(mask), int) if ids is None else ids.clip(0, self.vocabulary - 1)
            made = self._arguments_for(tuple(known.tolist()))[layer]
        of_the_tokens = {name: made[name] for name in call.token_arguments}
        return Feed(call, cos[:, columns], sin[:, columns], mask, past, of_the_tokens)

    def skeleton(self, name: str) -> nn.Module:
        """A module's structure, without its weights."""
        module: nn.Module = self._model.get_submodule(name)
        return module

    def stages_of(self, graph: Graph) -> list[str]:
        before = [self.embedding] if graph.embeds else []
        return [*before, *self.layers[graph.layers.start : graph.layers.stop], *self.stages_after_layers(graph)]

    def stages_after_layers(self, graph: Graph) -> list[str]:
        held = {self.final_norm: graph.has_final_norm, self.head: graph.predicts}
        return [stage for stage, is_held in held.items() if is_held]

    def layer_of(self, module: str) -> int | None:
        return next((index for index, name in enumerate(self.layers) if f"{module}.".startswith(f"{name}.")), None)

    def local_name(self, module: str) -> str:
        """Within its layer, such as "self_attn.o_proj"."""
        layer = self.layer_of(module)
        return module if layer is None else module.removeprefix(f"{self.layers[layer]}.")

    @contextmanager
    def stage(self, name: str, patches: Sequence[Patch] = ()) -> Iterator[nn.Module]:
        module = self._clone(self._load(name)) if patches else self._load(name)
        with torch.no_grad(), ExitStack() as stack:
            for patch in patches:
                patch(name, module, stack)
            yield module.to(self.device) if patches else module  # a patch may bring weights of its own

    def _load(self, name: str) -> nn.Module:
        if name in self._loaded:
            return self._loaded[name]
        module = self._clone(self.skeleton(name))
        while self._loaded and sum(map(_bytes, (module, *self._loaded.values()))) > self._budget:
            del self._loaded[next(iter(self._loaded))]
        empty = module.state_dict()
        state = {key: torch.from_numpy(self.weight(f"{name}.{key}")).to(empty[key].dtype) for key in empty}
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
        speed_up_products(stage)
        if name in self.layers:
            stage.register_forward_hook(lambda _, __, result: result[0] if isinstance(result, tuple) else result)
        if name in self.glue:
            # An attribute, so that a patch can take it away. Cloning copies no function, and so not the model in it.
            stage.glue = lambda result: self.glue[name](result)  # type: ignore[assignment]
            stage.register_forward_hook(lambda module, _, result: module.glue(result))
        if name == self.embedding and self._traits.tables:
            stage.register_forward_hook(lambda _, given, rows: self._as_in_the_table("embedding", given[0], rows))
        if name == self.embedding and self.images:
            _with_image_rows(stage, self.images, self.vocabulary)
        for layer in self._traits.cut_at_the_sum:
            self._move_factor_past_the_cut(layer, name, stage)

    def _move_factor_past_the_cut(self, layer: int, name: str, stage: nn.Module) -> None:
        """Gemma 4 scales each layer's result. A splitter that cuts at the addition leaves that to the next shard."""
        before, after = [*self.layers, self.final_norm][layer : layer + 2]
        if name not in (before, after) or not hasattr(self.skeleton(before), _LAYER_FACTOR):
            return
        factor = float(self.weight(f"{before}.{_LAYER_FACTOR}").item())
        if name == before:
            stage.register_forward_hook(lambda _, __, result: result / factor)
        else:
            stage.register_forward_pre_hook(lambda _, given: (given[0] * factor, *given[1:]))

    def _as_in_the_table(self, role: TableRole, ids: Tensor, rows: Tensor) -> Tensor:
        """The host's own table gives the values that are just these, rounded. That rounding is no error."""
        for table in (table for table in self._traits.tables if table.role == role):
            if table.spec.shape[1] == rows.shape[-1] and int(ids.max()) < table.spec.shape[0]:
                theirs = torch.from_numpy(table.rows(ids.numpy(force=True))).to(rows.device)
                step = policy.REQUANTIZING_STEPS * (table.spec.encoding.scale if table.spec.encoding else 0)
                is_rounded = (theirs - rows).abs() <= step + policy.BFLOAT16_TRUNCATION * rows.abs()
                rows = torch.where(is_rounded, theirs, rows)
        return rows

    def _arguments_from_ids(self, ids: tuple[int, ...]) -> list[Arguments]:
        tokens = torch.tensor([ids])
        with self.stage(self.embedding) as stage:
            embedded = type(stage).forward(stage, tokens.to(self.device)).cpu()
        results = {self.embedding: self._as_in_the_table("embedding", tokens, embedded)}
        return self._shell.forward(torch.arange(len(ids))[None], ids=tokens, results=results).layers

    def _run_extra(self, name: str, given: Tensor) -> Tensor:
        """Of a further embedding, which can be larger than the rest of the model, only the rows in use are read."""
        module, state, inputs = copy.copy(self.skeleton(name)), {}, given
        del module.forward  # which stands in for it in the shell
        if isinstance(module, nn.Embedding):
            ids, inputs = given.unique(return_inverse=True)
            module.padding_idx, state = None, {"weight": self.weight_rows(f"{name}.weight", ids.tolist())}
        state = state or {key: self.weight(f"{name}.{key}") for key, _ in module.named_parameters()}
        given_values = {key: nn.Parameter(torch.from_numpy(values), False) for key, values in state.items()}
        module._parameters = module._parameters | given_values
        result: Tensor = module(inputs)
        return (
            self._as_in_the_table("per-layer embedding", given, result) if isinstance(module, nn.Embedding) else result
        )

    def _rotary_for(self, length: int) -> Rotary:
        """As transformers has it for a text of that length."""
        return self._rotary(find_layer_calls(self._shell, max(length, 2)))

    def _rotary(self, calls: list[LayerCall]) -> Rotary:
        of_global, of_sliding = rope_tables(calls)
        sliding = Rotary(np.array(of_sliding.frequencies, np.float32), of_sliding.amplitude)
        is_apart = self._traits.has_sliding_group or of_sliding != of_global
        return Rotary(np.array(of_global.frequencies, np.float32), of_global.amplitude, sliding if is_apart else None)

    def _clone(self, module: nn.Module) -> nn.Module:
        """A copy with its own hooks and attributes, and the same weights."""
        return copy.deepcopy(
            module, {id(shared): shared for shared in (*module.parameters(), self.config, self._model.config)}
        )


class _Reconfigured(Decoder):
    def __init__(self, original: Decoder, skeleton: Skeleton) -> None:
        self._original = original
        super().__init__(skeleton, original._traits, original.device)

    def weight(self, name: str) -> Array:
        return self._original.weight(name)

    def weight_rows(self, name: str, ids: Sequence[int]) -> Array:
        return self._original.weight_rows(name, ids)


class Reference(Decoder):
    """A checkpoint's decoder. `load_reference` makes one that has been checked."""

    def __init__(
        self, checkpoint: Checkpoint, skeleton: Skeleton, traits: BundleTraits, device: torch.device, anatomy: Anatomy
    ) -> None:
        stages = map(skeleton.model.get_submodule, (skeleton.embedding, *skeleton.layers, skeleton.head))
        largest = max(map(_bytes, stages))
        check_memory(3 * largest, "One layer of the reference", "Close other programs.")  # as stored, and two patches
        memory = memory_on(device)
        self.checkpoint, self._stored = checkpoint, Weights(checkpoint, skeleton.model)
        self._own: tuple[Callable[[str], Array | None], str] = (lambda _: None, "")
        self.roles, self.rotates_halves = anatomy.roles, anatomy.rotates_halves
        whole = _bytes(nn.ModuleList(map(skeleton.model.get_submodule, skeleton.stages)))
        self.weights = whole // 4
        self.fits_in_memory = whole <= memory // (4 if device.type == "cpu" else 2)
        super().__init__(skeleton, traits, device, math.inf if self.fits_in_memory else memory // 12)

    @property
    def identity(self) -> list[object]:
        """All that its results depend on, beside their inputs."""
        tables = [(sha256(table.path), table.spec) for table in self._traits.tables]
        cuts, weights = self._traits.cut_at_the_sum, (self.checkpoint.identity, self._own[1])
        images = (self.images.rows, *self.images.deepstack) if self.images else ()
        return [*weights, self.device, *self.rotary.tables(np.array([1])), *tables, cuts, *images]

    def seeing(self, images: Images) -> "Reference":
        other = copy.copy(self)
        other._traits = replace(self._traits, images=images)
        other._loaded = {name: stage for name, stage in self._loaded.items() if name != self.embedding}
        return other

    def with_own_weights(self, values_of: Callable[[str], Array | None], identity: str) -> "Reference":
        """It has the checkpoint's where that gives None. `identity` changes whenever they do."""
        other = copy.copy(self)
        other._own, other._loaded = (values_of, identity), {}
        other._shell = Shell(self._skeleton, other._run_extra)
        other._arguments_for = lru_cache(maxsize=8)(other._arguments_from_ids)
        return other

    @cached_property
    def cache_shapes(self) -> dict[int, list[tuple[int, int]]]:
        """By layer, the heads and channels of its keys and of its values. No weights are read for that."""
        return {
            layer: cache_shapes(*self._empty_call(layer)) for layer, call in enumerate(self.calls) if call.has_cache
        }

    @cached_property
    def state_shapes(self) -> dict[int, dict[StateKind, tuple[int, ...]]]:
        return {layer: state_shapes(*self._empty_call(layer)) for layer, call in enumerate(self.calls) if call.recurs}

    def _empty_call(self, layer: int) -> tuple[nn.Module, Array, Feed]:
        feed = self.feed(layer, *self.rotary.tables(np.zeros(1)), np.zeros((1, 1), np.float32), None, None)
        return self._clone(self.skeleton(self.layers[layer])), np.zeros((1, self.hidden_size), np.float32), feed

    def modules(self, layer: int, *roles: Role) -> list[str]:
        """The full names of the layer's modules that have any of these roles."""
        return [f"{self.layers[layer]}.{name}" for name in self.roles[layer].having(*roles)]

    def has_role(self, module: str, *roles: Role) -> bool:
        layer = self.layer_of(module)
        return layer is not None and module in self.modules(layer, *roles)

    def readers_of(self, module: str) -> list[str]:
        """The modules whose input is made of its result alone."""
        layer = self.layer_of(module)
        if layer is None:
            return [self.head] if module == self.final_norm else []
        return [f"{self.layers[layer]}.{name}" for name in self.roles[layer].readers_of(self.local_name(module))]

    def stream_norm_before(self, module: str) -> str | None:
        layer = self.layer_of(module)
        norms = [self.final_norm] if layer is None else self.modules(layer, "stream norm")
        return next((norm for norm in norms if module in self.readers_of(norm)), None)

    def residual_add(self, module: str) -> tuple[str, str] | None:
        """The modules on either side of the addition that makes this layer's result, or this inner module's input."""
        layer = self.layer_of(module)
        if layer is None:
            return None
        is_whole = module == self.layers[layer]
        addend = self.roles[layer].last_addend(None if is_whole else self.local_name(module))
        reader = [*self.layers, self.final_norm][layer + 1] if is_whole else module
        return None if addend is None else (f"{self.layers[layer]}.{addend}", reader)

    def make_room(self) -> None:
        """Before a graph is loaded beside it, a model that does not fit lets go of its weights."""
        if not self.fits_in_memory:
            self._loaded.clear()

    def weight(self, name: str) -> Array:
        own = self._own[0](name)
        return self._stored[name] if own is None else own

    def weight_rows(self, name: str, ids: Sequence[int]) -> Array:
        own = self._own[0](name)
        return self._stored.rows(name, ids) if own is None else np.asarray(own[list(ids)])


def _with_image_rows(embedding: nn.Module, images: Images, vocabulary: int) -> None:
    def before(module: nn.Module, given: tuple[Tensor]) -> Tensor:
        vars(module)["ids"] = given[0].numpy(force=True)
        return given[0].clip(max=vocabulary - 1)

    def after(module: nn.Module, _: object, rows: Tensor) -> Tensor:
        return torch.from_numpy(images.over(vars(module)["ids"], rows.numpy(force=True))).to(rows.device)

    embedding.register_forward_pre_hook(before)
    embedding.register_forward_hook(after)


def glue_gains(glue: Glue, width: int) -> Tensor:
    """What it multiplies small and large values by. A factor's are all alike, and a cap's are not."""
    probe = torch.linspace(1, 100, width)[None, None]
    return glue(probe) / probe


def _bytes(module: nn.Module) -> int:
    return sum(4 * parameter.numel() for parameter in module.parameters())
