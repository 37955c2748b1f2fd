"""From a signature to a contract."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from context_bins.contract import names
from context_bins.contract.graphs import (
    GLOBAL,
    GROUP_NAMES,
    SLIDING,
    CachePort,
    Encoder,
    Graph,
    GroupName,
    Kind,
    Signature,
    StateGroup,
    StatePort,
    UpdateRule,
    input_roles,
)
from context_bins.contract.names import CacheName, Side
from context_bins.contract.tables import Lookup, TableRole
from context_bins.contract.tensors import DYNAMIC, TensorSpec, plain_name
from context_bins.findings import QnnRunnerError

_OF_A_GROUP: tuple[Side, ...] = ("mask", "cos", "sin", "index")
_TABLES: tuple[TableRole, ...] = ("embedding", "per-layer embedding")

Sides = Mapping[tuple[Side, GroupName], TensorSpec]


def refuse_unsupported(signature: Signature) -> None:
    for spec in signature.inputs:
        if what := names.unsupported_input(signature.usual_name(spec)):
            raise QnnRunnerError(
                f"{signature.path} takes `{spec.name}`: {what} is not supported. "
                "Give static graphs in AI Hub's layout, such as `export` writes."
            )
        if names.side_role(signature.usual_name(spec)) == "mask" and len(spec.shape) != 4:
            raise QnnRunnerError(
                f"{signature.path}: `{spec.name}` has {len(spec.shape)} axes. That is read only in an ONNX file with "
                "dynamic shapes. Export the model so, or with an additive mask of shape [1, 1, tokens, context]."
            )


def with_shapes(signature: Signature, width: int, context: int, window: int | None = None) -> Signature:
    """The signature with every dynamic axis given the size that its tensor's role demands."""
    scatters = ("index", GLOBAL) in _sides(signature)

    def fixed(spec: TensorSpec, is_input: bool) -> TensorSpec:
        name = signature.usual_name(spec)
        slots = min(window or context, context - width) if names.group_name(name) == SLIDING else context - width
        if cache := names.cache_name(name):
            time = (context if scatters else slots) if is_input and not cache.is_output else width
            wanted = (1, 1, time, time)
        elif names.side_role(name) == "mask":
            wanted = (1, 1, width, slots + width)
        elif names.side_role(name) in ("cos", "sin") and len(spec.shape) == 4:
            wanted = (1, 1, width, 1)
        else:
            wanted = (1, width, 1, 1)
        sizes = zip(spec.shape, wanted, strict=False)
        return replace(spec, shape=tuple(new if old == DYNAMIC else old for old, new in sizes))

    inputs = tuple(fixed(spec, True) for spec in signature.inputs)
    return replace(signature, inputs=inputs, outputs=tuple(fixed(spec, False) for spec in signature.outputs))


def as_dynamic(signature: Signature, graph: Graph) -> Signature:
    """The signature with the axes that depend on the width or the context left open."""
    time_axes = {spec: port.time_axis for port in graph.cache for spec in (port.past, port.new)}

    def opened(spec: TensorSpec) -> TensorSpec:
        name = signature.usual_name(spec)
        role, cache = names.side_role(name), names.cache_name(name)
        if cache:
            axes = [time_axes.get(spec, 3 if cache.is_transposed else 2)]
        elif role == "index" or names.state_name(name) or (role == "zeros" and spec.dtype != "bool"):
            axes = []
        elif role == "mask":
            axes = [2, 3]
        else:
            axes = [2] if role in ("cos", "sin") and len(spec.shape) == 4 else [min(1, len(spec.shape) - 1)]
        return replace(spec, shape=tuple(DYNAMIC if axis in axes else size for axis, size in enumerate(spec.shape)))

    return replace(
        signature, inputs=tuple(map(opened, signature.inputs)), outputs=tuple(map(opened, signature.outputs))
    )


def stream_tensors(signature: Signature, specs: Sequence[TensorSpec]) -> list[TensorSpec]:
    """By elimination: what is no mask, position, cache or state is the tokens, a hidden state or the logits."""
    usual = {spec: signature.usual_name(spec) for spec in specs}
    left = [spec for spec in specs if not (names.cache_name(usual[spec]) or names.state_name(usual[spec]))]
    return [spec for spec in left if spec in signature.outputs or names.side_role(usual[spec]) in (None, "embedding")]


