"""The reference with its weights rewritten for the shards' basis, so that nothing after it needs to know of one.

Every rewriting leaves the logits as they are. So a map that was fitted to a fault cannot hide it: the tensor after
it still comes out as PyTorch's.
"""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import nn

from context_bins.contract.graphs import Graph
from context_bins.contract.tensors import Array
from parity.basis.maps import Map
from parity.reference.batch import Tap
from parity.reference.model import Reference
from parity.reference.patches import adds_one, epsilon_name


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
    """Matrices alone read and write the stream, through RMS norms."""
    if not all(_has_plain_blocks(reference, layer) for layer in range(len(reference.layers))):
        return False
    norm = copy.copy(reference.skeleton(reference.modules(0, "stream norm")[0]))
    probe = torch.ones(1, reference.hidden_size)
    if [name for name, _ in norm.named_parameters()] != ["weight"]:
        return False
    gain = probe[0] - float(adds_one(norm, "weight"))
    return bool(torch.func.functional_call(norm, {"weight": gain}, probe).round().eq(1).all())


def can_map_values(reference: Reference) -> bool:
    attending = (layer for layer, call in enumerate(reference.calls) if call.attends)
    return all(len(reference.modules(layer, "query", "key", "value")) == 3 for layer in attending)


def _has_plain_blocks(reference: Reference, layer: int) -> bool:
    name = reference.layers[layer]
    modules = dict(reference.skeleton(name).named_modules(prefix=name))
    with_weights = {path for path, module in modules.items() if list(module.parameters(recurse=False))}
    readers = [path for path in modules if reference.stream_norm_before(path) and isinstance(modules[path], nn.Linear)]
    others = reference.modules(layer, "stream norm", "writer", "query norm", "key norm")
    if reference.calls[layer].recurs:  # all but the matrices of such a block lie between its readers and its writer
        with_weights = {path for path in with_weights if isinstance(modules[path], nn.Linear)}
    return bool(readers) and with_weights <= {*readers, *others}


class Rebased(Reference):
    def __init__(self, plain: Reference, basis: Basis) -> None:
        # It shares the plain one's skeleton, tables and checkpoint, and loads stages of its own.
        self.__dict__ |= plain.__dict__
        self._loaded, self.basis = {}, basis
        self._factor, self._rotation = _factor_and_rotation(basis.hidden)
        plain.make_room()

    @property
    def identity(self) -> list[object]:
        matrices = [np.ascontiguousarray(each.matrices) for each in self.basis.maps]
        return [*super().identity, list(self.basis.keys), list(self.basis.values), *matrices]

    def weight(self, name: str) -> Array:
        module, _, parameter = name.rpartition(".")
        values, layer = super().weight(name), self.layer_of(module)
        if layer is not None and layer in self.basis.values:
            values = self._with_values_mapped(module, parameter, values, self.basis.values[layer].matrices)
        if self.basis.hidden:
            values = self._with_stream_mapped(module, parameter, values)
        return np.ascontiguousarray(values, np.float32)

    def as_in_the_checkpoint(self, name: str) -> Array:
        return super().weight(name)

    def stream_axis(self, name: str) -> int | None:
        """Along which a matrix or the table holds the channels of the hidden state."""
        module, _, parameter = name.rpartition(".")
        if parameter != "weight":
            return None
        if module == self.embedding or self.stream_norm_before(module):
            return 1
        return 0 if self.has_role(module, "writer") else None

    def unrotated(self, values: Array, axis: int) -> Array:
        return np.asarray(values @ self._rotation.T if axis else self._rotation @ values)

    def _with_values_mapped(self, module: str, parameter: str, values: Array, matrices: Array) -> Array:
        heads, size, _ = matrices.shape
        if self.has_role(module, "value"):
            return np.asarray(matrices.swapaxes(1, 2) @ values.reshape(heads, size, -1)).reshape(values.shape)
        if self.has_role(module, "attention output") and parameter == "weight":
            by_head = values.reshape(len(values), heads, -1, size)  # [outputs, cache heads, query heads of each, D]
            undone = by_head.swapaxes(0, 1) @ np.linalg.inv(matrices).swapaxes(1, 2)[:, None].astype(np.float32)
            return np.asarray(undone.swapaxes(0, 1)).reshape(values.shape)
        return values

    def _with_stream_mapped(self, module: str, parameter: str, values: Array) -> Array:
        """A norm without its gain does not mind a rotation, so each gain moves into the matrices that read it."""
        norm, writes = self.stream_norm_before(module), self.has_role(module, "writer")
        if norm and parameter == "weight":
            gain = super().weight(f"{norm}.weight") + adds_one(self.skeleton(norm), "weight")
            return np.asarray(values * gain @ self._rotation)
        if self._reads_the_stream(module):
            return np.ones_like(values) - adds_one(self.skeleton(module), "weight")
        if module == self.embedding or (writes and parameter == "bias"):
            return np.asarray(values @ (self._factor * self._rotation))
        return np.asarray((self._factor * self._rotation).T @ values) if writes else values

    def _reads_the_stream(self, module: str) -> bool:
        return module == self.final_norm or self.has_role(module, "stream norm")

    def _prepare(self, name: str, stage: nn.Module) -> None:
        super()._prepare(name, stage)
        layer = self.layer_of(name)
        if layer is not None and layer in self.basis.keys:
            stage.key_map = torch.tensor(self.basis.keys[layer].matrices, dtype=torch.float32, device=self.device)
        for path, module in stage.named_modules(prefix=name):
            if self._reads_the_stream(path):
                epsilon = getattr(module, epsilon_name(module))
                setattr(module, epsilon_name(module), epsilon * self._factor.item() ** 2)


def _factor_and_rotation(stream: Map | None) -> tuple[np.float32, Array]:
    [matrix] = stream.matrices if stream else [np.eye(1)]
    factor = np.linalg.norm(matrix) / np.sqrt(len(matrix))
    return np.float32(factor), (matrix / factor).astype(np.float32)


def basis_of(reference: Reference) -> Basis:
    return reference.basis if isinstance(reference, Rebased) else Basis()


def floats_for(reference: Reference, floats: str) -> str:
    """The arithmetic whose noise is allowed for. A map that was fitted is no more exact than fp16."""
    return "float16" if basis_of(reference).is_fitted else floats
