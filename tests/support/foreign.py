"""Bundles in other people's layouts, built here without the product's graph builder."""

import json
import re
import shutil

import numpy as np
import onnx
import safetensors.torch
from onnx import helper, numpy_helper

from tests.support.host import App, edge_encodings


class Nodes:
    """Every inner tensor and weight gets a name that says nothing."""

    def __init__(self):
        self.nodes, self.constants, self.inputs, self.outputs = [], [], [], []

    def __call__(self, op, *inputs, out=None, count=1, **attributes):
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        outputs = [out] if out else [f"t{len(self.nodes)}_{index}" for index in range(count)]
        self.nodes.append(helper.make_node(op, names, outputs, **attributes))
        return outputs if count > 1 else outputs[0]

    def constant(self, value):
        self.constants.append(numpy_helper.from_array(np.array(value, order="C"), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def edge(self, side, name, shape, dtype=onnx.TensorProto.FLOAT):
        side.append(helper.make_tensor_value_info(name, dtype, shape))
        return name

    def save(self, path):
        graph = helper.make_graph(self.nodes, "g", self.inputs, self.outputs, self.constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=11)
        onnx.save(model, path, save_as_external_data=True, location=f"{path.stem}.data", size_threshold=100_000)


def legacy_bundle(checkpoint, out, shards=2, context=32, tiled_heads=False):
    """The 2024 Llama 2 layout: a tensor for each head, local layer numbers, one prompt pass, last-row logits."""
    out.mkdir(exist_ok=True)
    config = json.loads((checkpoint / "config.json").read_text()) | {"tiled_heads": tiled_heads}
    weights = {k: v.float().numpy() for k, v in safetensors.torch.load_file(checkpoint / "model.safetensors").items()}
    for shard, layers in enumerate(np.array_split(range(config["num_hidden_layers"]), shards), 1):
        for role, width in (("PromptProcessor", context), ("TokenGenerator", 1)):
            _legacy_graph(config, weights, layers, width, context).save(out / f"my_7b_{role}_{shard}_Quantized.onnx")
    return out


def _legacy_graph(config, weights, layers, width, context):
    g, hidden, size = Nodes(), config["hidden_size"], config["hidden_size"] // config["num_attention_heads"]
    if layers[0] == 0:
        x = g("Gather", weights["model.embed_tokens.weight"], g.edge(g.inputs, "input_ids", [1, width], 6))
    else:
        x = g.edge(g.inputs, "input_ids", [1, width, hidden])
    g.edge(g.inputs, "attention_mask", [1, 1, width, context])
    for table in ("cos", "sin"):
        g.edge(g.inputs, f"position_ids_{table}", [1, 1, width, size // 2])

    def norm(x, name):
        return g("RMSNormalization", x, weights[name], epsilon=config["rms_norm_eps"])

    for local, layer in enumerate(layers):
        w = {name.split(".")[-2]: value for name, value in weights.items() if name.startswith(f"model.layers.{layer}.")}
        normed = g("Unsqueeze", norm(x, f"model.layers.{layer}.input_layernorm.weight"), [1])
        heads = sorted(_legacy_heads(g, config, w, normed, local, width, context - width, size))
        mixed = g("Concat", *(tensor for _, tensor in heads), axis=-1)
        x = g("Add", x, g("MatMul", g("Squeeze", mixed, [1]), w["o_proj"].T))
        normed = norm(x, f"model.layers.{layer}.post_attention_layernorm.weight")
        gate, up = (g("MatMul", normed, w[name].T) for name in ("gate_proj", "up_proj"))
        x = g("Add", x, g("MatMul", g("Mul", g("Mul", gate, g("Sigmoid", gate)), up), w["down_proj"].T))
    if layers[-1] + 1 < config["num_hidden_layers"]:
        g("Identity", x, out=g.edge(g.outputs, "layers_7_add_out_0", [1, width, hidden]))
    else:
        last = norm(g("Slice", x, [width - 1], [width], [1]), "model.norm.weight")
        head = weights.get("lm_head.weight", weights["model.embed_tokens.weight"])
        g("MatMul", last, head.T, out=g.edge(g.outputs, "logits", [1, 1, config["vocab_size"]]))
    g.outputs.sort(key=lambda value: ("past_" not in value.name, "value" not in value.name))
    return g


def _legacy_heads(g, config, w, normed, local, width, slots, size):
    def project(name, head):
        return g("MatMul", normed, w[name][head * size : (head + 1) * size].T)

    def rotate(x):
        a, b = g("Split", x, count=2, axis=-1, num_outputs=2)
        real = g("Sub", g("Mul", a, "position_ids_cos"), g("Mul", b, "position_ids_sin"))
        return g("Concat", real, g("Add", g("Mul", a, "position_ids_sin"), g("Mul", b, "position_ids_cos")), axis=-1)

    group = config["num_attention_heads"] // config["num_key_value_heads"]
    for head in range(config["num_key_value_heads"]):
        key_name, value_name = (f"past_{kind}_{local}_h{head}" for kind in ("key", "value"))
        key, value = g("Transpose", rotate(project("k_proj", head)), perm=[0, 1, 3, 2]), project("v_proj", head)
        g("Identity", key, out=g.edge(g.outputs, f"{key_name}_out", [1, 1, size, width]))
        g("Identity", value, out=g.edge(g.outputs, f"{value_name}_out", [1, 1, width, size]))
        if slots:
            key = g("Concat", g.edge(g.inputs, key_name, [1, 1, size, slots]), key, axis=3)
            value = g("Concat", g.edge(g.inputs, value_name, [1, 1, slots, size]), value, axis=2)
        queries = range(config["num_attention_heads"])
        for query in (
            queries[head :: len(queries) // group] if config["tiled_heads"] else queries[head * group :][:group]
        ):
            scores = g("Mul", g("MatMul", rotate(project("q_proj", query)), key), np.float32(size**-0.5))
            yield query, g("MatMul", g("Softmax", g("Add", scores, "attention_mask")), value)


def with_quantized_edges(bundle, checkpoint, out, ids, half=False, mask_depth=100):
    """uint16 edges and a uint8 cache, whose scales differ between graphs and across cuts; or fp16 edges."""
    out.mkdir(exist_ok=True)
    peaks = App(bundle, checkpoint).peaks(ids)
    for path in bundle.glob("*.onnx"):
        model, wider = onnx.load(path), 1.7 if "Token" in path.name else 1.5
        for is_input, values in ((True, model.graph.input), (False, model.graph.output)):
            for value in values:
                if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT:
                    peak = peaks(path, value.name) * (wider + 0.3 * (is_input and "past" not in value.name))
                    _store_as(
                        model,
                        value,
                        is_input,
                        *((np.float16(0), None) if half else _encoding(value.name, peak, mask_depth)),
                    )
        onnx.save(model, out / path.name)
    return out


def _encoding(name, peak, mask_depth):
    if "mask" in name:
        return np.uint16(65535), mask_depth / 65535
    if "position" in name:
        return np.uint16(32768), 2 / 65535
    return (np.uint8(128), peak / 127) if "past" in name else (np.uint16(30000), peak / 30000)


def _store_as(model, value, is_input, zero, scale):
    graph, name, inner = model.graph, value.name, f"{value.name}/float"
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [inner if each == name else each for each in names]
    value.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(zero.dtype)
    source, target = (name, inner) if is_input else (inner, name)
    if scale is None:
        node = helper.make_node("Cast", [source], [target], to=1 if is_input else onnx.TensorProto.FLOAT16)
    else:
        extra = {f"{name}/scale": np.float32(scale), f"{name}/zero": zero}
        graph.initializer.extend(numpy_helper.from_array(np.array(each), key) for key, each in extra.items())
        node = helper.make_node("DequantizeLinear" if is_input else "QuantizeLinear", [source, *extra], [target])
    graph.node.insert(0 if is_input else len(graph.node), node)


def utility_json(onnx_file, graph):
    """What qnn-context-binary-utility would say of a compiled graph, from its manifest entry and its source."""
    encodings = edge_encodings(onnx.load(onnx_file))

    def tensor(spec):
        kind = {"uint8": "UFIXED_POINT_8", "uint16": "UFIXED_POINT_16", "int32": "INT_32", "float32": "FLOAT_32"}
        scale, zero = encodings.get(spec["name"], (None, 0))
        info = {"name": spec["name"], "dimensions": spec["shape"], "dataType": f"QNN_DATATYPE_{kind[spec['dtype']]}"}
        return {"info": info | {"quantizeParams": {"scaleOffset": {"scale": scale, "offset": -zero}} if scale else {}}}

    sides = {"graphInputs": [*map(tensor, graph["inputs"])], "graphOutputs": [*map(tensor, graph["outputs"])]}
    return {"version": "QNN_SYSTEM_CONTEXT_GRAPH_INFO_VERSION_3", "info": {"graphName": graph["name"], **sides}}


def bare_binaries(compiled, out):
    """The .bin files of a compiled bundle, each with only a JSON description beside it."""
    out.mkdir()
    manifest, described = json.loads((compiled / "bundle.json").read_text()), {}
    sources = sorted(
        name
        for name in manifest["compiled"]["source_files"]
        if re.search(r"(Processor|Generator)_\d+(?!.*_cl\d).*onnx$", name)
    )
    for graph in manifest["graphs"]:
        role = "Token" if graph["name"].startswith("token") else "Prompt"
        source = [name for name in sources if role in name][graph["shard"] - 1]
        described.setdefault(graph["file"], []).append(
            utility_json(f"{manifest['compiled']['source']}/{source}", graph)
        )
    for name, graphs in described.items():
        shutil.copy(compiled / name, out)
        info = {"buildId": "v2.51.0.0", "socModel": 57, "numGraphs": len(graphs), "graphs": graphs}
        (out / name).with_suffix(".json").write_text(json.dumps({"version": "3", "info": info}))
    return out