def infer_graph(signature: Signature, shard: int) -> Graph:
    """The contract of one static graph. Its layers keep the numbers that its own names give them."""
    sides = _sides(signature)
    entry, *further_inputs = _main_first(signature, signature.inputs, "input")
    exit, *carried_out = _main_first(signature, signature.outputs, "output")
    ids = next(filter(_holds_ids, (entry, *further_inputs)), None)
    takes_ids = ids == entry
    width = entry.size if takes_ids else entry.size // entry.shape[-1]
    fed = {role: spec for role in _TABLES if (spec := sides.get((role, GLOBAL)))}
    lookups = tuple(Lookup(role, spec) for role, spec in fed.items() if plain_name(spec.name) not in signature.handed)
    embeds = takes_ids or any(lookup.spec == entry for lookup in lookups)
    own = [entry, ids, *(lookup.spec for lookup in lookups)]
    cache, borrowed = _cache_ports(signature, width)
    states = _state_ports(signature)
    layers = [port.layer for port in cache] + [port.layer for port in states]
    groups = _groups(sides, width)
    for_images = [spec for spec in signature.inputs if names.side_role(signature.usual_name(spec)) == "zeros"]
    is_wider = not takes_ids and exit.shape[-1] != entry.shape[-1]
    predicts = "logits" in signature.usual_name(exit).lower() or is_wider
    graph = Graph(
        shard=shard,
        width=width,
        context=groups[0].mask.shape[-1] if groups else width,
        layers=range(min(layers), max(layers) + 1) if layers else range(0),
        inputs=signature.inputs,
        outputs=signature.outputs,
        entry=entry,
        exit=exit,
        embeds=embeds,
        predicts=predicts,
        groups=groups,
        positions=sides.get(("positions", GLOBAL)),
        cache=cache,
        source=signature.source,
        binary=signature.binary,
        ids=ids,
        has_final_norm=predicts,
        states=states,
        lookups=lookups,
        deepstack=(deepstack := _deepstack(signature, signature.inputs)),
        image_flags=next((spec for spec in for_images if spec not in deepstack.values()), None),
        carried_in=tuple(
            spec for spec in dict.fromkeys((*further_inputs, *fed.values(), *borrowed)) if spec not in own
        ),
        carried_out=tuple(carried_out),
        widest_cache=(max((p.heads.stop for p in cache), default=0), max((p.head_size for p in cache), default=0)),
        exit_is_a_sum=names.is_a_sum(exit.name),
        exit_alias=signature.aliases.get(exit.name),
    )
    _check(graph, signature)
    return graph


def infer_encoder(signature: Signature) -> Encoder:
    inputs = {names.encoder_role(signature.usual_name(spec)): spec for spec in signature.inputs}
    deepstack = tuple(_deepstack(signature, signature.outputs).values())
    rows = [spec for spec in signature.outputs if spec not in deepstack]
    is_static = all(DYNAMIC not in spec.shape for spec in (*signature.inputs, *signature.outputs))
    if None in inputs or "pixels" not in inputs or len(rows) != 1 or not is_static:
        raise QnnRunnerError(
            f"{signature.path.name} is no image encoder in AI Hub's layout, which takes pixel_values of one size and "
            "gives their rows."
        )
    width = rows[0].size // rows[0].shape[-1]
    return Encoder(
        shard=0,
        width=width,
        context=width,
        layers=range(0),
        inputs=signature.inputs,
        outputs=signature.outputs,
        entry=inputs.pop("pixels"),
        exit=rows[0],
        embeds=False,
        predicts=False,
        groups=(),
        positions=None,
        cache=(),
        source=signature.source,
        binary=signature.binary and replace(signature.binary, graph_count=1, shares_weights=False),
        carried_out=deepstack,
        constants=tuple((role, spec) for role, spec in inputs.items() if role),
    )


def _deepstack(signature: Signature, specs: Sequence[TensorSpec]) -> dict[int, TensorSpec]:
    by_layer = {names.deepstack_layer(signature.usual_name(spec)): spec for spec in specs}
    return {layer: by_layer[layer] for layer in sorted(layer for layer in by_layer if layer is not None)}


def _holds_ids(spec: TensorSpec) -> bool:
    return spec.encoding is None and np.dtype(spec.dtype).kind in "iu" and len(spec.shape) <= 2


def _sides(signature: Signature) -> Sides:
    usual = {spec: signature.usual_name(spec) for spec in signature.inputs}
    return {(role, names.group_name(name)): spec for spec, name in usual.items() if (role := names.side_role(name))}


def _groups(sides: Sides, width: int) -> tuple[StateGroup, ...]:
    groups = []
    for name in GROUP_NAMES:
        mask, cos, sin, index = (sides.get((role, name)) for role in _OF_A_GROUP)
        if mask:
            update: UpdateRule = "ring" if name == SLIDING else "scatter" if index else "append"
            slots = mask.shape[-1] - (0 if index else width)
            groups.append(StateGroup(name, update, slots, mask, cos, sin, index))
    return tuple(groups)


def _main_first(signature: Signature, specs: Sequence[TensorSpec], direction: str) -> list[TensorSpec]:
    """Of several tensors that cross a cut, the hidden state is the widest that has a row for each token."""
    stream = stream_tensors(signature, specs)
    tokens = _tokens_beside_the_hidden_state(signature, stream)
    left = [spec for spec in stream if spec not in tokens]
    left.sort(key=lambda spec: (len(spec.shape) > 3, -max(spec.shape[-1:] or [0])))
    are_handed_on = all(plain_name(spec.name) in signature.handed for spec in left[1:])
    if not (left and are_handed_on) or any(spec.shape == left[0].shape for spec in left[1:]):
        listed = ", ".join(f"`{spec.name}`" for spec in left[:6]) or "none"
        raise QnnRunnerError(
            f"{signature.path}: expected one {direction} for ids, hidden state or logits beside the mask, "
            f"positions and cache, but found {listed}. Say what each is with --rename OLD=NEW "
            "(attention_mask, position_ids_cos, past_key_0_in, ...)."
        )
    return [*left, *tokens]


