"""Changes to a Llama's weights that leave its logits alone, and gross faults. They share no code with the product."""

import json
import shutil
from dataclasses import replace
from unittest import mock

import numpy as np
import safetensors.numpy
import safetensors.torch
from onnx import numpy_helper

from context_bins.contract.graphs import Pipeline
from graph_split import export
from graph_split.builder import ShardBuilder

ATTENTION_READERS = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
MLP_READERS = ("mlp.gate_proj", "mlp.up_proj")
WRITERS = ("self_attn.o_proj", "mlp.down_proj")
MATRICES = (*ATTENTION_READERS, *MLP_READERS, *WRITERS)


def hadamard(size):
    """Sylvester's, beside Paley's matrix of 12 or 36 rows where the size needs one."""
    if size % 3 == 0:
        small = _paley(36 if size % 9 == 0 else 12)
        return np.kron(small, hadamard(size // len(small)))
    bits = np.arange(size)[:, None] & np.arange(size)
    return (-1.0) ** np.bitwise_count(bits) / np.sqrt(size)


def _paley(size):
    prime = {12: 5, 36: 17}[size]
    squares = {number**2 % prime for number in range(1, prime)}
    core = np.ones((prime + 1, prime + 1)) - np.eye(prime + 1)
    core[1:, 1:] *= [[1 if (a - b) % prime in squares else -1 for a in range(prime)] for b in range(prime)]
    return (np.kron(core, [[1, 1], [1, -1]]) + np.kron(np.eye(prime + 1), [[1, -1], [-1, -1]])) / np.sqrt(size)


class Model:
    def __init__(self, folder, seed=0):
        self.folder, self.random = folder, np.random.default_rng(seed)
        self.config = json.loads((folder / "config.json").read_text()) | {"tie_word_embeddings": False}
        stored = safetensors.torch.load_file(folder / "model.safetensors")
        self.weights = {name.removesuffix(".weight"): tensor.float().numpy() for name, tensor in stored.items()}
        self.weights.setdefault("lm_head", self.weights["model.embed_tokens"].copy())
        self.layers = [f"model.layers.{index}." for index in range(self.config["num_hidden_layers"])]
        self.hidden, self.heads = self.config["hidden_size"], self.config["num_key_value_heads"]
        self.group = self.config["num_attention_heads"] // self.heads
        self.head_size = self.hidden // self.config["num_attention_heads"]
        self.key_rotation = None  # needs a node in the graph

    def save(self, out):
        shutil.copytree(self.folder, out, ignore=shutil.ignore_patterns("*.safetensors"))
        (out / "config.json").unlink()
        (out / "config.json").write_text(json.dumps(self.config))
        weights = {f"{name}.weight": np.ascontiguousarray(value, np.float32) for name, value in self.weights.items()}
        safetensors.numpy.save_file(weights, out / "model.safetensors", {"format": "pt"})
        return out

    def after(self, name, matrix):
        """Its output is multiplied by the matrix."""
        self.weights[name] = matrix.T.astype(np.float32) @ self.weights[name]

    def before(self, name, matrix):
        """It reads inputs that were multiplied by the matrix."""
        self.weights[name] = self.weights[name] @ np.linalg.inv(matrix).T.astype(np.float32)

    def norms(self):
        yield "model.norm", ["lm_head"]
        for layer in self.layers:
            yield f"{layer}input_layernorm", [layer + name for name in ATTENTION_READERS]
            yield f"{layer}post_attention_layernorm", [layer + name for name in MLP_READERS]

    def rotation(self, size):
        return np.linalg.qr(self.random.normal(size=(size, size)))[0]

    def factors(self, size):
        return np.exp(self.random.uniform(-0.7, 0.7, size)).astype(np.float32)


def fold_norms(model):
    for norm, readers in model.norms():
        for reader in readers:
            model.weights[reader] = model.weights[reader] * model.weights[norm]
        model.weights[norm] = np.ones(model.hidden, np.float32)


def _map_stream(model, rotation, factor=1.0):
    model.weights["model.embed_tokens"] = model.weights["model.embed_tokens"] @ (factor * rotation).astype(np.float32)
    for _, readers in model.norms():
        for reader in readers:
            model.weights[reader] = model.weights[reader] @ rotation.astype(np.float32)
    for layer in model.layers:
        for writer in WRITERS:
            model.after(layer + writer, factor * rotation)


def _map_values(model, draw):
    for layer in model.layers:
        by_head = [draw() for _ in range(model.heads)]
        model.after(f"{layer}self_attn.v_proj", _side_by_side(by_head))
        model.before(f"{layer}self_attn.o_proj", _side_by_side([each for each in by_head for _ in range(model.group)]))


def _side_by_side(matrices):
    return sum(np.kron(np.diag(one_hot), each) for one_hot, each in zip(np.eye(len(matrices)), matrices, strict=True))


def r1(model):
    fold_norms(model)
    _map_stream(model, hadamard(model.hidden))


def r2(model):
    _map_values(model, lambda: hadamard(model.head_size))


def r3(model):
    model.key_rotation = hadamard(model.head_size)


def random_r1(model):
    fold_norms(model)
    _map_stream(model, model.rotation(model.hidden))


def random_r2(model):
    _map_values(model, lambda: model.rotation(model.head_size))


def smoothing(model):
    for norm, readers in model.norms():
        factors = model.factors(model.hidden)
        model.weights[norm] = model.weights[norm] / factors
        for reader in readers:
            model.weights[reader] = model.weights[reader] * factors
    for layer in model.layers:
        factors = model.factors(model.config["intermediate_size"])
        model.weights[f"{layer}mlp.up_proj"] = model.weights[f"{layer}mlp.up_proj"] / factors[:, None]
        model.weights[f"{layer}mlp.down_proj"] = model.weights[f"{layer}mlp.down_proj"] * factors
    _map_values(model, lambda: np.diag(model.factors(model.head_size)))


def scalars(model):
    _map_stream(model, np.eye(model.hidden), 0.25)
    _map_values(model, lambda: 0.5 * np.eye(model.head_size))
    for layer in model.layers:
        model.weights[f"{layer}self_attn.k_proj"] = model.weights[f"{layer}self_attn.k_proj"] / 4
        model.weights[f"{layer}self_attn.q_proj"] = model.weights[f"{layer}self_attn.q_proj"] * 4


CHANGES = {each.__name__: each for each in (fold_norms, r1, r2, r3, random_r1, random_r2, smoothing, scalars)}


def export_changed(model, out, precision="float", **shape):
    """Our exporter writes the graphs. It is given one more node for a rotation after RoPE."""
    plain = ShardBuilder._rotated_heads

    def with_r3(builder, module, *arguments):
        graph, heads = builder._graph, plain(builder, module, *arguments)
        matrix = graph.initializer(
            numpy_helper.from_array(model.key_rotation.astype(np.float32), f"{module}.r3.weight")
        )
        return graph.node(module, "MatMul", heads, matrix)

    has_r3 = model.key_rotation is not None
    keep = ["r3"] if has_r3 and precision == "w4a16" else []
    with mock.patch.object(ShardBuilder, "_rotated_heads", with_r3 if has_r3 else plain):
        return export(model.save(out / "checkpoint"), out / "bundle", precision=precision, keep_8bit=keep, **shape)


def without_source(bundle):
    """As if there were only binaries."""
    pipelines = [Pipeline(tuple(replace(graph, source=None) for graph in each.graphs)) for each in bundle.pipelines]
    return replace(bundle, pipelines=tuple(pipelines))


DAMAGE = {
    "transposed": lambda weight, _: weight.T.reshape(weight.shape),
    "permuted": lambda weight, random: random.permutation(weight),
    "zeroed": lambda weight, _: weight * 0,
    "doubled": lambda weight, _: weight * 2,
}


def draw_fault(random, layers):
    """A layer, a matrix and what happens to it."""
    return int(random.integers(layers)), str(random.choice(MATRICES)), str(random.choice(list(DAMAGE)))


def damage(model, layer, matrix, how):
    name = model.layers[layer] + matrix
    model.weights[name] = DAMAGE[how](model.weights[name], model.random)
