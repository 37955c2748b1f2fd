"""The reference with its weights rewritten for the shards' basis, so that nothing after it needs to know of one.

Every rewriting leaves the logits as they are. So a map that was fitted to a fault cannot hide it: the tensor after
it still comes out as PyTorch's.
"""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import nn

from context_bins.contract.graphs import Graph
from context_bins.contract.tensors import Array
from parity.basis.maps import Map
from parity.reference.batch import Tap
from parity.reference.model import Reference
from parity.reference.tweaks import epsilon_name

# By module: the norm whose output it reads.
READERS = {
    **dict.fromkeys(("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), "input_layernorm"),
    **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), "post_attention_layernorm"),
}
_WRITERS = ("self_attn.o_proj", "mlp.down_proj")
_HEAD_NORMS = ("self_attn.q_norm", "self_attn.k_norm")


@dataclass(frozen=True, eq=False)
class Basis:
    """What is not listed is as in PyTorch."""

    hidden: Map | None = None
    keys: Mapping[int, Map] = field(default_factory=dict)  # by layer, after RoPE
    values: Mapping[int, Map] = field(default_factory=dict)
    noise: float = 0.0  # the most that a healthy fit leaves

    def slack(self, graph: Graph, tap: Tap) -> float:
        """A fitted map has taken up some of the noise of all the layers before, and hands it to this output."""
        own = {"key": self.keys, "value": self.values}.get(tap.kind, {}).get(tap.layer)
        passes_a_cut = not graph.embeds or (tap.kind == "exit" and not tap.is_logits)
        maps = [own, self.hidden if passes_a_cut else None]
        return min(max((each.error for each in maps if each and each.is_fitted), default=0.0), self.noise)

    @property
    def maps(self) -> list[Map]:
        return [*([self.hidden] if self.hidden else []), *self.keys.values(), *self.values.values()]

    @property
    def is_fitted(self) -> bool:
        return any(each.is_fitted for each in self.maps)

    @property
    def rests_on_the_rows(self) -> bool:
        """It may not hold for other tokens."""
        return self.is_partial or any(each.is_fitted for each in (*self.keys.values(), *self.values.values()))

    @property
    def may_be_spoiled_by_a_fault(self) -> bool:
        """Then later shards cannot be judged. A recipe that rotates the cache often rotates the stream too."""
        return self.rests_on_the_rows or (bool(self.maps) and self.hidden is None)

    @property
    def is_partial(self) -> bool:
        return any(each.is_partial for each in self.maps)


def can_be_rebased(reference: Reference) -> bool:
    """Llama's layout, with RMS norms that multiply by their weight as it is."""
    for layer in map(reference.skeleton, reversed(reference.layers)):
        with_weights = {name for name, module in layer.named_modules() if list(module.parameters(recurse=False))}
        if with_weights - set(_HEAD_NORMS) != {*READERS, *READERS.values(), *_WRITERS}:
            return False
    norm = copy.copy(layer.get_submodule("input_layernorm"))
    probe = torch.ones(1, reference.config.hidden_size)
    if [name for name, _ in norm.named_parameters()] != ["weight"]:
        return False
    return bool(torch.func.functional_call(norm, {"weight": probe[0]}, probe).round().eq(1).all())


class Rebased(Reference):
    def __init__(self, plain: Reference, basis: Basis) -> None:
        vars(self).update(vars(plain))
        vars(self).pop("_stream", None)
        self._loaded, self.basis = {}, basis
        plain.make_room()

    @property
    def identity(self) -> list[object]:
        matrices = [np.ascontiguousarray(each.matrices) for each in self.basis.maps]
        return [*super().identity, list(self.basis.keys), list(self.basis.values), *matrices]

    def weight(self, name: str) -> Array:
        module, _, parameter = name.rpartition(".")
        values, layer = super().weight(name), self.layer_of(module)
        role = module if layer is None else module.removeprefix(f"{self.layers[layer]}.")
        if layer in self.basis.values:
            values = _with_values_mapped(role, parameter, values, self.basis.values[layer or 0].matrices)
        if self.basis.hidden:
            values = self._with_stream_mapped(module.removesuffix(role), role, parameter, values)
        return np.ascontiguousarray(values, np.float32)

    def _with_stream_mapped(self, prefix: str, role: str, parameter: str, values: Array) -> Array:
        """A norm without its gain does not mind a rotation, so each gain moves into the matrices that read it."""
        factor, rotation = self._stream
        norm = self.final_norm if role == self.head else READERS.get(role)
        if norm and parameter == "weight":
            return np.asarray(values * Reference.weight(self, f"{prefix}{norm}.weight") @ rotation)
        if role in (*READERS.values(), self.final_norm):
            return np.ones_like(values)
        if role == self.embedding or (role in _WRITERS and parameter == "bias"):
            return np.asarray(values @ (factor * rotation))
        return np.asarray((factor * rotation).T @ values) if role in _WRITERS else values

    @cached_property
    def _stream(self) -> tuple[np.float32, Array]:
        [matrix] = self.basis.hidden.matrices if self.basis.hidden else [np.eye(1)]
        factor = np.linalg.norm(matrix) / np.sqrt(len(matrix))
        return np.float32(factor), (matrix / factor).astype(np.float32)

    def _prepare(self, name: str, stage: nn.Module) -> None:
        super()._prepare(name, stage)
        layer = self.layer_of(name)
        if layer is not None and layer in self.basis.keys:
            stage.key_map = torch.tensor(self.basis.keys[layer].matrices, dtype=torch.float32, device=self.device)
        for path, module in stage.named_modules(prefix=name):
            if path == self.final_norm or path.endswith(tuple(READERS.values())):
                setattr(
                    module, epsilon_name(module), getattr(module, epsilon_name(module)) * self._stream[0].item() ** 2
                )


def basis_of(reference: Reference) -> Basis:
    return reference.basis if isinstance(reference, Rebased) else Basis()


def floats_for(reference: Reference, floats: str) -> str:
    """The arithmetic whose noise is allowed for. A map that was fitted is no more exact than fp16."""
    return "float16" if basis_of(reference).is_fitted else floats


def _with_values_mapped(role: str, parameter: str, values: Array, matrices: Array) -> Array:
    heads, size, _ = matrices.shape
    if role == "self_attn.v_proj":
        return np.asarray(matrices.swapaxes(1, 2) @ values.reshape(heads, size, -1)).reshape(values.shape)
    if role == "self_attn.o_proj" and parameter == "weight":
        by_head = values.reshape(len(values), heads, -1, size)  # [outputs, cache heads, query heads of each, D]
        undone = by_head.swapaxes(0, 1) @ np.linalg.inv(matrices).swapaxes(1, 2)[:, None].astype(np.float32)
        return np.asarray(undone.swapaxes(0, 1)).reshape(values.shape)
    return values