def _tokens_beside_the_hidden_state(signature: Signature, stream: Sequence[TensorSpec]) -> list[TensorSpec]:
    """A splitter leaves the ids or embeddings as an input of every part that reads them, if only for their shape."""
    roles = {spec: names.side_role(signature.usual_name(spec)) for spec in stream if spec in signature.inputs}
    tokens = [spec for spec, role in roles.items() if role == "embedding" or _holds_ids(spec)]
    has_hidden_state = any(plain_name(spec.name) in signature.handed for spec in stream if spec not in tokens)
    return tokens if has_hidden_state else []


def _cache_ports(signature: Signature, width: int) -> tuple[tuple[CachePort, ...], list[TensorSpec]]:
    """The graph's own, and the inputs through which it reads the cache of an earlier shard's layers."""
    inputs = [(key, spec) for spec in signature.inputs if (key := names.cache_name(signature.usual_name(spec)))]
    lent = {key for key, _ in inputs if key.is_output}
    past = {key: spec for key, spec in inputs if key not in lent}
    new = {key: spec for spec in signature.outputs if (key := names.cache_name(signature.usual_name(spec)))}
    for key in past.keys() ^ new.keys() if past else ():
        raise QnnRunnerError(
            f"{signature.path}: `{(past | new)[key].name}` has no partner: each cache input needs an output "
            "of the same layer and head. Export the graph with both."
        )
    ports = []
    next_head: dict[tuple[int, Kind], int] = defaultdict(int)
    for key in sorted(new):
        spec = new[key]
        axis = _time_axis(key, past.get(key), spec, width, signature)
        first = next_head[key.layer, key.kind]
        next_head[key.layer, key.kind] = last = first + spec.shape[0] * spec.shape[1]
        ports.append(CachePort(key.kind, key.layer, range(first, last), axis, past.get(key), spec, key.group))
    return tuple(ports), [spec for key, spec in inputs if key in lent]


def _state_ports(signature: Signature) -> tuple[StatePort, ...]:
    past, new = (
        {key: spec for spec in specs if (key := names.state_name(signature.usual_name(spec)))}
        for specs in (signature.inputs, signature.outputs)
    )
    for key, spec in (past | new).items():
        if key not in past or key not in new or past[key].shape != new[key].shape:
            raise QnnRunnerError(
                f"{signature.path}: `{spec.name}` has no partner: each state needs an input and an output of one "
                "shape. Export the graph with both."
            )
    return tuple(StatePort(kind, layer, past[layer, kind], new[layer, kind]) for layer, kind in sorted(new))


def _time_axis(key: CacheName, past: TensorSpec | None, new: TensorSpec, width: int, signature: Signature) -> int:
    for axis in (3, 2) if key.is_transposed else (2, 3):
        if len(new.shape) != 4 or new.shape[axis] != width:
            continue
        if past is None or past.shape[5 - axis] == new.shape[5 - axis]:
            return axis
    raise QnnRunnerError(
        f"{signature.path}: `{new.name}` is {list(new.shape)}, but a cache output needs four axes and "
        f"only the {width} new token(s). Export the graph so that it returns the new rows alone."
    )


def _check(graph: Graph, signature: Signature) -> None:
    for port in graph.cache:
        group = next((group for group in graph.groups if group.name == port.group), None)
        if group is None:
            mask = "swa_attention_mask" if port.group == SLIDING else "attention_mask"
            raise QnnRunnerError(
                f"{signature.path} has `{port.new.name}`, but no {mask} for it. Export it with that input."
            )
        if (port.past.shape[port.time_axis] if port.past else 0) != group.slots:
            raise QnnRunnerError(
                f"{signature.path}: the mask has {group.mask.shape[-1]} columns for {graph.width} new token(s), which "
                f"does not fit `{(port.past or port.new).name}`. Export it with a past of {group.slots} slots."
            )
    if strays := set(graph.inputs) - {spec for _, spec in input_roles(graph)}:
        raise QnnRunnerError(
            f"{signature.path}: nothing says what to feed `{min(spec.name for spec in strays)}`. Say what it is with "
            "--rename OLD=NEW, or export the graph without it."
        )
    exact = (graph.ids, graph.positions, graph.index, *graph.zeros)
    for spec in (*graph.inputs, *graph.outputs):
        if np.dtype(spec.dtype).kind != "f" and spec.encoding is None and spec not in exact:
            raise QnnRunnerError(
                f"{signature.path}: `{spec.name}` is {spec.dtype} but has no scale and zero point. "
                "Put the JSON from qnn-context-binary-utility beside a binary, or keep an ONNX file's Q/DQ nodes."
            )
