"""The contract: what each tensor of a graph means. `roles` works it out; everything else only reads it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Final, Literal

import numpy as np
import onnx

from context_bins.contract.images import Images
from context_bins.contract.tables import Lookup
from context_bins.contract.tensors import Array, TensorSpec, plain_name
from context_bins.findings import Finding

Kind = Literal["key", "value"]
StateKind = Literal["conv", "recurrent"]  # a convolution's last inputs, or what a scan has summed up
GroupName = Literal["global", "sliding"]  # of the layers that attend to all earlier tokens, or to a window of them
GLOBAL: Final = "global"
SLIDING: Final = "sliding"
GROUP_NAMES: tuple[GroupName, ...] = (GLOBAL, SLIDING)
# How a call's new rows get into the state:
#   append:  the host writes token t into slot t.
#   ring:    the host writes token t into slot t modulo the number of slots.
#   scatter: as append, and the graph first writes its rows into its own copy, from the slot `index` on.
UpdateRule = Literal["append", "ring", "scatter"]
Edit = Callable[[onnx.ModelProto], None]


@dataclass(frozen=True)
class Arithmetic:
    """What a graph computes with. None stands for floats."""

    floats: Literal["float32", "float16"] = "float32"
    weight_bits: int | None = None  # the fewest of any matrix or table
    activation_bits: int | None = None  # the most of any tensor that is quantized
    unread: frozenset[str] = frozenset()  # operators whose weights are packed in a way that is not known


def precision_name(weight_bits: int, activation_bits: int | None, floats: str) -> str:
    """Such as w4a16, or w4fp32 where only the weights are quantized."""
    return f"w{weight_bits}a{activation_bits}" if activation_bits else f"w{weight_bits}fp{floats[-2:]}"


@dataclass(frozen=True)
class Source:
    """An ONNX file, and the edits that are made to it each time it is loaded."""

    path: Path
    edits: tuple[Edit, ...] = ()
    encodings: Path | None = None  # AIMET's, if one of the edits applies them
    arithmetic: Arithmetic = Arithmetic()
    weights: int = 0  # how many numbers its constants hold
    weight_files: tuple[Path, ...] = ()  # that hold those which are not in the file itself
    operators: frozenset[str] = frozenset()
    depth: int = 0  # how many attentions follow one another in it

    @property
    def weight_bits(self) -> int | None:
        return self.arithmetic.weight_bits

    def edited(self, edit: Edit) -> "Source":
        return replace(self, edits=(*self.edits, edit))


@dataclass(frozen=True)
class WeightsFile:
    """Weights with no graph, which their runtime builds by itself."""

    path: Path
    block: int  # a matrix's inputs are rounded to 8 bits, with a step for so many of them. 1 where they stay floats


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
    wrapper: Source | None = None  # an ONNX graph that is run as it is: it calls binaries, or is meant for the CPU
    program: Path | None = None  # the user's file, if `path` was cut out of that
    own_names: tuple[tuple[str, str], ...] = ()  # of the tensors that were renamed: ours, and the binary's

    @property
    def given_path(self) -> Path:
        return self.program or self.path

    def as_named_inside(self, specs: tuple[TensorSpec, ...]) -> tuple[TensorSpec, ...]:
        names = dict(self.own_names)
        return tuple(replace(spec, name=names.get(spec.name, spec.name)) for spec in specs)


@dataclass(frozen=True)
class Signature:
    """A graph as its file describes it, before any tensor has a meaning."""

    path: Path
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    source: Source | None = None
    binary: Binary | None = None
    stands_for_many: bool = False  # its shapes may be those of another graph of the same file
    handed: frozenset[str] = frozenset()  # the plain names that one file of the bundle gives and another takes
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
    group: GroupName = GLOBAL

    @cached_property
    def head_size(self) -> int:
        return self.new.shape[5 - self.time_axis]

    def to_rows(self, tensor: Array) -> Array:
        """The port's layout -> [heads, time, head size]."""
        stacked = tensor.reshape(len(self.heads), *tensor.shape[2:])
        return stacked.swapaxes(1, 2) if self.time_axis == 3 else stacked

    def from_rows(self, rows: Array) -> Array:
        stacked = rows.swapaxes(1, 2) if self.time_axis == 3 else rows
        return np.ascontiguousarray(stacked).reshape(*self.new.shape[:2], *stacked.shape[1:])


