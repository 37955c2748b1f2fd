"""Every cause that lies in a bundle's files, planted in our layout and in a foreign one."""

import json
import shutil
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from context_bins import compile_bundle, open_bundle
from context_bins.inspection.inspector import inspect_bundle
from graph_split import export
from parity import check_genie, check_run, fix_bundle
from qnn_runner import HtpBackend, OrtBackend
from tests.support import faults, graph_faults
from tests.support.exporters import by_genai
from tests.support.foreign import bare_binaries, legacy_bundle, with_quantized_edges
from tests.support.genie import added_bos, other_scaling, other_theta, without_shard_2
from tests.support.graph_faults import edited_copy, set_value, value_of
from tests.support.models import altered_checkpoint, make_checkpoint, some_ids, with_massive_activation

SIZES = {"shards": 2, "chunk": 8, "context": 48}


@dataclass(frozen=True)
class Broken:
    folder: Path
    checkpoint: Path
    backend: object = None  # makes one
    options: dict = field(default_factory=dict)  # of the check
    under_genie: bool = False

    def open(self, folder=None):
        return open_bundle(
            folder or self.folder, model=self.checkpoint, verify=folder is not None, context=self.context
        )

    @property
    def context(self):
        return 48 if (self.folder / "genai_config.json").exists() else None

    def check(self, bundle, prompt):
        if self.under_genie:
            return check_genie(bundle, f"<s>{prompt}" if self.options.get("raw") else prompt, 4, **self.options)
        with (self.backend or (HtpBackend if bundle.graphs[0].binary else OrtBackend))() as backend:
            return check_run(bundle, backend, prompt, 4, repairs=False, **self.options)

    def prompt(self, seed):
        return f"Why is {seed} so?" if self.under_genie else some_ids(13, seed)

    def verdict(self, folder, seed):
        bundle = self.open(folder)
        return (
            "diverged"
            if inspect_bundle(bundle.folder, bundle.options).findings
            else self.check(bundle, self.prompt(seed)).verdict
        )

    def fix(self, out, seed=0, **options):
        return fix_bundle(self.open(), out, self.prompt(seed), check=self.check, **options)


@dataclass(frozen=True)
class Site:
    """Where one fault is to be planted."""

    layout: str  # "ours" or "foreign"
    folder: Path
    seed: int

    @cached_property
    def random(self):
        return np.random.default_rng(self.seed)

    def checkpoint(self, kind="llama", **settings):
        return make_checkpoint(self.folder / "model", kind, self.seed, **settings)

    def build(self, checkpoint, **options):
        if self.layout == "ours":
            return export(checkpoint, self.folder / "healthy", **SIZES, **options)
        return legacy_bundle(checkpoint, self.folder / "healthy", context=SIZES["context"])

    def quantized(self, checkpoint, **options):
        if self.layout == "ours":
            return self.build(checkpoint, precision="w8a16")
        return with_quantized_edges(self.build(checkpoint), checkpoint, self.folder / "edges", some_ids(40), **options)

    def edited(self, bundle, edit):
        return edited_copy(bundle, self.folder / "broken", edit)


def from_the_catalogue(name):
    def plant(site):
        model = site.checkpoint()
        subject = faults.Subject(site.build(model), model, ())
        return Broken(faults.faulty_bundle(subject, [faults.FAULTS[name](site.random, subject)], site.folder), model)

    return plant


def exported_from(change, kind="llama", **settings):
    """From a checkpoint that is not quite the model."""

    def plant(site):
        model = site.checkpoint(kind, **settings)
        return Broken(site.build(altered_checkpoint(model, site.folder / "other", **change(site, model))), model)

    return plant


def _transposed_everywhere(*_):
    return {"weights": lambda name, old: old.T if name.endswith("o_proj.weight") else old}


