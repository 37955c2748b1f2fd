"""The fault catalogue as planted faults: each at a seeded place and strength, with the truth beside it."""

import json
import math
import shutil
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import safetensors.torch

from graph_split import export
from parity import check_dump, check_run
from parity.measure import relative_error
from qnn_runner import open_bundle
from tests.support import graph_faults, host_faults
from tests.support.foreign import legacy_bundle, with_quantized_edges
from tests.support.host import App


@dataclass(frozen=True)
class Subject:
    """A healthy bundle."""

    bundle: Path
    checkpoint: Path
    prompt: tuple[int, ...]

    @cached_property
    def config(self):
        return json.loads((self.checkpoint / "config.json").read_text())

    @cached_property
    def graphs(self):
        return self.open().pipelines[0].graphs

    @property
    def legacy(self):
        return self.graphs[0].slots == 0

    @property
    def quantized(self):
        return self.graphs[0].exit.encoding is not None

    @property
    def head_size(self):
        return self.graphs[0].cache[0].head_size

    def open(self, folder=None):
        return open_bundle(folder or self.bundle, model=self.checkpoint, verify=False)

    def shard_of(self, layer):
        return next(graph.shard for graph in self.graphs if layer in graph.layers)


@dataclass
class Planted:
    """`shard` and `layer` are where it first acts. The step is found by comparing with a healthy run."""

    cause: str | None
    origin: str
    shard: int = 1
    layer: int | None = None
    habits: dict = field(default_factory=dict)
    edit: object = None
    files: str = "*.onnx"
    rebuild: object = None
    backend: object = None


def log_uniform(random, low, high):
    return math.exp(random.uniform(math.log(low), math.log(high)))


@cache
def _weights(checkpoint):
    return safetensors.torch.load_file(checkpoint / "model.safetensors")


