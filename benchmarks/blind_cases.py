"""Faults that a model wrote without seeing the diagnosis code, each with its truth."""

import re
from collections import namedtuple

import numpy as np
from onnx import numpy_helper

from benchmarks.blind_host import MASK, App, by_time

# A truth lists every step or shard that is a fair answer. A case with no truths is healthy.
Truth = namedtuple("Truth", "origin cause steps shards layer")
Case = namedtuple("Case", "name truths app export")
PROMPT = [1, 36, 87, 86, 75, 116, 67, 80, 79, 23, 87, 73, 97, 16, 23, 39, 109, 60, 67]
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def host(cause, step, shard):
    return Truth("host", cause, np.ravel(step).tolist(), np.ravel(shard).tolist(), None)


def graph(cause, shard, layer, step=0):
    return Truth("graph", cause, [step], [shard], layer)


def case(name, *truths, export=None, **app):
    return Case(name, truths, app, export)


def theta(base):
    return lambda a: np.outer(a.positions(), base ** -np.linspace(0, 1, len(a.frequencies), endpoint=False))


def pair_tables(a):
    """Tables built as c0 c0 c1 c1 ..., of which the first half is copied."""
    return [table.repeat(2, axis=1)[:, : table.shape[1]] for table in App.tables(a)]


def swapped_tables(a):
    return App.tables(a)[::-1]


def decode_at(position):
    return lambda a: np.array([position(a)]) if a.width == 1 else App.positions(a)


def not_causal(a):
    return App.visible(a)[[-1]].repeat(a.width, axis=0)


def other_kind(a, name):
    return App.output_for(a, name.replace("key", "value") if "key" in name else name.replace("value", "key"))


def read_as_target(a, name, output, tensor):
    """A memcpy: the bytes are read with the axes of the tensor that they land in."""
    shape = tensor.shape if ("key" in name) == ("key" in output) else tensor.swapaxes(2, 3).shape
    return by_time(name, tensor.reshape(shape))


def keys_like_values(a, name, output, tensor):
    return read_as_target(a, "value", output, tensor)


def store_if(condition):
    return lambda a, shard, name, rows: App.store(a, shard, name, rows if condition(a, name) else rows * 0)


def flat_shift(a, shard, name, rows):
    """Decoding moves the key buffer by D elements, which is right only for values."""
    if a.width > 1 or "value" in name:
        return App.store(a, shard, name, rows)
    flat = a.buffers[shard, name].reshape(-1)
    flat[:] = np.concatenate([flat[rows.size :], rows.ravel()])


def old_stride(a, shard, name):
    """The token graph gets the prompt graph's buffer without a re-stride."""
    right = App.past(a, shard, name)
    if a.width > 1:
        return right
    narrow = by_time(name, right)[: a.context - a.chunk]
    flat = np.moveaxis(narrow, 0, 3 if "key" in name else 2).ravel()
    return np.pad(flat, (0, right.size - flat.size)).reshape(right.shape)


def other_layer(a, name):
    return re.sub(r"\d+", lambda number: str(int(number[0]) ^ 1), App.output_for(a, name), count=1)


def other_head(a, name):
    return re.sub(r"(?<=_h)\d", lambda number: str(3 - int(number[0])), App.output_for(a, name))


def raw_bytes(a, codes, source, target):
    return codes


def half_bits(a, graph, name, real):
    return graph.encode(name, real) if name == MASK else real.astype(np.float16).view(np.uint16)


def byte_mask(a, graph, name, real):
    return (real == 0).astype(np.uint16) * 255 if name == MASK else graph.encode(name, real)


def short_copy(a, codes, source, target):
    """A memcpy that was given the element count as its byte count."""
    codes = App.pass_hidden(a, codes, source, target)
    codes.reshape(-1)[codes.size // codes.itemsize :] = 0
    return codes


def scribble(a, shard, name, rows):
    App.store(a, shard, name, rows)
    if a.step == 9 and name == "past_value_3_in":
        a.buffers[shard, name].reshape(-1)[40:70] = np.random.default_rng(0).normal(0, 3, 30)


def sample(a, logits):
    return int((logits + np.random.default_rng(a.step).gumbel(size=len(logits))).argmax())


def permute_like_meta(weight):
    return weight.reshape(-1, 2, 8, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)


def damage(module, change):
    return {"damage": {f"model.layers.{module}.weight": change}}


def transpose_first_square(onnx_graph):
    """The first 48 x 48 matrix of a 2024 shard is its first layer's o_proj."""
    tensor = next(tensor for tensor in onnx_graph.initializer if list(tensor.dims) == [48, 48])
    tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).T.copy(), tensor.name))


