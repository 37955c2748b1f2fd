"""What the name of a tensor, graph or file says of its role. This is the only place that reads meaning into names."""

import re
from dataclasses import dataclass, field
from typing import Literal

from context_bins.contract.graphs import GLOBAL, SLIDING, GroupName, Kind, StateKind
from context_bins.contract.tensors import plain_name

Side = Literal[
    "mask", "cos", "sin", "positions", "index", "zeros", "embedding", "per-layer embedding", "last slot", "total length"
]

_CACHES = (
    re.compile(
        r"(?P<group>past|present|new|swa)_(?:nativekvcache__)?(?P<kind>key|value)s?_(?P<layer>\d+)"
        r"(?:_h(?P<head>\d+))?(?:_in|(?P<out>_out))?"
    ),
    re.compile(r"(?P<group>past_key_values|present)_(?P<layer>\d+)_(?P<kind>key|value)(?P<head>)(?P<out>)"),
)
_STATE = re.compile(r"(?P<kind>conv|recurrent|ssm)_states?_(?P<layer>\d+)_(in|out)")
_SIDE_INPUTS: dict[Side, str] = {
    "mask": r"(\w*_)?mask",
    "cos": r"(\w*_)?cos",
    "sin": r"(\w*_)?sin",
    "positions": r"position_ids|positions",
    "index": r"cache_index",
    "zeros": r"visual_pos_masks|deepstack_visual_embeds_\d+",
    "embedding": r"inputs?_embeds",
    "per-layer embedding": r"per_layer_inputs",
    "last slot": r"past_seq_len|past_sequence_length|seqlens_k",
    "total length": r"total_seq_len|total_sequence_length",
}
_UNSUPPORTED = {
    r"past_(conv|recurrent|ssm).*|past_key_values_\d+_(conv|recurrent|ssm).*": (
        "a recurrent state in a graph that knows no padding"
    ),
    r"pixel_values.*|image_.*": "an image inside a decoder",
}
_ENCODER_INPUTS = {
    "pixels": r"pixel_values",
    "cos": r"position_ids_cos",
    "sin": r"position_ids_sin",
    "window mask": r"window_attention_mask",
    "mask": r"(full_)?attention_mask",
}
_SHARD_NUMBERS = (
    r"(\d+)[_\- ]?of[_\- ]?\d+",
    r"(?:part|shard|split|sha|processor|generator|prompt|token|(?<![a-z])pp|(?<![a-z])tg)[_\- ]?(\d+)(?![\db])",
)
_VARIANT = re.compile(r"[_.-](b?fp?(?:16|32)|q?u?int\d+\w*|q\d\w*|bnb4|quantized|o\d)$")


@dataclass(frozen=True, order=True)
class CacheName:
    layer: int
    kind: Kind
    head: int
    group: GroupName = field(compare=False)
    is_output: bool = field(compare=False)  # by its name: a later shard may take it as an input
    is_transposed: bool = field(compare=False)  # where shapes leave it open


def cache_name(name: str) -> CacheName | None:
    plain = plain_name(name).lower()
    found = _CACHES[0].fullmatch(plain) or _CACHES[1].fullmatch(plain)
    if found is None:
        return None
    kind: Kind = "key" if found["kind"] == "key" else "value"
    is_transposed = kind == "key" and found.re is _CACHES[0]
    return CacheName(
        int(found["layer"]), kind, int(found["head"] or 0), group_name(name), bool(found["out"]), is_transposed
    )


def state_name(name: str) -> tuple[int, StateKind] | None:
    """The layer, and which of its states."""
    found = _STATE.fullmatch(plain_name(name).lower())
    return None if found is None else (int(found["layer"]), "conv" if found["kind"] == "conv" else "recurrent")


def side_role(name: str) -> Side | None:
    plain = plain_name(name).lower()
    return next((role for role, pattern in _SIDE_INPUTS.items() if re.fullmatch(pattern, plain)), None)


def is_of_an_encoder(stem: str) -> bool:
    return bool(re.search(r"(vision|visual|image|img)[_-]?enc|(?<![a-z])veg(?![a-z])", stem.lower()))


def encoder_role(name: str) -> str | None:
    return next((role for role, pattern in _ENCODER_INPUTS.items() if re.fullmatch(pattern, name.lower())), None)


def deepstack_layer(name: str) -> int | None:
    """After which it is added."""
    found = re.fullmatch(r"deepstack_visual_embeds_(\d+)", plain_name(name).lower())
    return int(found[1]) if found else None


def group_name(name: str) -> GroupName:
    return SLIDING if name.lower().startswith("swa_") else GLOBAL


def unsupported_input(name: str) -> str | None:
    """What it is, in words."""
    plain = plain_name(name).lower()
    return next((what for pattern, what in _UNSUPPORTED.items() if re.fullmatch(pattern, plain)), None)


def is_a_sum(name: str) -> bool:
    """Whether an exporter has named the tensor after the addition that gives it."""
    return bool(re.search(r"(^|_)add(_\d+|_output_0)?$", plain_name(name).lower()))


def shard_number(name: str) -> int | None:
    numbers = next((found for pattern in _SHARD_NUMBERS if (found := re.findall(pattern, name.lower()))), None)
    return int(numbers[-1]) if numbers else None


def variant_of(stem: str) -> str:
    """Of a file such as model_q4f16.onnx. The plain one is the float export."""
    found = _VARIANT.search(stem.lower())
    return found[1] if found else "fp32"


def without_variant(stem: str) -> str:
    return _VARIANT.sub("", stem.lower())


def graph_kind(name: str) -> str | None:
    found = re.search(r"(token|(?<![a-z])tg(?![a-z])|ar1(?!\d))|prompt|(?<![a-z])pp(?![a-z])|ar\d+", name.lower())
    return None if found is None else "token" if found[1] else "prompt"


def graph_sizes(name: str) -> tuple[int | None, int | None]:
    """The width and the context, as far as a name such as prompt_ar128_cl4096_1_of_3 gives them."""
    width, context = (re.search(rf"(?<![a-z]){key}(\d+)", name) for key in ("ar", "cl"))
    return int(width[1]) if width else 1 if graph_kind(name) == "token" else None, int(context[1]) if context else None


def layer_in(name: str) -> int | None:
    """Of a hidden state that is named after the layer which gives it."""
    found = re.search(r"layers_(\d+)", plain_name(name))
    return int(found[1]) if found else None
