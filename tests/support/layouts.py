"""Stand-ins for AI Hub's bundles with native KV or an embedding input, built without the product's graph builder."""

import json

import numpy as np
import onnx
import safetensors.numpy

from tests.support.foreign import Nodes

CONTEXT, IMAGE_ROWS = 32, 5


def stand_in_bundle(checkpoint, out, native=False, embeds=False, widths=(8, 1)):
    """A Llama in two shards."""
    out.mkdir(exist_ok=True)
    config = json.loads((checkpoint / "config.json").read_text())
    weights = safetensors.numpy.load_file(checkpoint / "model.safetensors")
    for shard, layers in enumerate(np.array_split(range(config["num_hidden_layers"]), 2), 1):
        for width in widths:
            _graph(config, weights, layers, width, native, embeds).save(out / f"ar{width}_{shard}_of_2.onnx")
    if embeds:
        weights["model.embed_tokens.weight"].tofile(out / "embedding_weights.raw")
    return out


def _graph(config, weights, layers, width, native, embeds):
    g, hidden = Nodes(), [1, width, config["hidden_size"]]
    if layers[0]:
        x = g.edge(g.inputs, "add_77", hidden)
    elif embeds:
        x = _with_an_image(g, g.edge(g.inputs, "inputs_embeds", hidden), hidden)
    else:
        x = g("Gather", weights["model.embed_tokens.weight"], g.edge(g.inputs, "input_ids", [1, width], 6))
    g.edge(g.inputs, "attention_mask", [1, 1, width, CONTEXT])
    for table in ("cos", "sin"):
        g.edge(g.inputs, f"position_ids_{table}", [1, 1, width, config["head_dim"] // 2])
    slots = g("Add", g.edge(g.inputs, "cache_index", [1], 6), np.arange(width, dtype=np.int32)) if native else None

    def norm(x, name):
        return g("RMSNormalization", x, weights[f"model.{name}.weight"], epsilon=config["rms_norm_eps"])

    for layer in layers:
        w = {name.split(".")[-2]: value.T for name, value in weights.items() if f".{layer}." in name}
        x = g("Add", x, _attention(g, config, w, norm(x, f"layers.{layer}.input_layernorm"), layer, width, slots))
        normed = norm(x, f"layers.{layer}.post_attention_layernorm")
        gate, up = (g("MatMul", normed, w[name]) for name in ("gate_proj", "up_proj"))
        x = g("Add", x, g("MatMul", g("Mul", g("Mul", gate, g("Sigmoid", gate)), up), w["down_proj"]))
    if layers[-1] + 1 < config["num_hidden_layers"]:
        g("Identity", x, out=g.edge(g.outputs, "add_77", hidden))
    else:
        logits = g.edge(g.outputs, "logits", [1, width, config["vocab_size"]])
        head = weights.get("lm_head.weight", weights["model.embed_tokens.weight"])
        g("MatMul", norm(x, "norm"), head.T, out=logits)
    return g


def _with_an_image(g, x, shape):
    """As in Qwen3-VL, the rows that a flag marks get an image's embeddings added."""
    flags = g("Unsqueeze", g.edge(g.inputs, "visual_pos_masks", shape[:2], onnx.TensorProto.BOOL), [2])
    image = g("ReduceSum", g.edge(g.inputs, "deepstack_visual_embeds_0", [IMAGE_ROWS, shape[2]]), [0])
    return g("Where", flags, g("Add", x, image), x)


def _attention(g, config, w, x, layer, width, slots):
    size, heads = config["head_dim"], config["num_key_value_heads"]

    def by_head(name):
        """[cache heads, query heads of each, tokens, size]"""
        return g("Transpose", g("Reshape", g("MatMul", x, w[name]), [width, heads, -1, size]), perm=[1, 2, 0, 3])

    def rotate(rows):
        a, b = g("Split", rows, count=2, axis=-1, num_outputs=2)
        real = g("Sub", g("Mul", a, "position_ids_cos"), g("Mul", b, "position_ids_sin"))
        return g("Concat", real, g("Add", g("Mul", a, "position_ids_sin"), g("Mul", b, "position_ids_cos")), axis=-1)

    def cached(kind, new, axis):
        def shape(time):
            return [heads, 1, size, time] if axis == 3 else [heads, 1, time, size]

        g("Identity", new, out=g.edge(g.outputs, f"past_{kind}_{layer}_out", shape(width)))
        if slots is None:
            return g("Concat", g.edge(g.inputs, f"past_{kind}_{layer}_in", shape(CONTEXT - width)), new, axis=axis)
        past = g.edge(g.inputs, f"past_nativekvcache__{kind}_{layer}_in", shape(CONTEXT))
        where = g("Expand", slots if axis == 3 else g("Unsqueeze", slots, [1]), shape(width))
        return g("ScatterElements", past, where, new, axis=axis)

    keys = cached("key", g("Transpose", rotate(by_head("k_proj")), perm=[0, 1, 3, 2]), 3)
    values = cached("value", by_head("v_proj"), 2)
    scores = g("Mul", g("MatMul", rotate(by_head("q_proj")), keys), np.float32(size**-0.5))
    mixed = g("MatMul", g("Softmax", g("Add", scores, "attention_mask")), values)
    return g("MatMul", g("Reshape", g("Transpose", mixed, perm=[2, 0, 1, 3]), [1, width, -1]), w["o_proj"])


def with_forecast_embeddings(model):
    """Rows after the vocabulary's, which Genie's speculative dialog feeds."""
    tables = [node.input[0] for node in model.graph.node if node.op_type == "Gather" and "input_ids" in node.input]
    for table in (each for each in model.graph.initializer if each.name in tables):
        rows = onnx.numpy_helper.to_array(table)
        table.CopyFrom(onnx.numpy_helper.from_array(np.vstack([rows, rows[:2]]), table.name))
    return bool(tables)


def with_a_tensor_for_each_head(model):
    """`past_key_0_in` becomes `past_key_0_h0_in` and so on, as in AI Hub's Gemma 4."""
    graph = model.graph
    for edges, side in ((graph.input, "_in"), (graph.output, "_out")):
        for whole in [each for each in edges if each.name.startswith("past_")]:
            heads, *rest = (dim.dim_value for dim in whole.type.tensor_type.shape.dim)
            names = [f"{whole.name.removesuffix(side)}_h{head}{side}" for head in range(heads)]
            kind, joined = whole.type.tensor_type.elem_type, whole.name
            edges.remove(whole)
            edges.extend(onnx.helper.make_tensor_value_info(name, kind, [1, *rest]) for name in names)
            if side == "_in":
                graph.node.insert(0, onnx.helper.make_node("Concat", names, [joined], axis=0))
            else:
                graph.node.append(onnx.helper.make_node("Split", [joined], names, axis=0, num_outputs=heads))
    return True