@dataclass(frozen=True)
class StatePort:
    """One state of a recurrent layer. It is zero at the start, and each call's output replaces it whole."""

    kind: StateKind
    layer: int
    past: TensorSpec
    new: TensorSpec

    @property
    def role(self) -> str:
        return f"{self.kind} state"

    def __str__(self) -> str:
        return f"the {self.role} of layer {self.layer}"


@dataclass(frozen=True)
class StateGroup:
    """What some layers share: a mask, RoPE tables, the length of their state and the rule that updates it.

    The mask's columns are the slots and then the call's own rows, unless there is an `index`. Then they are the slots
    alone, and the graph first writes its rows into them, from that slot on.
    """

    name: GroupName
    update: UpdateRule
    slots: int
    mask: TensorSpec
    cos: TensorSpec | None
    sin: TensorSpec | None
    index: TensorSpec | None = None


@dataclass(frozen=True, eq=False)
class Graph:
    """One shard at one width (tokens per call) and context."""

    shard: int
    width: int
    context: int
    layers: range
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    entry: TensorSpec  # tokens if `embeds`, as ids or as the rows of a lookup; else the hidden state
    exit: TensorSpec  # logits if `predicts`, else the hidden state
    embeds: bool
    predicts: bool
    groups: tuple[StateGroup, ...]  # the global one first
    positions: TensorSpec | None
    cache: tuple[CachePort, ...]  # by layer, keys before values, then by head
    source: Source | None
    binary: Binary | None
    ids: TensorSpec | None = None  # the entry, or an input that a later shard takes beside the hidden state
    has_final_norm: bool = False
    states: tuple[StatePort, ...] = ()  # by layer. A row goes into them if its own entry in the mask is open
    lookups: tuple[Lookup, ...] = ()
    deepstack: Mapping[int, TensorSpec] = field(default_factory=dict)  # by layer: added to an image's rows after it
    image_flags: TensorSpec | None = None  # marks those rows. Then the deepstack inputs hold them alone, from row 0 on
    images: Images | None = None  # those of the conversation at hand
    carried_in: tuple[TensorSpec, ...] = ()  # what an earlier shard has under the same name, beside the hidden state
    carried_out: tuple[TensorSpec, ...] = ()
    exit_is_a_sum: bool = False  # it is cut at the layer's last addition, before any factor that follows
    exit_alias: str | None = None  # what the user calls it
    widest_cache: tuple[int, int] = (0, 0)  # the most heads, and the most channels a head, of any of its layers
    knows_its_layers: bool = True  # layers without a cache of their own leave no mark on a binary's tensors
    parts: tuple["Graph", ...] = ()  # the shards that it stands for, where nothing shows what passes between them
    weights_file: WeightsFile | None = None  # in place of a source and a binary

    @property
    def mask(self) -> TensorSpec | None:
        """This and the next few are the first group's. `by_group` has the others'."""
        return self.groups[0].mask if self.groups else None

    @property
    def cos(self) -> TensorSpec | None:
        return self.groups[0].cos if self.groups else None

    @property
    def sin(self) -> TensorSpec | None:
        return self.groups[0].sin if self.groups else None

    @property
    def index(self) -> TensorSpec | None:
        return self.groups[0].index if self.groups else None

    @property
    def group_name(self) -> GroupName:
        return self.groups[0].name if self.groups else GLOBAL

    @property
    def update(self) -> UpdateRule:
        return self.groups[0].update if self.groups else "append"

    @cached_property
    def by_group(self) -> dict[GroupName, "Graph"]:
        """For each group, the graph as if it had that group alone."""
        if len(self.groups) < 2:
            return {self.group_name: self}
        ports = {name: tuple(port for port in self.cache if port.group == name) for name in GROUP_NAMES}
        return {group.name: replace(self, groups=(group,), cache=ports[group.name]) for group in self.groups}

    def group_of(self, layer: int) -> "Graph":
        return self.by_group[next(port.group for port in self.cache if port.layer == layer)]

    def part_with(self, layer: int) -> "Graph":
        """The real shard's graph: itself, unless it stands for several."""
        return next((part for part in self.parts if layer in part.layers), self)

    @property
    def zeros(self) -> tuple[TensorSpec, ...]:
        """The inputs that hold nothing while there is only text."""
        return (*filter(None, [self.image_flags]), *self.deepstack.values())

    @property
    def entry_lookup(self) -> Lookup | None:
        return next((lookup for lookup in self.lookups if lookup.spec == self.entry), None)

    @property
    def kind(self) -> str:
        return "token" if self.width == 1 else "prompt"

    @property
    def slots(self) -> int:
        """How many earlier tokens the cache inputs hold."""
        return self.groups[0].slots if self.groups else self.room

    @property
    def room(self) -> int:
        """How many tokens may come before a call."""
        return self.context - self.width

    @property
    def columns(self) -> int:
        """Of a mask that has the slots and then the call's own rows."""
        return self.slots + self.width

    @property
    def exit_rows(self) -> int:
        """`width`, or 1 where a prompt graph gives the logits of its last row only."""
        return self.exit.size // self.exit.shape[-1]

    @property
    def label(self) -> str:
        return f"the {self.kind} graph of shard {self.shard}"

    @property
    def title(self) -> str:
        """As the subject of a sentence."""
        return "The model as a whole" if self.parts else f"Shard {self.shard}"


