"""The contract: what each tensor of a graph means. `roles` works it out; everything else only reads it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
import onnx

from context_bins.contract.tensors import Array, TensorSpec
from context_bins.findings import Finding

Kind = Literal["key", "value"]
Edit = Callable[[onnx.ModelProto], None]


@dataclass(frozen=True)
class Source:
    """An ONNX file, and the edits that are made to it each time it is loaded."""

    path: Path
    edits: tuple[Edit, ...] = ()
    encodings: Path | None = None  # AIMET's, if one of the edits applies them
    weight_bits: int | None = None  # the fewest of any matrix, if they are quantized
    weights: int = 0  # how many numbers its constants hold

    def edited(self, edit: Edit) -> "Source":
        return replace(self, edits=(*self.edits, edit))


@dataclass(frozen=True)
class Binary:
    """One graph of a QNN context binary."""

    path: Path
    graph_name: str
    graph_index: int = 0
    graph_count: int = 1
    shares_weights: bool = False
    soc_model: int | None = None
    compiler: str | None = None


@dataclass(frozen=True)
class Signature:
    """A graph as its file describes it, before any tensor has a meaning."""

    path: Path
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    source: Source | None = None
    binary: Binary | None = None
    stands_for_many: bool = False  # the file has graphs of other widths too, which nothing describes
    notes: tuple[Finding, ...] = ()
    aliases: Mapping[str, str] = field(default_factory=dict)  # usual names for tensors that have unusual ones

    def usual_name(self, spec: TensorSpec) -> str:
        return self.aliases.get(spec.name, spec.name)


@dataclass(frozen=True)
class CachePort:
    """The keys or values of some heads of one layer: the past going in and the new rows coming out."""

    kind: Kind
    layer: int
    heads: range
    time_axis: int
    past: TensorSpec | None
    new: TensorSpec

    @property
    def head_size(self) -> int:
        return self.new.shape[5 - self.time_axis]

    def to_rows(self, tensor: Array) -> Array:
        """The port's layout -> [heads, time, head size]."""
        stacked = tensor.reshape(len(self.heads), *tensor.shape[2:])
        return stacked.swapaxes(1, 2) if self.time_axis == 3 else stacked

    def from_rows(self, rows: Array) -> Array:
        stacked = rows.swapaxes(1, 2) if self.time_axis == 3 else rows
        return np.ascontiguousarray(stacked).reshape(*self.new.shape[:2], *stacked.shape[1:])


@dataclass(frozen=True, eq=False)
class Graph:
    """One shard at one width (tokens per call) and context."""

    shard: int
    width: int
    context: int
    layers: range
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    entry: TensorSpec  # token ids if `embeds`, else the hidden state
    exit: TensorSpec  # logits if `predicts`, else the hidden state
    embeds: bool
    predicts: bool
    mask: TensorSpec | None
    cos: TensorSpec | None
    sin: TensorSpec | None
    positions: TensorSpec | None
    cache: tuple[CachePort, ...]  # by layer, keys before values, then by head
    source: Source | None
    binary: Binary | None

    @property
    def kind(self) -> str:
        return "token" if self.width == 1 else "prompt"

    @property
    def slots(self) -> int:
        """How many earlier tokens the cache inputs hold."""
        return self.context - self.width

    @property
    def exit_rows(self) -> int:
        """`width`, or 1 where a prompt graph gives the logits of its last row only."""
        return self.exit.size // self.exit.shape[-1]

    @property
    def label(self) -> str:
        return f"the {self.kind} graph of shard {self.shard}"


@dataclass(frozen=True, eq=False)
class Pipeline:
    """The graphs of one width and context, in shard order. One pass through them is a step."""

    graphs: tuple[Graph, ...]

    @cached_property
    def width(self) -> int:
        return self.graphs[0].width

    @cached_property
    def context(self) -> int:
        return max(graph.context for graph in self.graphs)

    @cached_property
    def slots(self) -> int:
        return self.context - self.width

    @cached_property
    def pads_left(self) -> bool:
        """With logits for the last row only, the last real token has to sit there."""
        return self.graphs[-1].exit_rows < self.width


def input_roles(graph: Graph) -> list[tuple[str, TensorSpec]]:
    roles = [
        ("ids" if graph.embeds else "hidden", graph.entry),
        ("mask", graph.mask),
        ("cos", graph.cos),
        ("sin", graph.sin),
        ("positions", graph.positions),
        *((port.kind, port.past) for port in graph.cache),
    ]
    return [(role, spec) for role, spec in roles if spec]


def output_roles(graph: Graph) -> list[tuple[str, TensorSpec]]:
    return [("logits" if graph.predicts else "hidden", graph.exit), *((port.kind, port.new) for port in graph.cache)]
