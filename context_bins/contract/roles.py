"""From a signature to a contract. This is the only place that reads meaning into tensor names."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from context_bins.contract.graphs import CachePort, Graph, Kind, Signature
from context_bins.contract.tensors import DYNAMIC, TensorSpec, plain_name
from context_bins.findings import QnnRunnerError

_CACHE = re.compile(r"(?:past|present|new)_(?P<kind>key|value)s?_(?P<layer>\d+)(?:_h(?P<head>\d+))?(?:_in|_out)?")
_HF_CACHE = re.compile(r"(?:past_key_values|present)_(?P<layer>\d+)_(?P<kind>key|value)(?P<head>)")
_SIDE_INPUTS = {
    "mask": re.compile(r"(\w*_)?mask"),
    "cos": re.compile(r"(\w*_)?cos"),
    "sin": re.compile(r"(\w*_)?sin"),
    "positions": re.compile(r"position_ids|positions"),
}
_UNSUPPORTED = {
    r"cache_index|.*nativekvcache.*": "the native (scatter) cache layout",
    r"inputs?_embeds|pixel_values|.*(image|vision|visual).*": "vision or embedding inputs",
    r"swa_.*": "a separate sliding-window cache",
}


@dataclass(frozen=True, order=True)
class _CacheName:
    layer: int
    kind: Kind
    head: int


def cache_name(name: str) -> _CacheName | None:
    plain = plain_name(name).lower()
    if not (found := _CACHE.fullmatch(plain) or _HF_CACHE.fullmatch(plain)):
        return None
    return _CacheName(int(found["layer"]), "key" if found["kind"] == "key" else "value", int(found["head"] or 0))


def side_role(name: str) -> str | None:
    plain = plain_name(name).lower()
    return next((role for role, pattern in _SIDE_INPUTS.items() if pattern.fullmatch(plain)), None)


def refuse_unsupported(signature: Signature) -> None:
    for spec in signature.inputs:
        for pattern, layout in _UNSUPPORTED.items():
            if re.fullmatch(pattern, plain_name(signature.usual_name(spec)).lower()):
                raise QnnRunnerError(
                    f"{signature.path} takes `{spec.name}`: {layout} is not supported. "
                    "Use a text-only export with past_key_N_in and past_value_N_in inputs."
                )
        if side_role(signature.usual_name(spec)) == "mask" and len(spec.shape) != 4:
            raise QnnRunnerError(
                f"{signature.path}: `{spec.name}` has {len(spec.shape)} axes. Only an additive mask of "
                "shape [1, 1, tokens, context] is supported: export the model with one."
            )


def with_shapes(signature: Signature, width: int, context: int) -> Signature:
    """The signature with every dynamic axis given the size that its tensor's role demands."""

    def fixed(spec: TensorSpec, is_input: bool) -> TensorSpec:
        if cache_name(signature.usual_name(spec)):
            time = context - width if is_input else width
            wanted = (1, 1, time, time)
        elif side_role(signature.usual_name(spec)) == "mask":
            wanted = (1, 1, width, context)
        else:
            wanted = (1, 1, width, 1) if len(spec.shape) == 4 else (1, width, 1, 1)
        sizes = zip(spec.shape, wanted, strict=False)
        return replace(spec, shape=tuple(new if old == DYNAMIC else old for old, new in sizes))

    inputs = tuple(fixed(spec, True) for spec in signature.inputs)
    return replace(signature, inputs=inputs, outputs=tuple(fixed(spec, False) for spec in signature.outputs))


def as_dynamic(signature: Signature, graph: Graph) -> Signature:
    """The signature with the axes that depend on the width left open."""
    axes = {spec: port.time_axis for port in graph.cache for spec in (port.past, port.new)}

    def opened(spec: TensorSpec) -> TensorSpec:
        axis = axes.get(spec, len(spec.shape) - 2 if len(spec.shape) > 2 else len(spec.shape) - 1)
        return replace(spec, shape=(*spec.shape[:axis], DYNAMIC, *spec.shape[axis + 1 :]))

    return replace(
        signature, inputs=tuple(map(opened, signature.inputs)), outputs=tuple(map(opened, signature.outputs))
    )