@dataclass(frozen=True, eq=False)
class Encoder(Graph):
    """Shard 0. Its entry is one picture and its exit `width` rows. It carries the deepstack rows out."""

    constants: tuple[tuple[str, TensorSpec], ...] = ()  # inputs that depend on the picture's size alone, by role

    @property
    def results(self) -> tuple[TensorSpec, ...]:
        return self.exit, *self.carried_out

    @property
    def kind(self) -> str:
        return "image"

    @property
    def label(self) -> str:
        return "the image encoder"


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

    @cached_property
    def has_states(self) -> bool:
        return any(graph.states for graph in self.graphs)

    @property
    def label(self) -> str:
        chunk = f"chunk {self.width} and " if self.width > 1 else ""
        return f"the {self.graphs[0].kind} graphs of {chunk}context {self.context}"

    def giver(self, taker: Graph, spec: TensorSpec) -> tuple[Graph, TensorSpec] | None:
        """Of a carried input: the shard that gives it, or that owns it as a cache input, and its tensor."""
        for graph in reversed(self.graphs[: taker.shard - 1]):
            for given in (*graph.outputs, *(port.past for port in graph.cache if port.past)):
                if plain_name(given.name) == plain_name(spec.name):
                    return graph, given
        return None


def kept_inputs(graph: Graph) -> list[TensorSpec]:
    """Those that hold what earlier calls gave: the cache, and recurrent states."""
    return [*(port.past for port in graph.cache if port.past), *(port.past for port in graph.states)]


def input_roles(graph: Graph) -> list[tuple[str, TensorSpec]]:
    if isinstance(graph, Encoder):
        return [("pixels", graph.entry), *graph.constants]
    roles: list[tuple[str, TensorSpec | None]] = [(lookup.role, lookup.spec) for lookup in graph.lookups]
    roles[:0] = [("hidden", None if graph.embeds else graph.entry), ("ids", graph.ids)]
    for group in graph.groups:
        kind = "" if group.name == GLOBAL else f"{group.name} "
        roles += [(f"{kind}mask", group.mask), (f"{kind}cos", group.cos), (f"{kind}sin", group.sin)]
        roles.append(("index", group.index))
    roles.append(("positions", graph.positions))
    roles += [("zeros", spec) for spec in graph.zeros]
    roles += [("carried", spec) for spec in graph.carried_in]
    roles += [(port.kind, port.past) for port in graph.cache]
    roles += [(port.role, port.past) for port in graph.states]
    return [(role, spec) for role, spec in roles if spec]


def output_roles(graph: Graph) -> list[tuple[str, TensorSpec]]:
    if isinstance(graph, Encoder):
        return [("image rows", graph.exit), *(("deepstack", spec) for spec in graph.carried_out)]
    carried = [("carried", spec) for spec in graph.carried_out]
    cache = [(port.kind, port.new) for port in graph.cache]
    states = [(port.role, port.new) for port in graph.states]
    return [("logits" if graph.predicts else "hidden", graph.exit), *carried, *cache, *states]