def _exchanged(site, model):
    held, layer = faults._weights(model), f"layers.{site.random.integers(4)}.mlp"
    other = {
        f"model.{layer}.{a}_proj.weight": f"model.{layer}.{b}_proj.weight" for a, b in (("gate", "up"), ("up", "gate"))
    }
    return {"weights": lambda name, _: held[other.get(name, name)]}


def _gain_of_ones(site, _):
    gain = f"layers.{site.random.integers(4)}.post_attention_layernorm.weight"
    return {"weights": lambda name, old: old * 0 + 1 if name.endswith(gain) else old}


def _as_llama_without(*parts):
    return lambda *_: {"model_type": "llama", "weights": lambda name, old: None if name.endswith(parts) else old}


def output_scale(site):
    factor, model = np.float32(site.random.choice([0.25, 1.7, 8])), site.checkpoint()

    def edit(model):
        if has_logits := any(value.name == "logits" for value in model.graph.output):
            graph_faults.insert_after(model, "logits", "Mul", factor)
        return has_logits

    return Broken(site.edited(site.build(model), edit), model)


def theta_in_the_graph(site):
    """Ours take their tables from the host, and so from bundle.json."""
    model = site.checkpoint()
    other = altered_checkpoint(
        model, site.folder / "other", rope_parameters={"rope_type": "default", "rope_theta": 1e4}
    )
    return Broken(site.build(other) if site.layout == "ours" else by_genai(other, site.folder / "genai", "fp32"), model)


def overflow(site):
    def with_norms_as_arithmetic(model):
        nodes = []
        for node in model.graph.node:
            nodes += _spelled_out(model, node) if node.op_type == "RMSNormalization" else [node]
        model.graph.CopyFrom(
            helper.make_graph(nodes, "g", model.graph.input, model.graph.output, model.graph.initializer)
        )
        return True

    model = with_massive_activation(site.checkpoint(), int(site.random.integers(3)), 3000)
    if site.layout == "ours":
        source = site.build(model, norm="decomposed")
        return Broken(compile_bundle(open_bundle(source), site.folder / "bins"), model)
    return Broken(site.edited(site.build(model), with_norms_as_arithmetic), model, HtpBackend)


def _spelled_out(model, norm):
    (x, gain), name = norm.input, norm.output[0]
    two, axis, epsilon = (graph_faults.add_constant(model, each) for each in (np.float32(2), [-1], np.float32(1e-6)))
    steps = [
        ("Pow", x, two),
        ("ReduceMean", 0, axis),
        ("Add", 1, epsilon),
        ("Sqrt", 2),
        ("Div", x, 3),
    ]
    nodes = [
        helper.make_node(op, [f"{name}/{each}" if isinstance(each, int) else each for each in inputs], [f"{name}/{at}"])
        for at, (op, *inputs) in enumerate(steps)
    ]
    return [*nodes, helper.make_node("Mul", [gain, f"{name}/4"], [name])]


def kernel(site):
    model = site.checkpoint()
    bundle = site.build(model)
    nodes = onnx.load(sorted(bundle.glob("*Prompt*.onnx"))[0], load_external_data=False).graph.node
    tensor = next(node.output[0] for node in nodes if node.op_type == "RMSNormalization")
    return Broken(bundle, model, lambda: graph_faults.BrokenKernel(tensor, 0.5))


def clipping(site):
    model, share = site.checkpoint(), site.random.uniform(0.05, 0.2)
    narrowed = "layers.1.mlp.down_proj" if site.layout == "ours" else "past_value_1_"

    def edit(model):
        nodes = [node for node in model.graph.node if node.op_type.endswith("uantizeLinear")]
        scales = {node.input[1] for node in nodes if narrowed in node.input[1] and "weight" not in node.input[1]}
        for tensor in (tensor for tensor in model.graph.initializer if tensor.name in scales):
            set_value(tensor, share * value_of(tensor))
        return bool(scales)

    return Broken(site.edited(site.quantized(model), edit), model)