def infer_graph(signature: Signature, shard: int) -> Graph:
    """The contract of one static graph. Its layers keep the numbers that its own names give them."""
    side = {role: spec for spec in signature.inputs if (role := side_role(signature.usual_name(spec)))}
    entry = _only([spec for spec in signature.inputs if spec not in side.values()], "input", signature)
    exit = _only(signature.outputs, "output", signature)
    embeds = entry.encoding is None and np.dtype(entry.dtype).kind in "iu" and len(entry.shape) <= 2
    width = entry.size if embeds else entry.size // entry.shape[-1]
    cache = _cache_ports(signature, width)
    graph = Graph(
        shard=shard,
        width=width,
        context=side["mask"].shape[-1] if "mask" in side else width,
        layers=range(cache[0].layer, cache[-1].layer + 1) if cache else range(0),
        inputs=signature.inputs,
        outputs=signature.outputs,
        entry=entry,
        exit=exit,
        embeds=embeds,
        predicts="logits" in signature.usual_name(exit).lower() or (not embeds and exit.shape[-1] != entry.shape[-1]),
        mask=side.get("mask"),
        cos=side.get("cos"),
        sin=side.get("sin"),
        positions=side.get("positions"),
        cache=cache,
        source=signature.source,
        binary=signature.binary,
    )
    _check(graph, signature)
    return graph


def _only(specs: Sequence[TensorSpec], direction: str, signature: Signature) -> TensorSpec:
    """By elimination: what is not mask, position or cache is the ids, the hidden state or the logits."""
    left = [spec for spec in specs if not cache_name(signature.usual_name(spec))]
    if len(left) != 1:
        names = ", ".join(f"`{spec.name}`" for spec in left[:6]) or "none"
        raise QnnRunnerError(
            f"{signature.path}: expected one {direction} for ids, hidden state or logits beside the mask, "
            f"positions and cache, but found {names}. Say what each is with --rename OLD=NEW "
            "(attention_mask, position_ids_cos, past_key_0_in, ...)."
        )
    return left[0]


def _cache_ports(signature: Signature, width: int) -> tuple[CachePort, ...]:
    past = {key: spec for spec in signature.inputs if (key := cache_name(signature.usual_name(spec)))}
    new = {key: spec for spec in signature.outputs if (key := cache_name(signature.usual_name(spec)))}
    for key in past.keys() ^ new.keys() if past else ():
        raise QnnRunnerError(
            f"{signature.path}: `{(past | new)[key].name}` has no partner: each cache input needs an output "
            "of the same layer and head. Export the graph with both."
        )
    ports = []
    next_head: dict[tuple[int, Kind], int] = defaultdict(int)
    for key, spec in sorted(new.items()):
        axis = _time_axis(key.kind, past.get(key), spec, width, signature)
        first = next_head[key.layer, key.kind]
        next_head[key.layer, key.kind] = last = first + spec.shape[0] * spec.shape[1]
        ports.append(CachePort(key.kind, key.layer, range(first, last), axis, past.get(key), spec))
    return tuple(ports)


def _time_axis(kind: Kind, past: TensorSpec | None, new: TensorSpec, width: int, signature: Signature) -> int:
    # Keys are stored transposed unless the shapes say otherwise.
    for axis in (3, 2) if kind == "key" else (2, 3):
        if len(new.shape) != 4 or new.shape[axis] != width:
            continue
        if past is None or past.shape[5 - axis] == new.shape[5 - axis]:
            return axis
    raise QnnRunnerError(
        f"{signature.path}: `{new.name}` is {list(new.shape)}, but a cache output needs four axes and "
        f"only the {width} new token(s). Export the graph so that it returns the new rows alone."
    )


def _check(graph: Graph, signature: Signature) -> None:
    if graph.cache and not (graph.mask and ((graph.cos and graph.sin) or graph.positions)):
        raise QnnRunnerError(
            f"{signature.path} has layers but no attention_mask, or neither position_ids nor "
            "position_ids_cos and position_ids_sin. Export it with those inputs."
        )
    for port in graph.cache:
        if (port.past.shape[port.time_axis] if port.past else 0) != graph.slots:
            raise QnnRunnerError(
                f"{signature.path}: the mask has {graph.context} columns for {graph.width} new token(s), which "
                f"does not fit `{(port.past or port.new).name}`. Export it with a past of {graph.slots} slots."
            )
    exact = (graph.entry if graph.embeds else None, graph.positions)
    for spec in (*graph.inputs, *graph.outputs):
        if np.dtype(spec.dtype).kind != "f" and spec.encoding is None and spec not in exact:
            raise QnnRunnerError(
                f"{signature.path}: `{spec.name}` is {spec.dtype} but has no scale and zero point. "
                "Put the JSON from qnn-context-binary-utility beside a binary, or keep an ONNX file's Q/DQ nodes."
            )
