"""A stranger's exporter and app for `blind_faults`, written from the format descriptions without the product's code."""

import re
from functools import cache

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

MASK, COS, SIN = "attention_mask", "position_ids_cos", "position_ids_sin"


class Exporter:
    """Writes a Llama as AI Hub does: dynamic shapes, the embedding alone in part 1, then two layers a part."""

    def __init__(self, model, **mistakes):
        self.config = config = model.config
        self.weights = {name: value.numpy().copy() for name, value in model.state_dict().items()}
        self.epsilon = config.rms_norm_eps
        self.scale = config.head_dim**-0.5
        self.gate_slope = 1.0  # x * sigmoid(slope * x): 1 is SiLU and 1.702 is quick GELU
        self.pairs = np.arange(config.head_dim).reshape(2, -1)
        self.groups = np.arange(config.num_attention_heads) * config.num_key_value_heads // config.num_attention_heads
        self.damage = {}
        vars(self).update(mistakes)
        for name, change in self.damage.items():
            self.weights[name] = change(self.weights[name])

    def op(self, kind, *inputs, name=None, **attributes):
        name = name or f"{kind.lower()}_{len(self.nodes)}"
        inputs = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        self.nodes.append(helper.make_node(kind, inputs, [name], name=f"node_{name}", **attributes))
        return name

    def constant(self, value):
        value = np.asarray(value)
        value = value.astype(np.float32 if value.dtype.kind == "f" else np.int64)
        self.constants.append(numpy_helper.from_array(value, f"constant_{len(self.constants)}"))
        return self.constants[-1].name

    def linear(self, x, module):
        return self.op("MatMul", x, self.weights[f"{module}.weight"].T)

    def norm(self, x, module):
        mean = self.op("ReduceMean", self.op("Pow", x, 2.0), [-1])
        unit = self.op("Div", x, self.op("Sqrt", self.op("Add", mean, self.epsilon)))
        return self.op("Mul", unit, self.weights[f"{module}.weight"])

    def heads(self, x, module, name=None):
        size = self.config.head_dim
        split = self.op("Reshape", self.linear(x, module), [1, -1, len(self.weights[f"{module}.weight"]) // size, size])
        return self.op("Transpose", split, perm=[2, 0, 1, 3], name=name)  # [H, 1, T, D]

    def rotate(self, x):
        a, b = (self.op("Gather", x, half, axis=3) for half in self.pairs)
        first = self.op("Sub", self.op("Mul", a, COS), self.op("Mul", b, SIN))
        second = self.op("Add", self.op("Mul", a, SIN), self.op("Mul", b, COS))
        return self.op("Gather", self.op("Concat", first, second, axis=3), np.argsort(self.pairs.ravel()), axis=3)

    def attention(self, x, layer):
        module = f"model.layers.{layer}.self_attn"
        query, key = (self.rotate(self.heads(x, f"{module}.{kind}_proj")) for kind in "qk")
        key = self.op("Transpose", key, perm=[0, 1, 3, 2], name=f"past_key_{layer}_out")
        value = self.heads(x, f"{module}.v_proj", name=f"past_value_{layer}_out")
        keys = self.op("Gather", self.op("Concat", f"past_key_{layer}_in", key, axis=3), self.groups)
        values = self.op("Gather", self.op("Concat", f"past_value_{layer}_in", value, axis=2), self.groups)
        scores = self.op("Add", self.op("Mul", self.op("MatMul", query, keys), self.scale), MASK)
        mixed = self.op("Transpose", self.op("MatMul", self.op("Softmax", scores), values), perm=[1, 2, 0, 3])
        return self.linear(self.op("Reshape", mixed, [1, -1, self.config.hidden_size]), f"{module}.o_proj")

    def layer(self, x, layer):
        module = f"model.layers.{layer}"
        x = self.op("Add", x, self.attention(self.norm(x, f"{module}.input_layernorm"), layer))
        normed = self.norm(x, f"{module}.post_attention_layernorm")
        gate, up = (self.linear(normed, f"{module}.mlp.{kind}_proj") for kind in ("gate", "up"))
        gate = self.op("Mul", gate, self.op("Sigmoid", self.op("Mul", gate, self.gate_slope)))
        down = self.linear(self.op("Mul", gate, up), f"{module}.mlp.down_proj")
        return self.op("Add", x, down, name=f"layers_{layer}_add_out_0")

    def part(self, x, layers):
        """Adds the nodes of `layers`, and returns the shapes of the part's inputs and outputs."""
        heads, size, hidden = self.config.num_key_value_heads, self.config.head_dim, self.config.hidden_size
        table = [1, 1, "chunk", size // 2]
        inputs, cached = {x: [1, "chunk", hidden], MASK: [1, 1, "chunk", "context"], COS: table, SIN: table}, {}
        for layer in layers:
            x = self.layer(x, layer)
            for shapes, side, time in ((inputs, "in", "past"), (cached, "out", "chunk")):
                shapes[f"past_key_{layer}_{side}"] = [heads, 1, size, time]
                shapes[f"past_value_{layer}_{side}"] = [heads, 1, time, size]
        if layers[-1] < self.config.num_hidden_layers - 1:
            return inputs, {x: [1, "chunk", hidden], **cached}
        self.op("MatMul", self.norm(x, "model.norm"), self.weights["lm_head.weight"].T, name="logits")
        return inputs, {"logits": [1, "chunk", self.config.vocab_size], **cached}

    def save(self, path, *sides):
        kinds = {"input_ids": TensorProto.INT32}
        sides = [[helper.make_tensor_value_info(n, kinds.get(n, TensorProto.FLOAT), s[n]) for n in s] for s in sides]
        graph = helper.make_graph(self.nodes, path.stem, *sides, self.constants)
        onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10), path)
        self.nodes, self.constants = [], []

    def write(self, folder):
        self.config.save_pretrained(folder)
        self.nodes, self.constants = [], []
        count = self.config.num_hidden_layers // 2 + 1
        paths = [folder / f"Blind_Part{k}_Of_{count}.onnx" for k in range(1, count + 1)]
        x = self.op("Gather", self.weights["model.embed_tokens.weight"], "input_ids", name="embedding")
        self.save(paths[0], {"input_ids": [1, "chunk"]}, {x: [1, "chunk", self.config.hidden_size]})
        for index, path in enumerate(paths[1:]):
            inputs, outputs = self.part(x, [2 * index, 2 * index + 1])
            self.save(path, inputs, outputs)
            x = next(iter(outputs))
        return folder


class Graph:
    """One ONNX file, with the scale and zero point of each quantized edge."""

    def __init__(self, path):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        self.inputs = {tensor.name: tensor.shape for tensor in self.session.get_inputs()}
        self.outputs = [tensor.name for tensor in self.session.get_outputs()]
        graph = onnx.load(path).graph
        constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        self.encodings = {
            (node.output if node.op_type == "QuantizeLinear" else node.input)[0]: [constants[n] for n in node.input[1:]]
            for node in graph.node
            if node.op_type in ("QuantizeLinear", "DequantizeLinear")
        }

    def encode(self, name, real):
        if name not in self.encodings:
            return real.astype(np.float32)
        scale, zero = self.encodings[name]
        return np.clip(np.rint(real / scale) + zero, 0, np.iinfo(zero.dtype).max).astype(zero.dtype)

    def decode(self, name, codes):
        scale, zero = self.encodings.get(name, (1, 0))
        return (codes.astype(np.float32) - zero) * scale


@cache
def load(folder):
    """The prompt graphs and the token graphs, each by shard number."""
    patterns = ["*_Part*.onnx"] * 2 if any(folder.glob("*_Part*")) else ["*Processor*.onnx", "*Generator*.onnx"]
    return [dict(enumerate(map(Graph, sorted(folder.glob(pattern))), 1)) for pattern in patterns]


def by_time(name, tensor):
    """A writable view of a cache tensor with time as its first axis."""
    return np.moveaxis(tensor, 3 if "key" in name else 2, 0)


class App:
    """A correct host with persistent buffers. A case replaces some of its attributes and methods."""

    chunk, context, new_tokens = 8, 48, 14
    right_aligned = False  # with left padding; else the cache is left-aligned and the padding is on the right
    blocked, first_position, empty = -1e4, 0, 0.0
    pack_ids = staticmethod(np.int32)

    def __init__(self, bundle, frequencies):
        self.prompt_graphs, self.token_graphs = load(bundle)
        self.frequencies = frequencies
        self.step = self.cached = 0
        self.calls, self.ids, self.logits, self.buffers = {}, [], [], {}
        for shard, graph in self.token_graphs.items():
            for name in (name for name in graph.inputs if name.startswith("past")):
                shape = [size if isinstance(size, int) else self.context - 1 for size in graph.inputs[name]]
                self.buffers[shard, name] = graph.encode(name, np.full(shape, self.empty))

    def generate(self, prompt):
        first = len(prompt) % self.chunk if self.right_aligned else self.chunk
        for tokens in np.split(prompt, range(first, len(prompt), self.chunk)):
            logits = self.forward(tokens, self.chunk)
        for _ in range(self.new_tokens):
            self.logits.append(logits)
            self.ids.append(self.choose(logits))
            logits = self.forward(self.ids[-1:], 1)
        return self

    def choose(self, logits):
        return int(logits.argmax())

    def forward(self, tokens, width):
        self.width, self.count = width, len(tokens)
        self.rows = slice(width - self.count, width) if self.right_aligned else slice(0, self.count)
        graphs = self.token_graphs if width == 1 else self.prompt_graphs
        shared = {MASK: self.mask(self.visible()), **dict(zip((COS, SIN), self.tables(), strict=True))}
        hidden, source = self.pack_ids(self.padded(tokens)[None]), None
        for shard in self.order():
            hidden, source = self.call(shard, graphs[shard], hidden, source, shared)
        self.step, self.cached = self.step + 1, self.cached + self.count
        return source[0].decode(source[1], hidden)[0, self.logits_row()]

    def call(self, shard, graph, hidden, source, shared):
        entry = next(iter(graph.inputs))
        feed = {entry: self.pass_hidden(hidden, source, (graph, entry)) if source else hidden}
        feed |= {name: self.encode(graph, name, shared[name][None, None]) for name in shared if name in graph.inputs}
        feed |= {name: self.past(shard, name).copy() for name in graph.inputs if name.startswith("past")}
        outputs = dict(zip(graph.outputs, graph.session.run(None, feed), strict=True))
        self.calls[self.step, shard] = {"in": feed, "out": outputs}
        for name in (name for owner, name in self.buffers if owner == shard):
            output = self.output_for(name)
            new = self.pass_cache(outputs[output], (graph, output), (self.token_graphs[shard], name))
            self.store(shard, name, self.new_rows(name, output, new))
        result = next(name for name in outputs if not name.startswith("past"))
        return outputs[result], (graph, result)

    def order(self):
        return sorted(self.token_graphs)

    def padded(self, values):
        row = np.zeros(self.width, np.int64)
        row[self.rows] = values
        return row

    def positions(self):
        return self.padded(self.first_position + self.cached + np.arange(self.count))

    def angles(self):
        return np.outer(self.positions(), self.frequencies)

    def tables(self):
        return np.cos(self.angles()), np.sin(self.angles())

    def visible(self, cached=None):
        cached, past = self.cached if cached is None else cached, self.context - self.width
        seen = np.zeros((self.width, self.context), bool)
        seen[:, slice(past - cached, past) if self.right_aligned else slice(0, cached)] = True
        seen[:, past:] = np.tri(self.width) * self.padded(1)
        return seen

    def mask(self, seen):
        return np.where(seen, 0.0, self.blocked)

    def encode(self, graph, name, real):
        return graph.encode(name, real)

    def pass_hidden(self, codes, source, target):
        return target[0].encode(target[1], source[0].decode(source[1], codes))

    pass_cache = pass_hidden

    def past(self, shard, name):
        window = slice(self.width - 1, None) if self.right_aligned else slice(0, self.context - self.width)
        buffer = self.buffers[shard, name]
        return buffer[..., window] if "key" in name else buffer[:, :, window]

    def output_for(self, name):
        return re.sub("(_in)?$", "_out", name, count=1)

    def new_rows(self, name, output, tensor):
        return by_time(output, tensor)

    def slot(self):
        return self.cached

    def store(self, shard, name, rows):
        buffer = by_time(name, self.buffers[shard, name])
        if self.right_aligned:
            buffer[:] = np.concatenate([buffer, rows])[-len(buffer) :]  # memmove, then memcpy; pad rows come along
        else:
            buffer[self.slot() : self.slot() + self.count] = rows[: self.count]

    def logits_row(self):
        return -1 if self.right_aligned else self.count - 1

    def dump(self, folder):
        for (step, shard), sides in self.calls.items():
            for side, tensors in sides.items():
                place = folder / f"step_{step:04d}" / f"shard_{shard}" / side
                place.mkdir(parents=True)
                for name, tensor in tensors.items():
                    tensor.tofile(place / f"{name.replace('/', '_')}.raw")
        return folder