def set_epsilon(onnx_graph):
    for attribute in (a for node in onnx_graph.node for a in node.attribute if a.name == "epsilon"):
        attribute.f = 1e-3


def swap_operator(old, new):
    def edit(onnx_graph):
        for node in (node for node in onnx_graph.node if node.op_type == old):
            node.op_type = new

    return edit


# A name starts with its rig. Own models: prompt steps 0 to 2, shard 1 only embeds. Samples: prompt step 0.
CASES = [
    case("llama-healthy-smart-mask"),
    case("llama-healthy-left-padded", right_aligned=True, blocked=-100.0),
    case("llama-healthy-junk-slots", empty=3.25, blocked=-1e9),
    case("llama-healthy-counts-from-one", first_position=1),
    case("scaled-healthy-sampled", choose=sample),
    case("sharp-healthy"),
    case("2024-healthy"),
    case("edges-healthy"),
    case("llama-theta-default", host("rope-theta", 0, 2), angles=theta(1e4)),
    case("scaled-scaling-dropped", host("rope-scaling", 0, 2), angles=theta(5e5)),
    case("llama-tables-in-pairs", host("rope-pairing", 0, 2), tables=pair_tables),
    case("llama-sin-before-cos", host("rope-swapped", 0, 2), tables=swapped_tables),
    case("llama-decode-counts-pads", host("position-offset", 3, 2), positions=decode_at(lambda a: a.cached + 5)),
    case("llama-chunks-restart", host("position-offset", 1, 2), positions=lambda a: App.positions(a) % 8),
    case("llama-late-table-ends", host("position-offset", 12, 2), positions=lambda a: App.positions(a).clip(0, 27)),
    case("llama-mask-ones", host("mask-encoding", 0, 2), mask=lambda a, seen: seen * 1.0),
    case("llama-mask-inverted", host("mask-encoding", 0, 2), mask=lambda a, seen: seen * -100.0),
    case("sharp-mask-fifty", host("mask-weak", 0, 2), blocked=-50.0),
    case("llama-mask-not-causal", host("mask-alignment", 0, 2), visible=not_causal),
    case("llama-mask-not-advanced", host("mask-alignment", 4, 2), visible=lambda a: App.visible(a, min(a.cached, 19))),
    case("llama-kv-by-position", host("kv-swapped", 1, 2), output_for=other_kind, new_rows=read_as_target),
    case("llama-keys-like-values", host("kv-transposed", 1, 2), new_rows=keys_like_values),
    case("llama-decode-leaves-hole", host("kv-shifted", 4, 2), slot=lambda a: a.cached + (a.width == 1)),
    case("llama-no-restride", host("kv-shifted", 3, 2), past=old_stride),
    case("llama-late-slot-wraps", host("kv-shifted", 9, 2), slot=lambda a: a.cached % 24),
    case("llama-decode-not-stored", host("kv-stale", 4, 2), store=store_if(lambda a, name: a.width > 1)),
    case("llama-last-layer-not-stored", host("kv-stale", 1, 4), store=store_if(lambda a, name: "_5_" not in name)),
    case("llama-layers-crossed", host("kv-order", 1, 2), output_for=other_layer),
    case("llama-ids-int64", host("dtype-mismatch", 0, 1), pack_ids=lambda a, ids: ids.view(np.int32)[:, : a.width]),
    case("llama-shards-swapped", host("shard-order", 0, (2, 3)), order=lambda a: [1, 3, 2, 4]),
    case("llama-shard-skipped", host("shard-order", 0, (3, 4)), order=lambda a: [1, 2, 4]),
    case("llama-last-logits-row", host("logits-row", (2, 3), (1, 4)), logits_row=lambda a: -1),
    case("llama-q-permuted", graph("weights-differ", 3, 3), export=damage("3.self_attn.q_proj", permute_like_meta)),
    case("llama-mlp-zeroed", graph("weights-differ", 4, 4), export=damage("4.mlp.down_proj", np.zeros_like)),
    case("llama-graph-pairs", graph("rope-pairing", 2, 0), export={"pairs": np.arange(16).reshape(-1, 2).T}),
    case("llama-epsilon", graph("norm-epsilon", 2, 0), export={"epsilon": 1e-6}),
    case("llama-quick-gelu", graph("activation", 2, 0), export={"gate_slope": 1.702}),
    case("llama-scale-by-hidden", graph("attention-scale", 2, 0), export={"scale": 64**-0.5}),
    case("llama-heads-tiled", graph("head-grouping", 2, 0), export={"groups": [0, 1, 0, 1]}),
    case("llama-other-short-copy", host(None, 0, 2), pass_hidden=short_copy),
    case("llama-other-late-scribble", host(None, 10, 3), store=scribble),
    case("llama-other-tables-squared", host(None, 0, 2), tables=lambda a: np.square(App.tables(a))),
    case(
        "llama-pair-theta-and-stale",
        host("rope-theta", 0, 2),
        host("kv-stale", 4, 2),
        angles=theta(1e4),
        store=store_if(lambda a, name: a.width > 1),
    ),
    case(
        "llama-pair-weights-and-position",
        graph("weights-differ", 3, 2),
        host("position-offset", 3, 2),
        export=damage("2.self_attn.o_proj", np.transpose),
        positions=decode_at(lambda a: a.cached + 1),
    ),
    case("2024-theta-of-llama3", host("rope-theta", 0, 1), angles=theta(5e5)),
    case("2024-linear-scaling", host("rope-scaling", 0, 1), angles=lambda a: App.angles(a) / 4),
    case("2024-tables-in-pairs", host("rope-pairing", 0, 1), tables=pair_tables),
    case("2024-position-stuck", host("position-offset", 2, 1), positions=decode_at(lambda a: 19)),
    case("2024-mask-minus-two", host("mask-weak", 0, 1), blocked=-2.0),
    case(
        "2024-mask-mirrored", host("mask-alignment", 1, 1), mask=lambda a, s: App.mask(a, s[:, ::-1] if a.step else s)
    ),
    case("2024-keys-like-values", host("kv-transposed", 1, 1), new_rows=keys_like_values),
    case("2024-flat-memmove", host("kv-shifted", 2, 1), store=flat_shift),
    case("2024-prompt-not-stored", host("kv-stale", 1, 1), store=store_if(lambda a, name: a.width == 1)),
    case("2024-heads-reversed", host("kv-order", 1, 1), output_for=other_head),
    case("2024-shards-swapped", host("shard-order", 0, (2, 3)), order=lambda a: [1, 3, 2, 4]),
    case("2024-token-weights", graph("weights-differ", 3, 4, step=1), export={"Generator_3": transpose_first_square}),
    case("2024-epsilon", graph("norm-epsilon", 1, 0), export={"": set_epsilon}),
    case("2024-hard-swish", graph("activation", 1, 0), export={"": swap_operator("Sigmoid", "HardSigmoid")}),
    case("edges-sin-before-cos", host("rope-swapped", 0, 1), tables=swapped_tables),
    case("edges-mask-255", host("mask-encoding", 0, 1), encode=byte_mask),
    case("edges-kv-by-position", host("kv-swapped", 1, 1), output_for=other_kind, new_rows=read_as_target),
    case("edges-kv-not-requantized", host("encoding-mismatch", 1, 1), pass_cache=raw_bytes),
    case("edges-tables-fp16", host("dtype-mismatch", 0, 1), encode=half_bits),
    case(
        "edges-pair-bytes-and-position",
        host("encoding-mismatch", 1, 1),
        host("position-offset", 1, 1),
        pass_cache=raw_bytes,
        positions=decode_at(lambda a: a.cached - 1),
    ),
]