def weights_differ(random, subject, least=1e-5):
    layer = random.integers(subject.config["num_hidden_layers"])
    module = random.choice(
        [*(f"self_attn.{n}_proj" for n in "qkvo"), *(f"mlp.{n}_proj" for n in ("gate", "up", "down"))]
    )
    right = _weights(subject.checkpoint)[f"model.layers.{layer}.{module}.weight"].float().numpy()
    wrong = [
        graph_faults.noise(log_uniform(random, least, 1))(right),
        right.T.reshape(right.shape),
        random.permutation(right),
        right * (np.arange(len(right))[:, None] > len(right) // 8),
    ][random.choice([0, 0, 0, 1, 2, 3])]
    files = ["*.onnx", "*Token*.onnx"][random.integers(2)]
    return Planted(
        "weights-differ",
        "graph",
        subject.shard_of(layer),
        layer,
        edit=graph_faults.replace_matrix(right, wrong),
        files=files,
    )


def norm_epsilon(random, subject):
    epsilon = subject.config["rms_norm_eps"] * random.choice([log_uniform(random, 2, 3e4), 0.1])
    return Planted("norm-epsilon", "graph", edit=graph_faults.other_epsilon(epsilon))


def attention_scale(random, subject):
    factor = (1 + log_uniform(random, 1e-4, 5)) ** random.choice([-1, 1])
    return Planted("attention-scale", "graph", edit=graph_faults.other_scale(subject.head_size, factor))


def activation(random, _):
    op, attributes = [("Relu", {}), ("Gelu", {}), ("Gelu", {"approximate": "tanh"}), ("Tanh", {})][random.integers(4)]
    return Planted("activation", "graph", edit=graph_faults.other_activation(op, **attributes))


def graph_pairing(_, subject):
    return Planted("rope-pairing", "graph", edit=graph_faults.adjacent_pairs(subject.head_size))


def head_grouping(_, subject):
    def rebuild(out):
        shape = len(subject.graphs), subject.graphs[0].context
        tiled = legacy_bundle(subject.checkpoint, out.with_name("tiled"), *shape, tiled_heads=True)
        return with_quantized_edges(tiled, subject.checkpoint, out, subject.prompt) if subject.quantized else tiled

    heads = subject.config["num_attention_heads"], subject.config["num_key_value_heads"], subject.head_size
    return Planted(
        "head-grouping",
        "graph",
        **{"rebuild": rebuild} if subject.legacy else {"edit": graph_faults.tiled_heads(*heads)},
    )


def kernel(random, subject):
    if not subject.legacy:
        layer = random.integers(subject.config["num_hidden_layers"])
        node = random.choice(["input_layernorm", "self_attn/MatMul_3", "self_attn.o_proj", "mlp/Mul_0", "mlp.up_proj"])
        backend = graph_faults.BrokenKernel(f"model.layers.{layer}.{node}", log_uniform(random, 1e-4, 1))
        return Planted("kernel", "backend", subject.shard_of(layer), layer, backend=backend)


def clamped_tensor(random, subject):
    """In no row of the catalogue."""
    layer = random.integers(subject.config["num_hidden_layers"])
    graph = subject.graphs[subject.shard_of(layer) - 1]

    def edit(model):
        gates = [node.output[0] for node in model.graph.node if node.op_type == "Sigmoid"]
        graph_faults.insert_after(model, gates[layer - graph.layers.start], "Min", ceiling)
        return True

    ceiling = np.float32(random.uniform(0.3, 0.7))
    return Planted(None, "graph", graph.shard, layer, edit=edit, files=f"*r_{graph.shard}_*.onnx")


def _host(name, plant):
    def planted(random, subject):
        if found := plant(random, subject):
            return Planted(name, "host", found.pop("shard", 1), habits=found)

    return planted


FAULTS = {
    **{name: _host(name, plant) for name, plant in host_faults.FAULTS.items()},
    "weights-differ": weights_differ,
    "rope-pairing in the graph": graph_pairing,
    "norm-epsilon": norm_epsilon,
    "activation": activation,
    "attention-scale": attention_scale,
    "head-grouping": head_grouping,
    "kernel": kernel,
    "uncatalogued, in the host": _host(None, host_faults.noisy_input),
    "uncatalogued, in the graph": clamped_tensor,
}


def conventions(random):
    choices = {"blocked": [-100.0, -1000.0], "pad_id": [0, 2], "offset": [0, 0, 0, 3]}
    flags = {name: bool(random.integers(2)) for name in ("pad_left", "cache_right", "junk", "truncate", "pads_count")}
    return flags | {name: options[random.integers(len(options))] for name, options in choices.items()}


@dataclass
class Trial:
    planted: Planted
    report: object
    strength: float  # the fault's largest effect on its shard's result, in noise floors
    step: int | None  # where it first changes anything

    @property
    def placed(self):
        return bool(self.report.findings) and is_at(self.report.findings[0], self.planted, self.step)

    @property
    def named(self):
        causes = [(finding.cause, finding.confirmed) for finding in self.report.findings]
        return causes == [(self.planted.cause, self.planted.cause is not None)]

    @property
    def wrongly_confirmed(self):
        return any(finding.confirmed and finding.cause != self.planted.cause for finding in self.report.findings)


def is_at(finding, planted, step):
    in_layers = planted.layer is None or bool(
        finding.layers and finding.layers[0] <= planted.layer <= finding.layers[1]
    )
    return (finding.origin, finding.shard, finding.step) == (planted.origin, planted.shard, step) and in_layers


def faulty_bundle(subject, faults, scratch):
    bundle = subject.bundle
    for number, planted in enumerate(faults):
        if planted.rebuild:
            bundle = planted.rebuild(scratch / f"bundle{number}")
        elif planted.edit:
            bundle = graph_faults.edited_copy(bundle, scratch / f"bundle{number}", planted.edit, planted.files)
    return bundle


def run_trial(name, subject, seed, scratch, count=5):
    """None where the fault cannot happen to this subject."""
    random = np.random.default_rng([seed, *name.encode()])
    if (planted := FAULTS[name](random, subject)) is None:
        return None
    prompt = list(subject.prompt[: random.choice([3, 5, 11, 13])])
    scratch.mkdir(parents=True)
    try:
        if planted.backend:
            with planted.backend as backend:
                report = check_run(subject.open(), backend, prompt, count)
            strength = max(10 ** ((tap.floor - tap.local) / 20) for tap in report.shards[planted.shard - 1].outputs)
            return Trial(planted, report, strength, 0)
        habits, bundle = conventions(random), faulty_bundle(subject, [planted], scratch)
        app = App(bundle, subject.checkpoint, **habits | planted.habits)
        ids = app.generate(prompt, count)
        report = check_dump(subject.open(bundle), app.write(scratch / "dump"))
        plain = {key: value for key, value in planted.habits.items() if key in habits and key != "blocked"}
        healthy = App(subject.bundle, subject.checkpoint, **habits | plain)
        healthy.generate(prompt, count, forced=ids)
        return Trial(planted, report, *_effect(app, healthy, planted, report))
    finally:
        shutil.rmtree(scratch)


def _effect(app, healthy, planted, report):
    """The strength and the first step, from a healthy run on the same tokens."""
    if planted.cause == "logits-row":
        last = [call for call in healthy.calls if call.part.width > 1][-1]
        token = healthy.calls[healthy.calls.index(last) + 1].inputs["input_ids"].item()
        return (math.inf if token != last.outputs["logits"][0, last.rows[-1]].argmax() else 0), last.step
    floor = 10 ** (-report.shards[[s.shard for s in report.shards].index(planted.shard)].outputs[-1].floor / 20)
    right, strength, first = {(call.step, call.shard): call for call in healthy.calls}, 0.0, None
    for call in (call for call in app.calls if call.shard == planted.shard):
        other = right[call.step, call.shard]
        # A graph's fault is measured on equal inputs, since a quantized cache blows up any difference in time.
        wanted = (
            other.part.session.run([call.part.exit], call.inputs)[0]
            if planted.origin == "graph"
            else other.outputs[call.part.exit]
        )
        exits = [call.part.decode(call.part.exit, each)[0] for each in (call.outputs[call.part.exit], wanted)]
        error = relative_error(*(rows[call.rows if len(rows) > 1 else [0]] for rows in exits)).max()
        strength = max(strength, float(error) / floor)
        first = call.step if first is None and error > 0 else first
    return strength, first


def subjects(checkpoint, folder, prompt, shards=4, quantized=True):
    """Both layouts, by name, each with float and with quantized edges."""
    folder.mkdir(parents=True, exist_ok=True)
    plain = {
        "current": export(checkpoint, folder / "current", shards=shards, chunk=8, context=32),
        "legacy": legacy_bundle(checkpoint, folder / "legacy", shards),
    }
    found = {name: Subject(bundle, checkpoint, tuple(prompt)) for name, bundle in plain.items()}
    for name, bundle in plain.items() if quantized else ():
        edges = with_quantized_edges(bundle, checkpoint, folder / f"{name}-quantized", prompt)
        found[f"{name}-quantized"] = Subject(edges, checkpoint, tuple(prompt))
    return found