def weak_mask(site):
    def edit(model):
        scale = next(node.input[1] for node in model.graph.node if node.input[0] == "attention_mask")
        set_value(next(tensor for tensor in model.graph.initializer if tensor.name == scale), depth / 65535)
        return True

    model, depth = site.checkpoint(), site.random.uniform(2.5, 6)
    return Broken(site.edited(site.quantized(model), edit), model)


def four_bits(site):
    model = site.checkpoint()
    folder = (
        site.build(model, precision="w4a16") if site.layout == "ours" else by_genai(model, site.folder / "g", "int4")
    )
    return Broken(folder, model, options={"max_kl": 1})


def resolution(site):
    broken = four_bits(site)
    kl = broken.check(broken.open(), broken.prompt(0)).logits.kl
    return replace(broken, options={"max_kl": kl / 2})


def damaged_at_four_bits(site):
    def edit(model):
        matrices = [t for t in model.graph.initializer if len(t.dims) > 1 and "scale" not in t.name]
        named = [tensor for tensor in matrices if layer in tensor.name and "up_proj" in tensor.name]
        for tensor in named:
            set_value(tensor, np.random.default_rng(0).permutation(value_of(tensor)))
        return bool(named)

    broken, layer = four_bits(site), f"layers.{site.random.integers(4)}."
    return replace(broken, folder=site.edited(broken.folder, edit))


def in_the_config(change, under_genie=False, **options):
    def plant(site):
        model = site.checkpoint("llama3", ascii_only=True)
        source = export(model, site.folder / "onnx", shards=3, chunk=8, context=96)
        bundle = compile_bundle(open_bundle(source), site.folder / "bins")
        if site.layout == "foreign":
            ours, bundle = bundle, bare_binaries(bundle, site.folder / "bare")
            for name in ("genie_config.json", "htp_backend_ext_config.json", "tokenizer.json"):
                shutil.copy(ours / name, bundle)
        config = json.loads((bundle / "genie_config.json").read_text())
        change(config["dialog"])
        (bundle / "genie_config.json").write_text(json.dumps(config, indent=4))
        return Broken(bundle, model, options=options, under_genie=under_genie)

    return plant


def _without_stop_ids(dialog):
    dialog["context"]["eos-token"] = 7


def _other_vocabulary(dialog):
    dialog["context"]["n-vocab"] = 32000


FAULTS = {
    **{name: from_the_catalogue(name) for name in ("weights-differ", "activation", "attention-scale")},
    "norm-epsilon": exported_from(lambda site, _: {"rms_norm_eps": faults.log_uniform(site.random, 1e-3, 3e-2)}),
    "rope-pairing": from_the_catalogue("rope-pairing in the graph"),
    "head-grouping": from_the_catalogue("head-grouping"),
    "transposed in every layer": exported_from(_transposed_everywhere),
    "exchanged matrices": exported_from(_exchanged),
    "a gain of ones": exported_from(_gain_of_ones),
    "missing biases": exported_from(_as_llama_without(".bias"), "qwen2", use_sliding_window=False),
    "missing-norm": exported_from(
        _as_llama_without("q_norm.weight", "k_norm.weight"), "qwen3", use_sliding_window=False, head_dim=16
    ),
    "output-scale": output_scale,
    "rope-theta": theta_in_the_graph,
    "fp16-overflow": overflow,
    "kernel": kernel,
    "clipping": clipping,
    "mask-weak": weak_mask,
    "resolution": resolution,
    "damaged at 4 bits": damaged_at_four_bits,
    "Genie's theta": in_the_config(other_theta),
    "Genie's scaling": in_the_config(other_scaling, under_genie=True),
    "Genie's BOS": in_the_config(added_bos, under_genie=True, raw=True),
    "Genie's stop ids": in_the_config(_without_stop_ids),
    "Genie's vocabulary": in_the_config(_other_vocabulary, under_genie=True),
    "Genie's binaries": in_the_config(without_shard_2, under_genie=True),
}
