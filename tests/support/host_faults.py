"""Mistakes that an app makes. Each gives the habits of an `App`, and the shard where it first acts."""

import math
from dataclasses import replace

import numpy as np

from context_bins.model.settings import model_settings


def _spread(random, low, high):
    return math.exp(random.uniform(math.log(low), math.log(high))) ** random.choice([-1, 1])


def _is_decoding(call):
    return call.part.width == 1


def _other_rope(subject, **changes):
    rope = replace(model_settings(subject.checkpoint).rope, **changes)
    return {"on_positions": lambda call: setattr(call, "frequencies", rope.frequencies(len(call.frequencies), 0))}


def rope_theta(random, subject):
    theta = model_settings(subject.checkpoint).rope.rope_theta * _spread(random, 1.001, 100)
    return _other_rope(subject, rope_theta=theta)


def rope_scaling(random, subject):
    rope, factor = model_settings(subject.checkpoint).rope, _spread(random, 1.01, 8)
    if rope.rope_type == "default":
        return _other_rope(subject, rope_type="linear", factor=max(factor, 1 / factor))
    return _other_rope(subject, **[{"rope_type": "default"}, {"factor": rope.factor * factor}][random.integers(2)])


def rope_pairing(*_):
    return {
        "on_positions": lambda call: setattr(
            call, "frequencies", np.repeat(call.frequencies, 2)[: len(call.frequencies)]
        )
    }


def rope_swapped(*_):
    def swap(call):
        call.cos, call.sin = call.sin, call.cos

    return {"on_real": swap}


def position_offset(random, _):
    kind, shift, first = random.integers(3), random.choice([-1, 1, 5, 19]), []

    def miscount(call):
        if _is_decoding(call):
            first.append(call.positions[0])
            call.positions = [call.positions + shift, call.positions - first[0], call.positions * 0 + first[0]][kind]

    return {"on_positions": miscount}


def mask_encoding(random, subject):
    opened, blocked = [(0, -1), (-100, 0), (-100, -100), (1, 0)][random.integers(3 if subject.quantized else 4)]
    return {"on_real": lambda call: setattr(call, "mask", np.where(call.mask == 0, opened, blocked))}


def mask_weak(random, _):
    return {"blocked": -random.uniform(2.5, 14)}


def mask_alignment(random, _):
    kind = random.integers(4)

    def misalign(call):
        past, new = call.mask[:, : call.slots], call.mask[:, call.slots :]
        if kind == 0:  # not causal
            new[np.ix_(call.rows, call.rows)] = 0
        elif kind == 1 and _is_decoding(call):  # for a cache that is filled from the other side
            past[:] = past[:, ::-1].copy()
        elif kind == 2 and _is_decoding(call):  # not advanced
            past[:, call.filled[-1]] = call.app.blocked
        elif kind == 3 and _is_decoding(call):
            past[:] = 0

    return {"on_real": misalign}


def _in_one_shard(random, subject, change, hook="on_real", first=1):
    shard = int(random.integers(first, len(subject.graphs) + 1))
    return {"shard": shard, hook: lambda call: change(call) if call.shard == shard else None}


def kv_swapped(random, subject):
    def swap(call):
        call.past = {(kind, *at): call.past["value" if kind == "key" else "key", *at] for kind, *at in call.past}

    def swap_bytes(call):
        before = dict(call.native)
        for name in (name for name in before if name.startswith("past_key")):
            twin = name.replace("key", "value")
            call.native[name], call.native[twin] = (before[n].swapaxes(2, 3).copy() for n in (twin, name))

    return _in_one_shard(random, subject, *[(swap,), (swap_bytes, "on_native")][random.integers(2)])


def kv_transposed(random, subject):
    def store_like_values(call):
        for name in (name for name in call.native if name.startswith("past_key")):
            call.native[name] = call.native[name].swapaxes(2, 3).reshape(call.native[name].shape)

    return _in_one_shard(random, subject, store_like_values, "on_native")


def kv_shifted(random, subject):
    kind, shift = random.integers(3), random.choice([-2, -1, 1, 3])

    def move(call):
        for key, rows in call.past.items() if _is_decoding(call) else ():
            if kind == 2:  # a hole before the newest row
                rows[:, (call.filled[-1] + 1) % call.slots], rows[:, call.filled[-1]] = (
                    rows[:, call.filled[-1]].copy(),
                    0,
                )
            else:
                call.past[key] = np.roll(rows, *[(shift, 1), (np.sign(shift), 2)][kind])

    return _in_one_shard(random, subject, move)


def kv_stale(random, subject):
    kind, frozen = random.integers(2), {}

    def forget(call):
        for key, rows in call.past.items() if _is_decoding(call) else ():
            call.past[key] = frozen.setdefault(key, rows) if kind else rows * 0

    return _in_one_shard(random, subject, forget)


def kv_order(random, subject):
    by_layer = random.integers(2)

    def mix(call):
        keys, before = sorted(call.past), dict(call.past)
        for kind, layer, head in keys:
            if by_layer:
                layers = sorted({key[1] for key in keys})
                call.past[kind, layer, head] = before[kind, layers[layers.index(layer) - 1], head]
            else:
                heads = sorted({key[2] for key in keys})
                call.past[kind, layer, head] = np.roll(before[kind, layer, heads[head - 1]], 1, axis=0)

    return (
        _in_one_shard(random, subject, mix) if not by_layer or min(len(g.layers) for g in subject.graphs) > 1 else None
    )


def encoding_mismatch(random, subject):
    factor = _spread(random, 1.01, 2)

    def pass_bytes(call):
        call.native[call.part.entry] = call.sent

    def wrong_scale(call):
        call.past = {key: rows * factor for key, rows in call.past.items()}

    if subject.quantized:
        return _in_one_shard(random, subject, *[(pass_bytes, "on_native", 2), (wrong_scale,)][random.integers(2)])


def dtype_mismatch(random, subject):
    def zero_ids(call):
        if call.shard == 1:
            call.native["input_ids"] = call.native["input_ids"] * 0

    def half_bytes(call):
        call.native[call.part.entry] = call.entry.astype(np.float16).view(np.uint16)[None]

    if subject.quantized and random.integers(2):
        return _in_one_shard(random, subject, half_bytes, "on_native", 2)
    return {"on_fed": zero_ids}


def shard_order(random, subject):
    order, shard = [([0, 2, 1, 3], 2), ([0, 1, 3], 4), ([0, 2, 3], 3)][random.integers(3)]
    if len(subject.graphs) == 4:
        return {"shard": shard, "order": lambda parts: [parts[index] for index in order]}


def logits_row(_, subject):
    habits = {"shard": len(subject.graphs), "on_logits": lambda call: setattr(call, "row", -1), "pad_left": False}
    return None if subject.legacy else habits


def noisy_input(random, subject):
    share, in_cache = _spread(random, 1.01, 1.5) - 1, random.integers(2)

    def disturb(call):
        if in_cache:
            call.past = {key: rows * (1 + share * random.normal(size=rows.shape)) for key, rows in call.past.items()}
        else:
            call.entry = call.entry * (1 + share * random.normal(size=call.entry.shape))

    return _in_one_shard(random, subject, disturb, first=2)


FAULTS = {
    plant.__name__.replace("_", "-"): plant
    for plant in (
        *(rope_theta, rope_scaling, rope_pairing, rope_swapped, position_offset),
        *(mask_encoding, mask_weak, mask_alignment),
        *(kv_swapped, kv_transposed, kv_shifted, kv_stale, kv_order),
        *(encoding_mismatch, dtype_mismatch, shard_order, logits_row),
    )
}
